"""What mlx-lm computes for each family, and the config that makes it compute our model."""

from typing import Any

from headshear.models import Model, dimensions, is_stock, layers_of, text_config
from headshear.system import InputError

Values = dict[str, Any]
_SILU, _GELU = {"hidden_act": "silu"}, {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}
_QWEN = _SILU | {"attention_bias": False}
# By the type of the text model: the settings that mlx-lm takes for granted.
_ASSUMED: dict[str, Values] = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2"), _SILU),
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"), _QWEN),
    "qwen2_moe": _SILU | {"norm_topk_prob": False, "mlp_only_layers": [], "decoder_sparse_step": 1, "qkv_bias": True},
    "gemma3_text": _GELU | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    "gemma4_text": _GELU,
}
WRAPPERS = ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4")


def _refusal(what: str) -> InputError:
    return InputError(f"mlx-lm would not compute {what}. Use another format.", "format")


def _scaling(rope: Values, config: Any, is_scalable: bool) -> Values | None:
    """Of longrope it takes the long table alone, and of that and yarn it derives the amplitude."""
    kind, longest = rope["rope_type"], config.max_position_embeddings
    is_table = rope.get("short_factor") == rope.get("long_factor") and rope.get("attention_factor") in (None, 1)
    is_right = {"linear": True, "llama3": True, "yarn": rope.get("truncate", True) and not rope.get("attention_factor")}
    is_right["longrope"] = is_table and rope.get("original_max_position_embeddings") == longest
    if kind not in ("default", "proportional") and not (is_scalable and is_right.get(kind)):
        raise _refusal(f"this {kind} RoPE in a {config.model_type} model")
    return None if kind == "default" else rope | {"type": kind}


def _period(is_full: list[bool]) -> int:
    period = is_full.index(True) + 1 if any(is_full) else len(is_full) + 1
    if is_full != [(index + 1) % period == 0 for index in range(len(is_full))]:
        raise _refusal("kinds of layers that follow no period")
    return period


def _text_values(model: Model) -> Values:
    """Each key outright: where one is missing, mlx-lm has defaults of its own, such as a RoPE base of 10,000."""
    config, heads = text_config(model), [layer.description.attention for layer in layers_of(model)]
    family, ropes, windows = config.model_type, config.rope_parameters, [own.window if own else 0 for own in heads]
    values = {key: own for key, own in config.to_dict().items() if key not in ("_name_or_path", "architectures")}
    rope, is_scalable = ropes.get("full_attention", ropes), family not in ("mixtral", "qwen2_moe", "qwen3_moe")
    scaling, (first, *_) = _scaling(rope, config, is_scalable), filter(None, heads)
    values |= {"head_dim": first.head_dim, "tie_word_embeddings": model.config.tie_word_embeddings}
    values |= {"num_experts": config.num_experts} if hasattr(config, "num_experts") else {}
    if family.startswith("qwen3_5"):
        return values | {"full_attention_interval": _period([*map(bool, heads)])}
    if family == "gemma4_text":
        last = heads[-1] or first
        return values | {"global_head_dim": last.head_dim, "num_global_key_value_heads": last.kv_heads}
    values |= {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}
    if family == "gemma3_text":
        _scaling(local := ropes["sliding_attention"], config, False)
        period = _period([not window for window in windows])
        return values | {"rope_local_base_freq": local["rope_theta"], "sliding_window_pattern": period}
    if any(window < dimensions(model).context for window in filter(None, windows)):
        raise _refusal(f"the sliding window of a {family} model")
    return values


def config_values(model: Model) -> Values:
    """What a folder's config.json needs beyond the model's own. Refuses a model that mlx-lm would get wrong."""
    config, outer = text_config(model), model.config.model_type
    if not is_stock(model):
        raise _refusal("edits that need custom code")
    if config.model_type not in _ASSUMED or outer not in (config.model_type, *WRAPPERS):
        names = ", ".join(dict.fromkeys(name.removesuffix("_text") for name in _ASSUMED))
        raise InputError(f"mlx cannot hold a {outer} model. It holds: {names}. Use another format.", "format")
    for key in (key for key, value in _ASSUMED[config.model_type].items() if getattr(config, key, value) != value):
        raise _refusal(f"{key}: {getattr(config, key)}")
    values = _text_values(model)
    if outer in WRAPPERS:
        return {"text_config": values, "vocab_size": config.vocab_size}
    return values | ({"model_type": outer.removesuffix("_text")} if outer.startswith("qwen3_5") else {})
