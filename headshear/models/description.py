"""What the rest of the package may know of a model's shape, so that it reads no config."""

from dataclasses import dataclass
from typing import Any, Literal

from headshear.models.describing.profiles import profile_of
from headshear.models.describing.structure import is_experts
from headshear.runtime import families
from headshear.runtime.families import stock_type
from headshear.runtime.layouts import AttentionLayout, Pairing

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "context_length")
# For a model that declares no length, as those without position embeddings may not.
_USUAL_CONTEXT = 2048


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Pairing
    # How many tokens it sees, if it slides.
    window: int | None
    # False where it reads an earlier layer's keys and values.
    makes_keys: bool = True
    # Whether it makes keys that no other layer reads.
    own_keys: bool = True


@dataclass(frozen=True)
class Mlp:
    # "none" stands for any other kind too.
    kind: Literal["dense", "experts", "none"]
    # The neurons that one token passes through.
    width: int


@dataclass(frozen=True)
class LayerDescription:
    attention: Attention | None
    mlp: Mlp


@dataclass(frozen=True)
class Dimensions:
    """What holds for the whole model."""

    layers: int
    # The most that a layer has.
    heads: int
    hidden: int
    vocabulary: int
    # The positions that the config declares.
    context: int
    logit_cap: float | None
    # Without a BOS token at the start, it gives meaningless losses.
    needs_bos: bool
    logit_scale: float = 1.0


def decoder_of(model: Any) -> Any:
    """The module that holds the embeddings, the layers and the final norm, inside any wrapper."""
    return model.get_submodule(profile_of(model).decoder)


def stack_of(model: Any) -> Any:
    """The list of the decoder's layers."""
    description = profile_of(model).description
    return decoder_of(model).get_submodule(description.stack) if description.layers else []


def text_config(model: Any) -> Any:
    return families.text_config(model.config)


def has_router_loss(model: Any) -> bool:
    return bool(getattr(text_config(model), "output_router_logits", False))


def dimensions(model: Any) -> Dimensions:
    config, profile = text_config(model), profile_of(model)
    layers, scale, cap = profile.description.layers, profile.behaviour.scale, profile.behaviour.cap
    contexts = (getattr(config, key, None) or 0 for key in _CONTEXT_KEYS)
    return Dimensions(
        layers=len(layers),
        heads=max((layout.attention.heads for layout in layers if layout.attention), default=0),
        hidden=getattr(config, "hidden_size", None) or model.get_input_embeddings().weight.shape[1],
        vocabulary=config.vocab_size,
        context=next((context for context in contexts if context > 0), _USUAL_CONTEXT),
        logit_cap=getattr(config, cap) if cap else None,
        needs_bos="gemma" in config.model_type,
        logit_scale=getattr(config, scale[0]) ** scale[1] if scale else 1.0,
    )


def _attention(model: Any, index: int, layout: AttentionLayout) -> Attention:
    window = None
    if layout.slides:
        owners = (stack_of(model)[index].get_submodule(layout.path), text_config(model))
        sizes = (getattr(owner, key, None) for key in ("sliding_window", "attention_chunk_size") for owner in owners)
        window = next(filter(None, sizes), None)
    makes_keys = "k" in layout.widths
    lends = any(
        other.attention and other.attention.keys_from == index for other in profile_of(model).description.layers
    )
    shape = layout.heads, layout.kv_heads, layout.head_dim
    return Attention(*shape, layout.rope, window, makes_keys, makes_keys and not lends)


def chosen_experts(model: Any) -> int:
    """The most that one token is sent to in a layer. Some configs give a number for each layer."""
    counts = (getattr(text_config(model), key, None) for key in ("num_experts_per_tok", "top_k_experts"))
    return max(found) if isinstance(found := next(filter(None, counts), 2), list) else found


def describe_layer(model: Any, index: int) -> LayerDescription:
    layout, module = profile_of(model).description.layers[index], stack_of(model)[index]
    attention = _attention(model, index, layout.attention) if layout.attention else None
    if layout.mlp:
        return LayerDescription(attention, Mlp("dense", module.get_submodule(layout.mlp.output).in_features))
    if (experts := next(filter(is_experts, module.modules()), None)) is None:
        return LayerDescription(attention, Mlp("none", 0))
    smallest = min(matrices[0].numel() for matrices in experts.parameters() if matrices.ndim == 3)
    return LayerDescription(attention, Mlp("experts", smallest // dimensions(model).hidden * chosen_experts(model)))


def family_name(model: Any) -> str:
    return stock_type(model.config)


def generation_tokens(model: Any) -> tuple[int | None, list[int]]:
    """The BOS token, and the tokens that end generation."""
    settings = getattr(model, "generation_config", None) or text_config(model)
    stops = settings.eos_token_id
    return settings.bos_token_id, [stops] if isinstance(stops, int) else list(stops or ())
