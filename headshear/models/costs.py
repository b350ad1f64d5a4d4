"""The three things that a model costs: parameters, stored bytes and bytes of KV cache."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from headshear.models.anatomy import PARTS, Model, attention_layers, layers_of
from headshear.models.description import Attention, dimensions
from headshear.runtime.windows import packed_bytes, windows_of

# What runtimes keep a cache in, and so what shares of it count against.
CACHE_DTYPE = torch.bfloat16
LLAMA_CPP = "llama.cpp"


def part_sizes(model: Model) -> dict[str, int]:
    """Parameters by part. "other" holds embeddings, norms and attention biases; tied weights count once."""
    sizes = {part: sum(layer.size(part) for layer in layers_of(model)) for part in PARTS}
    return sizes | {"other": sum(parameter.numel() for parameter in model.parameters()) - sum(sizes.values())}


def tensor_bytes(model: Model) -> int:
    """Bytes that the model's tensors take in a checkpoint, channel indices included."""
    tensors = {id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())


def kv_bytes_per_token(model: Model, dtype: torch.dtype) -> int:
    """What each token adds until a window is full. Where no attention is understood, the most that it may add."""
    size = dimensions(model)
    return kv_cache_bytes(model, dtype, 1) or 2 * max(size.layers, 1) * size.hidden * dtype.itemsize


def slot_bytes(attention: Attention, dtype: torch.dtype, bits: int | None) -> int:
    """What one key-value head keeps of one token."""
    return packed_bytes(attention.head_dim) if bits == 8 else 2 * attention.head_dim * dtype.itemsize


def held_tokens(window: int | None, context: int, runtime: str | None = None) -> int:
    """llama.cpp holds a batch of 512 beyond a window, and whole blocks of 256."""
    if runtime != LLAMA_CPP:
        return min(context, window or context)
    return -(-min(context, window + 512 if window else context) // 256) * 256


def _layer_cache_bytes(
    attention: Attention, window: dict[str, Any] | None, dtype: torch.dtype, context: int, runtime: str | None = None
) -> int:
    """What a layer holds for one row after `context` tokens, under a `window` setting or without one."""
    if window is None:
        return attention.kv_heads * held_tokens(attention.window, context, runtime) * slot_bytes(attention, dtype, None)
    slots = sum(len(own.heads) * own.slots(context) for own in windows_of(window))
    return slots * slot_bytes(attention, dtype, window.get("bits"))


def _attentions(model: Model) -> list[tuple[Attention, dict[str, Any] | None]]:
    return [(layer.heads, layer.settings.get("window")) for layer in attention_layers(model) if layer.heads.makes_keys]


def kv_cache_bytes(model: Model, dtype: torch.dtype, context: int | None = None) -> int:
    """What one row's KV cache holds after `context` tokens, by default as many as the config declares.

    It counts the attention that is understood, and no recurrent state.
    """
    context = context or dimensions(model).context
    return sum(_layer_cache_bytes(*attention, dtype, context) for attention in _attentions(model))


@dataclass(frozen=True)
class Sizes:
    """A model's costs at one moment, with its parameters by part."""

    parts: dict[str, int]
    bytes: int
    # The positions that the config declares, and each attention with its `window` setting.
    context: int
    attentions: list[tuple[Attention, dict[str, Any] | None]]
    # The parameters of Q and of K, where they share no factor.
    apart: dict[str, int]

    @classmethod
    def of(cls, model: Model) -> "Sizes":
        apart = {name: sum(layer.size(name) for layer in layers_of(model)) for name in "qk"}
        return cls(part_sizes(model), tensor_bytes(model), dimensions(model).context, _attentions(model), apart)

    def targeted(self, names: Collection[str]) -> int:
        """The parameters of those parts, among which q and k may stand for their shares of qk."""
        return sum((self.parts | self.apart)[name] for name in names if not (name in self.apart and "qk" in names))

    def cache_bytes(self, context: int, runtime: str | None = None) -> int:
        return sum(_layer_cache_bytes(*attention, CACHE_DTYPE, context, runtime) for attention in self.attentions)
