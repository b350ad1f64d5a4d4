"""The solvers that work in strips, against float64 LAPACK."""

import pytest
import torch
from torch.testing import assert_close

from headshear.execution import cpu_solvers


@pytest.fixture(autouse=True)
def in_narrow_strips(monkeypatch):
    monkeypatch.setattr(cpu_solvers, "has_wide_vectors", lambda: True)
    monkeypatch.setattr(cpu_solvers, "_STRIP", 16)
    monkeypatch.setattr(cpu_solvers, "_LEAST_WIDTH", 16)


def hessians(count, width):
    rows = torch.randn(count, 3 * width, width, generator=torch.Generator().manual_seed(width))
    return rows.mT @ rows / width


@pytest.mark.parametrize(("count", "width"), [(1, 7), (1, 16), (1, 64), (1, 75), (3, 40)])
def test_roots_and_solutions_are_lapacks(count, width):
    matrices, rows = hessians(count, width), hessians(count, width)[:, :5].contiguous()
    root = cpu_solvers.lower_root(matrices)
    assert_close(root.double(), torch.linalg.cholesky(matrices.double()), atol=1e-5, rtol=1e-5)
    solved = cpu_solvers.solve_rows(root.mT, rows)
    assert_close(solved.double(), rows.double() @ root.double().inverse(), atol=1e-5, rtol=1e-5)
    assert torch.equal(matrices, hessians(count, width))
    assert torch.equal(rows, matrices[:, :5])


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("place", [0, 20, 39])
def test_a_matrix_that_is_not_positive_definite_has_no_root(count, place):
    matrices = hessians(count, 40)
    matrices[-1, place, place] = 0
    assert cpu_solvers.lower_root(matrices) is None
