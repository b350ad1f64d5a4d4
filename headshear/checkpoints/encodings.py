"""Weights that are published in FP8, in MXFP4 or as pickles, written out as plain safetensors files."""

import functools
import pickle
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from headshear.checkpoints.contents import without_quantization
from headshear.checkpoints.json_files import Values
from headshear.checkpoints.origin import Origin
from headshear.checkpoints.streaming import SHARD_BYTES
from headshear.checkpoints.unpacked import Unpacked, side_files
from headshear.checkpoints.weight_files import INDEX, SINGLE, listed_files, weight_files, write_shards
from headshear.models.compat import from_fp8, from_mxfp4
from headshear.system import InputError, first_line, log
from headshear.system.disk_cache.mapped import map_tensors

DEQUANTISED = ("fp8", "mxfp4")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
# These describe how activations were rounded, or go into a weight.
_SCALES = re.compile(r"(_scale_inv|_scales|activation_scale|\.(input|[kv])_scale)$")
Makers = dict[str, tuple[int, Callable[[], Tensor]]]


def _write(makers: Makers, folder: Path) -> None:
    """Each tensor comes with its size in the source."""
    shards, room = list[list[str]](), 0
    for name, (size, _) in makers.items():
        if size > room or not shards:
            shards, room = [*shards, []], SHARD_BYTES
        shards[-1].append(name)
        room -= size
    write_shards(shards, lambda names: {name: makers[name][1]() for name in names}, folder)


def _dequantise(origin: Origin, section: Values, dtype: torch.dtype, folder: Path) -> None:
    tensors = {name: own for file in weight_files(origin) for name, own in map_tensors(file, writable=False).items()}
    log.info("Dequantising the %s weights of %s.", section["quant_method"].upper(), origin.name)

    def plain(name: str) -> Tensor:
        stored, stem = tensors[name], name.removesuffix("_blocks")
        if stem != name and f"{stem}_scales" in tensors:
            return from_mxfp4(stored, tensors[f"{stem}_scales"], dtype)
        if f"{name}_scale_inv" in tensors:
            return from_fp8(stored, tensors[f"{name}_scale_inv"], section.get("weight_block_size"), dtype)
        if stored.itemsize == 1 and stored.ndim > 1:
            raise InputError(
                f"{name} of {origin.location} has no scales beside it. Give the unquantised model.", "model"
            )
        return stored

    kept = (name for name in tensors if not _SCALES.search(name))
    _write(
        {name.removesuffix("_blocks"): (tensors[name].nbytes, functools.partial(plain, name)) for name in kept}, folder
    )


def dequantised(origin: Origin, values: Values) -> Unpacked:
    config, section = without_quantization(values)
    named = config.get("dtype") or config.get("torch_dtype")
    dtype = getattr(torch, named) if named in ("float16", "float32") else torch.bfloat16
    unpack = functools.partial(_dequantise, origin.absolute(), section, dtype)
    return Unpacked.of(origin, config, side_files(origin), unpack, quantised_as=section["quant_method"])


def is_pickled(origin: Origin) -> bool:
    def has(*names: str) -> bool:
        return any(origin.at_hand(name) or name in (origin.listing or ()) for name in names)

    return not has(SINGLE, INDEX) and has(*_PICKLES)


def _unpickle(origin: Origin, folder: Path) -> None:
    makers: Makers = {}
    for path in listed_files(origin, *_PICKLES) or ():
        try:
            with path.open("rb") as file:
                is_zip = file.read(2) == b"PK"
            tensors = torch.load(path, "cpu", weights_only=True, mmap=is_zip)
            makers |= {name: (own.nbytes, own.detach().clone) for name, own in tensors.items()}
        except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, KeyError, OSError) as error:
            reason = "it could run code" if isinstance(error, pickle.UnpicklingError) else first_line(error)
            raise InputError(
                f"{path} is damaged, or holds more than tensors ({reason}). Fetch it again, or use safetensors.",
                "model",
            ) from None
    _write(makers, folder)


def unpickled(origin: Origin, values: Values) -> Unpacked:
    return Unpacked.of(origin, values, side_files(origin), functools.partial(_unpickle, origin.absolute()))
