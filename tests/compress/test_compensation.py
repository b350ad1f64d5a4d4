"""Refitting the MLPs' outputs to make up for earlier errors, where a plain fit would do harm."""

import torch
from torch.testing import assert_close

import headshear as hs
from headshear.compress.pruning.compensation import RidgeFit, compensated
from headshear.execution.logits import mean_divergence, predict
from headshear.models import Plan, installed, layers_of
from headshear.system import Compute

from support import apply, tiny_model, tokens

SINK = 1


def test_a_sinks_huge_error_does_not_bend_the_fit():
    """As in granite-4.0-350m, the sink's state is a thousand times the others', and is off by a tenth."""
    model, compute, sequences = tiny_model(tie_word_embeddings=False), Compute(), tokens(32, 32)
    table = model.get_input_embeddings().weight.data
    table[SINK] = 1000 * table[SINK + 1].roll(1)
    sequences[:, 0] = SINK
    wrong = table.clone()
    wrong[SINK] += 0.1 * table[SINK].flip(0)
    plan = Plan(parameters={"model.embed_tokens.weight": wrong})
    weights = {layer.index: torch.ones(24, 32) for layer in layers_of(model)}
    original, divergences = predict(model, sequences[24:], compute), []
    for either in (plan, compensated(model, plan, sequences[:24], weights, compute)):
        with installed(model, either):
            divergences.append(mean_divergence(model, original, compute))
    assert divergences[1] < 1.05 * divergences[0]


def test_a_correction_that_does_harm_is_dropped(monkeypatch):
    monkeypatch.setattr(RidgeFit, "solve", lambda fit: torch.ones_like(fit.cross.T))
    corrected, plain = (apply(tiny_model(), hs.LowRank(targets="all", remove=0.4, drift=on)) for on in (True, False))
    assert_close(corrected.state_dict(), plain.state_dict(), atol=0, rtol=0)
