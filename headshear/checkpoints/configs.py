"""What can be known of a model from its config alone, before any weights are downloaded."""

import copy
import dataclasses
import os
from typing import Any

import transformers

from headshear.checkpoints.contents import Ignored, quantization, require_float_weights, require_one_model
from headshear.checkpoints.json_files import read_json_object
from headshear.checkpoints.origin import Origin
from headshear.checkpoints.weight_files import stored_dtype, weights_at_hand
from headshear.models.adopting import bring_up_to_date
from headshear.models.changes.settings import SETTINGS
from headshear.models.compat import set_attention_implementation
from headshear.runtime.families import TYPE_PREFIX, default_attention, stock_class, stock_config, text_config
from headshear.runtime.modeling_headshear import config_class
from headshear.system import InputError, expanded

_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


class AlreadyQuantized(InputError):
    """It cannot be edited, though some formats can still be scored."""

    origin: Origin


def _refusal(values: dict[str, Any]) -> str | None:
    kind = str(values.get("model_type")).removeprefix(TYPE_PREFIX)
    if kind not in transformers.CONFIG_MAPPING:
        return (
            f"transformers {transformers.__version__} has no model_type {kind!r}, and a checkpoint's own model code "
            "is never run. Upgrade transformers, or load the model yourself and pass it to headshear.score"
        )
    if (stock := stock_class(kind)) is None or values.get("is_encoder_decoder"):
        return f"it is not a decoder-only language model (model_type {kind!r}). Use one that is"
    name = str((values.get("architectures") or [stock.__name__])[0])
    return None if name.endswith((*_GENERATING, stock.__name__)) else f"it is a {name}. Use the causal language model"


def _decoded(values: Any) -> Any:
    """A copy, since transformers changes what it is given, with the infinities that it writes as objects."""
    if isinstance(values, list):
        return [*map(_decoded, values)]
    if not isinstance(values, dict):
        return copy.copy(values)
    return float(values["__float__"]) if "__float__" in values else {key: _decoded(values[key]) for key in values}


def with_floats(values: dict[str, Any], kind: Any = None) -> dict[str, Any]:
    """transformers refuses a 0 where it expects 0.0, although its own earlier releases wrote both."""
    name = str(values.get("model_type")).removeprefix(TYPE_PREFIX)
    kind = stock_config(name) if name in transformers.CONFIG_MAPPING else kind
    hints = (
        {field.name: str(field.type) for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    )

    def typed(key: str, value: Any) -> Any:
        if isinstance(value, dict) and key in getattr(kind, "sub_configs", {}):
            return with_floats(value, kind.sub_configs[key])
        hint = hints.get(key, "")
        return float(value) if type(value) is int and "float" in hint and "int" not in hint else value

    return {key: typed(key, value) for key, value in values.items()}


def parse_config(values: dict[str, Any]) -> Any:
    kind, is_edited = values["model_type"].removeprefix(TYPE_PREFIX), values["model_type"].startswith(TYPE_PREFIX)
    config = (config_class if is_edited else stock_config)(kind).from_dict(_decoded(with_floats(values)))
    if is_edited:
        bring_up_to_date(config)
    return config


def located(name: str | os.PathLike[str], revision: str | None = None) -> Origin:
    """With the revision resolved to a commit, if it has a config."""
    origin = Origin(expanded(name), revision)
    if origin.is_local and not origin.folder.is_dir():
        raise InputError(f"{origin.location!r} is not a local folder. Give a model's folder, or a Hub name.", "model")
    return Origin(origin.location) if origin.is_local else origin.pinned("config.json")


def load_config(
    source: str | os.PathLike[str] | Origin, revision: str | None = None, ignored: Ignored = frozenset()
) -> tuple[Any, Origin]:
    """The config of a supported model whose weights are plain, and its origin."""
    origin = source if isinstance(source, Origin) else located(source, revision)
    if (path := origin.at_hand("config.json")) is None:
        raise InputError(
            f"{origin.location} has no config.json. Give a Hugging Face model folder or repository.", "model"
        )
    name, values = origin.location, read_json_object(path)
    if found := quantization(origin, values):
        refused = AlreadyQuantized(
            f"{name} is not supported: its weights are quantised ({found[1]}, by the {found[0]} in its "
            "config.json). Edit the unquantised model, and quantise the result.",
            "model",
        )
        refused.origin = origin
        raise refused
    if reason := _refusal(values):
        raise InputError(f"{name} is not supported: {reason}.", "model")
    require_one_model(origin, values, ignored)
    require_float_weights(origin, files := weights_at_hand(origin))
    try:
        config = parse_config(values)
    except Exception as error:  # Config validators raise several unrelated types.
        raise InputError(f"the config.json of {name} was refused: {' '.join(str(error).split())}", "model") from None
    if config.is_encoder_decoder:
        raise InputError(f"{name} is not supported: it is not a decoder-only language model. Use one that is.", "model")
    if unknown := {key for layer in getattr(config, "headshear", {}).get("layers", []) for key in layer} - {*SETTINGS}:
        raise InputError(
            f"{name} has the layer setting {min(unknown)!r}, which is unknown. Upgrade headshear.", "model"
        )
    if not hasattr(config, "headshear") and default_attention(config):
        set_attention_implementation(text_config(config), default_attention(config))
    if getattr(config, "auto_map", None) and not hasattr(config, "headshear"):
        del config.auto_map
    config.dtype = stored_dtype(files) or config.dtype
    return config, origin
