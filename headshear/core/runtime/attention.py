"""The attention function of models with top-N rules, or with band gains that no weight can hold."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from .rotary import channel_gains
from .top_n import Rule, top_n_attention

# The registry is shared by the whole process, so the name changes whenever the function's meaning does.
IMPLEMENTATION = "headshear_v1"


def needs_own_attention(settings: dict[str, Any]) -> bool:
    return "top_n" in settings or "gains" in settings


def require_own_attention(implementation: str | None) -> None:
    if implementation != IMPLEMENTATION:
        raise ValueError(
            f"attn_implementation={implementation!r} would switch off this model's top-N or band-gain edit. "
            f"Leave it unset, or use {IMPLEMENTATION!r}."
        )


def with_gains(module: Any, query: Tensor) -> Tensor:
    """Queries [batch, heads, tokens, dim] under the layer's band gains, which commute with the rotation."""
    gains = getattr(module, "edit_settings", {}).get("gains")
    if gains is None:
        return query
    table = channel_gains(torch.tensor(gains, dtype=torch.float32, device=query.device), query.shape[-1])
    return (query * table[:, None]).to(query.dtype)


def rules_of(module: Any, heads: int) -> list[Rule]:
    """The layer's top-N rules, and one without a limit for the heads they leave out."""
    rules = [Rule(**rule) for rule in getattr(module, "edit_settings", {}).get("top_n", [])]
    free = sorted(set(range(heads)).difference(*(rule.heads for rule in rules)))
    return [*rules, Rule(free)] if free else rules


def edited_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    if kwargs.get("s_aux") is not None:
        raise ValueError("Learned attention sinks are not supported together with top-N or band gains.")
    query = with_gains(module, query)
    heads = query.shape[1]
    rules = rules_of(module, heads)
    if rules[0].n is None and kwargs.get("softcap") is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    if kwargs.get("dropout"):
        raise ValueError("Top-N attention has no attention dropout. Set attention_dropout to 0 to train this model.")

    positions = kwargs.get("position_ids") if kwargs.get("sliding_window") else None
    shared = (kwargs["scaling"], kwargs.get("softcap"), module.layer_idx, positions)
    with torch.autocast(query.device.type, enabled=False):
        if len(rules) == 1:
            output = top_n_attention(query, key, value, attention_mask, rules[0], *shared)
        else:
            output = torch.empty_like(query)
            for rule in rules:
                groups = [head * key.shape[1] // heads for head in rule.heads]
                mask = attention_mask
                if mask is not None and mask.shape[1] > 1:
                    mask = mask[:, rule.heads]
                output[:, rule.heads] = top_n_attention(
                    query[:, rule.heads], key[:, groups], value[:, groups], mask, rule, *shared
                )
    return output.transpose(1, 2).contiguous(), None


def register_attention() -> None:
    AttentionInterface.register(IMPLEMENTATION, edited_attention)
    # Without a mask function under the same name, padding and sliding windows vanish silently.
    AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
