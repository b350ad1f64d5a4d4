"""Whether a checkpoint holds just the model that its config describes. If not, another model would be compressed."""

import copy
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from torch import Tensor

from headshear.checkpoints.json_files import read_json_object
from headshear.checkpoints.origin import Origin
from headshear.checkpoints.weight_files import FLOATS, stored_types, weights_at_hand
from headshear.models.identity import INCIDENTAL
from headshear.runtime.families import stock_class, text_config
from headshear.system import InputError
from headshear.system.disk_cache.entries import key_digest, tensor_digest
from headshear.system.disk_cache.mapped import map_tensors

ADAPTER = "adapter_config.json"
# The second is the key's name in early compressed-tensors checkpoints.
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
# What a user may say is not part of the model that they mean.
Ignored = frozenset[str]
# Masks and tables that older code stored, and heads that only training reads.
_HARMLESS = re.compile(
    r"(attention|attn)\.(bias|masked_bias|causal_mask)$|rotary_emb\.(inv_freq|cos_cached|sin_cached)$|position_ids$"
    r"|\._extra_state$|(^|\.)(v_head|value_head)\."
)
_SCALES = re.compile(r"_scale(_inv)?$|\.scales$|zero|absmax")
# These were published with their own code, from which transformers' classes were then made.
_UPSTREAMED = (
    *("dbrx", "deepseek_v2", "deepseek_v3", "ernie4_5", "ernie4_5_moe", "falcon", "hunyuan_v1_dense", "hunyuan_v1_moe"),
    *("jamba", "minimax_m2", "mpt", "nemotron_h", "phi", "phi3", "phimoe", "stablelm"),
)


def ignoring(adapter: bool = True, model_code: bool = True) -> Ignored:
    return frozenset(["adapter"] * adapter + ["model_code"] * model_code)


def _sections(values: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    owners = [values, *(part for part in values.values() if isinstance(part, dict))]
    return [(owner, key) for owner in owners for key in QUANTIZATION_KEYS if owner.get(key)]


def without_quantization(values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A config, and the section that was taken out of it."""
    plain = copy.deepcopy(values)
    return plain, [owner.pop(key) for owner, key in _sections(plain)][-1]


def _holds_plain_weights(origin: Origin, method: str) -> bool:
    types = stored_types(weights_at_hand(origin))
    # Merging a QLoRA adapter is what leaves a section behind, and the Hub tells types without a download.
    if not types and not origin.is_local and method == "bitsandbytes":
        with suppress(Exception):
            files = hub.get_safetensors_metadata(origin.location, revision=origin.revision).files_metadata
            types = {name: tensor.dtype for file in files.values() for name, tensor in file.tensors.items()}
    odd = (name for name, kind in types.items() if kind not in FLOATS or _SCALES.search(name))
    return bool(types) and all(map(_HARMLESS.search, odd))


def quantization(origin: Origin, values: dict[str, Any]) -> tuple[str, str] | None:
    """The config's key and the method, if the weights are quantised. A section that they belie leaves `values`."""
    if isinstance(values.get("quantization"), dict):
        return "quantization", "mlx"
    for owner, key in _sections(values):
        method = str(owner[key].get("quant_method", "bitsandbytes") if isinstance(owner[key], dict) else "unknown")
        if not _holds_plain_weights(origin, method):
            return key, method
        del owner[key]
    return None


def require_float_weights(origin: Origin, files: list[Path]) -> None:
    for name, kind in stored_types(files).items():
        if kind not in FLOATS and name.endswith("weight"):
            raise InputError(
                f"{name} of {origin.location} is stored as {kind}, so it is quantised, in a way that "
                "config.json does not describe. Give the unquantised model.",
                "model",
            )


def _is_prediction_head(config: Any, name: str) -> bool:
    """Of multi-token prediction, which transformers never runs. Some families store those as further layers."""
    first, count = (getattr(text_config(config), f"num_{key}_layers", 0) or 0 for key in ("hidden", "nextn_predict"))
    places = (".mtp.", ".mtp_layers.", *(f".layers.{first + extra}." for extra in range(count)))
    return any(place in f".{name}" for place in places)


def prediction_heads(config: Any, files: list[Path]) -> dict[str, Tensor]:
    tensors = (pair for file in files for pair in map_tensors(file, writable=False).items())
    return {name: tensor for name, tensor in tensors if _is_prediction_head(config, name)}


def require_all_used(origin: Origin, config: Any, unused: Iterable[str]) -> None:
    """`unused` are the stored tensors for which the model has no place."""
    if lost := sorted(name for name in unused if not (_HARMLESS.search(name) or _is_prediction_head(config, name))):
        raise InputError(
            f"{origin.location} holds {len(lost)} tensors that the model in its config.json has no place for, "
            f"such as {lost[0]}. Without them it would be another model. Mend the config, or remove them.",
            "model",
        )


def _own_class(origin: Origin, values: dict[str, Any]) -> str | None:
    """The model class that the checkpoint's own code defines, unless transformers' is the same."""
    classes, kind = values.get("auto_map"), values["model_type"]
    if not isinstance(classes, dict) or "headshear" in values:
        return None
    keys = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")
    if (reference := next((str(classes[key]) for key in keys if key in classes), None)) is None:
        return None
    module, _, name = reference.rpartition(".")
    has_code = "--" in module or origin.at_hand(f"{module}.py") or f"{module}.py" in (origin.listing or ())
    is_named_alike = name.lower() in (stock_class(kind, base=base).__name__.lower() for base in (False, True))
    return None if is_named_alike and (kind in _UPSTREAMED or not has_code) else reference


def require_one_model(origin: Origin, values: dict[str, Any], ignored: Ignored) -> None:
    if "adapter" not in ignored and (origin.at_hand(ADAPTER) or ADAPTER in (origin.listing or ())):
        raise InputError(
            f"{origin.location} holds an adapter ({ADAPTER}) beside its weights, so it could mean two models. "
            "Merge the adapter with peft and give the result, or pass --ignore-adapter for the weights as they are.",
            "model",
        )
    if "model_code" not in ignored and (reference := _own_class(origin, values)):
        raise InputError(
            f"{origin.location} names its own model code ({reference}), which headshear never runs. If "
            f"transformers' {values['model_type']} class computes the same, pass --ignore-model-code.",
            "model",
        )


def checkpoint_digest(origin: Origin) -> str | None:
    """The same for every copy of a checkpoint's files, however they are named or sharded. None if they are absent."""
    if not (files := weights_at_hand(origin)) or (path := origin.at_hand("config.json")) is None:
        return None
    tensors = {name: tensor for file in files for name, tensor in map_tensors(file, writable=False).items()}
    config = {name: value for name, value in read_json_object(path).items() if name not in INCIDENTAL}
    return key_digest({"config": config, "weights": tensor_digest(sorted(tensors.items()))})
