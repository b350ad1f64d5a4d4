"""What an edit changes, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Sliding:
    """Layers that see only the latest `size` tokens, as stock classes express it."""

    size: int
    layers: tuple[int, ...]


@dataclass
class Plan:
    """Settings and tensors that await installing. The model is untouched until then."""

    # By layer: settings to add (docs/reference/formats.md), and new tensors by their names within the layer.
    settings: dict[int, dict[str, Any]] = field(default_factory=dict)
    weights: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    # New tensors by their names in the whole model, as `named_parameters` gives them. Tied ones stay tied.
    parameters: dict[str, Tensor] = field(default_factory=dict)
    rope_parameters: dict[str, Any] | None = None
    # Changes the model's class first, so the tensors above go by that class's names.
    sliding: Sliding | None = None
    # What planning found out, for the results file.
    findings: dict[str, Any] = field(default_factory=dict)

    def add(self, layer: int, settings: dict[str, Any], weights: dict[str, Tensor]) -> None:
        """Give a layer these settings, and these tensors by their names within it."""
        self.settings.setdefault(layer, {}).update(settings)
        self.weights.setdefault(layer, {}).update(weights)

    def for_layer(self, layer: int) -> "Plan":
        return Plan({layer: self.settings.get(layer, {})}, {layer: self.weights.get(layer, {})})
