"""A --stock checkpoint and its original in llama.cpp: converted to GGUF, quantised, scored and timed.

python benchmarks/gguf_run.py STOCK_FOLDER --converter convert_hf_to_gguf.py [--programs FOLDER]
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from harness import EVALUATION, MODEL, data, report

FORMATS = ("Q8_0", "Q4_0")
ROUNDS = 3

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("stock")
parser.add_argument("--converter", required=True)
parser.add_argument("--programs", type=Path, help="where llama-quantize and the others are, if not on the PATH")
parser.add_argument("--chunks", type=int, default=8, help="windows of 1,024 tokens to score")
arguments = parser.parse_args()


def run(program, *options):
    command = [arguments.programs / program if arguments.programs else program, *options]
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, errors="replace")


def perplexity(file):
    options = ("-f", data(EVALUATION[0]), "-c", 1024, "-b", 1024, "--chunks", arguments.chunks)
    result = run("llama-perplexity", "-m", file, "-t", torch.get_num_threads(), *options)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr)[1])


def speeds(file):
    """Tokens a second for a prompt of 512, and for 64 new ones."""
    result = run("llama-bench", "-m", file, "-t", torch.get_num_threads(), "-p", 512, "-n", 64, "-r", 1, "-o", "json")
    return [row["avg_ts"] for row in json.loads(result.stdout)]


sources = {"original": snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]), "stock": arguments.stock}
figures = {}
with tempfile.TemporaryDirectory() as folder:
    for name, source in sources.items():
        options = [source, "--outtype", "f16", "--outfile", f"{folder}/{name}.gguf"]
        subprocess.run([sys.executable, arguments.converter, *options], check=True, stdout=sys.stderr)
    for kind in FORMATS:
        files = {name: Path(folder, f"{name}-{kind}.gguf") for name in sources}
        for name, file in files.items():
            run("llama-quantize", f"{folder}/{name}.gguf", file, kind)
        # The two take turns, so that a noisy machine slows both alike.
        laps = [{name: speeds(file) for name, file in files.items()} for _ in range(ROUNDS)]
        for name, file in files.items():
            prefill, decoding = map(statistics.median, zip(*(lap[name] for lap in laps), strict=True))
            measured = {"perplexity": perplexity(file), "prefill": prefill, "decoding": decoding}
            figures[f"{name}, {kind}"] = {"megabytes": file.stat().st_size / 1e6} | measured
smaller = {
    f"{k} is smaller": figures[f"stock, {k}"]["megabytes"] < figures[f"original, {k}"]["megabytes"] for k in FORMATS
}
report(figures, smaller)
