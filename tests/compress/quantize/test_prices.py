"""Prices and shrinkage against held-out tokens, on data whose true Hessian is known."""

import pytest
import torch
from torch.testing import assert_close

from headshear.calibration.collecting import measure_hessians
from headshear.calibration.passes import CalibrationPass
from headshear.calibration.sequences import Sequences, held_mask
from headshear.compress.quantize.batches import Batch
from headshear.compress.quantize.container import Container
from headshear.compress.quantize.hessians import Measured
from headshear.compress.quantize.quantizer import Quantizer
from headshear.compress.quantize.shrinkage import SHRINKAGES, Factor, add_products
from headshear.compress.quantize.storage import Storage
from headshear.system import Compute

from support import BLOCK_TYPES, tiny_model, tokens

TEXT, EVERY_ROW = tokens(16, 64), slice(None)


def seen_by(model, module):
    """Every token's input and gradient [sequences, tokens, ...]."""
    [(_, batches)] = CalibrationPass(model, [(1, module)], TEXT, Compute(), gradients=True).stages()
    return (torch.cat(parts) for parts in zip(*((x[module], g[module]) for x, g in batches), strict=True))


@pytest.fixture(scope="module")
def dependent():
    """A norm follows this matrix, so a token's gradient falls as its input grows."""
    model = tiny_model("olmo2", intermediate_size=128)
    mlp = model.model.layers[1].mlp
    mlp.gate_proj.weight.data *= 6
    mlp.down_proj.register_forward_pre_hook(lambda _, args: args[0] * args[0].detach().square().mean(-1, keepdim=True))
    return model, mlp.down_proj


def test_the_factors_traces_count_the_dependence_of_gradient_on_input(dependent):
    model, module = dependent
    inputs, gradients = (each[:, 1:].square().sum(-1) for each in seen_by(model, module))
    found = dict(measure_hessians(model, ["1.mlp"], TEXT, Compute(), True))["1.mlp"]
    stated, true = found["inputs"].trace() * found["gradients"].trace(), (inputs * gradients).mean()
    assert inputs.mean() * gradients.mean() > 3 * true
    assert 0.8 < stated / true < 1.3


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0"])
def test_a_price_is_what_the_error_costs_on_the_held_out_tokens(dependent, name):
    (model, module), kind = dependent, BLOCK_TYPES[name]
    found = dict(measure_hessians(model, ["1.mlp"], TEXT, Compute(), True, holds_out=True))["1.mlp"]
    measured, weight = Measured.of([found], model.device), module.weight.detach()
    root = measured.columns([32, 1], is_final=False)
    batch = Batch([weight.__getitem__], measured.row_weights(EVERY_ROW), root, measured.rows(EVERY_ROW))
    [price] = batch.errors([kind], measured.prices(root, [EVERY_ROW])[0], 64)
    inputs, gradients = (each[held_mask(*TEXT.shape)] for each in seen_by(model, module))
    true = ((inputs @ (batch.rounded(kind).values() - weight).T) * gradients).sum(-1).square().mean()
    assert 0.6 < price / true < 1.6


def test_held_out_tokens_are_absent_at_first_and_count_in_the_end(dependent):
    whole, split = (
        dict(measure_hessians(dependent[0], ["1.mlp"], TEXT, Compute(), True, holds_out=out))["1.mlp"]
        for out in (False, True)
    )
    rows, share = split["held_inputs"].float() * split["held_weights"].sqrt()[:, None], split["held_share"]
    joined = (1 - share) * split["inputs"] + share * rows.T @ rows
    wanted, before, after = (each / each.trace() for each in (whole["inputs"], split["inputs"], joined))
    assert (after - wanted).norm() < 0.05 * (before - wanted).norm()
    assert_close(share, torch.tensor(1 / 8))


@pytest.mark.parametrize(("family", "site"), [("llama", "0.o"), ("llama", "embeddings"), ("mixtral", "0.mlp.experts")])
@pytest.mark.parametrize("by_layer", [False, True])
def test_one_token_with_a_huge_gradient_does_not_set_the_price(family, site, by_layer, monkeypatch):
    monkeypatch.setattr(CalibrationPass, "by_layer", by_layer)
    model, text, calls = tiny_model(family, max_position_embeddings=1024), tokens(8, 1024), []

    def price():
        found = dict(measure_hessians(model, [site], text, Compute(), True))[site]
        return found["gradients"].float().square().sum() if "chosen" in found else found["gradients"].trace()

    def spike(_, args):
        if args[0].requires_grad:
            factors = torch.ones(1024, 1).index_fill(0, torch.tensor(700), 1 if calls else 2000)
            calls.append((own := args[0].clone()).register_hook(lambda gradient: gradient * factors))
            return own, *args[1:]
        return None

    usual = price()
    model.model.layers[1].register_forward_pre_hook(spike)
    assert usual < price() < 1.5 * usual


def test_a_pass_that_measures_no_hessian_sees_the_true_gradient():
    class AtOneToken(CalibrationPass):
        def _at_output(self, hidden, index):
            return torch.zeros_like(hidden).index_fill_(1, torch.tensor(50), 1)

    model, outputs = tiny_model(), []
    module = model.model.layers[0].self_attn.o_proj
    for _, batches in AtOneToken(model, [(0, module)], TEXT[:1], Compute(), gradients=True).stages():
        [(_, found)] = batches
    module.register_forward_hook(lambda _, __, output: outputs.append(output))
    [true] = torch.autograd.grad(model.model(TEXT[:1]).last_hidden_state[:, 50].sum(), outputs)
    assert_close(found[module], true, atol=1e-4, rtol=1e-4)


def test_a_hessian_that_16_bit_sums_left_indefinite_still_has_a_root():
    rows = torch.randn(1, 2, 1024, generator=torch.Generator().manual_seed(0)).sign()
    rows = rows * torch.linspace(1, 1.4, 1024)
    summed = (rows.mT @ rows).bfloat16().float()
    scale = summed[0].diagonal().rsqrt()
    assert torch.linalg.eigvalsh(summed[0] * scale * scale[:, None])[0] < -1.05 * SHRINKAGES[0]
    upper = (root := Factor(summed, rows[:, :0], rows).root([32, 1])).upper[0]
    wanted = summed[0][root.order[0]][:, root.order[0]]
    assert torch.cosine_similarity((upper @ upper.T).flatten(), wanted.flatten(), 0) > 0.99


def drawn(mixing, count, generator):
    return (torch.randn(count, len(mixing), generator=generator) @ mixing / count**0.5)[None]


@pytest.mark.parametrize(("is_correlated", "count"), [(False, 300), (True, 4000)])
def test_feedback_does_not_hurt_where_correlations_are_noise_and_helps_where_they_are_real(is_correlated, count):
    generator, kind = torch.Generator().manual_seed(0), BLOCK_TYPES["Q4_0"]
    mixing = torch.eye(256)
    if is_correlated:
        mixing = torch.linspace(1, 0.1, 256)[:, None] ** 4 * torch.randn(256, 256, generator=generator)
    fitted, weight = drawn(mixing, count, generator), torch.randn(64, 256, generator=generator)

    def true_error(factor):
        batch = Batch([weight.__getitem__], torch.ones(1, 64), factor.root([32, 1]))
        return ((batch.rounded(kind).values() - weight) @ mixing.T).square().sum()

    nothing, measured = fitted[:, :0], fitted.mT @ fitted
    chosen = true_error(Factor(measured, nothing, drawn(mixing, 1000, generator)))
    fixed, without = (true_error(Factor(own, nothing, nothing)) for own in (measured, measured * torch.eye(256)))
    assert chosen < (0.5 if is_correlated else 1.02) * without
    assert chosen < 0.95 * fixed


@pytest.mark.parametrize(
    ("count", "length", "held"), [(1, 64, []), (2, 64, [1]), (32, 1024, [4, 12, 20, 28]), (64, 4096, [16, 48])]
)
def test_a_few_sequences_spread_over_the_text_are_held_out(count, length, held):
    assert held_mask(count, length).nonzero().flatten().tolist() == held


@pytest.mark.parametrize("width", [7, 1024, 2100])
def test_products_added_in_strips_are_the_whole_products(width):
    first, second = torch.randn(2, 2, 5, width, generator=torch.Generator().manual_seed(0))
    both = torch.cat([first, second], 1)
    torch.testing.assert_close(add_products(first.mT @ first, second), both.mT @ both)


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "mixtral"])
def test_attention_counts_for_more_in_the_choice_but_not_in_the_prediction(family):
    model = tiny_model(family, hidden_size=64)
    storage = Storage(Container("any", (kind := BLOCK_TYPES["Q4_0"],), lambda *_: 0), None)
    quantizer = Quantizer(model, Sequences(TEXT, Compute()), storage)
    matrices = [matrix for group in storage.groups(model) for matrix in group]
    factors = {own.name: quantizer.price(own, kind) / quantizer.error(own, kind) for own in matrices}
    assert factors == pytest.approx({name: 1.5 if "attn." in name or "attention." in name else 1 for name in factors})
    errors = sum(quantizer.error(own, kind) for own in matrices)
    assert quantizer.predicted_kl(dict.fromkeys(factors, kind)) == pytest.approx(errors / 2)
