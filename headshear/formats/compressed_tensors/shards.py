"""The weight files of a `pack-quantized` folder: what each holds, its size, and writing it."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from headshear.compress.quantize.block_types import BlockType, QuantizedMatrix, signed
from headshear.formats.sharding import Entry, sharded_bytes, write_sharded
from headshear.models import Model
from headshear.models.compat import as_stored
from headshear.models.describing.structure import is_experts
from headshear.models.experts import as_parameter
from headshear.system.disk_cache.mapped import release

# The library's packing holds several int32 copies of what it is given.
_PACKED_AT_ONCE = 2**22


def file_pieces(model: Model, tensors: dict[str, Tensor]) -> dict[str, dict[str, tuple[int, ...]]]:
    """For each of the model's tensors, its keys in a file with their shapes. A stack of experts has several."""
    shapes = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors.items()}
    keys = {id(tensor): key for key, tensor in as_stored(model, dict(shapes)).items()}
    pieces = {
        name: {keys[id(like)]: like} if id(like) in keys else as_stored(model, {name: like})
        for name, like in shapes.items()
    }
    return {name: {key: tuple(piece.shape) for key, piece in own.items()} for name, own in pieces.items()}


def file_keys(model: Model, tensors: dict[str, Tensor]) -> Iterator[tuple[str, str]]:
    return ((name, key) for name, keys in file_pieces(model, tensors).items() for key in keys)


def _is_stack(model: Model, name: str) -> bool:
    return is_experts(model.get_submodule(name.rpartition(".")[0]))


def code_bits(kind: BlockType) -> int:
    return (len(kind.levels) - 1).bit_length()


class GroupType(BlockType):
    def pack(self, matrix: QuantizedMatrix) -> np.ndarray:
        """int32 [rows, words]. The scales are stored apart."""
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

        parts = matrix.codes.split(max(1, _PACKED_AT_ONCE // matrix.codes.shape[1]))
        words = [pack_to_int32((part.cpu().short() + self.levels[0]).char(), code_bits(self)) for part in parts]
        return torch.cat(words).numpy()


# W4G64 has 4 bits, and a scale for every 64 weights. These are what vLLM's fast kernels take.
GROUP_TYPES = tuple(
    GroupType(f"W{bits}G{group}", group, group * bits // 8 + 2, signed(bits), group, plain_scales=True)
    for bits in (4, 8)
    for group in (128, 64, 32)
)


class Layout:
    """A model's tensors, dealt into files. It uses shapes alone, so the model may be a skeleton."""

    def __init__(self, model: Model, types: Mapping[str, BlockType]) -> None:
        self.model, self.types = model, types
        self.tensors = model.state_dict(keep_vars=True)
        head = model.get_output_embeddings()
        self.output = next(f"{name}.weight" for name, module in model.named_modules() if module is head)
        if head.weight is model.get_input_embeddings().weight:
            del self.tensors[self.output]
        self.stacks = {name for name, tensor in self.tensors.items() if tensor.ndim == 3 and _is_stack(model, name)}
        self.pieces = file_pieces(model, self.tensors)

    def _scale_dtype(self, name: str) -> torch.dtype:
        # transformers unpacks experts in their scales' dtype, and other matrices in the model's.
        return self.model.dtype if self.model.dtype == torch.bfloat16 or name in self.stacks else torch.float16

    def _entries(self, name: str) -> list[Entry]:
        """What is stored for one of the model's tensors."""
        entries, kind = [], self.types.get(name)
        for key, shape in self.pieces[name].items():
            if kind is None:
                entries.append(Entry(key, self.tensors[name].dtype, shape))
                continue
            entries += [
                Entry(f"{key}_packed", torch.int32, (shape[0], shape[1] * code_bits(kind) // 32)),
                Entry(f"{key}_scale", self._scale_dtype(name), (shape[0], shape[1] // kind.group)),
                Entry(f"{key}_shape", torch.int64, (2,)),
            ]
        return entries

    def _cut(self, name: str, values: Tensor) -> list[Tensor]:
        """The pieces of a tensor, or of anything with its rows."""
        if len(self.pieces[name]) == 1 and (name in self.types or [*self.pieces[name].values()] == [values.shape]):
            return [values]
        values = as_parameter(self.model, name, values) if name in self.types else values
        stored = as_stored(self.model, {name: values})
        return [stored[key].clone() if len(stored) > 1 else stored[key] for key in self.pieces[name]]

    def _values(self, name: str, rounded: Mapping[str, QuantizedMatrix]) -> list[Tensor]:
        """In the order of `_entries`."""
        if name not in self.types:
            return self._cut(name, self.tensors[name].detach().cpu())
        matrix, values = rounded[name], list[Tensor]()
        for codes, scales in zip(self._cut(name, matrix.codes), self._cut(name, matrix.scales), strict=True):
            values += [
                torch.from_numpy(matrix.kind.pack(QuantizedMatrix(matrix.kind, codes, scales))),
                scales.to("cpu", self._scale_dtype(name)),
                torch.tensor(codes.shape),
            ]
        release()
        return values

    def file_bytes(self) -> int:
        return sharded_bytes({name: self._entries(name) for name in self.tensors})

    def write(self, rounded: Mapping[str, QuantizedMatrix], rescaled: Mapping[str, Tensor], folder: Path) -> None:
        self.tensors |= {name: values for name, values in rescaled.items() if name in self.tensors}
        entries = {name: self._entries(name) for name in self.tensors}
        write_sharded(entries, lambda name: self._values(name, rounded), folder)
