"""Block types whose weights are vectors of a codebook, and the search for the nearest one.

Space is cut into coarse cells. A table lists the codebook's points that are nearest to each cell's centre, and those
few are compared under the vector's whole block of the Hessian.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from headshear.compress.quantize.block_types import HEADROOM, BlockType, SuperScales

_CELLS_AT_ONCE = 4096
# The scales that are tried for a group are the storable ones next to its ideal, and more than these gain little.
_MOST_TRIES = 4


@dataclass(frozen=True)
class Codebook:
    # Gives whole numbers [points, width]. A type's repr is its cache key, and must hold no address.
    points: Callable[[], Tensor] = field(repr=False)
    # A coordinate falls in one of `count` cells of this step, the first of which starts at `low`.
    low: float
    step: float
    count: int
    shortlist: int
    # The root mean square of the levels under a good scale.
    size: float


@functools.cache
def _table(book: Codebook, device: torch.device) -> tuple[Tensor, Tensor]:
    """int8 [cells, width * shortlist], and what each coordinate's cell counts for in the index [width]."""
    points = book.points().float()
    centres = book.low + book.step * (torch.arange(book.count) + 0.5)
    cells, halves = torch.cartesian_prod(*[centres] * points.shape[1]), points.square().sum(1) / 2
    nearest = [
        torch.addmm(-halves, part, points.T).topk(book.shortlist).indices for part in cells.split(_CELLS_AT_ONCE)
    ]
    places = float(book.count) ** torch.arange(points.shape[1]).flip(0)
    return points.char()[torch.cat(nearest)].mT.flatten(1).to(device), places.to(device)


def _first_least(losses: Tensor) -> Tensor:
    """`argmin` over the second axis, many times faster: the index travels in the last bits of the loss."""
    mask = (1 << (losses.shape[1] - 1).bit_length()) - 1
    index = torch.arange(losses.shape[1], dtype=torch.int32, device=losses.device)[:, None]
    return (losses.view(torch.int32).bitwise_and_(~mask).bitwise_or_(index).amin(1, keepdim=True) & mask).long()


@dataclass(frozen=True, kw_only=True)
class LatticeType(BlockType):
    """Sub-scales are odd. `levels` lists every value that a coordinate takes, with its sign."""

    book: Codebook
    # "free": the codebook holds magnitudes. "even": so does it, but a vector has an even number of minus signs.
    signs: str | None = None
    # Each group's levels are all moved up by this much, or all down.
    shift: int = 0

    def _signs(self, values: Tensor, root: Tensor) -> Tensor:
        signs = torch.copysign(values.new_ones(()), values)
        if self.signs == "even":
            cheapest = _first_least(values.abs().mul_(root.square().sum(2, keepdim=True)))
            signs.scatter_(1, cheapest, signs.gather(1, cheapest) * signs.prod(1, keepdim=True))
        return signs

    def nearest(self, values: Tensor, out: Tensor, root: Tensor) -> None:
        (table, places), book, values = _table(self.book, values.device), self.book, values.transpose(0, 1)
        signs = self._signs(values, root) if self.signs else values.new_ones(()).expand_as(values)
        cells = (values * signs).sub_(book.low).div_(book.step).floor_().clamp_(0, book.count - 1).nan_to_num_()
        parts = (each.split(len(places), 1) for each in (values, signs, cells, root, out.transpose(0, 1)))
        for wanted, sign, cell, own_root, levels in zip(*parts, strict=True):
            listed = table.index_select(0, (places @ cell).flatten().int()).view(len(values), -1, table.shape[1])
            points = values.new_empty(listed.mT.shape).copy_(listed.mT).unflatten(1, (len(places), -1))
            errors = points.mul_(sign[:, :, None]) - wanted[:, :, None]
            losses = (own_root.mT @ errors.flatten(2)).square_().sum(1).view(len(values), book.shortlist, -1)
            best = _first_least(losses)[:, None].expand(-1, len(places), -1, -1)
            levels.copy_(points.gather(2, best)[:, :, 0])

    def _usual(self, groups: Tensor) -> Tensor:
        """The scale for weights of a bell curve, from a power between their mean square and their largest."""
        return groups.square().square().mean(-2, keepdim=True).div(2.7).sqrt().sqrt() / self.book.size

    def _reaching(self, groups: Tensor) -> Tensor:
        """The scale that clips no weight. Feedback makes up for a clipped outlier only on text like the calibration's.

        Types without signs have three levels, and always clip.
        """
        return groups.abs().amax(-2, keepdim=True) * (bool(self.signs) / self.levels[-1])

    def _ideal(self, groups: Tensor, count: int) -> tuple[Tensor, Tensor | None]:
        return self._usual(groups).maximum(self._reaching(groups) / HEADROOM), None

    def super_scales(self, columns: Tensor) -> SuperScales | None:
        found = super().super_scales(columns)
        return found and SuperScales(found.scales, found.scales * self.shift if self.shift else None)

    def candidates(self, groups: Tensor, supers: SuperScales | None, count: int) -> tuple[Tensor, Tensor | None]:
        assert supers is not None
        assert self.sub_scales is not None
        count, top = min(count, _MOST_TRIES), self.sub_scales[1] // 2
        middle, reaching = ((own / supers.scales - 1) / 2 for own in (self._usual(groups), self._reaching(groups)))
        first = (middle - (count - 1) / 2).round_().clamp_(0, top + 1 - count)
        steps = first + torch.arange(count, device=groups.device)[:, None]
        steps[:, -1:].clamp_(min=reaching.round_().clamp_(max=top))
        scales = (2 * steps + 1) * supers.scales
        if not self.shift:
            return scales, None
        return scales.repeat(1, 2, 1), torch.cat([scales, -scales], 1) * self.shift
