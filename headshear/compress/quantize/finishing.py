"""Distilling one factor for each row and each channel of a norm, which a file holds in the scales that it has anyway.

Coarse rounding shrinks and stretches outputs in ways that add up from layer to layer, and that no Hessian sees.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from headshear.calibration.passes import CalibrationPass
from headshear.calibration.sequences import Sequences, held_mask
from headshear.compress.quantize.result import QuantizedModel
from headshear.compress.recovery.teacher import divergence_and_gradient
from headshear.execution.logits import OutputLayer, Predictions, predict, score
from headshear.models import Model, installed, layers_of
from headshear.models.anatomy import final_norm
from headshear.models.wiring import is_norm, norm_offset
from headshear.system import Compute, Step, begin_step, shown_by, track
from headshear.system.disk_cache.entries import cached
from headshear.system.processes import summed

_VERSION = 2
# With more bits a weight than this, it gains too little for its time.
MOST_BITS = 3.4
STEPS, LENGTH = 32, 512
_RATE = 0.003
# The gradient of a mean over a sequence's tokens would underflow in float16. Adam is blind to the scale.
_GRADIENT_SCALE = 256


class _TowardsTheOriginal(CalibrationPass):
    """One sequence's pass, whose gradient is that of the divergence from what the original predicted."""

    teacher: Predictions

    def _at_output(self, hidden: Tensor, index: int) -> Tensor:
        gradient = divergence_and_gradient(OutputLayer.of(self.model), hidden.detach()[0, :-1], self.teacher, 0)[1]
        return nn.functional.pad(_GRADIENT_SCALE * gradient.to(hidden.device), (0, 0, 0, 1))[None]


def _modules(quantized: QuantizedModel) -> dict[str, Any]:
    """By name, those whose every output can take a factor."""
    model, frozen = quantized.model, quantized.container.frozen if quantized.container else frozenset()
    inner = {final_norm(model), *(module for layer in layers_of(model) for module in layer.module.modules())}
    return {
        name: module
        for name, module in model.named_modules()
        if module in inner
        and frozen.isdisjoint({f"{name}.weight", f"{name}.bias"})
        and (is_norm(module) or (isinstance(module, nn.Linear) and f"{name}.weight" in quantized.matrices))
    }


@contextmanager
def _scaling(modules: dict[str, Any], factors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Outputs are multiplied by the factors. Any backward pass through them adds to the gradients that this gives."""
    gradients = {name: torch.zeros_like(factor) for name, factor in factors.items()}

    def scaler(factor: Tensor, total: Tensor) -> Callable[..., Tensor]:
        def note(output: Tensor, gradient: Tensor) -> None:
            total.add_((output * gradient).flatten(0, -2).sum(0, dtype=torch.float32).to(total))

        def scale(_: Any, __: Any, output: Tensor) -> Tensor:
            result, values = (output * factor.to(output.device)).to(output.dtype), output.detach()
            if result.requires_grad:
                result.register_hook(lambda gradient: note(values, gradient))
            return result

        return scale

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(scaler(factors[name], gradients[name])))
        yield gradients


def _trained(model: Model, modules: dict[str, Any], teacher: Predictions, compute: Compute) -> dict[str, Tensor]:
    factors = {name: torch.ones(len(module.weight), device=model.device) for name, module in modules.items()}
    optimizer, first = torch.optim.Adam(factors.values(), betas=(0.8, 0.99)), layers_of(model)[0]
    # A pass takes the gradient as far as what it watches.
    watched = [(first.index, module) for module in first.module.modules() if module in modules.values()]
    for step in track(range(steps := len(teacher.windows)), "Finishing"):
        walk = _TowardsTheOriginal(model, watched, teacher.windows[step, None], compute, gradients=True)
        walk.teacher = replace(teacher, windows=teacher.windows[step, None], hidden=teacher.hidden[step, None])
        with _scaling(modules, factors) as gradients, shown_by(None):
            for _, batches in walk.stages():
                list(batches)
        for name, factor in factors.items():
            factor.grad = summed(gradients[name])
        optimizer.param_groups[0]["lr"] = _RATE * (1 - step / steps)
        optimizer.step()
    return {name: factor.cpu() for name, factor in factors.items()}


def _with_factors(quantized: QuantizedModel, modules: dict[str, Any], factors: dict[str, Tensor]) -> QuantizedModel:
    matrices, rescaled = dict(quantized.matrices), dict(quantized.rescaled)
    for name, module in modules.items():
        factor, offsets = factors[name], {f"{name}.bias": 0.0} if getattr(module, "bias", None) is not None else {}
        if (weight := f"{name}.weight") in matrices:
            matrices[weight] = matrices[weight].scaled(factor)
        else:
            offsets[weight] = norm_offset(module)
        for own, offset in offsets.items():
            values = quantized.unrounded(own).cpu()
            rescaled[own] = ((values.float() + offset) * factor - offset).to(values.dtype)
    return replace(quantized, matrices=matrices, rescaled=rescaled)


def finished(quantized: QuantizedModel, sequences: Sequences, key: dict[str, Any]) -> QuantizedModel:
    """With the factors, if they bring it closer to the original on held-out text. `key` stands for its rounding."""
    model, compute, held = quantized.model, sequences.compute, held_mask(*sequences.tokens.shape)
    if not held.any():
        return quantized
    modules, tokens = _modules(quantized), sequences.tokens[:, :LENGTH]

    def divergence(reference: Predictions) -> Tensor:
        divergences = score(predict(model, reference.windows, compute, phase="Checking"), reference)[1]
        assert divergences is not None
        return divergences.mean()

    def measure() -> dict[str, Tensor]:
        begin_step(Step.FINISHING)
        order = torch.randperm(int((~held).sum()), generator=torch.Generator().manual_seed(compute.seed))
        training, unseen = (
            predict(model, part, compute, phase="Recording the original")
            for part in (tokens[~held][order[:STEPS]], tokens[held])
        )
        with installed(model, quantized.expanded()):
            before, factors = divergence(unseen), _trained(model, modules, training, compute)
        # Judged as it will be saved, with its scales and norms rounded.
        with installed(model, _with_factors(quantized, modules, factors).expanded()):
            return factors | {"": torch.stack([before, divergence(unseen)])}

    factors = cached("roundings", key | {"finishing": _VERSION}, measure)
    before, after = factors.pop("").tolist()
    findings = {"held_out_kl_before_finishing": before, "held_out_kl": min(before, after)}
    result = _with_factors(quantized, modules, factors) if after < before else quantized
    return replace(result, findings=quantized.findings | findings)
