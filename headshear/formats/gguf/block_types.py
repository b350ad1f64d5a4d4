"""llama.cpp's block types, and their bytes. The helpers take and give uint8 [blocks, values]."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headshear.compress.quantize.block_types import BlockType, QuantizedMatrix, signed
from headshear.formats.gguf.bit_fields import woven
from headshear.formats.gguf.lattices import LATTICE_TYPES


class _Blocks(NamedTuple):
    """A matrix's fields, a block to a row, as bytes. Those that the type lacks are empty."""

    codes: Tensor
    scale: Tensor
    offset: Tensor
    sub_scales: Tensor
    sub_offsets: Tensor


def _six_bit_pairs(blocks: _Blocks) -> Tensor:
    """Eight scales and eight offsets in 12 bytes. The last four of each lend their top bits to the first four."""
    both = (blocks.sub_scales, blocks.sub_offsets)
    heads = [values[:, :4] | (values[:, 4:] >> 4 << 6) for values in both]
    return torch.cat([*heads, woven(torch.cat([values[:, 4:] for values in both], 1), 4, 4)], 1)


def _negated(halves: Tensor) -> Tensor:
    return (-halves.view(torch.float16)).view(torch.uint8)


# Sums wrap round, which is how a signed multiplier or level becomes its stored byte.
_LAYOUTS: dict[str, Callable[[_Blocks], list[Tensor]]] = {
    "Q4_0": lambda b: [b.scale, woven(b.codes, 4, 16)],
    "IQ4_NL": lambda b: [b.scale, woven(b.codes, 4, 16)],
    "Q5_0": lambda b: [b.scale, woven(b.codes >> 4, 1, 1), woven(b.codes, 4, 16)],
    "Q5_1": lambda b: [b.scale, _negated(b.offset), woven(b.codes >> 4, 1, 1), woven(b.codes, 4, 16)],
    "Q8_0": lambda b: [b.scale, b.codes - 127],
    "Q2_K": lambda b: [b.sub_scales | (b.sub_offsets << 4), woven(b.codes, 2, 32), b.scale, b.offset],
    "Q3_K": lambda b: [
        woven(b.codes >> 2, 1, 32),
        woven(b.codes, 2, 32),
        woven(b.sub_scales + 32, 4, 8),
        woven((b.sub_scales + 32) >> 4, 2, 4),
        b.scale,
    ],
    "Q4_K": lambda b: [b.scale, b.offset, _six_bit_pairs(b), woven(b.codes, 4, 32)],
    "Q5_K": lambda b: [b.scale, b.offset, _six_bit_pairs(b), woven(b.codes >> 4, 1, 32), woven(b.codes, 4, 32)],
    "Q6_K": lambda b: [woven(b.codes, 4, 64), woven(b.codes >> 4, 2, 32), b.sub_scales, b.scale],
    "IQ4_XS": lambda b: [
        b.scale,
        woven((b.sub_scales + 32) >> 4, 2, 1),
        woven(b.sub_scales + 32, 4, 1),
        woven(b.codes, 4, 16),
    ],
}


class GgufType(BlockType):
    def pack(self, matrix: QuantizedMatrix) -> np.ndarray:
        """uint8 [rows, bytes of a row]."""
        count = matrix.scales.numel()

        def by_block(values: Tensor | None) -> Tensor:
            return torch.empty(0) if values is None else values.cpu().flatten().view(torch.uint8).reshape(count, -1)

        fields = (matrix.codes, matrix.scales, matrix.offsets, matrix.sub_scales, matrix.sub_offsets)
        return torch.cat(_LAYOUTS[self.name](_Blocks(*map(by_block, fields))), 1).reshape(len(matrix.codes), -1).numpy()


# The uneven levels of the IQ4 types, as the file format fixes them.
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Among types of equal bits, the one that loses least comes first.
GGUF_TYPES: tuple[BlockType, ...] = (
    *LATTICE_TYPES,
    GgufType("Q2_K", 256, 84, tuple(range(4)), 16, has_offset=True, sub_scales=(0, 15)),
    GgufType("Q3_K", 256, 110, signed(3), 16, sub_scales=(-32, 31)),
    GgufType("IQ4_XS", 256, 136, _IQ4, 32, sub_scales=(-32, 31)),
    GgufType("Q4_K", 256, 144, tuple(range(16)), 32, has_offset=True, sub_scales=(0, 63)),
    GgufType("IQ4_NL", 32, 18, _IQ4, 32),
    GgufType("Q4_0", 32, 18, signed(4), 32),
    GgufType("Q5_K", 256, 176, tuple(range(32)), 32, has_offset=True, sub_scales=(0, 63)),
    GgufType("Q5_0", 32, 22, signed(5), 32),
    GgufType("Q5_1", 32, 24, tuple(range(32)), 32, has_offset=True),
    GgufType("Q6_K", 256, 210, signed(6), 16, sub_scales=(-128, 127)),
    # llama.cpp never writes -128, so no kernel is known to take it.
    GgufType("Q8_0", 32, 34, signed(8)[1:], 32),
)
# Picoseconds for each weight, from benchmarks/speed/type_speeds.py. Only their ratios count.
# They are an AVX2 EPYC's. With AMX, Q8_0 outruns narrower types, which it cannot wherever memory sets the pace.
DECODING_SECONDS: dict[str | None, float] = {
    **{"IQ1_S": 80, "IQ1_M": 86, "IQ2_XXS": 85, "IQ2_XS": 91, "IQ2_S": 80, "IQ3_XXS": 115, "IQ3_S": 142},
    **{"Q2_K": 36, "Q3_K": 49, "IQ4_XS": 55, "Q4_K": 44, "IQ4_NL": 45, "Q4_0": 46, "Q5_K": 61, "Q5_0": 73},
    **{"Q5_1": 71, "Q6_K": 61, "Q8_0": 69},
    None: 114,
}
