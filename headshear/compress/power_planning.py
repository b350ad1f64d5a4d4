"""Plans under the per-head power rule."""

from dataclasses import dataclass

from torch import Tensor

from headshear.compress.calibration import Calibrator
from headshear.compress.power import kept_directions, measure_power
from headshear.core.anatomy import Layer, Model
from headshear.core.cache import cached
from headshear.core.plans import Plan
from headshear.core.runtime.families import head_dim
from headshear.core.weights import factored_by_head


@dataclass(frozen=True)
class PowerRule:
    model: Model
    # The heads that may be cut, by layer index and "q" or "k".
    heads: dict[tuple[int, str], list[int]]
    rank_limit: int
    min_rank: int

    def _saving(self, rank: int) -> int:
        width, hidden = head_dim(self.model.config), self.model.config.hidden_size
        return width * hidden - rank * (width + hidden)

    def most(self) -> int:
        return sum(map(len, self.heads.values())) * self._saving(self.min_rank)

    def measure(self, calibrator: Calibrator, windows: Tensor, count_bias: bool) -> dict[str, Tensor]:
        indices = sorted({index for index, _ in self.heads})
        key = calibrator.key(self.model, windows) | {"layers": indices, "count_bias": count_bias}
        layers = [Layer(self.model, index) for index in indices]
        return cached("powers", key, lambda: measure_power(self.model, layers, windows, calibrator.compute, count_bias))

    def _cuts(self, powers: dict[str, Tensor], threshold: float) -> dict[tuple[int, str], dict[int, Tensor]]:
        """The directions that each head keeps, for the heads whose effective rank is under the limit."""
        cuts: dict[tuple[int, str], dict[int, Tensor]] = {}
        for (index, name), heads in self.heads.items():
            for head in heads:
                kept = kept_directions(powers[f"{index}.{name}.shares"][head], threshold, self.min_rank)
                if len(kept) < self.rank_limit:
                    cuts.setdefault((index, name), {})[head] = kept
        return cuts

    def threshold_for(self, powers: dict[str, Tensor], budget: int) -> float:
        """The highest threshold that removes at least `budget` parameters."""
        low, high = 0.0, 1.0
        for _ in range(24):
            middle = (low + high) / 2
            saved = sum(self._saving(len(kept)) for cut in self._cuts(powers, middle).values() for kept in cut.values())
            low, high = (middle, high) if saved >= budget else (low, middle)
        return low

    def plan(self, powers: dict[str, Tensor], threshold: float) -> Plan:
        cuts = self._cuts(powers, threshold)
        plan = Plan(findings={"threshold": threshold, "heads_truncated": sum(map(len, cuts.values()))})
        for (index, name), cut in cuts.items():
            layer, up, down = Layer(self.model, index), powers[f"{index}.{name}.up"], powers[f"{index}.{name}.down"]
            heads = [
                (up[head][:, cut[head]], down[head][cut[head]]) if head in cut else (None, dense)
                for head, dense in enumerate(layer.weight(name).cpu().split(head_dim(self.model.config)))
            ]
            plan.add(index, *factored_by_head(layer, name, heads))
        return plan
