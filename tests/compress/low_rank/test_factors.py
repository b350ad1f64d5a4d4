"""The mathematics of factoring, narrowing and allocation, against closed forms and brute force."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from headshear.calibration.hessians import Gram, Hessian, InputHessian, damped, gram_dtype
from headshear.compress.allocation import Option
from headshear.compress.low_rank.factors import decompose
from headshear.compress.planning.providers import Part
from headshear.compress.planning.spot_checks import corrected
from headshear.compress.pruning.compensation import RidgeFit
from headshear.compress.pruning.neurons import rank_neurons, refit
from headshear.models.changes.settings import factored_size

seeds, sides = st.integers(0, 2**16), st.integers(3, 12)


def problem(seed, rows, columns):
    torch.manual_seed(seed)
    inputs = torch.randn(40, columns, dtype=torch.float64) * torch.rand(columns).mul(4).exp()
    gradients = torch.randn(40, rows, dtype=torch.float64)
    return torch.randn(rows, columns, dtype=torch.float64), Hessian(inputs.T @ inputs, gradients.T @ gradients)


def cost(change, hessian):
    return torch.trace(hessian.outputs @ change @ hessian.inputs @ change.T).item()


def multiplied_out(factors):
    down = torch.zeros(len(factors.kept), len(factors.kept) + len(factors.mixed), dtype=torch.float64)
    down[:, factors.kept], down[:, factors.mixed] = torch.eye(len(down), dtype=torch.float64), factors.mix
    return factors.up @ down


@given(seeds, sides, sides)
def test_truncation_costs_the_discarded_spectrum_and_no_more_than_plain_svd(seed, rows, columns):
    weight, hessian = problem(seed, rows, columns)
    spectrum, (left, values, right) = decompose(weight, hessian), torch.linalg.svd(weight, full_matrices=False)
    for rank in range(1, min(rows, columns)):
        factors = spectrum.factors(rank)
        error = cost(weight - multiplied_out(factors), hessian)
        assert error == pytest.approx(spectrum.errors[rank].item(), rel=1e-3)
        assert error <= cost(weight - left[:, :rank] * values[:rank] @ right[:rank], hessian) * (1 + 1e-6)
        assert factors.up.numel() + factors.mix.numel() == factored_size(rank, (rows, columns)) < rows * columns


@given(seeds)
def test_mixing_weights_are_small_in_units_of_their_channels(seed):
    spectrum = decompose(*problem(seed, 30, 24))
    factors = spectrum.factors(10)
    assert (factors.mix * spectrum.scales[factors.mixed] / spectrum.scales[factors.kept, None]).abs().max() <= 1.051


@given(seeds)
def test_restoring_power_moves_each_output_towards_its_original_power(seed):
    weight, hessian = problem(seed, 10, 8)
    spectrum = decompose(weight, hessian)
    plain, restored, original = (
        (matrix @ hessian.inputs * matrix).sum(1)
        for matrix in (multiplied_out(spectrum.factors(3)), multiplied_out(spectrum.factors(3, True)), weight)
    )
    assert (plain < restored).all()
    assert (restored < original).all()


def dropping_cost(weight, hessian, kept):
    narrowed = torch.zeros_like(weight)
    narrowed[:, kept] = refit(weight, hessian.inputs, torch.tensor(kept))
    return cost(weight - narrowed, hessian)


@given(seeds, sides, st.integers(1, 3))
def test_neuron_errors_are_those_of_the_refitted_matrix(seed, neurons, block):
    weight, hessian = problem(seed, 5, neurons)
    ranking = rank_neurons(weight, hessian, block)
    for width in range(1, neurons):
        expected = dropping_cost(weight, hessian, ranking.kept(width).tolist())
        assert ranking.errors[neurons - width].item() == pytest.approx(expected, rel=1e-6)


@given(seeds)
def test_each_dropped_neuron_is_the_cheapest_left(seed):
    weight, hessian = problem(seed, 5, 7)
    alive = list(range(7))
    for neuron in rank_neurons(weight, hessian, block=1).order.tolist()[:-1]:
        assert neuron == min(alive, key=lambda j: dropping_cost(weight, hessian, [i for i in alive if i != j]))
        alive.remove(neuron)


@pytest.mark.parametrize("width", [5, 500])
@pytest.mark.parametrize("has_wide_vectors", [False, True])
def test_gram_blocks_add_up_to_the_whole_product(width, has_wide_vectors, monkeypatch):
    monkeypatch.setattr("headshear.execution.cpu_kernels.has_wide_vectors", lambda: has_wide_vectors)
    rows, gram = torch.randn(300, width, generator=torch.Generator().manual_seed(0)), Gram(width, "cpu")
    for part in rows.split(170):
        gram.add(part)
    assert_close(gram.total(), rows.T @ rows, atol=1e-3, rtol=1e-4)


def test_neurons_multiplied_in_bfloat16_give_the_same_metric_once_damped():
    torch.manual_seed(0)
    rows = torch.randn(64, 8) @ torch.randn(8, 400) * torch.logspace(-2, 3, 400)
    gram = Gram(400, "cpu", gram_dtype(torch.bfloat16))
    gram.add(rows)
    exact, rounded = (damped(hessian, 0.05, 0.05) for hessian in (rows.T @ rows, gram.total()))
    ratios = torch.linalg.eigvals(torch.linalg.solve(exact, rounded)).real
    assert 0.7 < ratios.min() < ratios.max() < 1.3
    assert gram_dtype(torch.float16) == torch.float32


def test_a_huge_first_token_reaches_the_moment_but_not_the_damping():
    inputs, hessian = torch.randn(3, 9, 4, generator=torch.Generator().manual_seed(0)), InputHessian(4, "cpu")
    inputs[:, 0] *= 1e4
    hessian.add(inputs, torch.ones(3, 9))
    kept, rows = hessian.tensors(), inputs.flatten(0, 1)
    assert_close(kept["inputs"] + kept["sinks"].T @ kept["sinks"], rows.T @ rows / 27)
    assert damped(kept["inputs"], 0.1).max() < 10


def test_drift_correction_recovers_a_planted_linear_error():
    torch.manual_seed(0)
    neurons, planted = torch.randn(4, 500, 6), torch.randn(3, 6)
    fit = RidgeFit(3, 6, neurons.device)
    for batch in neurons.split(2):
        fit.add(batch, batch @ planted.T, torch.rand(2, 500))
    found = fit.solve()
    # The ridge shrinks it, but must not turn it.
    assert torch.cosine_similarity(found.flatten(), planted.flatten(), 0) > 0.999
    assert 0.5 < found.norm() / planted.norm() < 1


def test_drift_correction_adds_little_of_an_error_that_it_cannot_predict():
    """Plain least squares would add neurons / tokens of the error's power to unseen text, and in every layer."""
    torch.manual_seed(0)
    neurons, unseen = torch.randn(2, 4, 128, 64)
    fit = RidgeFit(32, 64, neurons.device)
    fit.add(neurons, torch.randn(4, 128, 32), torch.ones(4, 128))
    assert (unseen @ fit.solve().T).square().mean() < 0.1 * 64 / 512


@pytest.mark.parametrize("usual_ratio", [0.3, 1.0, 4.0])
def test_spot_checks_move_the_budget_among_queries_and_keys_alone(usual_ratio):
    """Text on which every cut costs more, or less, says nothing against the parts that were not checked."""
    parts = [Part(None, name, [Option(8, 0, 0.02)], None) for name in ("qk", "mlp", "qk", "v", "o", "qk")]
    checks = torch.tensor([[0.01, 0.01 * usual_ratio * excess] for excess in (1, 5, 0.5)], dtype=torch.float64)
    errors = [part.options[0].error for part in corrected(parts, checks)]
    assert errors == pytest.approx([0.02, 0.02, 0.1, 0.02, 0.02, 0.01])
