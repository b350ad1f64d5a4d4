"""The Hessian of the loss in a matrix's weights, as two Kronecker factors: of its inputs and its output gradients."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from headshear.execution.cpu_kernels import add_linear
from headshear.system import RunError
from headshear.system.processes import gathered, summed

# A strip of products is a multiple of this high. At an odd height, a CPU's kernels are a third slower.
_STRIP_UNIT, _LEAST_STRIP = 64, 192
_STRIPS = 8
_MOST_OVER_THE_MEAN = 20
FOLDED_SHARE = (1 + 1 / _STRIPS) / 2


def gram_dtype(computed_in: torch.dtype, is_shrunk: bool = True) -> torch.dtype:
    """The precision of one batch's products.

    Shrinking a Hessian towards its own diagonal changes it far more than bfloat16 rounds it. Float16 would overflow.
    """
    return computed_in if is_shrunk and computed_in == torch.bfloat16 else torch.float32


def lower_strips(width: int) -> list[slice]:
    """Rows of a symmetric matrix. Computing each only as far as the diagonal takes little over half the work."""
    step = max(_LEAST_STRIP, width // 12 // _STRIP_UNIT * _STRIP_UNIT)
    return [slice(start, start + step) for start in range(0, width, step)]


def mirror_lower(sums: Tensor) -> Tensor:
    """Makes matrices [..., width, width] symmetric in place."""
    for strip in lower_strips(sums.shape[-1]):
        corner = sums[..., strip, strip]
        corner.copy_(corner.tril() + corner.tril(-1).mT)
        sums[..., : strip.start, strip] = sums[..., strip, : strip.start].mT
    return sums


class Gram:
    """A running sum in float32 of xᵀx over rows x. Only the lower blocks are computed, each batch's in `dtype`."""

    def __init__(self, width: int, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.lower, self.dtype = torch.zeros(width, width, device=device), dtype

    def add(self, rows: Tensor) -> None:
        columns = rows.to(self.dtype).T.contiguous()
        for strip in lower_strips(len(columns)):
            add_linear(self.lower[strip, : strip.stop], columns[strip], columns[: strip.stop])

    def total(self) -> Tensor:
        """The sum over every process's rows."""
        return mirror_lower(summed(self.lower))


def folded(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each symmetric Hessian as NAME/0, NAME/1 and so on: strips of its lower half, to save room."""
    found: dict[str, Tensor] = {}
    for name, values in tensors.items():
        if name in ("inputs", "gradients") and values.ndim == 2:
            edges = pairwise(len(values) * strip // _STRIPS for strip in range(_STRIPS + 1))
            found |= {f"{name}/{strip}": values[start:end, :end].clone() for strip, (start, end) in enumerate(edges)}
        else:
            found[name] = values
    return found


class Hessians(dict[str, Tensor]):
    """Tensors by SITE.NAME. One that is `folded` is put together whenever it is looked up."""

    def __missing__(self, name: str) -> Tensor:
        if f"{name}/0" not in self:
            raise KeyError(name)
        strips = [self[f"{name}/{strip}"] for strip in range(_STRIPS)]
        whole = strips[-1].new_empty(strips[-1].shape[1], strips[-1].shape[1])
        for strip in strips:
            start, end = strip.shape[1] - len(strip), strip.shape[1]
            whole[:end, start:end], whole[start:end, :end] = strip.T, strip
        return whole

    def has(self, name: str) -> bool:
        return name in self or f"{name}/0" in self


def token_weights(inputs: Tensor, gradient_norms: Tensor, typical: Tensor, is_first: Tensor) -> tuple[Tensor, Tensor]:
    """How much each token counts in the Hessian of the inputs, and what its gradient is scaled by in that of outputs.

    A token costs |g|²|x|², and the two are far from independent: before a norm, a large output has a small gradient.
    The output factor counts that in full. The input factor counts its root, or too few tokens would count at all.
    `inputs` are norms too, and `typical` is their mean.
    """
    sizes = torch.where(is_first, inputs.minimum(typical), inputs).maximum(typical / 10).clamp_min(1e-10)
    # Behind a matrix of zeros there is no gradient at all.
    return gradient_norms.clamp_min(1e-20) / sizes, sizes


def capping(sizes: Tensor) -> Tensor:
    """Factors [sequences, tokens] for gradients of these sizes, which hold each to a multiple of its sequence's mean.

    A token on the brink of becoming a sink has a gradient a thousand times the others', though what it can lose is
    bounded. Alone it would overprice the layers before it a hundredfold. A first token's counts, as all attend to it.
    """
    factors = (_MOST_OVER_THE_MEAN * sizes[:, 1:].mean(1, keepdim=True) / sizes).nan_to_num_(1).clamp_(max=1)
    factors[:, 0] = 1
    return factors


def capped(gradient: Tensor) -> Tensor:
    """gradient: [sequences, tokens, ...]."""
    factors = capping(gradient.flatten(2).float().norm(dim=2))
    return (gradient.flatten(2) * factors[..., None]).to(gradient.dtype).view_as(gradient)


def output_factor(sums: Tensor, inputs: Tensor) -> Tensor:
    """From the mean of |x|² g gᵀ, or its diagonal. The two factors' traces then multiply to the mean of |g|²|x|²."""
    return sums / inputs.trace().clamp_min(1e-30)


class InputHessian:
    """The weighted Hessian of a projection's inputs.

    A sequence's first token is an attention sink with huge activations. Summed with the rest it would drown them
    in rounding and inflate the damping, so its rows are kept apart.
    """

    def __init__(self, width: int, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.gram = Gram(width, device, dtype)
        self.sinks: list[Tensor] = []
        self.weights: list[Tensor] = []

    def add(self, inputs: Tensor, weights: Tensor) -> None:
        """inputs: [sequences, tokens, width]; weights: [sequences, tokens]."""
        self.gram.add(inputs[:, 1:].to(torch.float32, copy=True).mul_(weights[:, 1:, None].sqrt()).flatten(0, 1))
        self.sinks.append(inputs[:, 0].to("cpu", torch.float32, copy=True))
        self.weights.append(weights.cpu())

    def mean_weight(self) -> Tensor:
        return torch.cat(gathered(self.weights))[:, 1:].mean().clamp_min(1e-30)

    def tensors(self) -> dict[str, Tensor]:
        """Call it once: the sums are scaled in place."""
        scale = self.mean_weight()
        weights = torch.cat(gathered(self.weights)) / scale
        # A sink's gradient is small only while the sink is intact, so it never counts for less than a mean token.
        weights[:, 0].clamp_(min=1)
        return {
            "inputs": self.gram.total().cpu().div_(scale * weights.numel()),
            "sinks": torch.cat(gathered(self.sinks)) * (weights[:, :1] / weights.numel()).sqrt(),
            "weights": weights,
        }


def damped(hessian: Tensor, share: float, own_share: float = 0.0) -> Tensor:
    """`hessian` in float64, plus shares of its mean and its own diagonal. Positive definite even if it is zero."""
    hessian = hessian.to(torch.float64, copy=True)
    diagonal = hessian.diagonal()
    diagonal += share * diagonal.mean().clamp_min(1e-30) + own_share * diagonal
    return hessian


def cholesky(hessian: Tensor) -> Tensor:
    root, failure = torch.linalg.cholesky_ex(hessian)
    if failure.any():
        raise RunError("A calibration Hessian is not positive definite. Use more varied text, or dtype float32.")
    return root


@dataclass(frozen=True)
class Hessian:
    """A change D to a weight [out, in] costs tr(outputs · D · inputs · Dᵀ). Both are float64, positive definite.

    Where `outputs` is a vector, it is that matrix's diagonal.
    """

    inputs: Tensor
    outputs: Tensor

    def weigh_outputs(self, weight: Tensor) -> Tensor:
        return self.outputs.sqrt()[:, None] * weight if self.outputs.ndim == 1 else cholesky(self.outputs).T @ weight

    def error(self, change: Tensor) -> float:
        weighed = change * self.outputs[:, None].float() if self.outputs.ndim == 1 else self.outputs.float() @ change
        return float((change @ self.inputs.float()).mul_(weighed).sum(dtype=torch.float32))
