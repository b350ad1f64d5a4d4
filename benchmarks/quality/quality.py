"""Quality at equal parameters removed, under the protocol of benchmarks/README.md.

python -m benchmarks.quality.quality FOLDER [CASE ...] [--judge] [--dtype bfloat16] [--model MODEL] [--seed N]

Each case is compressed into FOLDER by `hs.run`, reloaded and scored.
With --judge, judge.py scores the saved files instead, in float32 and without headshear.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import headshear as hs

from benchmarks.harness import CALIBRATION, EVALUATION, MODEL, data, report

# The edit, recovery steps, and the most that SmolLM2-135M's perplexity may rise (WikiText, C4).
CASES = {
    "qk50": ({"remove": 0.5}, 0, (1.022, 1.030)),
    "qk75": ({"remove": 0.75}, 0, (1.105, 1.135)),
    "all10": ({"targets": "all", "remove_total": 0.1}, 0, (1.065, 1.090)),
    "all20": ({"targets": "all", "remove_total": 0.2}, 0, (1.26, 1.39)),
    "qk75-recovered": ({"remove": 0.75}, 64, (1.075, 1.12)),
    "stock10": ({"stock": True, "remove_total": 0.1}, 0, None),
}


def measure(case, arguments):
    edit, steps, _ = CASES[case]
    tasks = [{"task": "perplexity", "text": data(text), "samples": 16, "seq_len": 1024} for text in EVALUATION]
    recipe = {
        "version": 1,
        "model": arguments.model,
        "dtype": arguments.dtype,
        "seed": arguments.seed,
        "calibration": {"text": data(CALIBRATION), "samples": 32, "seq_len": 1024, "mix_share": 0.0},
        "edits": [{"type": "low_rank", **edit}],
        "recover": {"steps": steps} if steps else None,
        "evaluate": [] if arguments.judge else tasks,
    }
    folder = arguments.folder / case
    results = hs.run(recipe, output=folder, overwrite=True).results
    if arguments.judge:
        command = [sys.executable, Path(__file__).parents[1] / "judges" / "judge.py", folder, "--base", arguments.model]
        verdict = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        return {"removed": verdict["share_of_model_removed"], "ratios": list(verdict["perplexity_ratio"].values())}
    ratios = [score["change"]["value"] for score in results["scores"].values() if "change" in score]
    return {"removed": results["savings"]["parameters"]["share_removed"], "ratios": ratios}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--judge", action="store_true")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    figures, targets = {}, {}
    for case in arguments.cases:
        figures[case] = measure(case, arguments)
        print(case, figures[case], file=sys.stderr, flush=True)
        if arguments.model == MODEL and (limits := CASES[case][2]):
            targets[case] = all(ratio <= limit for ratio, limit in zip(figures[case]["ratios"], limits, strict=True))
    report(figures, targets)
