"""llama.cpp's own programs, where they are on the PATH."""

import re
import shutil
import subprocess

import torch

from headshear.system import InputError, RunError


def missing(*programs: str) -> list[str]:
    return [program for program in programs if shutil.which(program) is None]


def require(programs: tuple[str, ...], purpose: str, way_out: str, subject: str) -> None:
    if absent := missing(*programs):
        raise InputError(
            f"{purpose} needs llama.cpp's {' and '.join(absent)} on the PATH. Install llama.cpp, or {way_out}.", subject
        )


def threads() -> tuple[str, int]:
    return "-t", torch.get_num_threads()


def run(program: str, *arguments: object, text: str = "") -> subprocess.CompletedProcess[str]:
    command = [program, *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
        reason = next((line for line in lines if re.search(r"(?i)\berror\b|assert|failed", line)), lines[-1])
        raise RunError(f"{program} failed ({reason.strip()[:400]}).")
    return done


def build(program: str) -> str:
    said = run(program, "--version")
    found = re.search(
        r"version: ([\w.+-]{1,40})(?: \((?:build \d+, )?(?:commit )?(\w{1,40})\))?", said.stderr + said.stdout
    )
    return "unknown" if found is None else found[1] + f" ({found[2]})" * (found[2] not in (None, "unknown"))
