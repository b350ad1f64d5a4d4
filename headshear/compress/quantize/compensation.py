"""Rounding each dense MLP's output matrix anew, once it has been refitted to make up for the errors before it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from headshear.calibration.collecting import cached_hessians
from headshear.calibration.sequences import held_mask
from headshear.compress.pruning.compensation import compensated
from headshear.compress.quantize.block_types import QuantizedMatrix
from headshear.compress.quantize.matrices import Matrix
from headshear.compress.quantize.quantizer import Quantizer
from headshear.compress.quantize.result import QuantizedModel
from headshear.models import MLP, Layer, Model, Plan, layers_of
from headshear.system import Step, begin_step
from headshear.system.disk_cache.entries import cached_parts
from headshear.system.disk_cache.mapped import stored, stored_all


def _by_layer(model: Model, plan: Plan) -> Plan:
    """A plan of whole-model names, in the form that can be installed a layer at a time."""
    found, names = Plan(parameters=dict(plan.parameters)), {module: name for name, module in model.named_modules()}
    for layer in layers_of(model):
        prefix = f"{names[layer.module]}."
        own = [name for name in plan.parameters if name.startswith(prefix)]
        found.add(layer.index, {}, {name.removeprefix(prefix): found.parameters.pop(name) for name in own})
    return found


def _mlp_outputs(quantized: QuantizedModel, quantizer: Quantizer) -> dict[int, Matrix]:
    """By layer, those that are rounded, with their columns in the model's own order."""
    names = quantized.matrices.keys() - quantizer.storage.container.columns.keys()
    by_site = {matrix.site: matrix for matrix in quantizer.matrices if matrix.name in names}
    sites = ((layer.index, f"{layer.index}.{MLP}") for layer in layers_of(quantized.model) if layer.has(MLP))
    return {index: by_site[site] for index, site in sites if site in by_site}


def with_compensation(quantized: QuantizedModel, quantizer: Quantizer, key: dict[str, Any]) -> QuantizedModel:
    """The held-out sequences stay out of the fit. `key` stands for the rounding."""
    model, sequences = quantized.model, quantizer.sequences
    if not (outputs := _mlp_outputs(quantized, quantizer)):
        return quantized
    kinds = {matrix.name: quantized.matrices[matrix.name].kind for matrix in outputs.values()}

    def measure(_: list[str]) -> Iterator[tuple[str, dict[str, Tensor]]]:
        begin_step(Step.FINISHING)
        hessians = cached_hessians(model, sequences, [matrix.site for matrix in outputs.values()], holds_out=True)
        found: dict[str, dict[str, Tensor]] = {}

        def rounded(layer: Layer, values: Tensor) -> Tensor:
            matrix = outputs[layer.index]
            new = quantizer.rounded_in_place_of(matrix, values, kinds[matrix.name], hessians)
            found[matrix.name] = stored_all(model, new.tensors())
            return new.values()

        exact = {name: stored(model, quantizer.unrounded(name).to(model.dtype)) for name in kinds}
        rest = {name: matrix for name, matrix in quantized.matrices.items() if name not in kinds}
        plan = replace(quantized, matrices=rest, rescaled=quantized.rescaled | exact).expanded()
        weights = {index: hessians[f"{matrix.site}.weights"] for index, matrix in outputs.items()}
        tokens = sequences.tokens[~held_mask(*sequences.tokens.shape)]
        compensated(model, _by_layer(model, plan), tokens, weights, sequences.compute, rounded)
        yield from found.items()

    tensors = cached_parts("roundings", key, list(kinds), measure, model)
    matrices = {
        name: QuantizedMatrix(kind, **{part: tensors[f"{name}.{part}"] for part in quantized.matrices[name].tensors()})
        for name, kind in kinds.items()
    }
    return replace(quantized, matrices=quantized.matrices | matrices)
