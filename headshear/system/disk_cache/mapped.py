"""Tensors that live in files, and take memory only between their use and the next `release`.

They are ordinary CPU tensors, so all other code works on them. Nothing may write into one: `release` would undo it.
"""

import ctypes
import functools
import json
import mmap
import tempfile
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, UntypedStorage

from headshear.system.capacity import total_memory
from headshear.system.disk_cache.folder import kind_folder
from headshear.system.errors import RunError, first_line
from headshear.system.heap import limit_heap

# Smaller tensors stay in memory: a process may hold only so many maps.
SMALLEST_SPILL = 2**18
# All layers' activations and Hessians at once take up to ten times the weights.
_LARGE_SHARE = 1 / 24
# By their names in a safetensors header.
DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_maps: "weakref.WeakValueDictionary[int, UntypedStorage]" = weakref.WeakValueDictionary()
_weight_bytes: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


@functools.cache
def _madvise() -> Callable[..., Any]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


def release() -> None:
    """Hand back the memory of every mapped tensor. Each is read from its file again when it is next used."""
    for storage in list(_maps.values()):
        _madvise()(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)


def is_mapped(tensor: Tensor) -> bool:
    address = tensor.data_ptr() if tensor.device.type == "cpu" else 0
    return any(start <= address < start + storage.nbytes() for start, storage in _maps.items())


def _map(path: Path, writable: bool = True) -> UntypedStorage:
    """Not even a mistake can change the file. Only a read-only map may be larger than memory."""
    storage: Any
    if writable:
        storage = UntypedStorage.from_file(str(path), False, path.stat().st_size)
    else:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    _maps[storage.data_ptr()] = storage
    return storage


def _view(storage: UntypedStorage, dtype: torch.dtype, shape: Any) -> Tensor:
    return torch.empty(0, dtype=dtype).set_(storage).view(shape)


def map_bytes(path: Path) -> Tensor:
    """A whole file, which stays readable even if it is then deleted."""
    return _view(_map(path, writable=False), torch.uint8, -1)


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data


def map_tensors(path: Path, writable: bool = True) -> dict[str, Tensor]:
    """The tensors of a safetensors file. The library's own maps cannot be released, so only its checks are used."""
    with safe_open(path, "numpy") as stored, path.open("rb") as stream:
        start = 8 + int.from_bytes(stream.read(8), "little")
        header, storage, tensors = json.loads(stream.read(start - 8)), _map(path, writable), {}
        for name in sorted(stored.keys()):
            first, end = (start + offset for offset in header[name]["data_offsets"])
            dtype, shape = DTYPES[header[name]["dtype"]], header[name]["shape"]
            if end == first:
                tensors[name] = torch.empty(shape, dtype=dtype)
            elif first % dtype.itemsize:
                tensors[name] = spilled(_view(storage[first:end].clone(), dtype, shape))
            else:
                tensors[name] = _view(storage[first:end], dtype, shape)
    return tensors


def spilled(tensor: Tensor) -> Tensor:
    """The same values in a file of the cache's disk, which vanishes with the tensor or with the process."""
    if tensor.nbytes < SMALLEST_SPILL or is_mapped(tensor):
        return tensor.cpu()
    folder = kind_folder("scratch")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(prefix=".unfinished-", dir=folder) as file:
            file.write(raw_bytes(tensor))
            file.flush()
            storage = _map(Path(file.name))
    except OSError as error:
        raise RunError(
            f"Spilled tensors could not be written to {folder} ({first_line(error)}). "
            "Set HEADSHEAR_CACHE to a folder with room."
        ) from None
    release()
    limit_heap()
    return _view(storage, tensor.dtype, tensor.shape)


def is_streamed(module: Any) -> bool:
    """Whether a model, or a part of it, keeps its weights in files. checkpoints/streaming.py marks those that do."""
    return hasattr(module, "streams_to")


def is_large_for(weight_bytes: int, device: torch.device) -> bool:
    return weight_bytes > _LARGE_SHARE * total_memory(device)


def is_large(model: Any) -> bool:
    """Whether a model is measured a layer at a time, with all that is not needed just then waiting in files."""
    if is_streamed(model):
        return True
    if model not in _weight_bytes:
        _weight_bytes[model] = sum(parameter.nbytes for parameter in model.parameters())
    return is_large_for(_weight_bytes[model], model.device)


def stored(model: Any, tensor: Tensor) -> Tensor:
    """`tensor`, in a file if the model is large."""
    return spilled(tensor) if is_large(model) else tensor


def stored_all(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: stored(model, tensor) for name, tensor in tensors.items()}


def stored_weights(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """New weights that await installing, which would round them to the model's dtype in any case."""
    return stored_all(model, {name: w.to(model.dtype) if w.is_floating_point() else w for name, w in weights.items()})


def spill_weights(module: torch.nn.Module) -> None:
    """Move to files those weights of a streamed module that were made in memory."""
    for parameter in module.parameters():
        if not parameter.is_meta:
            parameter.data = spilled(parameter.data)
    release()
