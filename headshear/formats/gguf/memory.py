"""What llama.cpp allocates on its device for one conversation, with flash attention and its usual batch of 512."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from headshear.formats.gguf.architectures import shortened_context
from headshear.formats.gguf.files import ARCHITECTURE, Entry, Fields, GgufFile
from headshear.formats.gguf.mapping import block_of
from headshear.formats.gguf.tensors import EMBEDDING, OUTPUT
from headshear.models import Layer, Model, attention_layers, layers_of
from headshear.models.costs import LLAMA_CPP, held_tokens

_BATCH = 512
# By the cache's bits: F16, and Q8_0.
_CACHE_BYTES = {16: 2, 8: 34 / 32}
# Alignment, small inputs, and the logits that are handed back.
_SLACK = 2**21
Numbers = Callable[[str], int]


def cache_widths(model: Model) -> tuple[int, ...]:
    """Q8_0 takes whole blocks of a head."""
    heads = [layer.heads.head_dim for layer in attention_layers(model)]
    return (16, 8) if heads and not any(width % 32 for width in heads) else (16,)


def _weights(entries: list[Entry]) -> int:
    """Tables that are only looked up in stay on the host."""
    is_tied = all(entry.name != OUTPUT for entry in entries)
    return sum(own.bytes for own in entries if not own.name.endswith(EMBEDDING) or (is_tied and own.name == EMBEDDING))


def _cached_values(layer: Layer, tensors: dict[str, Entry], number: Numbers) -> int:
    """For each token."""
    if attention := layer.description.attention:
        return 2 * attention.kv_heads * attention.head_dim * attention.makes_keys
    if "attn_output" not in tensors:
        return 0
    usual = number("embedding_length") // max(1, number("attention.head_count"))
    width = sum(number(f"attention.{part}_length") or usual for part in ("key", "value"))
    return (number("attention.head_count_kv") or number("attention.head_count")) * width


def _state_values(tensors: dict[str, Entry], number: Numbers) -> int:
    hidden, inner, state = map(number, ("embedding_length", "ssm.inner_size", "ssm.state_size"))
    if any(name.startswith("ssm_") for name in tensors):
        heads, width = number("attention.head_count"), number("kda.head_dim")
        inner, state = (heads * width, width) if width else (inner, state)
        convolved = inner + 2 * (number("ssm.group_count") * state or inner * bool(width))
        return (number("ssm.conv_kernel") - 1) * convolved + state * inner
    if "shortconv" in tensors:
        return hidden * (number("shortconv.l_cache") - 1)
    return hidden * (number("wkv.head_size") + 2) * any(name.startswith("time_mix") for name in tensors)


def _layer_values(tensors: dict[str, Entry], number: Numbers) -> int:
    """The most that a token's activations take within the layer."""
    chosen = number("expert_used_count")
    widths = [
        chosen * (3 * own.shape[-1] + own.shape[-2]) if name == "ffn_down_exps" else 3 * max(own.shape[-2:])
        for name, own in tensors.items()
        if len(own.shape) > 1
    ]
    return max(widths, default=0)


def _projector_bytes(projector: GgufFile) -> int:
    side, patch, width, neurons = (
        projector.get(f"clip.vision.{key}", 0)
        for key in ("image_size", "patch_size", "embedding_length", "feed_forward_length")
    )
    buffer = 4 * (side // max(1, patch)) ** 2 * (6 * width + 2 * neurons)
    return sum(own.bytes for own in projector.entries.values()) + buffer


def device_memory(
    model: Model, fields: Fields, entries: list[Entry], projector: GgufFile | None, context: int, cache_bits: int
) -> dict[str, int]:
    architecture = fields[ARCHITECTURE].value
    blocks: dict[int | None, dict[str, Entry]] = defaultdict(dict)
    for entry in (entry for entry in entries if entry.name.startswith("blk.") and not entry.name.endswith(".bias")):
        blocks[block_of(entry.name)][entry.name.split(".")[2]] = entry

    def number(key: str) -> Any:
        value = fields[f"{architecture}.{key}"].value if f"{architecture}.{key}" in fields else 0
        return max(value) if isinstance(value, list) else value

    layers, slides = layers_of(model), not shortened_context(model, architecture)
    windows = [own.window if slides and (own := layer.description.attention) else None for layer in layers]
    cells = [held_tokens(window, context, LLAMA_CPP) for window in windows]
    cached = sum(
        count * _cached_values(layer, blocks[layer.index], number) for layer, count in zip(layers, cells, strict=True)
    )
    vocabulary = next(entry.shape[0] for entry in entries if entry.name == EMBEDDING)
    # Each kind of cache has a mask, which some builds make in float32 before they halve it.
    masked, inner = sum({*cells}), max(_layer_values(own, number) for own in blocks.values())
    widest = max(vocabulary, inner, masked)
    return {
        "weights": _weights(entries),
        "KV cache": int(cached * _CACHE_BYTES[cache_bits]),
        "recurrent state": 4 * sum(_state_values(blocks[layer.index], number) for layer in layers),
        "projector": _projector_bytes(projector) if projector else 0,
        "buffers": _BATCH * (4 * (widest + 6 * number("embedding_length")) + 2 * masked) + _SLACK,
    }
