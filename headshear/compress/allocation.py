"""Spending one budget across many menus, at close to the least total error."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Option:
    """A value such as a rank, a window or a block type. `saving` is in the budget's unit."""

    value: Any
    saving: int
    error: float


Menu = Sequence[Option]
UNCHANGED = Option(None, 0, 0.0)


def pareto_front(points: Sequence[tuple[float, float]]) -> list[int]:
    """The indices of the points that no other matches in both coordinates and beats in one. More is better."""
    front: list[int] = []
    for index in sorted(range(len(points)), key=points.__getitem__, reverse=True):
        if not front or points[index][1] > points[front[-1]][1] or points[index] == points[front[-1]]:
            front.append(index)
    return sorted(front, key=lambda index: (points[index][0], index))


def shortfall_and_error(options: Sequence[Option], budget: int) -> tuple[int, float]:
    return max(0, budget - sum(option.saving for option in options)), sum(option.error for option in options)


def _table(menus: Sequence[Menu], name: str, fill: float) -> Tensor:
    rows = [torch.tensor([getattr(option, name) for option in menu], dtype=torch.float64) for menu in menus]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill)


def _at_one_price(savings: Tensor, errors: Tensor, budget: int) -> list[int]:
    """One price for each unit saved picks every menu's option. Bisection finds the lowest that meets the budget."""

    def at_price(log_price: float) -> Tensor:
        return (errors - 10**log_price * savings).argmin(1, keepdim=True)

    low, high = -100.0, 100.0
    for _ in range(64):
        middle = (low + high) / 2
        low, high = (low, middle) if savings.gather(1, at_price(middle)).sum() >= budget else (middle, high)
    choices = at_price(high)
    # The last step of the price overshoots. Hand the surplus back, wherever it buys the most.
    while True:
        surplus = savings.gather(1, choices).sum() - budget
        returned = savings.gather(1, choices) - savings
        gains = (errors.gather(1, choices) - errors).where((returned > 0) & (returned <= surplus), -1)
        menu, option = divmod(int(gains.argmax()), gains.shape[1])
        if gains[menu, option] < 0:
            return choices[:, 0].tolist()
        choices[menu] = option


def _lower_bounds(savings: Tensor, errors: Tensor, combinations: Sequence[Menu], budget: int) -> list[float]:
    """On the error with each combination of lumps. Every price gives one, by Lagrange's duality."""
    top = errors[errors.isfinite()].abs().max().clamp_min(1e-300) / savings.abs().max().clamp_min(1)
    prices = top * torch.logspace(-12, 4, 256, dtype=torch.float64)
    rest = torch.stack([(errors - some[:, None, None] * savings).amin(2).sum(1) for some in prices.split(16)]).flatten()
    saved, lost = (_table(combinations, name, 0).sum(1) for name in ("saving", "error"))
    return ((rest + prices * (budget - saved)[:, None]).amax(1) + lost).tolist()


def choose(menus: Sequence[Menu], budget: int, lumps: Sequence[int] = ()) -> list[Option]:
    """An option from each menu, together saving at least `budget` if they can.

    The steps of the menus in `lumps` are so large that one price would leave much unspent, so each is tried.
    """
    rest = {index: menu for index, menu in enumerate(menus) if index not in lumps}
    tables = [_table([*rest.values()], *kind) for kind in (("saving", 0), ("error", torch.inf)) if rest]
    combinations = list(itertools.product(*(menus[index] for index in lumps)))
    bounds = _lower_bounds(tables[0], tables[1], combinations, budget) if rest and lumps else [0.0] * len(combinations)
    best: list[Option] = []
    for bound, fixed in sorted(zip(bounds, combinations, strict=True), key=lambda pair: pair[0]):
        if best and shortfall_and_error(best, budget) <= (0, bound):
            break
        picks = _at_one_price(tables[0], tables[1], budget - sum(option.saving for option in fixed)) if rest else []
        chosen = dict(zip(lumps, fixed, strict=True)) | {i: rest[i][pick] for i, pick in zip(rest, picks, strict=True)}
        options = [chosen[index] for index in range(len(menus))]
        best = min(best or options, options, key=lambda own: shortfall_and_error(own, budget))
    return best


def choose_evenly(menus: Sequence[Menu], budget: int, sizes: Sequence[int]) -> list[Option]:
    """The baselines' rule: each gives up the same share of its size, or all that it can. Savings rise along a menu."""

    def at_share(share: float) -> list[Option]:
        pairs = zip(menus, sizes, strict=True)
        return [next((option for option in menu if option.saving / size >= share), menu[-1]) for menu, size in pairs]

    low, high = 0.0, 1.0
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if sum(option.saving for option in at_share(middle)) >= budget else (middle, high)
    return at_share(high if budget else 0.0)
