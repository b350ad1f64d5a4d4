"""Matrices of one shape, which are priced and rounded together in as few operations as the device has room for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headshear.compress.quantize.block_types import BlockType, QuantizedMatrix, stacked
from headshear.compress.quantize.ldl import Root
from headshear.compress.quantize.rounding import residuals, round_matrices
from headshear.system.capacity import block_bytes
from headshear.system.devices import is_accelerator

TRIES = 16
# A type with offsets has pairs to search, and tries this many times as often.
_WITH_OFFSETS, _MOST_TRIES = 3, 64
# A few tokens bear most of an embedding's error, so its rows get fewer tries past these places, by weight.
_EMBEDDING_TRIES = {0: _MOST_TRIES, 1536: 16, 6144: 8}
# A CPU gains nothing from more rows of one matrix than the first of these, or of a whole batch than the second.
_CPU_OWN_ROWS, _CPU_ROWS, _CPU_BYTES = 4096, 16384, 2**27
# What a row of a tile takes under all its tries.
_TILE_BYTES = 4 * 32 * _MOST_TRIES


def _tries(kind: BlockType, usual: int) -> int:
    return min(_MOST_TRIES, _WITH_OFFSETS * usual) if kind.has_offset else usual


def rows_at_once(columns: int, device: torch.device) -> int:
    """Over all the matrices of a batch."""
    if is_accelerator(device):
        return max(1, block_bytes(device) // max(_TILE_BYTES, 8 * columns))
    return max(1, min(_CPU_ROWS, _CPU_BYTES // (4 * columns)))


def matrices_at_once(shape: tuple[int, int], device: torch.device) -> int:
    """Each brings a root that is as high as it is wide."""
    return max(1, min(rows_at_once(shape[1], device) // shape[0], 2 * rows_at_once(shape[1], device) // shape[1]))


@dataclass(frozen=True)
class Batch:
    # For each matrix, what gives its rows at some indices, as they are to be rounded.
    weights: Sequence[Callable[[Tensor], Tensor]]
    # [matrices, rows]
    row_weights: Tensor
    columns: Root
    rows: Root | None = None

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        rows = [batch.rows for batch in batches if batch.rows]
        return cls(
            [weight for batch in batches for weight in batch.weights],
            torch.cat([batch.row_weights for batch in batches]),
            Root.joined([batch.columns for batch in batches]),
            Root.joined(rows) if rows else None,
        )

    def _rows_at(self, indices: Tensor) -> Tensor:
        """indices: [matrices, any], on the host."""
        return torch.stack([weight(own) for weight, own in zip(self.weights, indices, strict=True)])

    def errors(self, kinds: Sequence[BlockType], prices: Tensor, count: int) -> list[float]:
        """Of each type, from `count` rows at even steps through the rows' weights. `prices` are by column."""
        sums = self.row_weights.cpu().cumsum(1)
        places = torch.searchsorted(sums, (torch.arange(count) + 0.5) / count * sums[:, -1:])
        values = self._rows_at(places.clamp_max(sums.shape[1] - 1))
        prices = prices.to(values) * self.row_weights.sum(1, keepdim=True).to(values)
        each = (residuals(values, kind, self.columns, _tries(kind, TRIES)) for kind in kinds)
        return [float((found.square().mean(1) * prices).sum()) for found in each]

    def rounded(self, kind: BlockType, is_embedding: bool = False) -> QuantizedMatrix:
        """One matrix's rows after another's."""
        (count, height), tries = self.row_weights.shape, _EMBEDDING_TRIES if is_embedding else {0: TRIES}
        order = (
            self.row_weights[0].cpu().argsort(descending=True, stable=True) if is_embedding else torch.arange(height)
        )
        # Rows that pass no error on to each other need not be rounded at once.
        width, device = self.columns.order.shape[1], self.columns.order.device
        step = max(1, min(rows_at_once(width, device) // count, height if is_accelerator(device) else _CPU_OWN_ROWS))
        step = height if self.rows else step
        spans = zip(order.tensor_split(list(tries)[1:]), tries.values(), strict=True)
        pieces = [(piece, _tries(kind, own)) for span, own in spans if len(span) for piece in span.split(step)]
        rounded = [
            stacked([round_matrices(self._rows_at(piece.expand(count, -1)), kind, self.columns, self.rows, own)])
            for piece, own in pieces
        ]
        places = torch.cat([(torch.arange(count)[:, None] * height + piece).flatten() for piece, _ in pieces])
        return stacked(rounded).rows(places.argsort())
