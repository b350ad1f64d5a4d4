"""A quantised model, as the stage hands it to a format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from headshear.compress.quantize.block_types import BlockType, QuantizedMatrix
from headshear.compress.quantize.container import Container
from headshear.models import Model, Plan
from headshear.models.experts import as_parameter
from headshear.system import track
from headshear.system.disk_cache.mapped import stored


@dataclass(frozen=True)
class QuantizedModel:
    """What a format writes. `model` gives the config, and every tensor that is not here."""

    model: Model
    # Both are by the names of the model's parameters. A stack of experts is one matrix of all their rows.
    matrices: dict[str, QuantizedMatrix] = field(default_factory=dict)
    # Those that AWQ scales or finishing have changed, but that are not rounded.
    rescaled: dict[str, Tensor] = field(default_factory=dict)
    file_bytes: int = 0
    findings: dict[str, Any] = field(default_factory=dict)
    # What it was rounded for, and that one's extras.
    container: Container | None = None
    extras: dict[str, QuantizedMatrix] = field(default_factory=dict)
    # What tells it from the model's other sizes in a file's name, such as 4.25bpw.
    label: str = ""

    @property
    def bits(self) -> float:
        return self.findings.get("bits_per_weight", 16.0)

    @property
    def types(self) -> dict[str, BlockType]:
        return {name: matrix.kind for name, matrix in (self.matrices | self.extras).items()}

    def unrounded(self, name: str) -> Tensor:
        """The values to write for a parameter that is not among the `matrices`."""
        return self.rescaled.get(name, self.model.get_parameter(name).detach())

    def expanded(self) -> Plan:
        """The plan that gives the model the nearest values of its dtype, for scoring it in memory."""
        model, plan = self.model, Plan(parameters=dict(self.rescaled))
        columns = self.container.columns if self.container else {}
        for name, matrix in track(self.matrices.items(), "Installing"):
            values = matrix.values()[:, columns[name].argsort()] if name in columns else matrix.values()
            plan.parameters[name] = stored(model, as_parameter(model, name, values).to(model.dtype))
        plan.parameters |= self.container.with_extras(model, self.extras) if self.container else {}
        return plan


def labels_of(sizes: Sequence[QuantizedModel]) -> list[str]:
    """With as many digits as it takes to tell them apart."""
    for digits in range(2, 8):
        if len({*(labels := [f"{own.bits:.{digits}f}bpw" for own in sizes])}) == len(sizes):
            return labels
    return [f"{own.bits:.2f}bpw-{number}" for number, own in enumerate(sizes, 1)]
