"""Where the cache lives, what it holds, its limit, and clearing it."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from headshear.system.errors import InputError, RunError, first_line, suggest
from headshear.system.files.paths import local_path
from headshear.system.sizes import stated_bytes

KINDS = {
    "samples": "Calibration text that a model sampled",
    "statistics": "Hessians of activations and gradients",
    "probes": "Measured costs of cutting each part",
    "roundings": "Matrices in each block type",
    "windows": "Measured costs of each window, and folded sinks",
    "powers": "The power rule's shares",
    "recovery": "Unfinished recovery runs",
    "rope-search": "Searched RoPE angles",
    "set-size": "Losses of set-size passes",
    "answers": "Answers to chat prompts",
    "longbench": "LongBench predictions",
    "trials": "Rows of sweeps",
    "listings": "File names of Hub models",
    "scratch": "Spilled tensors and converted files of running jobs",
}
LIMIT_VARIABLE = "HEADSHEAR_CACHE_GB"
_DEFAULT_LIMIT = 40 * 10**9
# The rest take kilobytes, for work that may have taken hours.
_EVICTED = ("statistics", "roundings", "windows", "recovery")
# HEADSHEAR_CACHE may name a folder that holds other files too, so only names like ours count.
_OURS = re.compile(r"[0-9a-f]{32}|\.unfinished-\w+")


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "headshear"
    return local_path(os.environ.get("HEADSHEAR_CACHE") or default)


def kind_folder(kind: str) -> Path:
    if kind not in KINDS:
        raise InputError(f"The cache holds no {kind!r}. {suggest(kind, KINDS)}")
    return cache_root() / kind


def new_scratch_folder() -> Path:
    """On the cache's disk, which is the one that has room for a model. The caller removes it."""
    try:
        (folder := kind_folder("scratch")).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".unfinished-", dir=folder)).absolute()
    except OSError as error:
        raise RunError(
            f"The cache could not be written ({first_line(error)}). Set HEADSHEAR_CACHE to a folder with room."
        ) from None


@contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = new_scratch_folder()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@dataclass(frozen=True)
class Contents:
    entries: list[Path]
    size: int

    @classmethod
    def of(cls, kind: str) -> "Contents":
        entries = [path for path in kind_folder(kind).glob("*") if _OURS.fullmatch(path.name)]
        files = (file for entry in entries for file in (entry, *entry.rglob("*")))
        return cls(entries, sum(map(_size, files)))

    def remove(self) -> None:
        for entry in self.entries:
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink(missing_ok=True)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size if path.is_file() else 0
    except FileNotFoundError:
        # Another run has just finished with it.
        return 0


def keep_within_limit(added: int) -> None:
    """Make room for `added` bytes by removing what was used longest ago. A run that has an entry open keeps it."""
    limit, entries = stated_bytes(LIMIT_VARIABLE) or _DEFAULT_LIMIT, []
    # Listing the cache would take longer than writing so little.
    if added < limit // 100_000:
        return
    for path in (path for kind in _EVICTED for path in kind_folder(kind).glob("[!.]*") if _OURS.fullmatch(path.name)):
        with suppress(FileNotFoundError):
            found = path.stat()
            entries.append((found.st_mtime_ns, found.st_size, path))
    excess = added + sum(size for _, size, _ in entries) - limit
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= size
