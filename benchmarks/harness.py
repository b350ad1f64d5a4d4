"""What the benchmark scripts share: the protocol's model and texts, paired timing, and the record they print."""

import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from headshear.system.devices import HOST, native_dtypes

MODEL = "HuggingFaceTB/SmolLM2-135M"
CALIBRATION = "wikitext2/wiki.valid.raw"
EVALUATION = ("wikitext2/wiki.test.raw", "c4/c4_sample.jsonl")


def data(name: str = "") -> Path:
    folder = os.environ.get("HEADSHEAR_TEST_DATA")
    if not folder:
        sys.exit("Set HEADSHEAR_TEST_DATA to the folder of evaluation data; benchmarks/README.md describes it.")
    return Path(folder, name)


def stock_float32(name: str = MODEL):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@torch.no_grad()
def stock_loss(model, windows: torch.Tensor) -> float:
    """The yardstick for speed: a plain forward pass with the loss, one window at a time."""
    return statistics.fmean(model(w[None], labels=w[None], use_cache=False).loss.item() for w in windows)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def time_ratio(first: Callable[[], object], second: Callable[[], object], rounds: int) -> float:
    """The median of first's time over second's. The two alternate, so that a noisy machine slows both alike."""
    return statistics.median(seconds(first) / seconds(second) for _ in range(rounds))


def llama(program: str, *options: object) -> str:
    """What one of llama.cpp's programs prints."""
    command = [program, *options, "-t", torch.get_num_threads()]
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, errors="replace").stdout


def llama_speeds(file: object) -> list[float]:
    """Tokens a second for a prompt of 512, and for 64 new ones."""
    return [
        row["avg_ts"]
        for row in json.loads(llama("llama-bench", "-m", file, "-p", 512, "-n", 64, "-r", 1, "-o", "json"))
    ]


def peak_memory_gb(maxrss: int | None = None) -> float:
    """This process's peak, or else that of a given `ru_maxrss`."""
    return (
        (maxrss or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def report(figures: dict[str, object], targets: dict[str, bool]) -> None:
    """Print the figures, and exit with status 1 if a target was missed."""
    machine = {"cpu": platform.machine(), "threads": torch.get_num_threads(), "torch": torch.__version__}
    machine["native_bfloat16"] = torch.bfloat16 in native_dtypes(HOST)
    print(json.dumps({"machine": machine, "figures": figures, "targets_met": targets}, indent=2))
    sys.exit(0 if all(targets.values()) else 1)
