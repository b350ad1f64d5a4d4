"""The triangular root of a Hessian's factor, which says how a weight's error is passed on to those yet to be rounded.

Every tensor's first axis runs over some matrices of one shape, such as experts.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headshear.calibration.hessians import cholesky, lower_strips
from headshear.execution.cpu_solvers import lower_root, solve_rows


def nested_order(powers: Tensor, sizes: Iterable[int]) -> Tensor:
    """The columns that matter most go first, where the rest can make up for them.

    Runs of each size stay together, and those of the smallest also keep their inner order, as a lattice's vectors must.
    """
    order = torch.arange(powers.shape[1], device=powers.device).expand_as(powers)
    outer = powers.shape[1]
    for size in sorted(set(sizes), reverse=True):
        runs = order.unflatten(1, (-1, outer // size, size))
        peaks = powers.gather(1, order).view_as(runs).amax(3, keepdim=True)
        order, outer = runs.take_along_dim(peaks.argsort(dim=2, descending=True, stable=True), 2).flatten(1), size
    return order


def diagonal_blocks(upper: Tensor, size: int) -> Tensor:
    """[..., blocks, size, size]"""
    return upper.unflatten(-1, (-1, size)).unflatten(-3, (-1, size)).diagonal(0, -4, -2).movedim(-1, -3)


def block_ldl(upper: Tensor, size: int) -> Tensor:
    """What each error adds to the aims of later runs of `size`, which are each rounded at once."""
    if size == 1:
        return (upper / upper.diagonal(0, -2, -1)[..., None, :]).triu_(1)
    by_run = upper.unflatten(-1, (-1, size)).transpose(-2, -3)
    solved = torch.linalg.solve_triangular(diagonal_blocks(upper, size), by_run, upper=True, left=False)
    found = solved.transpose(-2, -3).flatten(-2).contiguous()
    diagonal_blocks(found, size).zero_()
    return found


@dataclass(frozen=True)
class Root:
    """Errors e, taken in `order` [matrices, width], cost |e @ upper|². One root serves every block type."""

    order: Tensor
    # float32 [matrices, width, width].
    upper: Tensor

    @classmethod
    def of(cls, hessian: Callable[[Tensor, torch.dtype], Tensor], order: Tensor) -> "Root":
        """`hessian(order, dtype)` gives it in an order. Float32 serves unless a pivot loses over three digits."""
        plain = hessian(backwards := order.flip(1), torch.float32)
        root = lower_root(plain)
        if root is None or not (root.diagonal(0, 1, 2).square() > 1e-3 * plain.diagonal(0, 1, 2)).all():
            del plain, root
            root = cholesky(hessian(backwards, torch.float64)).float()
        return cls(order, root.flip(1, 2))

    @classmethod
    def joined(cls, roots: Sequence["Root"]) -> "Root":
        return (
            cls(*map(torch.cat, zip(*((root.order, root.upper) for root in roots), strict=True)))
            if roots[1:]
            else roots[0]
        )

    def to(self, device: torch.device) -> "Root":
        return Root(self.order.to(device), self.upper.to(device))

    def costs(self) -> Tensor:
        """What a unit of error costs in each column, in their own order, once the others have made up for it."""
        # The diagonal of the Hessian's inverse is the squared norms of the columns of the root's, which is triangular.
        squares = []
        for strip in lower_strips(self.upper.shape[1]):
            corner = self.upper[:, : strip.stop, : strip.stop]
            places = torch.arange(corner.shape[1], device=corner.device)
            units = (places[strip, None] == places).to(corner).expand(len(corner), -1, -1)
            squares.append(solve_rows(corner, units).square_().sum(2))
        return (1 / torch.cat(squares, 1)).gather(1, self.order.argsort(1))

    def scaled(self, scales: Tensor) -> "Root":
        """The root for a weight whose columns, or rows, are multiplied by these."""
        return Root(self.order, self.upper / scales[self.order][..., None])
