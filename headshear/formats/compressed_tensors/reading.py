"""Reading anyone's compressed-tensors folder as an ordinary dense model."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from headshear.checkpoints.contents import QUANTIZATION_KEYS, require_all_used
from headshear.checkpoints.json_files import read_json_object
from headshear.checkpoints.origin import Origin
from headshear.checkpoints.weight_files import FLOATS, weight_files
from headshear.formats.compressed_tensors.schemes import Schemes, type_name
from headshear.formats.compressed_tensors.shards import file_keys
from headshear.formats.folders import dense_config, dense_model
from headshear.models import Model
from headshear.models.changes.skeletons import skeleton
from headshear.system import InputError, first_line, track, warn

NAME = "compressed-tensors"
# What describes the rounding of activations and of the KV cache, and so has no place in a dense model.
_BEYOND_WEIGHTS = re.compile(r"\.(input|output|[qkv])_(global_)?(scale|zero_point)$|_(input|output)\.weight$")


def _config_values(origin: Origin) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The plain config, and its compressed-tensors section if it has one."""
    path = origin.file("config.json")
    values = read_json_object(path) if path else {}
    sections = [values.pop(key, None) for key in QUANTIZATION_KEYS]
    return values, next((s for s in sections if isinstance(s, dict) and s.get("quant_method") == NAME), None)


def stored_config(origin: Origin) -> dict[str, Any]:
    return _config_values(origin)[0]


def is_compressed(origin: Origin) -> bool:
    return _config_values(origin)[1] is not None


def _schemes(origin: Origin) -> Schemes:
    if (section := _config_values(origin)[1]) is None:
        raise InputError(f"{origin.location} has no config.json with quant_method {NAME}. Give one that has.", "model")
    return Schemes(section, origin.location)


def read_config(origin: Origin) -> Any:
    """The config of the dense model. A scheme that cannot be read is refused here, before any weights are fetched."""
    _schemes(origin)
    return dense_config(origin, stored_config(origin))


@dataclass
class _Stored:
    """One tensor of the dense model, as the files hold it."""

    parameter: str
    key: str
    # The open file of each part, by its key: the tensor itself, or a weight's codes, scales and so on.
    parts: dict[str, Any] = field(default_factory=dict)
    # None for a plain tensor.
    scheme: Any = None


@contextmanager
def _stored_tensors(origin: Origin, model: Model, schemes: Schemes) -> Iterator[list[_Stored]]:
    """Leaves out what the dense model has no place for, such as the scales of activations."""
    with ExitStack() as stack:
        parts: dict[str, dict[str, Any]] = defaultdict(dict)
        for file in (stack.enter_context(safe_open(path, "pt")) for path in weight_files(origin)):
            for key in list(file.keys()):
                owner, _, part = key.rpartition(".")
                parts[f"{owner}.weight" if part.startswith("weight_") else key][key] = file
        found, expert = [], nn.Linear(1, 1, device="meta")
        for name, usual in file_keys(model, model.state_dict()):
            if (key := usual if usual in parts else name) not in parts:
                continue
            found.append(stored := _Stored(name, key, parts.pop(key)))
            files = stored.parts
            if key.endswith(".weight") and (
                files.keys() != {key} or files[key].get_slice(key).get_dtype() not in FLOATS
            ):
                module = model.get_submodule(name.removesuffix(".weight")) if name.endswith(".weight") else expert
                stored.scheme = schemes.of([alias.removesuffix(".weight") for alias in (name, key)], module)
                if stored.scheme is None:
                    raise _damaged(origin, key, "it is quantised, but no group of the config names it")
        if stray := [key for key, files in parts.items() if files.keys() != {key}]:
            raise _damaged(origin, min(stray), "it is unexpected in the model that config.json describes")
        require_all_used(origin, model.config, (key for key in parts if not _BEYOND_WEIGHTS.search(key)))
        yield found


def _damaged(origin: Origin, key: str, reason: str) -> InputError:
    return InputError(f"{key} of {origin.location} cannot be read: {reason}. Download or write it again.", "model")


def _dense(origin: Origin, stored: _Stored, schemes: Schemes) -> Tensor:
    parts = {key.rpartition(".")[2]: file.get_tensor(key) for key, file in stored.parts.items()}
    if stored.scheme is None:
        return next(iter(parts.values()))
    try:
        weight = schemes.dense_weight(parts, stored.scheme)
    except Exception as error:  # Each compressor fails in its own way.
        lacking = isinstance(error, KeyError) and str(error).startswith("'weight")
        raise _damaged(origin, stored.key, f"it has no {error}" if lacking else first_line(error)) from None
    if not weight.isfinite().all():
        raise _damaged(origin, stored.key, "its values are not finite")
    return weight


def read_tensors(origin: Origin) -> Iterator[tuple[str, Tensor]]:
    """In float32, one at a time, by their keys in the files."""
    origin = origin.pinned("config.json")
    with _stored_tensors(origin, skeleton(read_config(origin)), schemes := _schemes(origin)) as found:
        yield from ((stored.key, _dense(origin, stored, schemes)) for stored in track(found, "Unpacking"))


def read_model(origin: Origin, device: str | torch.device = "auto") -> Model:
    """The float32 model that the weights stand for. The checkpoint's own code never runs."""
    origin = origin.pinned("config.json")
    config, schemes = read_config(origin), _schemes(origin)
    if others := schemes.beyond_weights():
        warn(
            f"{origin.name} also quantises {' and '.join(others)}, which is not simulated. "
            "Its scores are those of its weights alone, and so too kind."
        )
    return dense_model(origin, config, dict(read_tensors(origin)), device)


def tensor_types(origin: Origin) -> dict[str, str]:
    """The type of every matrix, such as W4G64 or BF16, by the names of `read_model`'s. It reads only headers."""
    origin = origin.pinned("config.json")
    model = skeleton(read_config(origin))
    parameters = {name for name, values in model.named_parameters() if values.ndim > 1}
    with _stored_tensors(origin, model, _schemes(origin)) as found:
        return {
            stored.parameter: type_name(stored.scheme)
            if stored.scheme
            else stored.parts[stored.key].get_slice(stored.key).get_dtype()
            for stored in found
            if stored.parameter in parameters
        }
