"""MLX's affine types, and the names and shapes under which mlx-lm keeps a model's tensors."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from headshear.compress.quantize.block_types import BlockType, QuantizedMatrix
from headshear.formats.sharding import Entry
from headshear.models import Model, text_config

_ROWS = 1024
_STACKS = {"mixtral": "switch_mlp", "gemma4_text": "experts.switch_glu"}


def code_bits(kind: BlockType) -> int:
    return kind.levels[-1].bit_length()


class AffineType(BlockType):
    def as_stored(self, values: Tensor) -> Tensor:
        """Exact in both 16-bit floats, since the scales take the checkpoint's."""
        return values.clamp(-(2**15), 2**15).bfloat16().half().float()

    def pack(self, matrix: QuantizedMatrix) -> np.ndarray:
        """Each row is one little-endian stream of codes."""
        parts = (part.numpy()[..., None] for part in matrix.codes.cpu().split(_ROWS))
        bits = (np.unpackbits(part, 2, code_bits(self), "little").reshape(len(part), -1) for part in parts)
        return np.concatenate([np.packbits(part, 1, "little") for part in bits]).view(np.uint32)


AFFINE_TYPES = tuple(
    AffineType(f"A{bits}G{group}", group, group * bits // 8 + 4, tuple(range(2**bits)), group, has_offset=True)
    for bits in (2, 3, 4, 5, 6, 8)
    for group in (128, 64, 32)
)


def unpacked(words: Tensor, columns: int) -> Tensor:
    parts = (part.numpy() for part in words.contiguous().view(torch.uint8).flatten(0, -2).split(_ROWS))
    bits = (np.unpackbits(part, 1, bitorder="little").reshape(len(part), columns, -1) for part in parts)
    return torch.from_numpy(np.concatenate([np.packbits(part, 2, "little")[..., 0] for part in bits]))


def pieces_of(model: Model, is_nested: bool) -> Iterator[tuple[str, Tensor, list[str]]]:
    """Each tensor of the text model, and its keys. A stack of gates and ups has two, for the halves of each expert."""
    family, is_tied = text_config(model).model_type, model.lm_head.weight is model.get_input_embeddings().weight
    inner = "model.language_model." if hasattr(model.model, "language_model") else "model."
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name.startswith(inner) or (name.startswith("lm_head.") and not is_tied):
            key = "language_model." * is_nested + name.replace(inner, "model.", 1)
            key = key.replace(".mlp.", ".block_sparse_moe.") if family == "mixtral" else key
            owner, stacked, kind = key.partition(".experts.")
            keys = [f"{owner}.{_STACKS.get(family, 'switch_mlp')}.{part}_proj.weight" for part in kind.split("_")[:-1]]
            yield name, tensor, keys if stacked else [key]


def _pieces(model: Model) -> dict[str, tuple[Tensor, list[str]]]:
    is_nested = model.config is not text_config(model) or model.config.model_type.startswith("qwen3_5")
    return {name: (tensor, keys) for name, tensor, keys in pieces_of(model, is_nested)}


def _dtype(model: Model) -> torch.dtype:
    return torch.float16 if model.dtype == torch.float16 else torch.bfloat16


def entries_of(model: Model, types: Mapping[str, BlockType]) -> dict[str, list[Entry]]:
    def stored(key: str, shape: tuple[int, ...], kind: BlockType | None) -> list[Entry]:
        if kind is None:
            return [Entry(key, _dtype(model), shape)]
        groups, owner = (*shape[:-1], shape[-1] // kind.group), key.removesuffix("weight")
        floats = (Entry(owner + part, _dtype(model), groups) for part in ("scales", "biases"))
        return [Entry(key, torch.uint32, (*shape[:-1], shape[-1] * code_bits(kind) // 32)), *floats]

    found = {}
    for name, (tensor, keys) in _pieces(model).items():
        shape = (len(tensor), tensor.shape[1] // 2, tensor.shape[2]) if keys[1:] else tuple(tensor.shape)
        found[name] = [entry for key in keys for entry in stored(key, shape, types.get(name))]
    return found


def values_of(given: QuantizedMatrix | Tensor, entries: list[Entry]) -> list[Tensor]:
    """In the order of the entries."""
    if isinstance(given, Tensor):
        parts = [given.detach().cpu()]
    else:
        assert given.offsets is not None
        parts = [torch.from_numpy(given.kind.pack(given)), given.scales, -given.offsets]
    if len(entries) > len(parts):
        halves = [part.reshape(entries[0].shape[0], 2, -1, part.shape[-1]) for part in parts]
        parts = [part[:, half] for half in range(2) for part in halves]
    return [part.reshape(entry.shape).to(entry.dtype, copy=True) for part, entry in zip(parts, entries, strict=True)]
