#!/usr/bin/env python3
"""Measure GGUF files against their F16 original, using llama.cpp alone.

python -m benchmarks.judges.judge_gguf ORIGINAL_F16.gguf FILE.gguf ... [--text FILE ...] [--programs FOLDER]

Prints one JSON object a file: its size, and for each text llama-perplexity's mean KL divergence and perplexity
ratio on the second halves of the first 8 windows of 1,024 tokens. The original's logits are kept beside it.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

DATA = Path(os.environ.get("HEADSHEAR_TEST_DATA", "."))
TEXTS = [DATA / "wikitext2/wiki.test.raw", DATA / "c4/c4_sample.jsonl"]
WINDOWS, LENGTH = 8, 1024


def perplexity(programs: Path | None, model: Path, *options: object) -> str:
    program = programs / "llama-perplexity" if programs else "llama-perplexity"
    threads = os.environ.get("OMP_NUM_THREADS") or os.cpu_count()
    command = [program, "-m", model, "-t", threads, "-c", LENGTH, "-b", LENGTH, *options]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"llama-perplexity failed on {model}: {done.stderr[-500:]}")
    return done.stdout + done.stderr


def base_logits(programs: Path | None, original: Path, file: Path, windows: int) -> Path:
    logits = original.with_suffix(f".{file.name}{'' if windows == WINDOWS else windows}.logits")
    if not logits.exists():
        text = file.read_text(encoding="utf-8")
        if file.suffix == ".jsonl":
            text = "\n\n".join(json.loads(line)["text"] for line in text.split("\n") if line)
        plain, partial = logits.with_suffix(".txt"), logits.with_suffix(".partial")
        plain.write_text(text[: windows * LENGTH * 12], encoding="utf-8")
        perplexity(programs, original, "-f", plain, "--chunks", windows, "--kl-divergence-base", partial)
        partial.rename(logits)
    return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("original", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, nargs="+", default=TEXTS)
    parser.add_argument("--programs", type=Path, help="where llama-perplexity is, if not on the PATH")
    parser.add_argument("--windows", type=int, default=WINDOWS)
    args = parser.parse_args()
    for file in args.files:
        found = {"file": file.name, "megabytes": round(file.stat().st_size / 1e6, 2), "kl": {}, "perplexity_ratio": {}}
        found["top_token_agreement"] = {}
        for text in args.text:
            logits = base_logits(args.programs, args.original, text, args.windows)
            said = perplexity(args.programs, file, "--kl-divergence-base", logits, "--kl-divergence")
            found["kl"][text.name] = float(re.search(r"Mean\s+KLD:\s+(\S+)", said)[1])
            found["perplexity_ratio"][text.name] = float(re.search(r"Mean PPL\(Q\)/PPL\(base\)\s+:\s+(\S+)", said)[1])
            found["top_token_agreement"][text.name] = float(re.search(r"Same top p:\s+(\S+)", said)[1]) / 100
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
