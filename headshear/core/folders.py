"""Output folders and files that appear whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from headshear.core.errors import InputError
from headshear.core.processes import writes_output

# A folder without one of these is not ours to replace.
_OUTPUT_MARKS = ("results.json", "config.json")


def nearest_existing(path: Path) -> Path:
    """The path itself, or else the closest folder above it that exists."""
    target = path.resolve()
    return next(candidate for candidate in (target, *target.parents) if candidate.exists())


def check_output(folder: Path, overwrite: bool, inputs: Iterable[str | Path] = ()) -> None:
    """Refuse, before any work, an output that would harm an input or someone's files."""
    if not writes_output():
        return
    target = folder.resolve()
    for kept in (Path.cwd(), *(Path(name) for name in inputs if os.path.exists(name))):
        if kept.resolve().is_relative_to(target):
            raise InputError(f"output: writing {folder} would replace {kept}, which is in use. Choose another folder.")
    existing = nearest_existing(target)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"output: {existing} is not a folder that can be written. Choose another.")
    if existing != target or not any(target.iterdir()):
        return
    if not any((target / mark).exists() for mark in _OUTPUT_MARKS):
        raise InputError(f"output: {folder} holds files that are neither a model nor results. Choose an empty folder.")
    if not overwrite:
        raise InputError(f"output: {folder} already exists. Pass --overwrite to replace it, or choose another folder.")


def work_folder(folder: Path) -> Path:
    """Where an unfinished run keeps its files: hidden, beside the output and so on the same disk."""
    target = folder.resolve()
    return target.with_name(f".{target.name}.unfinished")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which becomes `folder` if the block ends well and vanishes otherwise.

    Of several processes only the first keeps what it writes.
    """
    if not writes_output():
        with tempfile.TemporaryDirectory(prefix="headshear-") as discarded:
            yield Path(discarded)
        return
    target, work = folder.resolve(), work_folder(folder)
    new, old = work / "new", work / "old"
    work.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"output: another run is writing {folder}. Wait for it, or choose another folder.") from None

    def clear() -> None:
        # A run that stopped between the two renames below left the earlier output in `old`.
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(new, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)

    try:
        clear()
        new.mkdir()
        yield new
        if target.exists():
            target.rename(old)
        new.rename(target)
    finally:
        clear()
        shutil.rmtree(work, ignore_errors=True)
        lock.release()


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """A temporary path that replaces `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=path.parent) as folder:
        yield Path(folder) / "file"
        (Path(folder) / "file").replace(path)


def to_json(values: Any) -> str:
    return json.dumps(values, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def write_json(path: Path, values: Any) -> None:
    with staged_file(path) as temporary:
        temporary.write_text(to_json(values), encoding="utf-8")
