"""One gradient pass, from which any change to a head's attention weights can be priced without running it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from headshear.calibration.passes import CalibrationPass
from headshear.execution.logits import OutputLayer, require_finite
from headshear.execution.observing import AttentionView, observing
from headshear.models import Layer, Model
from headshear.models.anatomy import attention_layers, shares_keys
from headshear.system import Compute

# The use that a model must be admitted to.
GRADIENTS = "gradients at the heads"
# Longer windows are walked a layer at a time, since every layer's activations would not fit.
_WHOLE_MODEL_TOKENS = 1024


@torch.no_grad()
def loss_gradient(head: OutputLayer, hidden: Tensor, labels: Tensor) -> Tensor:
    """The gradient of the summed loss on `labels` [tokens] at the final states [tokens, hidden]."""
    gradient, labels = torch.empty_like(hidden), labels.to(head.weight.device)
    for rows in head.chunks(len(hidden)):
        logits = head.logits(hidden[rows])
        slopes = logits.softmax(-1).scatter_add_(1, labels[rows, None], logits.new_full((len(logits), 1), -1))
        if head.softcap is not None:
            slopes *= 1 - (logits / head.softcap) ** 2
        gradient[rows] = head.state_gradient(slopes)
    return gradient


class _LossPass(CalibrationPass):
    """Gradients of the text's own loss, in place of labels drawn from the model."""

    def _at_output(self, hidden: Tensor, index: int) -> Tensor:
        states, labels = hidden.detach()[:, :-1], self.batches[index][:, 1:]
        gradient = loss_gradient(OutputLayer.of(self.model), states.flatten(0, 1), labels.flatten())
        return torch.nn.functional.pad(gradient.view(states.shape), (0, 0, 0, 1))


def head_gradients(model: Model, windows: Tensor, compute: Compute) -> Iterator[tuple[AttentionView, Tensor]]:
    """For each layer and batch: its attention, and the summed loss's gradient [batch, heads, queries, dim] there."""
    outputs = {layer.projection("o"): layer.index for layer in attention_layers(model)}
    walk = _LossPass(model, [(index, module) for module, index in outputs.items()], windows, compute, True)
    walk.by_layer = windows.shape[1] > _WHOLE_MODEL_TOKENS and not shares_keys(model)
    views: dict[int, AttentionView] = {}

    def keep(view: AttentionView) -> None:
        if walk.by_layer:
            views.clear()
        views[view.layer] = view

    with observing(model, keep):
        for _, batches in walk.stages():
            for _, gradients in batches:
                for module, gradient in gradients.items():
                    view = views.pop(outputs[module])
                    require_finite(gradient, f"The gradients of layer {view.layer}", walk.dtype)
                    at_heads = gradient.float() @ Layer(model, view.layer).weight("o").to(gradient.device)
                    yield view, at_heads.unflatten(-1, (view.query.shape[1], -1)).transpose(1, 2)


def key_slopes(view: AttentionView, gradient: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Tiles [batch, heads, tile, keys] of the attention weights, and of the loss's derivative by each."""
    values = view.per_query_head(view.value).float()
    for rows, weights in view.weight_tiles():
        yield weights, gradient[:, :, rows] @ values[:, :, : weights.shape[-1]].mT


def first_order(changes: Tensor) -> Tensor:
    """The linear change of the mean loss, from each query's part [..., queries]. The last query has no target."""
    return changes.sum(-1) / (changes.shape[-1] - 1)


def second_order(changes: Tensor) -> Tensor:
    """The next term. The gradient's square stands in for the curvature: the empirical Fisher information."""
    return changes.square().sum(-1) / (2 * (changes.shape[-1] - 1))
