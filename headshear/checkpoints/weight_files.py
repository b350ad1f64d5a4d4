"""A checkpoint's safetensors files, and what their headers say."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from headshear.checkpoints.json_files import read_json_object
from headshear.checkpoints.origin import Origin
from headshear.system import InputError, RunError, first_line, track
from headshear.system.disk_cache.mapped import DTYPES, map_tensors, release

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
METADATA = {"format": "pt"}
Shard = TypeVar("Shard")
FLOATS = ("F16", "BF16", "F32", "F64")


def listed_files(origin: Origin, single: str, index: str) -> list[Path] | None:
    """The one file or those of the index, downloaded if need be. None if it has neither."""
    # An index that is at hand spares the question whether there is a single file too.
    if path := origin.at_hand(single) if origin.at_hand(index) else origin.file(single):
        return [path]
    if (path := origin.file(index)) is None:
        return None
    found = {name: origin.file(name) for name in sorted(set(read_json_object(path).get("weight_map", {}).values()))}
    for name in (name for name, path in found.items() if path is None):
        raise InputError(f"the index of {origin.location} names {name}, which is missing. Fetch it again.", "model")
    return [*filter(None, found.values())]


def weight_files(origin: Origin) -> list[Path]:
    """The checkpoint's safetensors files, downloaded if need be, each one checked to be whole."""
    if (files := listed_files(origin, SINGLE, INDEX)) is None:
        raise InputError(
            f"{origin.location} has no {SINGLE} or pytorch_model.bin. Give a model that transformers can load.", "model"
        )
    for path in files:
        try:
            # For torch the library maps a file writable, which the system refuses for one larger than memory.
            with safe_open(path, "numpy"):
                pass
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"{path} is cut short or damaged ({first_line(error)}). Fetch it again.", "model"
            ) from None
    return files


def weights_at_hand(origin: Origin) -> list[Path]:
    """The files, if all of them are there and whole without a download. Else none."""
    try:
        return weight_files(Origin(str(origin.folder.absolute())))
    except InputError:
        return []


def stored_types(files: list[Path]) -> dict[str, str]:
    """Each tensor's type, such as BF16."""
    types: dict[str, str] = {}
    for file in files:
        with safe_open(file, "numpy") as stored:
            types |= {name: stored.get_slice(name).get_dtype() for name in list(stored.keys())}
    return types


def _float_counts(files: list[Path]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for file in files:
        with safe_open(file, "numpy") as stored:
            for part in map(stored.get_slice, stored.keys()):
                if part.get_dtype() in FLOATS:
                    counts[part.get_dtype()] += math.prod(part.get_shape())
    return counts


def stored_dtype(files: list[Path]) -> torch.dtype | None:
    """That of most of the values. A config may claim another."""
    return next((DTYPES[name] for name, _ in _float_counts(files).most_common(1)), None)


def stored_size(origin: Origin) -> tuple[int, int]:
    """Floating-point values and bytes in the checkpoint's weight files."""
    files = weight_files(origin)
    return _float_counts(files).total(), sum(file.stat().st_size for file in files)


def _exceptions(files: list[Path], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    if len(_float_counts(files)) > 1 and stored_dtype(files) == dtype:
        for file in files:
            for name, tensor in map_tensors(file, writable=False).items():
                if tensor.is_floating_point() and tensor.dtype != dtype:
                    yield name, tensor


def in_stored_dtypes(tensors: dict[str, Tensor], dtype: torch.dtype, files: list[Path]) -> dict[str, Tensor]:
    """A model is loaded in one dtype. This puts back the unedited tensors that `files` hold in another one."""
    stored: dict[int, Tensor] = {}
    for name, original in _exceptions(files, dtype):
        # transformers renames some tensors, which are then known by their values.
        for loaded in [tensors[name]] if name in tensors else tensors.values():
            if loaded.shape == original.shape and not loaded.is_meta and torch.equal(loaded.cpu(), original.to(dtype)):
                stored[loaded.data_ptr()] = original.clone()
    # By address, so that tied weights stay tied.
    return {name: stored.get(tensor.data_ptr(), tensor) for name, tensor in tensors.items()}


def write_shards(shards: Sequence[Shard], tensors_of: Callable[[Shard], dict[str, Tensor]], folder: Path) -> None:
    """The files that `save_pretrained` writes, with one shard in memory at a time."""
    places, size = dict[str, str](), 0
    for number, shard in enumerate(track(shards, "Writing"), 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else SINGLE
        tensors = {key: tensor.contiguous() for key, tensor in tensors_of(shard).items()}
        try:
            save_file(tensors, folder / name, METADATA)
        except SafetensorError as error:
            raise RunError(f"The weights could not be written ({first_line(error)}). Check the disk space.") from None
        places |= dict.fromkeys(tensors, name)
        size += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
        release()
    if shards[1:]:
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
