"""Dealing tensors into safetensors files, whose exact size is known from shapes alone."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from headshear.checkpoints.streaming import SHARD_BYTES
from headshear.checkpoints.weight_files import METADATA, write_shards

# safetensors' names, in the order in which it lays tensors out.
_DTYPES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.float32: "F32",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
}


class Entry(NamedTuple):
    """A tensor of a file, without its values."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


# What is stored for each of a model's tensors.
Entries = Mapping[str, list[Entry]]


def _shards(entries: Entries) -> list[list[str]]:
    """A tensor that is larger than a shard gets one of its own."""
    shards, room = list[list[str]](), 0
    for name, own in entries.items():
        size = sum(entry.bytes for entry in own)
        if not shards or size > room:
            shards, room = [*shards, []], SHARD_BYTES
        shards[-1].append(name)
        room -= size
    return shards


def _file_bytes(entries: list[Entry]) -> int:
    """A safetensors file is 8 bytes, a JSON header padded to a multiple of 8, and the tensors."""
    header: dict[str, object] = {"__metadata__": METADATA}
    order, start = list(_DTYPES), 0
    for entry in sorted(entries, key=lambda entry: (order.index(entry.dtype), entry.key)):
        end = start + entry.bytes
        header[entry.key] = {"dtype": _DTYPES[entry.dtype], "shape": entry.shape, "data_offsets": [start, end]}
        start = end
    length = len(json.dumps(header, separators=(",", ":")))
    return 8 + length + -length % 8 + start


def sharded_bytes(entries: Entries) -> int:
    return sum(_file_bytes([entry for name in shard for entry in entries[name]]) for shard in _shards(entries))


def write_sharded(entries: Entries, values: Callable[[str], Iterable[Tensor]], folder: Path) -> None:
    """`values` gives a tensor's pieces in the order of its entries."""

    def tensors_of(shard: list[str]) -> dict[str, Tensor]:
        return {entry.key: own for name in shard for entry, own in zip(entries[name], values(name), strict=True)}

    write_shards(_shards(entries), tensors_of, folder)
