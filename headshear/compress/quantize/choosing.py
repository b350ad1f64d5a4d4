"""Choosing a block type for every matrix: the least error within a size, and then speed where that comes cheaply."""

import itertools
from dataclasses import replace

from headshear.calibration.sites import EMBEDDINGS, NEURONS
from headshear.compress.allocation import Option, choose, shortfall_and_error
from headshear.compress.quantize.matrices import EXTRA, Embeddings, Matrix
from headshear.compress.quantize.storage import Errors, Group, Storage, Types, weights_in
from headshear.models import Model
from headshear.models.description import chosen_experts

# The share by which the error may exceed the least, for faster decoding.
TOLERANCES = {"quality": 0.03, "speed": 0.25}
# And for types that more runtimes take.
_FOR_PORTABLE = 0.25
_HALVINGS = 8
Menus = dict[Group, list[Option]]


def _weights_read(model: Model, matrix: Matrix) -> float:
    """For one token."""
    embeddings = Embeddings.of(model) if matrix.site == EMBEDDINGS else None
    if matrix.site == EXTRA or (embeddings and embeddings.output and matrix in embeddings.embedding.matrices):
        return 0
    return weights_in([matrix]) * (chosen_experts(model) / matrix.experts if matrix.experts else 1)


def _alike_inputs(menus: Menus) -> Menus:
    """With one type for the matrices that make an MLP's neurons, which a GPU then runs as one."""
    joined: Menus = {}
    for _, run in itertools.groupby(menus, lambda group: group[0].site if group[0].site.endswith(NEURONS) else group):
        groups = list(run)
        offers = [{option.value: option for option in menus[group]} for group in groups]
        joined[sum(groups, ())] = [
            Option(kind, sum(own[kind].saving for own in offers), sum(own[kind].error for own in offers))
            for kind in offers[0]
            if all(kind in own for own in offers)
        ]
    return joined


def _cheapest(storage: Storage, menus: Menus, needed: int) -> dict[Group, Option]:
    lumps = [index for index, group in enumerate(menus) if storage.is_lump(group)]
    return dict(zip(menus, choose(list(menus.values()), needed, lumps), strict=True))


def _for_speed(model: Model, storage: Storage, menus: Menus, needed: int, tolerance: float) -> Menus:
    """With each option's time added to its error, at the highest price that stays within the tolerance."""

    def error(priced: Menus) -> float:
        chosen = _cheapest(storage, priced, needed).items()
        return sum(menus[group][priced[group].index(option)].error for group, option in chosen)

    limit, apart, menus = (1 + tolerance) * error(menus), menus, _alike_inputs(menus)
    menus = menus if error(menus) <= limit else apart
    seconds, read = storage.container.seconds, {own: sum(_weights_read(model, m) for m in own) for own in menus}
    unit = limit / (min(seconds.values()) * max(1, sum(read.values())))

    def priced(power: float) -> Menus:
        def cost(group: Group, option: Option) -> float:
            return option.error + unit * 10**power * read[group] * seconds[option.value and option.value.name]

        return {group: [replace(own, error=cost(group, own)) for own in menu] for group, menu in menus.items()}

    best, low, high = menus, -3.0, 1.5
    for _ in range(_HALVINGS):
        trial = priced(middle := (low + high) / 2)
        best, low, high = (trial, middle, high) if error(trial) <= limit else (best, low, middle)
    return best


def _portable(storage: Storage, menus: Menus, needed: int) -> Menus:
    if not (is_portable := storage.container.is_portable):
        return menus
    plain = {
        group: [own for own in menu if not own.value or is_portable(own.value, bool(group[0].experts))] or menu
        for group, menu in menus.items()
    }
    (_, least), (shortfall, error) = (
        shortfall_and_error([*_cheapest(storage, either, needed).values()], needed) for either in (menus, plain)
    )
    return plain if not shortfall and error <= (1 + _FOR_PORTABLE) * least else menus


def types_within(model: Model, storage: Storage, errors: Errors, size: int, prefer: str | None) -> Types:
    """Those of the best file of at most `size` bytes, which must be possible. Without `prefer`, speed is ignored."""
    if (needed := storage.container.file_bytes(model, {}) - size) <= 0:
        return {}
    menus = _portable(storage, storage.menus(model, errors), needed)
    if prefer and storage.container.seconds:
        menus = _for_speed(model, storage, menus, needed, TOLERANCES[prefer])
    while True:
        chosen = _cheapest(storage, menus, needed)
        types = {matrix.name: option.value for group, option in chosen.items() for matrix in group if option.value}
        # Padding and headers make a file's size not quite the sum of its matrices'.
        if (excess := storage.container.file_bytes(model, types) - size) <= 0:
            return types
        assert not shortfall_and_error([*chosen.values()], needed)[0], "the size was below the least"
        needed = sum(option.saving for option in chosen.values()) + excess
