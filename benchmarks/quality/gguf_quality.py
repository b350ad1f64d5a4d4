"""Size against KL divergence, for our GGUF files and llama.cpp's own, under the protocol of benchmarks/README.md.

python -m benchmarks.quality.gguf_quality smollm2|pythia|granite|olmo|experts FOLDER

llama.cpp's programs must be on the PATH, and for olmo and experts LLAMA_CPP_DIR must name its checkout.
Whatever FOLDER already holds is used again, so a run can be resumed.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import headshear as hs
from headshear.formats.gguf import peers
from headshear.formats.gguf.format import Gguf

from benchmarks.harness import CALIBRATION, EVALUATION, MODEL, data, report

# These take a shorter protocol: less calibration text, 12 sequences for the imatrix, and 4 of C4 for the judge.
LARGER = {"granite": "ibm-granite/granite-4.0-350m", "olmo": "allenai/OLMo-2-0425-1B-Instruct"}
LARGER["experts"] = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODELS = {"smollm2": MODEL, "pythia": "EleutherAI/pythia-160m"} | LARGER
# llama-quantize's options, and the most KL (WikiText, C4) allowed at that size: a figure, or a share of llama.cpp's.
PEERS = {
    "smollm2": {
        "IQ4_NL+Q5_0": ("--token-embedding-type q5_0", "IQ4_NL", (0.040, 0.052)),
        "IQ4_NL": ("", "IQ4_NL", (0.018, 0.024)),
        "Q4_K_M": ("", "Q4_K_M", (0.010, 0.013)),
    },
    "pythia": {**{kind: ("", kind, 0.6) for kind in ("Q2_K", "Q3_K_M", "Q4_K_M")}, "Q8_0": ("", "Q8_0", None)},
    "granite": {kind: ("", kind, 0.5) for kind in ("IQ3_M", "IQ2_M")},
    "olmo": {kind: ("", kind, share) for kind, share in {"Q4_K_M": 0.7, "IQ3_M": 0.62, "IQ2_M": 0.62}.items()},
    "experts": {"IQ3_M": ("", "IQ3_M", 0.7)},
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", choices=MODELS)
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", nargs="+", choices=["compress", "judge"], default=["compress", "judge"])
arguments = parser.parse_args()
name, folder, is_larger = MODELS[arguments.model], arguments.folder, arguments.model in LARGER


def original():
    """Its tensors equal those of llama.cpp's converter."""
    if not (path := folder / "F16.gguf").exists():
        (scratch := folder / "F16").mkdir(parents=True)
        model, tokenizer = hs.load(name)
        Gguf().write(hs.QuantizedModel(model), tokenizer, scratch)
        next(scratch.glob("*.gguf")).rename(path)
    return path


def peer(label, options, kind):
    if not (imatrix := folder / "imatrix.gguf").exists():
        peers.write_importance(original(), data(CALIBRATION), 12 if is_larger else 32, 1024, imatrix)
    if not (path := folder / f"{label}.gguf").exists():
        peers.write_standard(original(), imatrix, kind, path, options.split())
    return path


def ours(label, size):
    if not (output := folder / f"headshear-{label}").exists() and "compress" in arguments.steps:
        text = {"text": data(CALIBRATION), "mix_share": 0.0, "samples": 32, "sampled": 0 if is_larger else None}
        text |= {"samples": 16, "sampled": 8} if arguments.model == "experts" else {}
        recipe = {"version": 1, "model": name, "calibration": text, "edits": [{"type": "quantize", "size": f"{size}B"}]}
        hs.run(recipe, output=output, no_eval=True)
    return next(output.glob("*.gguf"), None)


def judged(path):
    verdict = folder / f"{path.parent.name if path.parent != folder else path.stem}.json"
    if not verdict.exists() or verdict.stat().st_mtime < path.stat().st_mtime:
        judge = [sys.executable, Path(__file__).parents[1] / "judges" / "judge_gguf.py", original(), path]
        judge += ["--windows", "4", "--text", data(EVALUATION[1])] * is_larger
        verdict.write_bytes(subprocess.run(judge, check=True, stdout=subprocess.PIPE).stdout)
    found = json.loads(verdict.read_text())
    return {"megabytes": found["megabytes"]} | {key: [*found[key].values()] for key in ("kl", "top_token_agreement")}


figures, targets = {}, {}
for label, (options, kind, limit) in PEERS[arguments.model].items():
    theirs = peer(label, options, kind)
    files = {"llama.cpp": theirs, "headshear": limit and ours(label, theirs.stat().st_size)}
    if "judge" in arguments.steps:
        row = figures[label] = {side: judged(path) for side, path in files.items() if path}
        if "headshear" in row:
            limits = limit if isinstance(limit, tuple) else [limit * kl for kl in row["llama.cpp"]["kl"]]
            targets[label] = all(kl <= most for kl, most in zip(row["headshear"]["kl"], limits, strict=True))
            agreements = (row[side]["top_token_agreement"] for side in ("headshear", "llama.cpp"))
            targets[label] &= all(mine >= other for mine, other in zip(*agreements, strict=True))
report(figures, targets)
