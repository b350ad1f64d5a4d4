"""Shrinking a Hessian's factor towards its diagonal, as far as held-out tokens say that its correlations mislead.

Every tensor's first axis runs over some matrices of one shape, such as experts.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from headshear.calibration.hessians import lower_strips, mirror_lower
from headshear.compress.quantize.ldl import Root, nested_order
from headshear.execution.cpu_solvers import add_linears
from headshear.system import RunError

# Multiples of the diagonal. Under the last, feedback is all but off.
SHRINKAGES = (0.04, 0.1, 0.25, 0.6, 1.5, 4.0)
# Held-out tokens are of the calibration's own kind. On other text the best shrinkage is this many times theirs.
_OTHER_TEXT = 2.5
# Where nothing is held out.
_USUAL = 0.15
# The diagonal is itself measured, so each entry also takes this share of their mean.
_OF_THE_MEAN = 0.05
# Evenly spaced columns have the same best shrinkage as all of them.
TRIED_COLUMNS, _PROBES = 1024, 64


def _picked(values: Tensor, order: Tensor) -> Tensor:
    """The columns [matrices, any] of values [matrices, rows, columns]."""
    return values.gather(2, order[:, None].expand(-1, values.shape[1], -1))


def add_products(sums: Tensor, rows: Tensor) -> Tensor:
    """Adds rowsᵀ rows to symmetric `sums`."""
    columns = rows.mT.contiguous()
    for strip in lower_strips(sums.shape[1]):
        add_linears(sums[:, strip.start :, strip], columns[:, strip.start :], columns[:, strip])
    return mirror_lower(sums)


@dataclass(frozen=True)
class Factor:
    # float32 [matrices, width, width].
    fitted: Tensor
    # Rows [matrices, any, width] whose products are added unshrunk, as attention sinks are.
    exact: Tensor
    # Rows whose products add up to the like of `fitted`, on other tokens. There may be none.
    held: Tensor

    def _diagonal(self) -> Tensor:
        own = self.fitted.diagonal(0, 1, 2)
        return own + _OF_THE_MEAN * own.mean(1, keepdim=True).clamp_min(1e-30)

    def _root(self, shrinkage: Tensor, order: Tensor) -> Root:
        def hessian(order: Tensor, dtype: torch.dtype) -> Tensor:
            matrices = torch.arange(len(order), device=order.device)[:, None]
            found = _picked(self.fitted[matrices, order], order).to(dtype)
            found.diagonal(0, 1, 2).addcmul_(shrinkage.to(dtype)[:, None], self._diagonal().gather(1, order).to(dtype))
            exact = _picked(self.exact, order).to(dtype)
            # Back to its trace, so that errors still estimate the divergence.
            return found.div_(1 + shrinkage[:, None, None]).baddbmm_(exact.mT, exact)

        try:
            return Root.of(hessian, order)
        except RunError:
            # Rounded to 16 bits, the sums of nearly dependent rows can be indefinite by more than a weak shrinkage.
            if shrinkage.min() >= SHRINKAGES[-1]:
                raise
        return self._root(4 * shrinkage, order)

    def shrinkage(self) -> Tensor:
        """[matrices]. Random rounding errors are fed back under each candidate, and scored on the held-out rows."""
        if not self.held.shape[1]:
            return self.fitted.new_full((len(self.fitted),), _USUAL)
        few = slice(None, None, -(-self.fitted.shape[1] // TRIED_COLUMNS))
        part = Factor(self.fitted[:, few, few].contiguous(), self.exact[:, :0, few], self.held[..., few])
        order = nested_order(part._diagonal(), [1])
        held, candidates = _picked(part.held, order), self.fitted.new_tensor(SHRINKAGES)
        probes = torch.randn(_PROBES, order.shape[1], generator=torch.Generator().manual_seed(0)).to(held)
        losses = []
        # From the strongest down, which then wins a tie.
        for shrinkage in (candidates := candidates.flip(0)):
            upper = part._root(shrinkage.expand(len(order)), order).upper
            aims = probes * upper.diagonal(0, 1, 2)[:, None]
            losses.append(
                (torch.linalg.solve_triangular(upper, aims, upper=True, left=False) @ held.mT).square().sum((1, 2))
            )
        return _OTHER_TEXT * candidates[torch.stack(losses).argmin(0)]

    def root(self, runs: Iterable[int], held_share: Tensor | None = None) -> Root:
        """`runs` are as for `nested_order`. Given their share of all tokens, the held-out rows count too in the end."""
        whole, shrinkage = self, self.shrinkage()
        if held_share is not None:
            share = held_share[:, None, None]
            whole = Factor(add_products(self.fitted * (1 - share), self.held * share.sqrt()), self.exact, self.held)
        return whole._root(shrinkage, nested_order(whole._diagonal() + self.exact.square().sum(1), runs))
