"""Rounding with feedback, against a plain loop over single weights, closed forms and gguf's own quantiser."""

import itertools

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from headshear.calibration.hessians import Hessian
from headshear.compress.quantize.awq import folded_into_norm
from headshear.compress.quantize.ldl import Root, block_ldl, nested_order
from headshear.compress.quantize.rounding import residuals, round_matrices
from headshear.system.sizes import parse_size, size_text

from support import BLOCK_TYPES

every_type = pytest.mark.parametrize("kind", BLOCK_TYPES.values(), ids=BLOCK_TYPES)
SCALAR_TYPES = {name: kind for name, kind in BLOCK_TYPES.items() if kind.vector == 1}
LATTICES = {name: kind for name, kind in BLOCK_TYPES.items() if kind.vector > 1}
every_scalar_type = pytest.mark.parametrize("kind", SCALAR_TYPES.values(), ids=SCALAR_TYPES)
every_lattice = pytest.mark.parametrize("kind", LATTICES.values(), ids=LATTICES)
seeds = st.integers(0, 2**16)


def problem(rows, columns, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def moment(width):
        mixing = torch.randn(width, width, generator=generator).double() * torch.linspace(1, 0, width) ** 4
        return mixing @ mixing.T / width + 0.003 * torch.eye(width)

    return 0.1 * torch.randn(rows, columns, generator=generator), Hessian(moment(columns), moment(rows))


def root_of(factor, *runs):
    order = nested_order(factor.diagonal()[None], runs or [1])
    return Root.of(lambda order, dtype: factor[order[0]][:, order[0]][None].to(dtype), order)


def rounded(weight, hessian, kind, by_row=True, tries=8):
    rows = root_of(hessian.outputs) if by_row else None
    return round_matrices(weight[None], kind, root_of(hessian.inputs, kind.group, kind.vector), rows, tries)


@pytest.mark.parametrize("sink", [0, 1, 1e2, 1e4])
def test_a_sink_does_not_drown_the_rest_of_a_hessian(sink):
    factor = problem(1, 64)[1].inputs
    factor[:3, :3] += sink**2
    root = root_of(factor)
    assert_close(root.costs()[0].double(), 1 / factor.inverse().diagonal(), atol=0, rtol=1e-3)


@given(seeds, st.sampled_from([1, 4, 8]))
def test_the_block_ldl_form_states_the_hessian_and_keeps_groups_whole(seed, vector):
    errors, hessian = problem(3, 64, seed)
    root = root_of(hessian.inputs, 16, vector)
    ordered, upper = errors[:, root.order[0]], root.upper[0]
    own = upper * torch.block_diag(*[torch.ones(vector, vector)] * (64 // vector))
    stated = ((ordered + ordered @ block_ldl(upper, vector)) @ own).square().sum(1)
    assert_close(stated, ((errors.double() @ hessian.inputs) * errors).sum(1).float(), atol=0, rtol=1e-3)
    assert all(len({*(run // 16).tolist()}) == 1 for run in root.order.view(-1, 16))
    assert torch.equal(root.order[0] % vector, torch.arange(64) % vector)


@every_scalar_type
def test_each_weight_takes_the_level_nearest_to_its_best_value_given_those_before_it(kind):
    """That value minimises the hessian over all that has yet to be rounded, which `solve` finds directly."""
    weight, hessian = problem(4, 256)
    result = rounded(weight, hessian, kind)
    changes = (result.values() - weight).double()
    columns, rows = root_of(hessian.inputs, kind.group, 1).order[0], root_of(hessian.outputs).order[0]
    grids = torch.stack(
        [
            type(result)(**vars(result) | {"codes": torch.full_like(result.codes, code)}).values()
            for code in range(len(kind.levels))
        ]
    )

    def best_change(moment, order, place, done):
        past, rest = order[:place], order[place:]
        return -torch.linalg.solve(moment[rest][:, rest], moment[rest][:, past] @ done[past])[0]

    for (above, row), place in itertools.product(enumerate(rows), (0, 1, 17, 100, 255)):
        moved, column = best_change(hessian.outputs, rows, above, changes), columns[place]
        wanted = weight[row, column] + moved[column] + best_change(hessian.inputs, columns, place, changes[row] - moved)
        distances = (grids[:, row, column] - wanted).abs()
        assert distances[int(result.codes[row, column])] <= distances.min() + 1e-5


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q5_1", "Q8_0"])
def test_each_kind_of_feedback_and_more_tries_lower_the_error_below_ggufs(name):
    weight, hessian = problem(256, 256)
    kind, plain = BLOCK_TYPES[name], gguf.GGMLQuantizationType[name]
    theirs = torch.from_numpy(gguf.quants.dequantize(gguf.quants.quantize(weight.numpy(), plain), plain))
    ours = [rounded(weight, hessian, kind, *how).values() for how in ((False, 1), (False, 16), (True, 16))]
    errors = [hessian.error(values - weight) for values in (theirs, *ours)]
    assert all(later < 0.9 * earlier for earlier, later in itertools.pairwise(errors))


@every_type
def test_without_correlations_the_error_is_near_what_the_bits_allow(kind):
    weight = problem(16, 512)[0]
    result = rounded(weight, Hessian(torch.eye(512).double(), torch.eye(16).double()), kind, tries=16)
    error = (result.values() - weight).square().mean()
    steps = (
        2 * weight.view(-1, kind.group).abs().amax(1) / (len(kind.levels) - 1 if kind.vector == 1 else 2**kind.bits - 1)
    )
    # Above the rate-distortion bound of Gaussian weights, and below an even grid that spans each group.
    assert weight.var() * 4**-kind.bits < error < steps.square().mean() / 12


@every_type
@pytest.mark.parametrize("size", [0.0, 1e-12, 1e4])
def test_extreme_and_constant_weights_give_finite_values_that_the_type_can_store(kind, size):
    weight, hessian = problem(4, 256)
    weight[0], weight[1, :64] = 0.1, 0
    result = rounded(weight * size, hessian, kind)
    assert result.values().isfinite().all()
    assert (result.values() - weight * size).abs().max() <= (0.5 if kind.bits > 2.6 else 1) * size + 1e-3
    assert int(result.codes.max()) < len(kind.levels)
    for multipliers in (result.sub_scales, result.sub_offsets if kind.vector == 1 else None):
        assert multipliers is None or kind.sub_scales[0] <= multipliers.min() <= multipliers.max() <= kind.sub_scales[1]
    assert not kind.plain_scales or (
        torch.equal(result.scales.bfloat16().half(), result.scales) and result.scales.min() > 0
    )


@given(seeds, st.sampled_from([0.0, 1.0]), st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
def test_a_norm_and_its_columns_change_by_exactly_the_same_scale(seed, offset, dtype):
    generator = torch.Generator().manual_seed(seed)
    norm, wanted = torch.randn(32, generator=generator).to(dtype), torch.randn(32, generator=generator).double().exp()
    norm[:2] = torch.tensor([0.0, -1.0])
    new, scales = folded_into_norm(norm, offset, wanted)
    assert_close((new.double() + offset) * scales, norm.double() + offset)
    assert (scales / wanted).log().abs().median() < 0.01


@given(st.integers(1, 10**14))
def test_a_size_as_it_is_shown_is_enough(size):
    assert size <= parse_size(size_text(size)) <= size * 1.001


@pytest.mark.parametrize(
    ("text", "size"), [("92MB", 92e6), (" 91.7 mb", 91.7e6), ("88MiB", 88 * 2**20), ("1.5GB", 1.5e9)]
)
def test_sizes_are_read_in_their_units(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["92", 92, "92X", "4,5GB", "-1MB", "1e9B", "", "MB"])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(ValueError, match="92MB"):
        parse_size(text)


@every_lattice
def test_the_shortlist_finds_a_vector_nearly_as_near_as_brute_force_does(kind):
    generator, points = torch.Generator().manual_seed(0), kind.book.points().float()
    width = points.shape[1]
    values = kind.book.size * torch.randn(kind.vector, 1, 64, generator=generator)
    kind.nearest(values, found := torch.empty_like(values), torch.eye(kind.vector)[None])
    flips = torch.cartesian_prod(*[torch.tensor([1.0, -1.0])] * width) if kind.signs else torch.ones(1, width)
    every, wanted = (flips[:, None] * points).flatten(0, 1), values[:, 0].T.reshape(-1, width)
    distances, is_even = torch.cdist(wanted, every).square(), every.sign().prod(1) > 0
    best = distances.amin(1).sum()
    if kind.signs == "even":
        even, odd = (distances[:, side].amin(1).view(64, -1) for side in (is_even, ~is_even))
        best = (even.sum(1) if width == 8 else torch.minimum(even.sum(1), odd.sum(1))).sum()
    assert 0.999 * best <= (found - values).square().sum() < 1.08 * best


@every_lattice
def test_feedback_by_vector_lowers_the_error_and_packs_as_gguf_reads_it(kind):
    weight, hessian = problem(32, 256)
    hessian.inputs.diagonal().add_(0.02)
    alone = Hessian(hessian.inputs.diagonal().diag(), hessian.outputs)
    ours, plain = (rounded(weight, own, kind, by_row=False) for own in (hessian, alone))
    assert hessian.error(ours.values() - weight) < 0.85 * hessian.error(plain.values() - weight)
    theirs = gguf.quants.dequantize(kind.pack(ours), gguf.GGMLQuantizationType[kind.name])
    assert torch.equal(torch.from_numpy(theirs), ours.values())


@pytest.mark.parametrize("name", [name for name, kind in BLOCK_TYPES.items() if kind.bits > 2])
def test_an_outlier_that_matters_is_not_clipped(name):
    """Feedback would make up for it with other weights, which then ruin tokens that calibration did not see."""
    weight, powers = problem(64, 256)[0], torch.ones(256).double()
    weight[:, 5], powers[5] = 1.5 * weight[:, 5].sign(), 100
    hessian = Hessian(powers.diag(), torch.eye(64).double())
    found = rounded(weight, hessian, BLOCK_TYPES[name], by_row=False, tries=16).values()
    assert (found[:, 5] / weight[:, 5]).mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["Q4_K", "IQ2_S", "IQ4_NL"])
def test_matrices_that_are_rounded_together_come_out_as_each_does_alone(name):
    kind, problems = BLOCK_TYPES[name], [problem(16, 256, seed) for seed in range(3)]
    columns = Root.joined([root_of(hessian.inputs, kind.group, kind.vector) for _, hessian in problems])
    rows = Root.joined([root_of(hessian.outputs) for _, hessian in problems])
    together = round_matrices(torch.stack([weight for weight, _ in problems]), kind, columns, rows, 8).values()
    for own, (weight, hessian) in zip(together.split(16), problems, strict=True):
        # A near tie may fall the other way, and then the rest differs too.
        assert hessian.error(own - weight) == pytest.approx(
            hessian.error(rounded(weight, hessian, kind).values() - weight), rel=0.05
        )


@every_type
def test_rounding_without_waiting_estimates_the_real_error(kind):
    weight, hessian = problem(32, 256)
    hessian.inputs.diagonal().add_(0.03)
    root, even = root_of(hessian.inputs, kind.group, kind.vector), Hessian(hessian.inputs, torch.ones(32))
    real = even.error(rounded(weight, hessian, kind, by_row=False).values() - weight)
    assert 0.7 < residuals(weight[None], kind, root, 8).square().sum() / real < 1.15
