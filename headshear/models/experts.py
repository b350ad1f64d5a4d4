"""A layer's experts. transformers stacks their matrices, and rounding sees a stack as one matrix of all their rows."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from headshear.models.anatomy import Layer, Model, layers_of
from headshear.models.describing.structure import is_experts
from headshear.runtime.experts import SeparateExperts, matrix_names


@dataclass(frozen=True)
class Experts:
    layer: Layer
    # Within the layer.
    path: str

    @property
    def module(self) -> Any:
        return self.layer.module.get_submodule(self.path)

    @property
    def count(self) -> int:
        return len(self.module.down_proj)

    @property
    def matrices(self) -> tuple[str, str]:
        """The module's names for the stack that makes the neurons, and for the one that reads them."""
        return matrix_names(self.module)

    def apart(self) -> Any:
        """The same experts as linear modules, `first` and `second`, with `activate` between them."""
        return SeparateExperts(self.module)


def experts_in(layer: Layer) -> list[Experts]:
    return [Experts(layer, path) for path, module in layer.module.named_modules() if is_experts(module)]


def all_experts(model: Model) -> list[Experts]:
    return [experts for layer in layers_of(model) for experts in experts_in(layer)]


def _is_transposed(model: Model, name: str) -> bool:
    return getattr(model.get_submodule(name.rpartition(".")[0]), "is_transposed", False)


def as_rows(model: Model, name: str, values: Tensor | None = None) -> Tensor:
    """A parameter, or other values in its shape. A stack of experts is given as [experts * outputs, inputs]."""
    values = model.get_parameter(name).detach() if values is None else values
    return (values.mT if _is_transposed(model, name) else values).flatten(0, 1) if values.ndim == 3 else values


def as_shape(model: Model, name: str) -> tuple[int, ...]:
    """That of `as_rows`, which may copy."""
    if len(shape := model.get_parameter(name).shape) != 3:
        return tuple(shape)
    rows, columns = reversed(shape[1:]) if _is_transposed(model, name) else shape[1:]
    return shape[0] * rows, columns


def as_parameter(model: Model, name: str, rows: Tensor) -> Tensor:
    """The inverse of `as_rows`, for any number of columns."""
    if (like := model.get_parameter(name)).ndim != 3:
        return rows
    stack = rows.unflatten(0, (len(like), -1))
    return stack.mT if _is_transposed(model, name) else stack
