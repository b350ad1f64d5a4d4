"""From a model and calibration sequences to a plan that meets a budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from headshear.calibration.calibrator import Memo
from headshear.calibration.collecting import cached_hessians
from headshear.calibration.hessians import Hessians
from headshear.calibration.sequences import Sequences
from headshear.compress.allocation import UNCHANGED, Option, choose, choose_evenly
from headshear.compress.planning.providers import Part, Provider, decomposed, make_part
from headshear.compress.planning.spot_checks import check_parts, corrected, is_checked
from headshear.compress.pruning.compensation import compensated_if_closer
from headshear.models import MLP, Model, Plan, model_digest
from headshear.models.changes.weights import LayerChange
from headshear.system import Step, begin_step
from headshear.system.devices import is_accelerator, solver_device
from headshear.system.disk_cache.entries import cached
from headshear.system.disk_cache.mapped import is_large, stored_weights
from headshear.system.processes import gathered, own
from headshear.system.threads import side_by_side

Weighting = Literal["fisher", "whitened", "svd"]


def _in_turn(model: Model) -> bool:
    return is_large(model) or is_accelerator(solver_device(model.device))


def _parts(model: Model, providers: Sequence[Provider], hessians: Hessians | None) -> list[Part]:
    """Each process decomposes its own run of them, and can solve only those."""
    begin_step(Step.DECOMPOSING)
    found = side_by_side(partial(decomposed, hessians=hessians), own(providers), "Decomposing", _in_turn(model))
    solvers = dict(zip(own(range(len(providers))), (solve for _, solve in found), strict=True))
    all_errors = gathered([errors for errors, _ in found])
    return [make_part(provider, all_errors[index], solvers.get(index)) for index, provider in enumerate(providers)]


@dataclass(frozen=True)
class Planner:
    """Parts that are measured and decomposed, so that any budget is only a choice among their options."""

    model: Model
    weighting: Weighting
    parts: list[Part]
    # Both are None for the svd weighting alone.
    sequences: Sequences | None
    hessians: Hessians | None
    uniform: bool

    @classmethod
    def prepare(
        cls,
        model: Model,
        providers: Sequence[Provider],
        weighting: Weighting,
        sequences: Sequences | None,
        uniform: bool,
        memo: Memo,
    ) -> "Planner":
        """`uniform` takes the same share from every part."""
        sites = list(dict.fromkeys(provider.site for provider in providers))
        offers = [(provider.layer.index, provider.name, provider.sizes) for provider in providers]
        key = sequences.key(model) if sequences else {"model": model_digest(model)}
        key |= {"weighting": weighting, "offers": offers}

        def decompose() -> "Planner":
            hessians = cached_hessians(model, sequences, sites, weighting == "fisher") if sequences else None
            parts = _parts(model, providers, hessians)
            if sequences and weighting == "fisher" and not uniform and any(map(is_checked, parts)):
                checks = cached("probes", key, lambda: check_parts(model, parts, sequences.tokens))
                parts = corrected(parts, checks["divergences"])
            return cls(model, weighting, parts, sequences, hessians, uniform)

        return memo.get((key, id(model), uniform), decompose)

    def for_budget(self, budget: int, drift: bool) -> Plan:
        """The plan that removes at least `budget` parameters."""
        menus, sizes = [[UNCHANGED, *part.options] for part in self.parts], [u.layer.size(u.name) for u in self.parts]
        return self.for_options(choose_evenly(menus, budget, sizes) if self.uniform else choose(menus, budget), drift)

    @torch.no_grad()
    def for_options(self, options: list[Option], drift: bool) -> Plan:
        """The plan in which each part takes that option."""
        plan, model = Plan(), self.model
        chosen = [index for index, option in enumerate(options) if option is not UNCHANGED]

        def solve(index: int) -> LayerChange:
            settings, weights = self.parts[index].solve(options[index].value)
            return settings, stored_weights(model, {name: values.cpu() for name, values in weights.items()})

        begin_step(Step.SOLVING)
        mine = [index for index in chosen if index in own(range(len(options)))]
        solved = dict(zip(mine, side_by_side(solve, mine, "Solving", _in_turn(model)), strict=True))
        for index in chosen:
            # One at a time, since a large model's would not fit in memory together.
            [(settings, weights)] = gathered([solved.pop(index)] if index in solved else [])
            plan.add(self.parts[index].layer.index, settings, stored_weights(model, weights))
        first_cut = min(plan.settings, default=0)
        mlps = [part.layer.index for part in self.parts if part.name == MLP and part.layer.index >= first_cut]
        if drift and chosen and mlps and self.weighting == "fisher" and self.hessians and self.sequences:
            begin_step(Step.COMPENSATING)
            token_weights = {index: self.hessians[f"{index}.{MLP}.weights"] for index in mlps}
            return compensated_if_closer(model, plan, self.sequences.tokens, token_weights, self.sequences.compute)
        return plan
