"""The last pass over a coarsely rounded model, whose errors add up from layer to layer in ways that no Hessian sees.

It distils one factor for each row and each channel of a norm, which a file holds in the scales that it has anyway.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from headshear.calibration.passes import CalibrationPass
from headshear.calibration.sequences import held_mask
from headshear.compress.quantize.compensation import with_compensation
from headshear.compress.quantize.quantizer import Quantizer
from headshear.compress.quantize.result import QuantizedModel
from headshear.compress.quantize.storage import Types
from headshear.compress.recovery.teacher import divergence_and_gradient
from headshear.execution.logits import OutputLayer, Predictions, mean_divergence, predict
from headshear.models import Model, installed, layers_of
from headshear.models.anatomy import final_norm
from headshear.models.wiring import is_norm, norm_offset
from headshear.system import Compute, Step, begin_step, shown_by, track
from headshear.system.disk_cache.entries import cached
from headshear.system.processes import summed

_VERSION = 3
# From these bits a weight up, the whole pass gains too little for its time, and so do the factors.
MOST_BITS, MOST_DISTILLED_BITS = 4.0, 3.4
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


def finished(quantized: QuantizedModel, quantizer: Quantizer, types: Types) -> QuantizedModel:
    """With errors compensated, and then with the factors. Each is kept only if it pays on held-out text."""
    model, sequences = quantized.model, quantizer.sequences
    if not (held := held_mask(*sequences.tokens.shape)).any():
        return quantized
    key = quantizer.key | {name: repr(kind) for name, kind in types.items()} | {"finishing": _VERSION}
    modules, tokens, compute = _modules(quantized), sequences.tokens[:, :LENGTH], sequences.compute
    starts, distils = (quantized, with_compensation(quantized, quantizer, key)), quantized.bits < MOST_DISTILLED_BITS
    if starts[1] is quantized and not distils:
        return quantized

    def measure() -> dict[str, Tensor]:
        begin_step(Step.FINISHING)
        unseen = predict(model, tokens[held], compute, phase="Recording the original")

        def divergence(candidate: QuantizedModel) -> float:
            """Judged as it will be saved, with its scales and norms rounded."""
            with installed(model, candidate.expanded()):
                return mean_divergence(model, unseen, compute)

        plain, factors, scaled = divergence(quantized), {}, math.inf
        corrected = plain if starts[1] is quantized else divergence(starts[1])
        if distils:
            order = torch.randperm(int((~held).sum()), generator=torch.Generator().manual_seed(compute.seed))
            teacher = predict(model, tokens[~held][order[:STEPS]], compute, phase="Recording the original")
            with installed(model, (start := starts[corrected < plain]).expanded()):
                factors = _trained(model, modules, teacher, compute)
            scaled = divergence(_with_factors(start, modules, factors))
        return factors | {"": torch.tensor([plain, corrected, scaled], dtype=torch.float64)}

    factors = cached("roundings", key, measure)
    plain, corrected, scaled = factors.pop("").tolist()
    start = starts[corrected < plain]
    result = _with_factors(start, modules, factors) if scaled < min(plain, corrected) else start
    findings = {"held_out_kl_before_finishing": plain, "held_out_kl": min(plain, corrected, scaled)}
    return replace(result, findings=quantized.findings | findings)
