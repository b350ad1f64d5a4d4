"""Refits each MLP's output matrix so that the compressed model rejoins the original, layer by layer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headshear.calibration.hessians import Gram, cholesky, damped, gram_dtype
from headshear.execution.cpu_kernels import add_linear, fast_linear
from headshear.execution.logits import mean_divergence, predict, require_finite
from headshear.execution.precision import batches, pick_dtype
from headshear.execution.walker import LayerWalker, States, listening
from headshear.models import MLP, Layer, Model, Plan, installed, layers_of, norm_offset, wiring_of
from headshear.models.changes.weights import mlp_output_name
from headshear.models.describing.behaviour import differs
from headshear.system import Compute, track
from headshear.system.devices import solver_device
from headshear.system.disk_cache.mapped import release, stored, stored_weights
from headshear.system.processes import gathered, own, summed

# Shares of the mean and of the own diagonal that pull the correction towards zero, at one token for each neuron.
# Most of the drift cannot be predicted, and every layer that overfits it adds to it.
_RIDGE = (2.4, 24.0)
_NORM_RIDGE = 0.05
# Past both of these, more of each sequence costs time and gains next to nothing.
_ENOUGH_LENGTH, _ENOUGH_TOKENS_PER_NEURON = 512, 16
# A token whose state is more than this many times the median one counts by its relative error.
_LARGE_STATE = 2
# The most sequences on which a correction is checked.
CHECKED = 4
# The values that a layer's corrected output matrix is stored as.
Rounding = Callable[[Layer, Tensor], Tensor]


def compensation_length(model: Model, sequences: int, length: int) -> int:
    """How many tokens of each sequence the fit reads."""
    neurons = max((layer.description.mlp.width for layer in layers_of(model)), default=0)
    return min(length, max(_ENOUGH_LENGTH, _ENOUGH_TOKENS_PER_NEURON * neurons // sequences))


class RidgeFit:
    """The matrix [hidden, width] that best predicts errors from an MLP's neurons, for tokens of given weights."""

    def __init__(self, hidden: int, width: int, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.gram, self.cross = Gram(width, device, dtype), torch.zeros(width, hidden, device=device)
        self.sinks: list[tuple[Tensor, Tensor]] = []
        self.tokens = 0

    def add(self, neurons: Tensor, errors: Tensor, weights: Tensor) -> None:
        """neurons: [sequences, tokens, width]; errors: [sequences, tokens, hidden]; weights: [sequences, tokens]."""
        roots = weights.to(self.cross.device).sqrt()[..., None]
        active, missing = (values.to(roots.device) * roots for values in (neurons, errors))
        rows, wanted = (values[:, 1:].flatten(0, 1).to(self.gram.dtype).T.contiguous() for values in (active, missing))
        self.gram.add(rows.T)
        self.tokens += weights.numel()
        add_linear(self.cross, rows, wanted)
        self.sinks.append((active[:, 0].cpu().double(), missing[:, 0].cpu().double()))

    def solve(self) -> Tensor:
        device = solver_device(self.cross.device)
        # The attention sinks' huge activations join only in float64, and after the damping.
        sinks, errors = (torch.cat(rows).to(device) for rows in zip(*gathered(self.sinks), strict=True))
        scarcity = len(self.cross) / sum(gathered([self.tokens]))
        hessian = damped(self.gram.total().to(device), *(share * scarcity for share in _RIDGE)).addmm_(sinks.T, sinks)
        cross = summed(self.cross).to(device).double() + sinks.T @ errors
        return torch.cholesky_solve(cross, cholesky(hessian)).T.to(self.cross)


def _discounts(states: Tensor) -> Tensor:
    """Factors [sequences, tokens] for the tokens' weights.

    An attention sink's state can be a thousand times the others', and its error with it. Later layers read it through
    a norm, so that error does little harm, but a fit would bend every neuron to make up for it.
    """
    sizes = torch.linalg.vector_norm(states, dim=-1, dtype=torch.float32).clamp_min(1e-20)
    return (_LARGE_STATE * sizes.median(1, keepdim=True).values / sizes).clamp_(max=1).square_()


def _advance(walker: LayerWalker, layer: Layer, states: States) -> tuple[States, States, States]:
    """The layer's outputs, its MLP's neurons, and the root mean square of its MLP's outputs."""
    neurons, sizes = [], []

    def keep(active: Tensor, output: Tensor) -> None:
        # Some layers run their MLP on one list of all tokens.
        active, output = (values.reshape(-1, states[0].shape[1], values.shape[-1]) for values in (active, output))
        neurons.append(stored(walker.model, active.to(walker.dtype)))
        sizes.append(output.float().square().mean(-1, keepdim=True).sqrt())

    with listening([(layer.mlp_output, keep)]):
        return walker.advance(layer, states), neurons, sizes


def _through_norm(errors: Tensor, sizes: Tensor, scale: Tensor) -> Tensor:
    """The change to an RMS norm's input that, to first order, adds `errors` to its output."""
    sizes, scale = sizes.to(errors.device), scale.to(errors.device)
    return errors * sizes * scale / (scale.square() + _NORM_RIDGE * scale.square().mean())


def _scale_after_mlp(layer: Layer) -> Tensor | None:
    """The per-channel scale of the norm that follows the MLP, if one does."""
    if (path := wiring_of(layer.model, layer.index).norm_after_mlp) is None:
        return None
    norm = layer.module.get_submodule(path)
    return norm.weight.detach().float() + norm_offset(norm)


def _gain(walker: LayerWalker, layer: Layer, inputs: States, outputs: States) -> tuple[float, bool]:
    """The factor with which the MLP, or the norm after it, reaches the layer's output, and whether that is exact."""
    path, signs = wiring_of(layer.model, layer.index).norm_after_mlp or layer.mlp_layout.output, []

    def nudge(_: Any, __: Any, output: Tensor) -> Tensor:
        values = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).sign().to(output.device)
        signs.append(values * 0.1 * output.float().square().mean().sqrt().clamp_min(1e-3))
        return output.float() + signs[0]

    with layer.module.get_submodule(path).register_forward_hook(nudge):
        change = (walker.advance(layer, inputs[:1])[0] - outputs[0]).flatten().cpu()
    given = signs[0].flatten().cpu()
    gain = float(change @ given / (given @ given))
    return 1.0 if abs(gain - 1) < 1e-3 else gain, not differs(change, gain * given, 0.05)


def _correct_layer(
    walker: LayerWalker, layer: Layer, plan: Plan, inputs: States, wanted: States, weights: States, rounded: Rounding
) -> States:
    """Add the layer's corrected output matrix to the plan, and return its outputs under that."""
    model, scale = walker.model, _scale_after_mlp(layer)
    with installed(model, plan.for_layer(layer.index)):
        outputs, neurons, sizes = _advance(walker, layer, inputs)
        # A process may have no batch.
        gain, is_exact = gathered([_gain(walker, layer, inputs, outputs)] if inputs else [])[0]
        fit = RidgeFit(*layer.shape(MLP), model.device, gram_dtype(walker.dtype))
        for target, output, active, size, weight in zip(wanted, outputs, neurons, sizes, weights, strict=True):
            require_finite(output, f"The compressed layer {layer.index}", walker.dtype)
            errors = (target - output) / gain
            errors = errors if scale is None else _through_norm(errors, size, scale)
            fit.add(active, errors, weight * _discounts(target).to(weight.device))
            release()
        correction = fit.solve()
        del fit
        old = layer.weight(MLP).to(correction.device)
    matrix = rounded(layer, old + correction).to(correction)
    plan.add(layer.index, {}, stored_weights(model, {mlp_output_name(layer): matrix}))
    if scale is not None or not is_exact:
        # The output is not linear in the correction, so the layer runs again.
        with installed(model, plan.for_layer(layer.index)):
            return walker.advance(layer, inputs)
    correction = (matrix - old).to(walker.dtype)
    for index, active in enumerate(neurons):
        change = fast_linear(active.to(correction.device), correction)
        corrected = stored(model, outputs[index].to(change.device) + (change if gain == 1 else gain * change.float()))
        outputs[index] = walker.in_place_of(outputs[index], corrected)
    return outputs


@torch.no_grad()
def compensated(
    model: Model,
    plan: Plan,
    sequences: Tensor,
    weights: dict[int, Tensor],
    compute: Compute,
    rounded: Rounding = lambda _, matrix: matrix,
) -> Plan:
    """`plan` with corrected MLP output matrices, in the layers that have token weights [sequences, tokens]."""
    plan = replace(plan, settings=dict(plan.settings), weights={i: dict(own) for i, own in plan.weights.items()})
    length = compensation_length(model, *sequences.shape)
    walker = LayerWalker(model, length, pick_dtype(model, compute))
    tokens = own(batches(sequences[:, :length], model, compute))
    original = walker.first_inputs(tokens)
    with installed(model, Plan(parameters=plan.parameters)):
        drifted = walker.first_inputs(tokens)
    for layer in track(layers_of(model)[: max(weights) + 1], "Compensating errors"):
        original = walker.advance(layer, original)
        if layer.index in weights:
            by_batch = list(own(batches(weights[layer.index][:, :length], model, compute)))
            drifted = _correct_layer(walker, layer, plan, drifted, original, by_batch, rounded)
        else:
            with installed(model, plan.for_layer(layer.index)):
                drifted = walker.advance(layer, drifted)
    return plan


def compensated_if_closer(
    model: Model, plan: Plan, sequences: Tensor, weights: dict[int, Tensor], compute: Compute
) -> Plan:
    """As `compensated`, unless that has a higher divergence than `plan` on a few of the sequences.

    They stay in the fit. The plan's own errors cancel over all sequences, so a fit to the rest would move against them.
    """
    corrected, few = compensated(model, plan, sequences, weights, compute), sequences[:: -(-len(sequences) // CHECKED)]
    original = predict(model, few[:, :_ENOUGH_LENGTH], compute, phase="Recording the original")

    def divergence(either: Plan) -> float:
        with installed(model, either):
            return mean_divergence(model, original, compute)

    return min(plan, corrected, key=divergence)
