"""Letting fewer MLP neurons compete with fewer bits, for the same bytes.

An MLP that keeps a share of its weights is taken to keep that share of its rounding error and of its bytes. That only
chooses the widths: the pruned model is then measured and rounded anew.
"""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from headshear.admission.edits import obstacle
from headshear.calibration.calibrator import Memo
from headshear.calibration.sequences import Sequences
from headshear.calibration.sites import NEURONS
from headshear.compress.allocation import UNCHANGED, Option, choose, pareto_front, shortfall_and_error
from headshear.compress.planning.planner import Planner
from headshear.compress.planning.providers import Provider, Prune
from headshear.compress.quantize.quantizer import Quantizer
from headshear.compress.quantize.storage import Group, Storage, weights_in
from headshear.models import MLP, Layer, Model, Plan, layers_of, outlined
from headshear.models.wiring import width_key
from headshear.system.disk_cache.entries import cached

# An MLP keeps at least this share of its neurons. Well before that, little is left of a model.
_NARROWEST = 0.25
# Pruning is looked into within this many bits a weight of the least that rounding alone can give.
_NEAR_THE_FLOOR = 0.5
# It costs a second calibration, and its estimate is rough, so it must promise this much less error.
_WORTHWHILE = 0.95


def _best(options: Iterable[Option]) -> list[Option]:
    given = list(options)
    return [given[index] for index in pareto_front([(option.saving, -option.error) for option in given])]


@dataclass(frozen=True)
class Pruning:
    model: Model
    storage: Storage

    def _provider(self, layer: Layer) -> Prune:
        """Widths keep to whole blocks: the largest, unless that leaves too few to choose from."""
        full, names = layer.description.mlp.width, self.storage.allowed
        kinds = [kind for kind in self.storage.container.types if kind.name in (names or [kind.name])]
        blocks = [kind.block for kind in kinds if full % kind.block == 0]
        step = max((block for block in blocks if 8 * block <= full), default=min(blocks, default=full))
        return Prune(layer, MLP, tuple(w for w in reversed(range(step, full, step)) if w >= _NARROWEST * full))

    @functools.cached_property
    def providers(self) -> list[Provider]:
        if obstacle(self.model, "mlp_width") or not (self.storage.container.uneven_mlps or width_key(self.model)):
            return []
        found = (self._provider(layer) for layer in layers_of(self.model) if layer.has(MLP))
        return [provider for provider in found if provider.sizes]

    def _least_bytes(self, widths: Iterable[int | None]) -> int:
        pairs = zip(self.providers, widths, strict=True)
        plan = Plan({provider.layer.index: {MLP: width} for provider, width in pairs if width})
        return self.storage.least_bytes(outlined(self.model, plan))

    def least_bytes(self) -> int:
        return self._least_bytes(provider.sizes[-1] for provider in self.providers)

    def _errors(self, sequences: Sequences, planner: "functools.partial[Planner]") -> list[list[float]]:
        """Kept on disk, so that a size which prunes nothing decomposes nothing."""

        def measure() -> dict[str, Tensor]:
            return {
                str(i): torch.tensor([o.error for o in part.options]).double() for i, part in enumerate(planner().parts)
            }

        offers = [(provider.layer.index, provider.sizes) for provider in self.providers]
        found = cached("probes", sequences.key(self.model) | {"pruning": offers}, measure)
        return [found[str(index)].tolist() for index in range(len(offers))]

    def _menu(
        self, provider: Provider, errors: list[float], types: dict[Group, list[Option]], each: int
    ) -> list[Option]:
        """Takes the MLP's matrices out of `types`, and offers each of its widths with each mix of their types."""
        sites, mixes = [f"{provider.layer.index}.{part}" for part in (MLP, NEURONS)], [UNCHANGED]
        for group in (groups := [group for group in types if group[0].site in sites]):
            pairs = itertools.product(mixes, types.pop(group))
            mixes = _best(
                Option(None, first.saving + second.saving, first.error + second.error) for first, second in pairs
            )
        menu, total = list(mixes), sum(map(weights_in, groups))
        for (width, saving), error in zip(provider.offers.items(), errors, strict=True):
            kept = 1 - saving / total
            menu += [Option(width, saving * each + int(mix.saving * kept), error + mix.error * kept) for mix in mixes]
        return menu

    def _widths(self, menus: list[list[Option]], lumps: list[int], needed: int) -> list[int | None]:
        """The width that each provider takes, or None. Providers' menus come first."""
        count = len(self.providers)

        def best(*widths: int | None) -> list[Option]:
            cut = (_best(option for option in menu if not widths or option.value in widths) for menu in menus[:count])
            return choose([*cut, *menus[count:]], needed, lumps)

        pruned = [best()] if self.storage.container.uneven_mlps else map(best, self.providers[0].sizes)
        chosen, plain = min(pruned, key=lambda options: shortfall_and_error(options, needed)), best(None)
        shortfall, error = shortfall_and_error(plain, needed)
        worthwhile = shortfall or shortfall_and_error(chosen, needed)[1] < _WORTHWHILE * error
        return [option.value for option in (chosen if worthwhile else plain)[:count]]

    def plan(self, sequences: Sequences, size: int, memo: Memo) -> Plan:
        """Widths under which a file of `size` bytes is possible. It may be no less than `least_bytes`."""
        model, storage = self.model, self.storage
        margin = _NEAR_THE_FLOOR * sum(map(weights_in, storage.groups(model))) / 8
        if not self.providers or size >= storage.least_bytes(model) + margin:
            return Plan()
        planner = functools.partial(Planner.prepare, model, self.providers, "fisher", sequences, False, memo)
        types, each = storage.menus(model, Quantizer(model, sequences, storage).price), storage.plain_width(model)
        errors = self._errors(sequences, planner)
        menus = [self._menu(*pair, types, each) for pair in zip(self.providers, errors, strict=True)]
        lumps = [len(menus) + index for index, group in enumerate(types) if storage.is_lump(group)]
        needed = storage.container.file_bytes(model, {}) - size
        for attempt in range(8):
            widths = self._widths([*menus, *types.values()], lumps, needed)
            if (excess := self._least_bytes(widths) - size) <= 0:
                break
            needed += excess * 2**attempt
        else:
            widths = [provider.sizes[-1] for provider in self.providers]
        if not any(widths):
            return Plan()
        by_width = ({option.value: option for option in part.options} for part in planner().parts)
        return planner().for_options([own.get(w, UNCHANGED) for own, w in zip(by_width, widths, strict=True)], True)
