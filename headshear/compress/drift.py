"""Refits each MLP's output matrix so that the compressed model rejoins the original, layer by layer."""

import torch
from torch import Tensor

from headshear.compress.moments import Gram, cholesky, damped
from headshear.core.anatomy import Layer, Model, layers_of
from headshear.core.cpu_kernels import fast_linear
from headshear.core.devices import pick_dtype, solver_device
from headshear.core.logits import require_finite
from headshear.core.options import Compute
from headshear.core.plans import Plan, installed
from headshear.core.progress import track
from headshear.core.walker import LayerWalker, listening
from headshear.core.weights import mlp_output_name

# Shares of the mean and of the own diagonal that pull the correction towards zero.
_RIDGE = (0.05, 0.05)


def ridge_correction(neurons: Tensor, errors: Tensor, weights: Tensor) -> Tensor:
    """The matrix [hidden, width] that best predicts `errors` from `neurons`, for tokens of the given weights.

    neurons: [windows, tokens, width]; errors: [windows, tokens, hidden]; weights: [windows, tokens].
    """
    device = solver_device(neurons.device)
    gram = Gram(neurons.shape[-1], neurons.device)
    cross = errors.new_zeros(neurons.shape[-1], errors.shape[-1])
    roots = weights.to(neurons.device).sqrt()[..., None]
    for active, missing, root in zip(neurons[:, 1:], errors[:, 1:], roots[:, 1:], strict=True):
        rows = active * root
        gram.add(rows)
        cross += fast_linear(rows.T.contiguous(), (missing * root).T.contiguous())
    # The attention sinks' huge activations join only in float64, and after the damping.
    sinks, sink_errors = ((values[:, 0] * roots[:, 0]).to(device).double() for values in (neurons, errors))
    moment = damped(gram.total().to(device), *_RIDGE) + sinks.T @ sinks
    return torch.cholesky_solve(cross.to(device).double() + sinks.T @ sink_errors, cholesky(moment)).T.to(errors)


def _advance(walker: LayerWalker, layer: Layer, states: Tensor) -> tuple[Tensor, Tensor]:
    """Run the layer over `states` in place. Returns its MLP's neurons, and the root mean square of its output."""
    neurons: list[Tensor] = []
    sizes: list[Tensor] = []

    def keep(active: Tensor, output: Tensor) -> None:
        neurons.append(active.to(walker.dtype))
        sizes.append(output.float().square().mean(-1, keepdim=True).sqrt())

    with listening([(layer.mlp_output, keep)]):
        walker.advance(layer, states)
    return torch.cat(neurons), torch.cat(sizes)


def _through_norm(errors: Tensor, sizes: Tensor, scale: Tensor) -> Tensor:
    """The change to an RMS norm's input that, to first order, adds `errors` to its output."""
    return errors * sizes * scale / (scale.square() + _RIDGE[0] * scale.square().mean())


def correct_drift(model: Model, plan: Plan, windows: Tensor, weights: dict[int, Tensor], compute: Compute) -> None:
    """Add corrected MLP output matrices to `plan`, for the layers that have token weights [windows, tokens]."""
    walker = LayerWalker(model, windows[0], pick_dtype(model, compute))
    original = walker.first_inputs(windows)
    drifted = original.clone()
    for layer in track(layers_of(model)[: max(weights) + 1], "Correcting drift"):
        walker.advance(layer, original)
        scale = layer.scale_after_mlp() if layer.index in weights else None
        inputs = None if scale is None else drifted.clone()
        with installed(model, plan.for_layer(layer.index)):
            if layer.index not in weights:
                walker.advance(layer, drifted)
                continue
            neurons, sizes = _advance(walker, layer, drifted)
            require_finite(drifted, f"The compressed layer {layer.index}", walker.dtype)
            errors = original - drifted if scale is None else _through_norm(original - drifted, sizes, scale)
            correction = ridge_correction(neurons, errors, weights[layer.index])
            plan.add(layer.index, {}, {mlp_output_name(layer): layer.weight("mlp") + correction})
        if inputs is None:
            for states, active in zip(drifted, neurons, strict=True):
                states += fast_linear(active, correction.to(active.dtype))
        else:
            # The output is not linear in the correction, so the layer runs again.
            drifted = inputs
            with installed(model, plan.for_layer(layer.index)):
                walker.advance(layer, drifted)
