"""KL and recall with a smaller KV cache, under the protocol of docs/kv-cache.md.

python -m benchmarks.quality.cache_quality FOLDER [CASE ...]

Each case is written into FOLDER, unless it is there already, and judge_cache.py measures the saved files.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import headshear as hs

from benchmarks.harness import CALIBRATION, MODEL, data, report

# The flags, the most KL and the least share of the original's recall.
CASES = {
    "50": ({"remove_cache": 0.5}, 0.015, 0.97),
    "75": ({"remove_cache": 0.75}, 0.055, 0.85),
    "75-8bit": ({"remove_cache": 0.75, "cache_bits": 8}, 0.018, 0.96),
    "50-stock": ({"remove_cache": 0.5, "stock": True}, 0.028, 0.95),
}
# On the first 1,024 tokens, where a stock checkpoint has dropped nothing yet.
EARLY_KL = 0.012

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
arguments = parser.parse_args()

folders = {case: arguments.folder / case for case in arguments.cases}
for case, folder in folders.items():
    if not folder.exists():
        hs.compress_model(
            MODEL, **CASES[case][0], context=4096, calibration=data(CALIBRATION), no_eval=True, output=folder
        )
command = [sys.executable, Path(__file__).parents[1] / "judges" / "judge_cache.py", *folders.values(), "--base", MODEL]
lines = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
figures, targets = dict(zip(folders, map(json.loads, lines), strict=True)), {}
for case, found in figures.items():
    _, most_kl, least_recall = CASES[case]
    recalls = found["recall"] >= least_recall * found["base_recall"]
    targets[case] = found["kl"] <= most_kl and recalls and ("stock" not in case or found["early_kl"] <= EARLY_KL)
report(figures, targets)
