"""A block type is a codec: the scales to try for a group, the nearest code, and the way back to weights and bytes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# A group's extreme weight is aimed between this many steps short of the last level, and this many past it.
_SHORT, _PAST = 1.2, 1.0
# On a fine grid it may fall short by this share of the range, which costs little and gives more roundings to pick from.
_SHORT_SHARE = 0.08
# Error feedback widens the later groups, so a block's own scale leaves them room.
HEADROOM = 1.1
_GOLDEN = (5**0.5 - 1) / 2
_HALF = torch.finfo(torch.float16)


@functools.cache
def _nearest_level(levels: tuple[int, ...], device: torch.device) -> Callable[[Tensor, Tensor], object]:
    low, high = levels[0], levels[-1]
    if len(levels) == high - low + 1:
        return lambda values, out: torch.round(values, out=out).clamp_(low, high)
    # The midpoints between whole numbers are multiples of a half, so a table of halves is exact.
    grid = torch.tensor(levels, dtype=torch.float32, device=device)
    halves = torch.arange(2 * (high - low) + 1, device=device) / 2 + low + 0.25
    table = grid[(halves[:, None] - grid).abs().argmin(1)]

    def look_up(values: Tensor, out: Tensor) -> Tensor:
        places = torch.add(-2 * grid[0], values, alpha=2).clamp_(0, len(table) - 1).int()
        return torch.index_select(table, 0, places.view(-1), out=out.view(-1))

    return look_up


@dataclass(frozen=True)
class SuperScales:
    """Where a block holds several groups: its floats [blocks, rows], which a group's sub-scales multiply."""

    scales: Tensor
    offsets: Tensor | None

    def map(self, change: Callable[[Tensor], Tensor]) -> "SuperScales":
        return SuperScales(change(self.scales), None if self.offsets is None else change(self.offsets))


@dataclass(frozen=True)
class BlockType:
    """A weight is `scale * level - offset`. A `group` of neighbours in a row shares the scale and the offset.

    As it stands, each weight takes any of `levels`. A type with a codebook of vectors sets `vector` and overrides
    `nearest`. If one code is to stand for a whole vector, it also overrides `codes_of` and `levels_of`.
    """

    name: str
    block: int
    block_bytes: int
    # Whole numbers, rising.
    levels: tuple[int, ...]
    group: int
    has_offset: bool = False
    # The least and the greatest sub-scale, where a block holds several groups.
    sub_scales: tuple[int, int] | None = None
    # Scales are positive and exact in both 16-bit floats, where otherwise they are any float16.
    plain_scales: bool = False
    # The weights that are rounded at once.
    vector: int = 1

    @property
    def bits(self) -> float:
        return 8 * self.block_bytes / self.block

    def fits(self, shape: tuple[int, int]) -> bool:
        return shape[1] % self.block == 0

    def bytes(self, shape: tuple[int, int]) -> int:
        return shape[0] * shape[1] // self.block * self.block_bytes

    def nearest(self, values: Tensor, out: Tensor, root: Tensor) -> None:
        """Write into `out` the levels that are nearest to `values` [vector, tiles, any], in steps of the scale.

        An error e in a vector costs |e @ root|², where root is [tiles, vector, vector].
        """
        _nearest_level(self.levels, values.device)(values, out)

    def codes_of(self, levels: Tensor) -> Tensor:
        """A row of codes for each row of levels [rows, columns]."""
        grid = torch.tensor(self.levels, device=levels.device)
        codes = torch.bucketize(torch.arange(self.levels[0], self.levels[-1] + 1, device=levels.device), grid).byte()
        # Levels come by column, and are looked up in the order in which they lie.
        places = (levels.T - self.levels[0]).int()
        return codes.index_select(0, places.flatten()).view_as(places).T

    def levels_of(self, codes: Tensor) -> Tensor:
        """The inverse of `codes_of`, as a new float32 tensor."""
        return torch.tensor(self.levels, dtype=torch.float32, device=codes.device)[codes.int()]

    def pack(self, matrix: "QuantizedMatrix") -> np.ndarray:
        """The rows as a format stores them."""
        raise NotImplementedError(f"The block type {self.name} belongs to no format.")

    def as_stored(self, values: Tensor) -> Tensor:
        if self.plain_scales:
            return values.clamp(_HALF.smallest_normal, 2**15).bfloat16().float()
        return values.clamp(-_HALF.max, _HALF.max).half().float()

    def _ideal(self, groups: Tensor, count: int) -> tuple[Tensor, Tensor | None]:
        """Scales and offsets [..., count, rows] for groups [..., group, rows]."""
        levels, index = self.levels, torch.arange(count, device=groups.device)[:, None]
        low, high = groups.amin(-2, keepdim=True), groups.amax(-2, keepdim=True)
        reach = len(levels) if self.has_offset else len(levels) / 2
        short = min(len(levels) / 8, max(_SHORT, _SHORT_SHARE * reach))
        past = (index + 0.5) / count * (short + _PAST) - short if count > 1 else index * 0.0
        if self.has_offset:
            # Whole-number offsets cannot be negative.
            low = low.clamp_max(0) if self.sub_scales else low
            scales = (high - low) / (levels[-1] + past)
            return scales, scales * ((index * _GOLDEN + 0.5) % 1 - 0.5 - past / 2) - low
        bottom, top = levels[0] - past * (levels[1] - levels[0]), levels[-1] + past * (levels[-1] - levels[-2])
        upright = torch.maximum(low / bottom, high / top)
        if self.plain_scales:
            return upright, None
        # A negative scale mirrors the grid, which is another one wherever its two ends differ.
        mirrored = torch.minimum(high / bottom, low / top)
        return torch.where((index % 2 == 0) == (-low > high), upright, mirrored), None

    def super_scales(self, columns: Tensor) -> SuperScales | None:
        """columns: the weight [columns, rows]."""
        if self.sub_scales is None:
            return None
        ideal, most = self._ideal(columns.unflatten(0, (-1, self.group)), 1), self.sub_scales[1]

        def largest(values: Tensor) -> Tensor:
            found = values.view(-1, self.block // self.group, columns.shape[1]).abs().amax(1)
            return self.as_stored((found * HEADROOM / most).clamp_min(2**-24))

        return SuperScales(*ideal).map(largest)

    def candidates(self, groups: Tensor, supers: SuperScales | None, count: int) -> tuple[Tensor, Tensor | None]:
        """Storable scales and offsets [tiles, count, rows] for groups [tiles, group, rows], under [tiles, 1, rows]."""

        def stored(values: Tensor, unit: Tensor | None) -> Tensor:
            if unit is None or self.sub_scales is None:
                return self.as_stored(values)
            return (values / unit).round_().clamp_(*self.sub_scales) * unit

        scales, offsets = self._ideal(groups, count)
        scale_unit, offset_unit = (supers.scales, supers.offsets) if supers else (None, None)
        return stored(scales, scale_unit), None if offsets is None else stored(offsets, offset_unit)

    def encode(self, levels: Tensor, scales: Tensor, offsets: Tensor, supers: SuperScales | None) -> "QuantizedMatrix":
        """All are by column: levels [columns, rows], and the chosen candidates [groups, rows]."""
        codes = self.codes_of(levels.T)
        if supers is None:
            return QuantizedMatrix(self, codes, scales.T.half(), offsets.T.half() if self.has_offset else None)

        def whole(values: Tensor, unit: Tensor) -> Tensor:
            return (values / unit.repeat_interleave(self.block // self.group, 0)).round().T.char()

        floats = supers.map(lambda unit: unit.T.half())
        sub_offsets = None if supers.offsets is None else whole(offsets, supers.offsets)
        return QuantizedMatrix(self, codes, floats.scales, floats.offsets, whole(scales, supers.scales), sub_offsets)

    def dequantize(self, matrix: "QuantizedMatrix") -> Tensor:
        """float32 [rows, columns]."""

        def by_group(floats: Tensor, whole: Tensor | None) -> Tensor:
            spread = floats.float().repeat_interleave(self.block // self.group, 1)
            return (spread if whole is None else spread * whole)[..., None]

        groups = self.levels_of(matrix.codes).unflatten(1, (-1, self.group))
        groups *= by_group(matrix.scales, matrix.sub_scales)
        if matrix.offsets is not None:
            groups -= by_group(matrix.offsets, matrix.sub_offsets)
        return groups.flatten(1)


def signed(bits: int) -> tuple[int, ...]:
    return tuple(range(-(2 ** (bits - 1)), 2 ** (bits - 1)))


@dataclass(frozen=True)
class QuantizedMatrix:
    """A matrix [rows, columns] in a block type. Every tensor has a row for each of its rows."""

    kind: BlockType
    codes: Tensor
    # float16 [rows, blocks].
    scales: Tensor
    offsets: Tensor | None = None
    # int8 [rows, groups].
    sub_scales: Tensor | None = None
    sub_offsets: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        return {name: values for name, values in vars(self).items() if isinstance(values, Tensor)}

    def rows(self, index: Tensor | slice) -> "QuantizedMatrix":
        """Whole rows, picked or reordered."""
        return QuantizedMatrix(self.kind, **{name: values[index] for name, values in self.tensors().items()})

    def scaled(self, factors: Tensor) -> "QuantizedMatrix":
        """With each row multiplied by its factor, as nearly as the scales can hold."""
        floats = {name: own for name, own in self.tensors().items() if name in ("scales", "offsets")}
        changed = {name: self.kind.as_stored(own * factors[:, None]).half() for name, own in floats.items()}
        return QuantizedMatrix(self.kind, **self.tensors() | changed)

    def values(self) -> Tensor:
        return self.kind.dequantize(self)


def stacked(matrices: list[QuantizedMatrix]) -> QuantizedMatrix:
    """All of their rows, on the CPU."""
    parts = [matrix.tensors() for matrix in matrices]
    return QuantizedMatrix(
        matrices[0].kind, **{name: torch.cat([own[name].cpu() for own in parts]) for name in parts[0]}
    )
