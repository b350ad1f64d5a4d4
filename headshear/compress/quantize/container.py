"""What an output format can hold of one model, which it says before any rounding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from headshear.compress.quantize.block_types import BlockType, QuantizedMatrix
from headshear.models import Model
from headshear.system import InputError
from headshear.system.disk_cache.entries import tensor_digest


@dataclass(frozen=True)
class Container:
    """Matrices go by the names of the model's parameters."""

    name: str
    # The types for a layer's matrices, the better first among those of equal bits. Others keep 16 bits.
    types: tuple[BlockType, ...]
    # The exact size of the weight file with these types, from shapes alone.
    file_bytes: Callable[[Model, Mapping[str, BlockType]], int]
    # Whether the embedding and the LM head take those types too.
    rounds_embeddings: bool = True
    # Whether Q, K and V must share one type, and likewise an MLP's inputs.
    fuses_projections: bool = False
    # Whether MLPs may differ in width. If not, they may still be pruned, all to one.
    uneven_mlps: bool = False
    # Whether all experts of all layers must share one type, and be rounded as soon as anything is.
    one_expert_type: bool = False
    # Parameters that the file does not take from the model, so that they can be neither rounded nor scaled.
    frozen: frozenset[str] = frozenset()
    # Matrices that the file keeps in one tensor.
    merged: tuple[frozenset[str], ...] = ()
    # The file's order of a matrix's columns, where that is not the model's.
    columns: Mapping[str, Tensor] = field(default_factory=dict)
    # The file's matrices that are not made of measured rows, by its own names. They are rounded without a Hessian.
    extras: Mapping[str, Tensor] = field(default_factory=dict)
    # The relative time that the runtime takes to decode a weight, by the name of its type. None is for 16 bits.
    seconds: Mapping[str | None, float] = field(default_factory=dict)
    # Whether every runtime takes a type, in experts or elsewhere. Those alone are used where they do about as well.
    is_portable: Callable[[BlockType, bool], bool] | None = None
    # Of other weights that go beside the file, such as a vision tower's.
    side_bytes: int = 0
    # The widths that the runtime's KV cache may have.
    cache_bits: tuple[int, ...] = (16,)

    def memory(self, model: Model, types: Mapping[str, BlockType], context: int, cache_bits: int) -> dict[str, int]:
        """The bytes that the runtime takes on its device, by purpose. Empty where that is not known."""
        return {}

    def named_bytes(self, model: Model, name: str) -> int:
        """The size that a name such as Q4_K_M stands for."""
        raise InputError(f"{name} is the name of a GGUF file. For {self.name}, write a size such as 92MB.", "size")

    def with_extras(self, model: Model, rounded: Mapping[str, QuantizedMatrix]) -> dict[str, Tensor]:
        """The parameters that those stand for, once they are rounded. By default they bear their names."""
        return {name: matrix.values().to(model.dtype) for name, matrix in rounded.items()}

    def key(self) -> dict[str, Any]:
        """What else than its types decides how a matrix is rounded."""
        columns = self.columns and tensor_digest(sorted(self.columns.items()))
        return {name: value for name, value in {"frozen": sorted(self.frozen), "columns": columns}.items() if value}
