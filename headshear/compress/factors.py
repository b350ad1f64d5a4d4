"""The best low-rank approximation of a weight under a metric, and its most compact form."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headshear.compress.moments import Metric, cholesky
from headshear.core.weights import Factors

# Channel swaps stop once no mixing weight exceeds this, in units of the channels' own sizes.
_LARGEST_MIX = 1.05


def factored_size(rank: int, shape: tuple[int, int]) -> int:
    """Parameters of a rank-`rank` weight whose down-projection passes `rank` channels through."""
    return rank * (sum(shape) - rank)


@dataclass(frozen=True)
class Spectrum:
    """`up[:, :r] @ down[:r]` is the best rank-r weight, and costs `errors[r]`."""

    errors: Tensor
    up: Tensor
    down: Tensor
    # The root mean square of each input channel.
    scales: Tensor

    def factors(self, rank: int) -> Factors:
        down = self.down[:rank].double()
        kept, mixed = _stable_channels(down * self.scales)
        mix = torch.linalg.solve(down[:, kept], down[:, mixed])
        return Factors(self.up[:, :rank].double() @ down[:, kept], mix, kept, mixed)


def decompose(weight: Tensor, metric: Metric) -> Spectrum:
    """The SVD of outputs^½ · weight · inputs^½, mapped back to the weight's own coordinates."""
    weight, root = weight.double(), cholesky(metric.inputs)
    whitened = weight @ root
    weighed = metric.weigh_outputs(whitened)
    # In float64 the Gram matrix loses nothing that matters, and its eigenvectors cost a fraction of an SVD.
    powers, directions = torch.linalg.eigh(weighed.T @ weighed)
    count = min(weight.shape)
    powers, directions = powers[-count:].clamp_min(0), directions[:, -count:].flip(1)
    errors = torch.cat([powers.cumsum(0).flip(0), powers.new_zeros(1)])
    down = torch.linalg.solve_triangular(root.T, directions, upper=True).T
    scales = metric.inputs.diagonal().sqrt()
    return Spectrum(errors.cpu(), (whitened @ directions).float().cpu(), down.float().cpu(), scales.cpu())


def _stable_channels(down: Tensor) -> tuple[Tensor, Tensor]:
    """(kept, mixed) columns of `down` [rank, in], such that the kept ones express the rest with small weights.

    Small weights are what lets the factors be rounded to 16 bits, or quantised, as safely as a dense matrix.
    """
    rank, width = down.shape
    order = list(range(width))
    for row, pivot in enumerate(torch.linalg.lu_factor(down.T).pivots.tolist()):
        order[row], order[pivot - 1] = order[pivot - 1], order[row]
    kept = order[:rank]
    mix = torch.linalg.solve(down[:, kept], down).float().contiguous()
    # Each swap enlarges the kept columns' determinant (the maxvol algorithm), so the loop ends.
    while mix.abs().max() > _LARGEST_MIX:
        row, column = divmod(int(mix.abs().argmax()), width)
        step = mix[:, column].clone()
        step[row] -= 1
        mix.addr_(step, mix[row] / mix[row, column], alpha=-1)
        kept[row] = column
    return torch.tensor(sorted(kept)), torch.tensor(sorted(set(range(width)) - set(kept)))
