"""An optimiser for a few dozen steps of distillation, with no learning rate to tune."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from headshear.compress.moments import cholesky, damped
from headshear.core.devices import solver_device

_DAMPING = 0.1
# Wider sides keep only their diagonal, which bounds memory and time on large models.
_WIDEST_FULL_SIDE = 2048
_REFRESH_EVERY = 8


def _side_moment(gradient: Tensor) -> Tensor:
    return gradient @ gradient.T if len(gradient) <= _WIDEST_FULL_SIDE else gradient.square().sum(1)


def _inverse(moment: Tensor) -> Tensor:
    """The damped inverse of a moment scaled to a mean diagonal of 1."""
    if moment.ndim == 1:
        return 1 / (moment / moment.mean().clamp_min(1e-30) + _DAMPING)
    scaled = (moment / moment.diagonal().mean().clamp_min(1e-30)).to(solver_device(moment.device))
    return torch.cholesky_inverse(cholesky(damped(scaled, _DAMPING))).to(moment)


def _times(inverse: Tensor, gradient: Tensor) -> Tensor:
    return inverse @ gradient if inverse.ndim == 2 else inverse[:, None] * gradient


class KroneckerPolyak(torch.optim.Optimizer):
    """Gradients of matrices preconditioned on both sides, as in Shampoo with exponent 1, under Polyak's step size.

    The loss is a divergence whose least value is near 0, so each step is sized to remove the share `lr` of it.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    def _direction(self, matrix: Tensor, gradient: Tensor) -> Tensor:
        state = self.state[matrix]
        count = state["count"] = state.get("count", 0) + 1
        state["energy"] = state.get("energy", 0) + gradient.square().mean()
        for side, oriented in (("left", gradient), ("right", gradient.T)):
            state[side] = state.get(side, 0) + _side_moment(oriented)
            if count <= 2 or count % _REFRESH_EVERY == 0 or count == _REFRESH_EVERY // 2:
                state[f"{side}_inverse"] = _inverse(state[side])
        direction = _times(state["right_inverse"], _times(state["left_inverse"], gradient).T).T
        return direction * (count / state["energy"])

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """`closure` returns the loss whose gradients the matrices hold."""
        loss = closure()
        (group,) = self.param_groups
        moves = [(m, self._direction(m, m.grad)) for m in group["params"] if m.grad is not None and m.grad.any()]
        slope = sum(float((matrix.grad * direction).sum()) for matrix, direction in moves)
        if slope > 0:
            for matrix, direction in moves:
                matrix.sub_(direction, alpha=group["lr"] * max(loss, 0.0) / slope)
        return loss
