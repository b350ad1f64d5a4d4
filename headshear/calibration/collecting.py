"""The Hessians of every matrix that may be cut or rounded."""

from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from headshear.calibration.embeddings import EmbeddingHessians
from headshear.calibration.experts import RoutedTokens
from headshear.calibration.held_out import HeldTokens
from headshear.calibration.hessians import (
    Gram,
    Hessians,
    InputHessian,
    capping,
    folded,
    gram_dtype,
    output_factor,
    token_weights,
)
from headshear.calibration.passes import CalibrationPass
from headshear.calibration.sequences import Sequences, held_mask
from headshear.calibration.sites import EMBEDDINGS, NEURONS, places_of, site_modules
from headshear.execution.logits import require_finite
from headshear.execution.precision import batch_size, device_of
from headshear.models import MLP, PARTS, Layer, Model, experts_in
from headshear.system import Compute
from headshear.system.disk_cache.entries import cached_parts
from headshear.system.heap import limit_heap
from headshear.system.processes import own, summed

# The gradients of all neurons for this many tokens stay in a CPU's cache. A whole batch's would be faulted in.
_CPU_TOKENS = 64


def _side_by_side(scales: Tensor, *gradients: Tensor) -> Tensor:
    return torch.cat(gradients, -1).float().mul_(scales[..., None])


class _Squares:
    """The diagonal of a `Gram`. An MLP's neurons are many, and their gradients all but unrelated."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.sums = torch.zeros(width, device=device)

    def add(self, rows: Tensor) -> None:
        self.sums += rows.square().sum(0)

    def total(self) -> Tensor:
        return summed(self.sums)


class _SiteHessians:
    def __init__(
        self, layer: Layer, part: str, with_gradients: bool, held: Tensor | None, length: int, dtype: torch.dtype
    ) -> None:
        self.layer, self.modules, self.length = layer, site_modules(layer, part), length
        if part not in PARTS:
            shapes = [module.get_parameter("weight").shape for module in self.modules.values()]
            outputs, inputs = sum(shape[0] for shape in shapes), shapes[0][1]
        else:
            outputs, inputs = layer.shape(part)
        device, is_shrunk = device_of(layer.module), held is not None
        self.inputs = InputHessian(inputs, device, gram_dtype(dtype, is_shrunk or part == MLP))
        self.gradients: Gram | _Squares | None = None
        if with_gradients:
            self.gradients = (
                _Squares(outputs, device) if part == NEURONS else Gram(outputs, device, gram_dtype(dtype, is_shrunk))
            )
        self.step = _CPU_TOKENS if part == NEURONS and device.type == "cpu" else length
        self.held = HeldTokens(layer.model, part != NEURONS) if held is not None and held.any() else None

    def add(self, inputs: dict[nn.Module, Tensor], gradients: dict[nn.Module, Tensor], held: Tensor) -> None:
        """held: boolean [sequences], on the host."""
        values = inputs[next(iter(self.modules.values()))]
        # Some modules are given one list of all tokens.
        values = values.reshape(-1, self.length, values.shape[-1])
        if self.gradients is None:
            self.inputs.add(values, values.new_ones(values.shape[:2], dtype=torch.float32))
            return
        parts = [self.layer.own_part(name, gradients[module]) for name, module in self.modules.items()]
        parts = [part.reshape(*values.shape[:2], -1) for part in parts]
        *norms, sizes = (torch.linalg.vector_norm(each, dim=-1, dtype=torch.float32) for each in (*parts, values))
        powers, is_first = torch.stack(norms, -1).square(), torch.arange(self.length, device=sizes.device) == 0
        weights, sizes = token_weights(sizes, powers.sum(-1).sqrt(), sizes[:, 1:].mean(1, keepdim=True), is_first)
        caps = capping(weights * sizes.square())
        weights, powers = weights * caps, powers * caps.square()[..., None]
        scales = sizes * caps
        if self.held is not None and held.any():
            self.held.add(*(each[held] for each in (values, weights, powers, _side_by_side(scales, *parts))))
            values, weights, scales, *parts = (each[~held] for each in (values, weights, scales, *parts))
        if len(values):
            self.inputs.add(values, weights)
            for some in zip(*(each.split(self.step, 1) for each in (scales, *parts)), strict=True):
                self.gradients.add(_side_by_side(*some).flatten(0, 1))

    def tensors(self, count: int) -> dict[str, Tensor]:
        found = self.inputs.tensors()
        if self.gradients is not None:
            found["gradients"] = output_factor(self.gradients.total().cpu() / found["weights"].numel(), found["inputs"])
        return found | (self.held.tensors(self.inputs.mean_weight(), count) if self.held else {})


def _collector(
    layer: Layer,
    part: str,
    with_gradients: bool,
    held: Tensor | None,
    length: int,
    dtype: torch.dtype,
    hooks: ExitStack,
) -> _SiteHessians | RoutedTokens:
    if (experts := next((own for own in experts_in(layer) if own.path == part), None)) is None:
        return _SiteHessians(layer, part, with_gradients, held, length, dtype)
    routed = RoutedTokens(experts, length)
    hooks.enter_context(experts.module.register_forward_pre_hook(routed.note_routing))
    return routed


def measure_hessians(
    model: Model,
    sites: list[str],
    tokens: Tensor,
    compute: Compute,
    with_gradients: bool,
    emphasis: Tensor | None = None,
    holds_out: bool = False,
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Each site's inputs, sinks, weights and gradients. With `holds_out`, a few sequences are kept as `HeldTokens`."""
    held = held_mask(*tokens.shape) & holds_out
    held_by_batch = own(held.split(batch_size(model, tokens.shape[1], compute)))
    places, embeddings = (
        places_of(model, [site for site in sites if site != EMBEDDINGS]),
        EmbeddingHessians(model) if EMBEDDINGS in sites else None,
    )
    watched = [(place[0].index, module) for place in places.values() for module in site_modules(*place).values()]
    calibration = CalibrationPass(model, watched, tokens, compute, with_gradients, embeddings, emphasis, caps=True)

    def finished(site: str, measured: dict[str, Tensor]) -> tuple[str, dict[str, Tensor]]:
        for values in measured.values():
            require_finite(values, f"The activations of layer {site}", calibration.dtype)
        return site, measured

    for indices, batches in calibration.stages():
        with ExitStack() as hooks:
            hessians = {
                site: _collector(
                    *place, with_gradients, held if holds_out else None, tokens.shape[1], calibration.dtype, hooks
                )
                for site, place in places.items()
                if place[0].index in indices
            }
            for number, seen in enumerate(batches):
                for hessian in hessians.values():
                    hessian.add(*seen, held_by_batch[number])
                # Or it would outlive the next batch's pass.
                for tensors in seen:
                    tensors.clear()
                limit_heap()
        for site in list(hessians):
            yield finished(site, hessians.pop(site).tensors(tokens.numel()))
    if embeddings is not None:
        yield finished(EMBEDDINGS, embeddings.tensors(tokens))


def cached_hessians(
    model: Model, sequences: Sequences, sites: list[str], with_gradients: bool = True, holds_out: bool = False
) -> Hessians:
    """As `measure_hessians`, through the disk cache."""

    def measure(missing: list[str]) -> Iterator[tuple[str, dict[str, Tensor]]]:
        how = sequences.compute, with_gradients, sequences.emphasis, holds_out
        for site, tensors in measure_hessians(model, missing, sequences.tokens, *how):
            yield site, folded(tensors)

    key = sequences.key(model) | {"gradients": with_gradients, "holds_out": holds_out}
    return Hessians(cached_parts("statistics", key, sites, measure, model))
