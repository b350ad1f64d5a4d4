"""Where the converter has put a model's parameters, found by their contents.

It renames, splits, joins, stacks and reorders, but it nearly always keeps a matrix's rows whole.
"""

import bisect
import functools
import re
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from headshear.formats.gguf.files import FLOATS, GgufFile
from headshear.models import Model
from headshear.models.description import decoder_of, stack_of
from headshear.models.experts import as_rows
from headshear.system import track
from headshear.system.disk_cache.mapped import release

_HASHED_AT_ONCE = 2**22
_BLOCK = re.compile(r"blk\.(\d+)\.")


@dataclass(frozen=True)
class Piece:
    """These rows of a tensor are those of a parameter."""

    places: Tensor
    parameter: str
    rows: Tensor


@dataclass(frozen=True)
class Placement:
    """How one tensor of a file is made. A vector counts as one row, and a stack of experts as all their rows."""

    pieces: tuple[Piece, ...]
    # The parameters' column that each of the tensor's holds, unless they are in order.
    columns: Tensor | None = None
    # Whether the tensor's last two axes must change places first.
    is_transposed: bool = False
    offset: float = 0.0

    @property
    def parameters(self) -> frozenset[str]:
        return frozenset(piece.parameter for piece in self.pieces)

    def restore(self, stored: Tensor, parameter: str, rows: Tensor) -> None:
        """Write the tensor's values into the rows of one of its parameters."""
        values = _rows(stored.mT if self.is_transposed else stored)
        for piece in (piece for piece in self.pieces if piece.parameter == parameter):
            own = values[piece.places] - self.offset
            rows[piece.rows] = (own if self.columns is None else own[:, self.columns.argsort()]).to(rows)


def _rows(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1])


def rows_of(model: Model, name: str, values: Tensor | None = None) -> Tensor:
    """A parameter, or other values in its shape."""
    return _rows(torch.atleast_1d(as_rows(model, name, values)))


def block_of(name: str) -> int | None:
    return int(found[1]) if (found := _BLOCK.match(name)) else None


def text_parameters(model: Model) -> dict[int | None, list[str]]:
    """The names of those that text passes through, by their layer. None stands for the rest."""
    layers = {id(own): index for index, layer in enumerate(stack_of(model)) for own in layer.parameters()}
    used = {id(own) for part in (decoder_of(model), model.get_output_embeddings()) for own in part.parameters()}
    found: dict[int | None, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if id(parameter) in used and parameter.numel():
            found[layers.get(id(parameter))].append(name)
    return found


@functools.cache
def _noise() -> Tensor:
    return torch.randint(-(2**62), 2**62, (2**16,), generator=torch.Generator().manual_seed(0))


def _hashes(rows: Tensor, precision: torch.dtype) -> np.ndarray:
    """One for each row, whatever the order of its values."""
    parts = []
    for part in rows.split(max(1, _HASHED_AT_ONCE // rows.shape[1])):
        bits = part.to("cpu", precision).contiguous().view(torch.uint16).int()
        parts.append(_noise().index_select(0, bits.flatten()).view(part.shape).sum(1))
    return torch.cat(parts).numpy()


class _Layer:
    """The parameters among which the tensors of one block are looked for. Their rows are numbered through."""

    def __init__(self, model: Model, names: list[str], precision: torch.dtype) -> None:
        self.precision, rows = precision, {name: rows_of(model, name) for name in names}
        self.vectors = {name: own.cpu() for name, own in rows.items() if len(own) == 1}
        self.matrices = {name: own for name, own in rows.items() if len(own) > 1}
        hashes = np.concatenate([np.empty(0, np.int64), *(_hashes(own, precision) for own in self.matrices.values())])
        self.order = hashes.argsort(kind="stable")
        self.sorted, self.taken = hashes[self.order], np.zeros(len(hashes), bool)
        self.starts = np.cumsum([0, *map(len, self.matrices.values())])

    def _owners(self, sources: np.ndarray) -> np.ndarray:
        return self.starts.searchsorted(sources, "right") - 1

    def _sources(self, rows: Tensor) -> np.ndarray | None:
        """Of equal rows it takes the next after its neighbour's, in a parameter that its other rows come from."""
        hashes = _hashes(rows, self.precision)
        first, end = self.sorted.searchsorted(hashes), self.sorted.searchsorted(hashes, "right")
        if (first == end).any():
            return None
        sources, is_tied = self.order[first], end - first > 1
        owners, choices = np.unique(self._owners(sources[~is_tied])), dict[int, list[int]]()
        for row in np.flatnonzero(is_tied):
            if not choices.get(first[row]):
                equal = self.order[first[row] : end[row]]
                equal = equal[is_own] if (is_own := np.isin(self._owners(equal), owners)).any() else equal
                choices[first[row]] = (equal if self.taken[equal].all() else equal[~self.taken[equal]]).tolist()
            free = choices[first[row]]
            sources[row] = free.pop(bisect.bisect(free, sources[row - 1] if row else -1) % len(free))
        return sources

    def _matrix(self, rows: Tensor) -> Placement | None:
        if (sources := self._sources(rows)) is None:
            return None
        owners, names, pieces = self._owners(sources), list(self.matrices), []
        for owner in np.unique(owners):
            places = np.flatnonzero(owners == owner)
            own = torch.from_numpy(sources[places] - self.starts[owner])
            pieces.append(Piece(torch.from_numpy(places), names[owner], own))
        placement = Placement(tuple(pieces))
        if not self._holds(placement, rows):
            sides = rows[pieces[0].places], self.matrices[pieces[0].parameter][pieces[0].rows]
            theirs, ours = (_hashes(side.T, self.precision).argsort(kind="stable") for side in sides)
            placement = replace(placement, columns=torch.from_numpy(ours[theirs.argsort()]))
            if not self._holds(placement, rows):
                return None
        self.taken[sources] = True
        return placement

    def _holds(self, placement: Placement, rows: Tensor) -> bool:
        step, columns = max(1, _HASHED_AT_ONCE // rows.shape[1]), placement.columns
        for piece in placement.pieces:
            for places, sources in zip(piece.places.split(step), piece.rows.split(step), strict=True):
                ours = self.matrices[piece.parameter][sources].to("cpu", self.precision)
                if not torch.equal(ours if columns is None else ours[:, columns], rows[places].to(self.precision)):
                    return False
        return True

    def _vector(self, row: Tensor) -> Placement | None:
        """Only one that no other equals, since nothing else tells two vectors apart. Some norms have 1 added."""
        wanted, first = row.to(self.precision), torch.zeros(1, dtype=torch.long)
        found = [
            Placement((Piece(first, name, first),), offset=offset)
            for name, own in self.vectors.items()
            for offset in (0.0, 1.0)
            if torch.equal((own.float() + offset).to(self.precision), wanted)
        ]
        return found[0] if len(found) == 1 else None

    def placement(self, stored: Tensor) -> Placement | None:
        if len(rows := _rows(stored)) == 1:
            return self._vector(rows)
        if straight := self._matrix(rows):
            return straight
        turned = self._matrix(_rows(stored.mT))
        return turned and replace(turned, is_transposed=True)


def placements(template: GgufFile, model: Model) -> dict[str, Placement]:
    """For each of the template's tensors that is made of the model's parameters."""
    kinds = {entry.type_name for entry in template.entries.values()}
    precision, names = torch.bfloat16 if "BF16" in kinds else torch.float16, defaultdict(list)
    for name in (name for name, entry in template.entries.items() if entry.type_name in FLOATS):
        names[block_of(name)].append(name)
    found: dict[str, Placement] = {}
    for block, parameters in track(text_parameters(model).items(), "Matching the converter's tensors"):
        layer = _Layer(model, parameters, precision)
        found |= {name: placement for name in names[block] if (placement := layer.placement(template.floats(name)))}
        release()
    return found
