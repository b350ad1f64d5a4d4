"""Corrects each unit's estimated errors by one measured KL divergence.

The estimate is local. It misses, for one, that a head whose softmax is saturated has no gradient and can still break.
"""

from dataclasses import replace

import torch
from torch import Tensor

from headshear.compress.allocation import Curve
from headshear.compress.units import Unit
from headshear.core.anatomy import Model, layers_of
from headshear.core.devices import computing, pick_dtype
from headshear.core.logits import Head, require_finite
from headshear.core.options import Compute
from headshear.core.plans import Plan, installed
from headshear.core.progress import track
from headshear.core.walker import LayerWalker

_WINDOWS, _TOKENS = 2, 256
# Each unit is cut as if this much KL were spread over the layers: deep enough to stand clear of rounding noise.
_MODEL_DIVERGENCE = 0.1


@torch.no_grad()
def probe_units(model: Model, units: list[Unit], windows: Tensor, compute: Compute) -> dict[str, Tensor]:
    """ "divergences" [units, 2]: the estimated and the measured KL when only that unit is cut."""
    windows = windows[:: max(1, len(windows) * 2 // 3)][:_WINDOWS, :_TOKENS]
    dtype = pick_dtype(model, compute)
    walker = LayerWalker(model, windows[0], dtype)
    with computing(model, dtype):
        head = Head.of(model)

    def log_probabilities(first: int) -> Tensor:
        # Every other position halves the cost of the output head, and neighbours tell much the same.
        return head.log_probabilities(walker.finish(first, states)[:, 1::2].flatten(0, 1))

    states, reached = walker.first_inputs(windows), 0
    original = log_probabilities(0)
    weights, divergences = original.exp(), []
    for unit in track(units, "Probing"):
        for layer in layers_of(model)[reached : unit.layer.index]:
            walker.advance(layer, states)
        reached = unit.layer.index
        # To second order the KL is half of the metric's error.
        estimates = unit.curve.errors[1:] / 2
        option = int(
            (estimates.clamp_min(1e-30) * model.config.num_hidden_layers / _MODEL_DIVERGENCE).log().abs().argmin()
        )
        plan = Plan()
        plan.add(reached, *unit.solve(unit.sizes[option]))
        with installed(model, plan):
            measured = (original - log_probabilities(reached)).mul_(weights).sum(-1).mean()
        require_finite(measured, f"The logits after cutting layer {reached}", dtype)
        divergences.append([float(estimates[option]), float(measured)])
    return {"divergences": torch.tensor(divergences, dtype=torch.float64)}


def corrected(unit: Unit, estimated: float, measured: float) -> Unit:
    """The unit with a curve through the measured point. An excess is taken to grow with the square of the estimate."""
    if estimated <= 0 or measured <= 0:
        return unit
    errors, ratio = unit.curve.errors, measured / estimated
    errors = errors * min(ratio, 1) + max(ratio - 1, 0) * errors**2 / (2 * estimated)
    return replace(unit, curve=Curve(unit.curve.savings, errors))
