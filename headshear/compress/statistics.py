"""One pass over the calibration windows, which leaves the moments of every projection that may be cut."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from headshear.compress.moments import Gram, InputMoment
from headshear.core.anatomy import Layer, Model
from headshear.core.devices import batches, computing, pick_dtype
from headshear.core.logits import Head, embed, final_hidden, require_finite, sample_rows
from headshear.core.options import Compute
from headshear.core.progress import track
from headshear.core.walker import Listener, listening

# A layer and the name of one of its parts: qk, v, o or mlp.
Site = tuple[Layer, str]


def _modules(layer: Layer, part: str) -> dict[str, nn.Module]:
    if part == "mlp":
        return {part: layer.mlp_output}
    return {name: layer.projection(name) for name in part}


@torch.no_grad()
def _sampled_gradient(head: Head, hidden: Tensor, uniform: Tensor) -> Tensor:
    """A random gradient at the final states [tokens, hidden] whose moment is the Fisher information.

    That is the curvature of the KL divergence from the original, and the covariance of the output embeddings under
    the model's own predictions. The difference of two drawn labels has it, and needs no second product with the head.
    """
    gradient = torch.empty_like(hidden)
    for rows in head.chunks(len(hidden)):
        logits = head.logits(hidden[rows])
        labels = sample_rows(logits.softmax(-1), uniform[rows])
        drawn = head.weight[labels].float()
        if head.softcap is not None:
            drawn *= 1 - (logits.gather(1, labels)[..., None] / head.softcap) ** 2
        gradient[rows] = (drawn[:, 0] - drawn[:, 1]) / 2**0.5
    return gradient


class _SiteMoments:
    def __init__(self, layer: Layer, part: str) -> None:
        self.layer, self.modules = layer, _modules(layer, part)
        device = next(layer.module.parameters()).device
        outputs, inputs = layer.mlp_output.weight.shape if part == "mlp" else layer.shape(part)
        self.inputs, self.gradients = InputMoment(inputs, device), Gram(outputs, device)

    def add(self, inputs: dict[nn.Module, Tensor], gradients: dict[nn.Module, Tensor]) -> None:
        values = inputs[next(iter(self.modules.values()))]
        if not gradients:
            self.inputs.add(values, values.new_ones(values.shape[:2], dtype=torch.float32))
            return
        gradient = torch.cat([self.layer.own_part(name, gradients[m]) for name, m in self.modules.items()], -1).float()
        # Tokens count by their gradient's norm. Its square, the textbook weight, leaves too few that count at all.
        self.inputs.add(values, gradient.norm(dim=-1))
        self.gradients.add(gradient.flatten(0, 1))


def _run_batch(
    model: Model, batch: Tensor, modules: Iterable[nn.Module], uniform: Tensor | None
) -> tuple[dict[nn.Module, Tensor], dict[nn.Module, Tensor]]:
    """Each module's input and, given noise to draw labels with, the gradient at its output."""
    inputs: dict[nn.Module, Tensor] = {}
    outputs: dict[nn.Module, Tensor] = {}

    def keeper(module: nn.Module) -> Listener:
        def keep(given: Tensor, returned: Tensor) -> None:
            inputs[module], outputs[module] = given.detach(), returned

        return keep

    with listening((module, keeper(module)) for module in modules), torch.set_grad_enabled(uniform is not None):
        hidden = final_hidden(model, embed(model, batch).requires_grad_(uniform is not None))
    if uniform is None:
        return inputs, {}
    at_head = _sampled_gradient(Head.of(model), hidden.detach().flatten(0, 1), uniform.view(-1, 2))
    gradients = torch.autograd.grad(hidden, list(outputs.values()), at_head.view_as(hidden))
    return inputs, dict(zip(outputs, gradients, strict=True))


def measure_moments(
    model: Model, sites: list[Site], windows: Tensor, compute: Compute, with_gradients: bool
) -> dict[str, Tensor]:
    """Tensors named LAYER.PART.KIND, where KIND is inputs, sinks, weights or gradients."""
    dtype = pick_dtype(model, compute)
    moments = {f"{layer.index}.{part}": _SiteMoments(layer, part) for layer, part in sites}
    modules = {module for site in moments.values() for module in site.modules.values()}
    noise = torch.rand(*windows.shape, 2, generator=torch.Generator().manual_seed(compute.seed + 1))
    steps = list(zip(batches(windows, model, compute), batches(noise, model, compute), strict=True))
    for batch, uniform in track(steps, "Calibrating"):
        with computing(model, dtype):
            inputs, gradients = _run_batch(model, batch, modules, uniform if with_gradients else None)
        for site in moments.values():
            site.add(inputs, gradients)
        del inputs, gradients

    tensors: dict[str, Tensor] = {}
    for name in list(moments):
        site = moments.pop(name)
        tensors |= {f"{name}.{kind}": values for kind, values in site.inputs.tensors().items()}
        if with_gradients:
            tensors[f"{name}.gradients"] = site.gradients.total().cpu() / windows.numel()
    for name, values in tensors.items():
        require_finite(values, f"The activations of layer {name.rpartition('.')[0]}", dtype)
    return tensors
