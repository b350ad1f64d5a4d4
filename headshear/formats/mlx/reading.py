"""Anyone's MLX folder as a dense transformers model of its text part."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from headshear.checkpoints.contents import QUANTIZATION_KEYS, Ignored, require_all_used
from headshear.checkpoints.json_files import read_json_object
from headshear.checkpoints.origin import Origin
from headshear.checkpoints.weight_files import weight_files
from headshear.formats.folders import dense_config
from headshear.formats.mlx.families import WRAPPERS, config_values
from headshear.formats.mlx.tensors import pieces_of, unpacked
from headshear.models import skeleton
from headshear.system import InputError
from headshear.system.disk_cache.mapped import map_tensors

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_TOWERS = ("vision", "visual", "audio", "multi_modal")


def find(origin: Origin) -> Origin | None:
    path = origin.at_hand("config.json")
    return origin if path and isinstance(read_json_object(path).get("quantization"), dict) else None


def read_config(origin: Origin, ignored: Ignored = frozenset()) -> Any:
    values = read_json_object(origin.folder / "config.json")
    if (kind := values.get("model_type")) in WRAPPERS:
        shared = {key: values[key] for key in ("tie_word_embeddings", "vocab_size") if key in values}
        values = shared | values.get("text_config", values) | {"model_type": f"{kind}_text", "architectures": None}
    dropped = ("quantization", *QUANTIZATION_KEYS, *["rope_theta", "rope_scaling"] * ("rope_parameters" in values))
    config = dense_config(origin, {key: own for key, own in values.items() if key not in dropped})
    config_values(skeleton(config))
    return config


def _dense(stored: dict[str, Tensor], key: str, columns: int) -> tuple[Tensor, str]:
    """Takes the tensor's parts out of `stored`. One that has no data gives its type's name, and is not unpacked."""
    owner, words = key.removesuffix("weight"), stored.pop(key)
    if (scales := stored.pop(f"{owner}scales", None)) is None:
        return words.float(), "unrounded"
    bits, group = 32 * words.shape[-1] // columns, columns // scales.shape[-1]
    biases = stored.pop(f"{owner}biases", None)
    if words.is_meta:
        return words, f"{'FP' if biases is None else 'A'}{bits}G{group}"
    codes = unpacked(words, columns).view(*scales.shape, group)
    if biases is not None:
        return (codes * scales.float()[..., None] + biases[..., None]).flatten(-2), ""
    levels = torch.cat([_FP4, -_FP4])[codes.int()] if bits == 4 else codes.view(torch.float8_e4m3fn).float()
    steps = scales.view(torch.float8_e4m3fn).float() if group == 16 else (scales.float() - 127).exp2()
    return (levels * steps[..., None]).flatten(-2), ""


def read_tensors(origin: Origin, only_types: bool = False) -> Iterator[tuple[str, Tensor, str]]:
    """By the names of the dense model."""
    model, pairs = skeleton(read_config(origin)), (map_tensors(file, False).items() for file in weight_files(origin))
    stored = {key: own.to("meta") if only_types else own for file in pairs for key, own in file}
    # mlx-lm's own converter turns Qwen3.5's convolutions round, and adds 1 to its norms.
    is_turned = any(key.endswith("conv1d.weight") and own.shape[-1] == 1 for key, own in stored.items())
    for name, like, keys in pieces_of(model, any(key.startswith("language_model.") for key in stored)):
        try:
            parts, kinds = zip(*(_dense(stored, key, like.shape[-1]) for key in keys), strict=True)
        except (KeyError, ValueError, RuntimeError, ZeroDivisionError):
            raise InputError(f"{origin.location} has no sound {keys[0]}. Fetch it again.", "model") from None
        values = torch.cat(parts, 1) if parts[1:] else parts[0]
        values = values.mT if is_turned and "conv1d" in name else values
        is_raised = is_turned and name.endswith("norm.weight") and "linear_attn" not in name
        yield name, values - 1 if is_raised else values, kinds[0]
    unused = (key for key in stored if not any(map(key.__contains__, _TOWERS)) and "lm_head" not in key)
    require_all_used(origin, model.config, unused)
