"""Triangular factors and solves, arranged so that a wide matrix's work goes through `fast_linear`.

On an AMD CPU with AVX-512 that takes half of LAPACK's time. Every tensor's first axis runs over some matrices.
"""

import torch
from torch import Tensor

from headshear.execution.cpu_kernels import add_linear, has_wide_vectors

_STRIP, _LEAST_WIDTH = 512, 2048


def _gains(matrices: Tensor) -> bool:
    return matrices.is_cpu and len(matrices) == 1 and matrices.shape[2] >= _LEAST_WIDTH and has_wide_vectors()


def add_linears(totals: Tensor, inputs: Tensor, weights: Tensor) -> None:
    if _gains(inputs):
        add_linear(totals[0], inputs[0].contiguous(), weights[0].contiguous())
    else:
        totals.baddbmm_(inputs, weights.mT)


def lower_root(matrices: Tensor) -> Tensor | None:
    """Cholesky's factors, unless a matrix is not positive definite."""
    if not _gains(matrices):
        root, failure = torch.linalg.cholesky_ex(matrices)
        return None if failure.any() else root
    root = matrices.tril()
    for start in range(0, root.shape[2], _STRIP):
        strip = slice(start, end := start + _STRIP)
        add_linears(root[:, start:, strip], root[:, start:, :start], -root[:, strip, :start])
        corner, failure = torch.linalg.cholesky_ex(root[:, strip, strip])
        if failure.any():
            return None
        root[:, strip, strip] = corner
        root[:, end:, strip] = torch.linalg.solve_triangular(corner.mT, root[:, end:, strip], upper=True, left=False)
    return root


def solve_rows(upper: Tensor, rows: Tensor) -> Tensor:
    """The x for which x @ upperᵀ = rows."""
    if not _gains(upper):
        return torch.linalg.solve_triangular(upper.mT, rows, upper=False, left=False)
    found = rows.clone()
    for start in range(0, upper.shape[2], _STRIP)[::-1]:
        strip = slice(start, end := start + _STRIP)
        add_linears(found[..., strip], found[..., end:], -upper[:, strip, end:])
        corner = upper[:, strip, strip].mT
        found[..., strip] = torch.linalg.solve_triangular(corner, found[..., strip], upper=False, left=False)
    return found
