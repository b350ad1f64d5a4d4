"""Every matrix of a model by its parameter's name, whatever edits have made of the layers."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from headshear.calibration.sites import EMBEDDINGS, NEURONS
from headshear.models import as_shape, dimensions, experts_in
from headshear.models.anatomy import MLP, Layer, Model, final_norm
from headshear.models.wiring import final_norm_scales, norm_offset, wiring_of

# vLLM runs each of these as one matrix, in the scheme of the first.
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# The site of a container's extras, at which nothing is measured.
EXTRA = "extra"


@dataclass(frozen=True)
class Matrix:
    name: str
    shape: tuple[int, int]
    # Where its Hessians are measured, and which of that site's outputs are its own.
    site: str
    outputs: slice = field(hash=False)
    # How many experts' matrices lie on top of each other in it, if it is a stack.
    experts: int = 0
    in_attention: bool = False


@dataclass(frozen=True)
class PreviousOp:
    """The weight and bias, of a norm or a matrix, that can take over a scale on each of some matrices' inputs."""

    weight: str
    bias: str | None
    rows: slice
    # A norm's effective scale is this plus its weight.
    offset: float = 0.0


@dataclass(frozen=True)
class SharedInput:
    """Matrices that read one input."""

    matrices: tuple[Matrix, ...]
    previous: PreviousOp | None


def _names(model: Model) -> dict[nn.Module, str]:
    return {module: name for name, module in model.named_modules()}


def _previous_op(module: Any, path: str, offset: float = 0.0, width: int | None = None) -> PreviousOp:
    bias = None if getattr(module, "bias", None) is None else f"{path}.bias"
    return PreviousOp(f"{path}.weight", bias, slice(-(width or len(module.weight)), None), offset)


def _norm_op(norm: Any, names: dict[nn.Module, str]) -> PreviousOp:
    return _previous_op(norm, names[norm], norm_offset(norm))


def shared_inputs_in(layer: Layer) -> list[SharedInput]:
    """All of a layer's matrices that are rounded. A previous op that is a matrix comes before those that it feeds."""
    names, wiring = _names(layer.model), wiring_of(layer.model, layer.index)
    linear = ((path, module) for path, module in layer.module.named_modules() if isinstance(module, nn.Linear))
    left = {module: path for path, module in linear if path not in wiring.unmeasured}
    attention = {layer.projection(name) for name in "qkvo" if layer.has(name)}
    norms = [
        _norm_op(layer.module.get_submodule(path), names) if path else None
        for path in (wiring.attention_norm, wiring.mlp_norm)
    ]

    def take(part: str | None, *modules: Any) -> tuple[Matrix, ...]:
        matrices, start = [], 0
        for module in modules:
            rows, site = module.out_features, f"{layer.index}.{part or left[module]}"
            name, outputs = f"{names[module]}.weight", slice(start, start + rows)
            matrices.append(Matrix(name, module.weight.shape, site, outputs, in_attention=module in attention))
            start += rows
            del left[module]
        return tuple(matrices)

    found = []
    if layer.has("q"):
        joint, alone = ([layer.projection(name) for name in part if layer.has(name)] for part in ("qk", "v"))
        if layer.is_fused:
            found.append(SharedInput(take(None, joint[0]), norms[0]))
        elif all(module in left for module in (*joint, *alone)):
            found.append(SharedInput((*take("qk", *joint), *take("v", *alone)), norms[0]))
        if layer.projection("o") in left:
            found.append(SharedInput(take("o", layer.projection("o")), None))
    if layer.has(MLP):
        inputs, width = list(layer.mlp_inputs.values()), layer.description.mlp.width
        found.append(SharedInput(take(NEURONS, *inputs), norms[1]))
        previous = _previous_op(inputs[-1], names[inputs[-1]], 0, width) if wiring.gated else None
        found.append(SharedInput(take(MLP, layer.mlp_output), previous))
    for experts in experts_in(layer):
        for name in (f"{names[experts.module]}.{matrix}" for matrix in experts.matrices):
            rows, columns = as_shape(layer.model, name)
            stack = Matrix(name, (rows, columns), f"{layer.index}.{experts.path}", slice(None), experts.count)
            found.append(SharedInput((stack,), None))
    # They also occur in shared experts and in linear attention.
    for owner, fused in itertools.product(layer.module.modules(), FUSED):
        if (modules := [own for name in fused if (own := getattr(owner, name, None)) in left])[1:]:
            found.append(SharedInput(tuple(take(None, module)[0] for module in modules), None))
    return [*found, *(SharedInput(take(None, module), None) for module in list(left))]


@dataclass(frozen=True)
class Embeddings:
    """The embedding, and the LM head unless the two are tied."""

    embedding: SharedInput
    output: SharedInput | None
    # Softmax ignores what all of the output layer's rows have in common, unless the logits are capped first.
    may_centre: bool

    @classmethod
    def of(cls, model: Any) -> "Embeddings":
        names, embedding, output = _names(model), model.get_input_embeddings(), model.get_output_embeddings()
        norm, free = final_norm(model), dimensions(model).logit_cap is None

        def alone(module: Any, previous: PreviousOp | None) -> SharedInput:
            return SharedInput(
                (Matrix(f"{names[module]}.weight", module.weight.shape, EMBEDDINGS, slice(None)),), previous
            )

        if output.weight is embedding.weight:
            return cls(alone(embedding, None), None, False)
        previous = _norm_op(norm, names) if final_norm_scales(model) else None
        return cls(alone(embedding, None), alone(output, previous), free)

    @property
    def each(self) -> list[SharedInput]:
        return [self.embedding, *([self.output] if self.output else [])]
