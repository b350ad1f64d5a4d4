"""Each matrix's estimated error in every type that it can take, and its rounding to the chosen one, kept on disk."""

import functools
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headshear.calibration.collecting import cached_hessians
from headshear.calibration.experts import expert_hessians, unreached
from headshear.calibration.hessians import Hessians
from headshear.calibration.sequences import Sequences
from headshear.calibration.sites import EMBEDDINGS, places_of
from headshear.compress.quantize.awq import Scaling, scalings_of
from headshear.compress.quantize.batches import Batch, matrices_at_once
from headshear.compress.quantize.block_types import BlockType, QuantizedMatrix, stacked
from headshear.compress.quantize.hessians import Measured
from headshear.compress.quantize.ldl import Root
from headshear.compress.quantize.matrices import EXTRA, Embeddings, Matrix, SharedInput
from headshear.compress.quantize.storage import Storage, Types, weights_in
from headshear.models import Model
from headshear.models.experts import Experts, as_rows
from headshear.system import Step, begin_step, log, track
from headshear.system.devices import solver_device
from headshear.system.disk_cache.entries import cache_path, read_entry, write_entry
from headshear.system.disk_cache.mapped import release, stored_all
from headshear.system.heap import trim_heap
from headshear.system.processes import count, gathered, own

# Raise it whenever the same Hessians would give another rounding.
_VERSION = 7
# An error is estimated from one row in this many, within these limits. An expert is one of many, and needs fewer.
_SAMPLED_EVERY, FEWEST_SAMPLED, _MOST_SAMPLED, _SAMPLED_OF_AN_EXPERT = 128, 48, 384, 8
# What a weight of an extra is taken to cost, over a typical measured one in the same type: half a bit.
_WITHOUT_FEEDBACK = 2
# On other text, errors in attention can grow twice as much as the rest. Where they do not, this hedge costs about 1%.
_IN_ATTENTION = 1.5
Entry = dict[str, Tensor]


@dataclass(frozen=True)
class Estimates:
    """What choosing needs to know of some matrices, by the names of parameters."""

    scalings: dict[str, Scaling]
    # The norms and biases that go with the scalings.
    vectors: dict[str, Tensor]
    # In the order of the types that each was offered.
    errors: dict[str, list[float]]
    # The experts that no calibration token was sent to.
    unreached: int

    def to_entry(self) -> Entry:
        entry = {f"{part}/{name}": values for name, one in self.scalings.items() for part, values in vars(one).items()}
        entry |= {f"vectors/{name}": values for name, values in self.vectors.items()}
        entry |= {f"errors/{name}": torch.tensor(errors, dtype=torch.float64) for name, errors in self.errors.items()}
        return {key: values.cpu().clone() for key, values in entry.items()} | {
            "unreached/": torch.tensor(self.unreached)
        }

    @classmethod
    def of(cls, entries: list[Entry]) -> "Estimates":
        found: dict[str, Entry] = defaultdict(dict)
        for key, values in (pair for entry in entries for pair in entry.items()):
            found[key.partition("/")[0]][key.partition("/")[2]] = values
        scalings = {
            name: Scaling(rows, found["columns"][name], found["centre"][name]) for name, rows in found["rows"].items()
        }
        errors = {name: values.tolist() for name, values in found["errors"].items()}
        return cls(scalings, found["vectors"], errors, sum(int(entry["unreached/"]) for entry in entries))


def _matrices(part: list[SharedInput]) -> list[Matrix]:
    return [matrix for shared in part for matrix in shared.matrices]


class Quantizer:
    """One measurement of a model, from which a file of any size is only a choice and its rounding."""

    def __init__(self, model: Model, sequences: Sequences, storage: Storage) -> None:
        self.model, self.sequences, self.storage, self._parts = model, sequences, storage, storage.parts(model)
        self.key = sequences.key(model) | {"rounding": _VERSION} | storage.container.key()
        self.matrices = [matrix for part in self._parts for matrix in _matrices(part)]
        self._device = solver_device(model.device)
        offers = [
            {m.name: [repr(kind) for kind in storage.types_for(m)] for m in _matrices(part)} for part in self._parts
        ]
        paths = [{"": cache_path("roundings", self.key | {"offers": offer})} for offer in offers]
        self.estimates = Estimates.of([found[""] for found in self._cached(paths, self._estimate, Step.ESTIMATING)])

    def _cached(
        self,
        paths: list[dict[str, Path]],
        work: Callable[[list[SharedInput], list[str], Hessians], dict[str, Entry]],
        step: Step,
    ) -> list[dict[str, Entry]]:
        """For each part, its entries by name. They are mapped from the cache, so only those in use take memory."""
        found = [{name: entry for name, path in own.items() if (entry := read_entry(path, True))} for own in paths]
        missing = [index for index, own in enumerate(paths) if len(found[index]) < len(own)]
        if any(found):
            log.info("Reusing cached roundings (%d of %d).", sum(map(len, found)), sum(map(len, paths)))
        sites = list(dict.fromkeys(matrix.site for index in missing for matrix in _matrices(self._parts[index])))
        hessians = cached_hessians(self.model, self.sequences, sites, holds_out=True)
        trim_heap()
        begin_step(step)
        # Each process rounds one part at a time, so that no more than that waits in memory to be shared.
        for start in track(
            range(0, len(missing), count()), "Rounding" if step is Step.ROUNDING else "Estimating errors"
        ):
            turn = missing[start : start + count()]
            with torch.no_grad():
                made = [
                    work(self._parts[i], [name for name in paths[i] if name not in found[i]], hessians)
                    for i in own(turn)
                ]
            for index, entries in zip(turn, gathered(made), strict=True):
                for name, entry in entries.items():
                    write_entry(paths[index][name], entry)
                    found[index][name] = read_entry(paths[index][name], mapped=True) or stored_all(self.model, entry)
            trim_heap()
        return found

    def _sites(self, matrices: list[Matrix], hessians: Hessians) -> Iterator[tuple[list[Matrix], Measured]]:
        """The matrices that are measured together, other than experts."""
        for site, group in itertools.groupby((m for m in matrices if not m.experts), key=lambda matrix: matrix.site):
            together = list(group)
            if site != EMBEDDINGS:
                columns = self.storage.container.columns.get(together[0].name)
                yield together, Measured.at(site, hessians, self._device).reordered(columns)
            else:
                embeddings = Embeddings.of(self.model)
                embeds = together[0] in embeddings.embedding.matrices
                yield (
                    together,
                    Measured.of_embedding(hessians, embeds, not (embeds and embeddings.output), self._device),
                )

    def _columns(self, matrix: Matrix, measured: Measured, is_final: bool) -> Root:
        """In an order that suits every type on offer."""
        kinds = self.storage.types_for(matrix)
        return measured.columns(
            [max((kind.vector for kind in kinds), default=1), *(kind.group for kind in kinds)], is_final
        )

    def _batch(self, name: str, scaling: Scaling, row_weights: Tensor, columns: Root, rows: Root | None) -> Batch:
        """Of one matrix, under its AWQ scales, and on the device that rounds it."""
        scaling = scaling.to(device := self.model.device)
        values, order = self.model.get_parameter(name), self.storage.container.columns.get(name)
        weight = functools.partial(scaling.applied, values if order is None else values.detach()[:, order])
        row_weights = row_weights.to(device) / scaling.rows.square()
        return Batch(
            [weight],
            row_weights,
            columns.to(device).scaled(scaling.columns),
            rows and rows.to(device).scaled(scaling.rows),
        )

    def _stacks(self, part: list[SharedInput], hessians: Hessians) -> Iterator[tuple[list[Matrix], Experts, Entry]]:
        """The two stacks of each set of experts, with the tokens that those were sent."""
        for site, pair in itertools.groupby((m for m in _matrices(part) if m.experts), key=lambda stack: stack.site):
            routed = {key.removeprefix(f"{site}."): own for key, own in hessians.items() if key.startswith(f"{site}.")}
            yield list(pair), Experts(*places_of(self.model, [site])[site]), routed

    def _experts(self, part: list[SharedInput], hessians: Hessians) -> Iterator[tuple[Matrix, list[Any], Measured]]:
        """A few experts' matrices of one stack at a time, with their own Hessians."""
        for stacks, experts, routed in self._stacks(part, hessians):
            shapes = [(stack.shape[0] // stack.experts, stack.shape[1]) for stack in stacks]
            step, apart = min(matrices_at_once(shape, self.model.device) for shape in shapes), experts.apart()
            each: Iterator[Any] = zip(
                apart.first, apart.second, expert_hessians(experts, routed, self._device), strict=True
            )
            while some := list(itertools.islice(each, step)):
                for side, stack in enumerate(stacks):
                    weights = [
                        own[side].weight.detach().to(self.model.device, torch.float32).__getitem__ for own in some
                    ]
                    yield stack, weights, Measured.of([own[2][side] for own in some], self._device)

    def _dense_estimates(self, plain: list[SharedInput], hessians: Hessians) -> Estimates:
        roots, found, errors, embeddings = {}, {}, {}, Embeddings.of(self.model)
        for together, measured in self._sites(_matrices(plain), hessians):
            roots[together[0].site] = root = self._columns(together[0], measured, False)
            costs = root.costs()[0]
            for matrix, prices in zip(together, measured.prices(root, [m.outputs for m in together]), strict=True):
                found[matrix.name] = prices, costs * prices.mean(), measured.row_weights(matrix.outputs)[0]
            del measured
        centred = embeddings.output.matrices[0].name if embeddings.output and embeddings.may_centre else None
        scalings, vectors = scalings_of(self.model, plain, {name: own[1:] for name, own in found.items()}, centred)
        for matrix in _matrices(plain):
            (prices, _, row_weights), scaling = found[matrix.name], scalings[matrix.name]
            batch = self._batch(matrix.name, scaling, row_weights[None], roots[matrix.site], None)
            rows = max(FEWEST_SAMPLED, min(_MOST_SAMPLED, matrix.shape[0] // _SAMPLED_EVERY))
            errors[matrix.name] = batch.errors(self.storage.types_for(matrix), prices, rows)
        return Estimates(scalings, vectors, errors, 0)

    def _expert_errors(self, part: list[SharedInput], hessians: Hessians) -> dict[str, list[float]]:
        found, everything = defaultdict(list), slice(None)
        for stack, weights, measured in self._experts(part, hessians):
            root = self._columns(stack, measured, False)
            batch = Batch(weights, measured.row_weights(everything), root.to(self.model.device))
            prices = measured.prices(root, [everything])[0]
            rows = max(_SAMPLED_OF_AN_EXPERT, FEWEST_SAMPLED // stack.experts)
            found[stack.name].append(batch.errors(self.storage.types_for(stack), prices, rows))
        return {name: [*map(sum, zip(*batches, strict=True))] for name, batches in found.items()}

    def _estimate(self, part: list[SharedInput], _: list[str], hessians: Hessians) -> dict[str, Entry]:
        dense = self._dense_estimates([shared for shared in part if not shared.matrices[0].experts], hessians)
        missed = sum(unreached(experts, routed) for _, experts, routed in self._stacks(part, hessians))
        errors = dense.errors | self._expert_errors(part, hessians)
        return {"": replace(dense, errors=errors, unreached=missed).to_entry()}

    def _round(self, types: Types, part: list[SharedInput], names: list[str], hessians: Hessians) -> dict[str, Entry]:
        wanted, alike, pieces = [m for m in _matrices(part) if m.name in names], defaultdict(list), defaultdict(list)
        for together, measured in self._sites(wanted, hessians):
            root = self._columns(together[0], measured, True)
            for m in together:
                own = measured.row_weights(m.outputs), root, measured.rows(m.outputs)
                batch = self._batch(m.name, self.estimates.scalings[m.name], *own)
                alike[types[m.name], m.shape, m.site == EMBEDDINGS, batch.rows is None].append((m.name, batch))
            del measured
        for (kind, shape, is_embedding, _), members in alike.items():
            for start in range(0, len(members), step := matrices_at_once(shape, self.model.device)):
                some = dict(members[start : start + step])
                rounded = Batch.joined(list(some.values())).rounded(kind, is_embedding)
                for place, name in enumerate(some):
                    pieces[name].append(rounded.rows(slice(place * shape[0], (place + 1) * shape[0])))
                release()
        for stack, weights, measured in self._experts(part if any(m.experts for m in wanted) else [], hessians):
            if stack in wanted:
                root = self._columns(stack, measured, True).to(self.model.device)
                pieces[stack.name].append(
                    Batch(weights, measured.row_weights(slice(None)), root).rounded(types[stack.name])
                )
                release()
        return {name: stacked(own).tensors() for name, own in pieces.items()}

    @functools.cached_property
    def _typical_error(self) -> float:
        """Of one weight, if each bit less makes it four times as large, at no bits."""
        return statistics.median(
            self.error(matrix, kind) * 4**kind.bits / weights_in([matrix])
            for matrix in self.matrices
            for kind in self.storage.types_for(matrix)
        )

    def error(self, matrix: Matrix, kind: BlockType) -> float:
        if matrix.site == EXTRA:
            return _WITHOUT_FEEDBACK * self._typical_error * weights_in([matrix]) / 4**kind.bits
        return self.estimates.errors[matrix.name][self.storage.types_for(matrix).index(kind)]

    def price(self, matrix: Matrix, kind: BlockType) -> float:
        """What types are chosen by."""
        return self.error(matrix, kind) * (_IN_ATTENTION if matrix.in_attention else 1)

    def predicted_kl(self, types: Types) -> float:
        return sum(self.error(matrix, types[matrix.name]) for matrix in self.matrices if matrix.name in types) / 2

    def rounded(self, types: Types) -> dict[str, QuantizedMatrix]:
        """The matrices of these names in these types."""
        names = ([matrix.name for matrix in _matrices(part) if matrix.name in types] for part in self._parts)
        paths = [{name: cache_path("roundings", self.key | {name: repr(types[name])}) for name in own} for own in names]
        found = self._cached(paths, functools.partial(self._round, types), Step.ROUNDING)
        return {
            name: QuantizedMatrix(types[name], **part[name])
            for part, own in zip(found, paths, strict=True)
            for name in own
        }

    def rounded_in_place_of(self, matrix: Matrix, rows: Tensor, kind: BlockType, hessians: Hessians) -> QuantizedMatrix:
        """Other `rows` for a dense matrix, which are under its scales already."""
        [(_, measured)] = self._sites([matrix], hessians)
        weighting = measured.row_weights(matrix.outputs), self._columns(matrix, measured, True)
        batch = self._batch(
            matrix.name, self.estimates.scalings[matrix.name], *weighting, measured.rows(matrix.outputs)
        )
        del measured, weighting
        return replace(batch, weights=[rows.to(self.model.device).__getitem__]).rounded(kind)

    def unrounded(self, name: str) -> Tensor:
        """The rows of a matrix that keeps its bits, under the same scales as the rest."""
        scaling = self.estimates.scalings.get(name)
        return scaling.applied(self.model.get_parameter(name)) if scaling else as_rows(self.model, name)
