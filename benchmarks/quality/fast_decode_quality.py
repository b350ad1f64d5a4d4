"""KL and recall of fast decoding at 4,096 tokens, under the protocol of docs/kv-cache.md.

python -m benchmarks.quality.fast_decode_quality FOLDER

FOLDER is the output of `headshear edit MODEL --top-n 512 --fast-decode`. judge_cache.py scores the saved files without
a KV cache, so every token follows the sparse rule, and no prompt is read densely.
"""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import MODEL, report

command = [sys.executable, "-m", "benchmarks.judges.judge_cache", Path(sys.argv[1]).absolute(), "--base", MODEL]
judged = subprocess.run([*command, "--no-generate"], check=True, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2])
found = json.loads(judged.stdout)
found["recall_share"] = found["recall"] / found["base_recall"]
report(found, {"KL at most 0.015": found["kl"] <= 0.015, "0.98 of the recall": found["recall_share"] >= 0.98})
