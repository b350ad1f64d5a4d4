"""Time and memory of the whole `compress --size` command, for one size and for three.

python -m benchmarks.speed.quantize_speed FOLDER [--model MODEL]

The bare command makes one size with an empty cache, and then two more. The sum bounds the time of three in one run.
The yardstick is a stock float32 pass over as many tokens as the command calibrates on. FOLDER must not exist yet.
"""

import argparse
import os
import resource
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.harness import MODEL, peak_memory_gb, report, seconds, stock_float32, stock_loss

WINDOWS, TIMED = 32, 4

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default=f"{MODEL}-Instruct")
parser.add_argument("--sizes", nargs=3, default=["92MB", "81MB", "105MB"])
arguments = parser.parse_args()
arguments.folder.mkdir(parents=True)


def stock_seconds():
    model = stock_float32(arguments.model)
    windows = torch.randint(model.config.vocab_size, (TIMED, 1024))
    stock_loss(model, windows[:1, :64])
    return seconds(lambda: stock_loss(model, windows)) * WINDOWS / TIMED


def compress(name, sizes):
    command = [sys.executable, "-m", "headshear", "compress", arguments.model, "--size", ",".join(sizes)]
    cache, start = {"HEADSHEAR_CACHE": str(arguments.folder / "cache")}, os.times()
    subprocess.run([*command, "-o", arguments.folder / name], check=True, stdout=sys.stderr, env=os.environ | cache)
    return (end := os.times()).children_user + end.children_system - start.children_user - start.children_system


# The yardstick runs before and after, so that a change in the machine's speed cancels.
before, one = stock_seconds(), compress("one", arguments.sizes[:1])
memory = peak_memory_gb(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
forward, three = (before + stock_seconds()) / 2, one + compress("more", arguments.sizes[1:])
figures = {"forward_s": forward, "one_size_s": one, "three_sizes_s": three, "peak_memory_gb": memory}
targets = {"at most 5 forward passes": one <= 5 * forward, "under 5 GB": memory < 5}
report(figures, targets | {"three sizes in 1.7 times the time of one": three <= 1.7 * one})
