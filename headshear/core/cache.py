"""Measurements kept on disk, under a key made of everything that they depend on."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from headshear.core.anatomy import Model
from headshear.core.errors import first_line, warn
from headshear.core.folders import staged_file
from headshear.core.progress import log

# Config entries that change with saving and loading, but not what the model computes.
_INCIDENTAL = {"_name_or_path", "architectures", "auto_map", "transformers_version", "use_cache"}


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "headshear"
    return Path(os.environ.get("HEADSHEAR_CACHE") or default).expanduser()


def tensor_digest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    digest = xxhash.xxh3_128()
    for name, tensor in tensors:
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def model_digest(model: Model) -> str:
    """Changes whenever a weight or a setting does, edits included."""
    config = {name: value for name, value in model.config.to_dict().items() if name not in _INCIDENTAL}
    return key_digest({"config": config, "weights": tensor_digest(sorted(model.state_dict().items()))})


def key_digest(key: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True, default=str).encode()).hexdigest()[:32]


def cache_path(kind: str, key: Mapping[str, Any]) -> Path:
    """Where the entry or folder for `key` lives."""
    return cache_root() / kind / key_digest(key)


def read_entry(path: Path) -> dict[str, Tensor] | None:
    """The tensors stored at `path`, or None if there are none or they are damaged."""
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as stored:
            tensors = {name: stored.get_tensor(name) for name in sorted(stored.keys())}
            if (stored.metadata() or {}).get("digest") == tensor_digest(tensors.items()):
                return tensors
    except (SafetensorError, OSError):
        pass
    warn(f"The cache entry {path.name} is damaged, so it is being rebuilt.")
    return None


def write_entry(path: Path, tensors: Mapping[str, Tensor]) -> None:
    stored = {name: tensors[name].detach().cpu().contiguous() for name in sorted(tensors)}
    try:
        with staged_file(path) as temporary:
            save_file(stored, temporary, {"digest": tensor_digest(stored.items())})
    except (SafetensorError, OSError) as error:
        warn(f"The cache could not be written ({first_line(error)}). Set HEADSHEAR_CACHE to a folder with room.")


def cached(kind: str, key: Mapping[str, Any], measure: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    path = cache_path(kind, key)
    tensors = read_entry(path)
    if tensors is None:
        tensors = measure()
        write_entry(path, tensors)
    else:
        log.info("Reusing cached %s.", kind)
    return tensors
