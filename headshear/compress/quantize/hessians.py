"""What an error in each matrix costs, from the measured Hessians and the tokens that were held out of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headshear.calibration.hessians import Hessians
from headshear.calibration.sites import EMBEDDINGS
from headshear.compress.quantize.ldl import Root
from headshear.compress.quantize.rounding import row_feedback
from headshear.compress.quantize.shrinkage import Factor
from headshear.execution.cpu_solvers import solve_rows

# The share of the weight that goes to all tokens alike, since most of a vocabulary is never seen in calibration.
_UNSEEN = 0.1
# No row counts for less than this share of the mean one.
_LEAST_ROW = 0.01
_BY_COLUMN = ("inputs", "sinks", "held_inputs")
_NAMES = ("inputs", "sinks", "gradients", "held_inputs", "held_weights", "held_powers", "held_gradients", "held_share")


@dataclass(frozen=True)
class Measured:
    """A site, or several experts' matrices of one shape. Each tensor's first axis runs over those."""

    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, each: Sequence[dict[str, Tensor]], device: torch.device) -> "Measured":
        def stacked(name: str) -> Tensor:
            parts = [torch.atleast_1d(own[name]).to(device, torch.float32) for own in each]
            # Experts differ in their numbers of tokens, and rows of zeros change nothing.
            return pad_sequence(parts, batch_first=True) if parts[1:] else parts[0][None]

        return cls({name: stacked(name) for name in each[0]})

    @classmethod
    def at(cls, site: str, hessians: Hessians, device: torch.device) -> "Measured":
        return cls.of([{name: hessians[f"{site}.{name}"] for name in _NAMES if hessians.has(f"{site}.{name}")}], device)

    @classmethod
    def of_embedding(cls, hessians: Hessians, embeds: bool, predicts: bool, device: torch.device) -> "Measured":
        """For the embedding, the output layer, or the one matrix that is both."""
        states, mean, doubt, gradients, counts = (
            hessians[f"{EMBEDDINGS}.{name}"] for name in ("states", "mean", "doubt", "gradients", "counts")
        )
        at_output, rows = predicts * doubt.sum().clamp_min(1e-6), embeds * counts + predicts * doubt
        found = {
            "inputs": embeds * gradients + at_output * states,
            "sinks": at_output.sqrt() * mean[None],
            "gradients": (1 - _UNSEEN) * rows / rows.sum().clamp_min(1e-30) + _UNSEEN / len(rows),
        }
        return cls.of([found], device)

    def reordered(self, columns: Tensor | None) -> "Measured":
        if columns is None:
            return self
        changed = {name: own[..., columns] for name, own in self.tensors.items() if name in _BY_COLUMN}
        return Measured(self.tensors | changed | {"inputs": changed["inputs"][:, columns]})

    def columns(self, runs: Iterable[int], is_final: bool) -> Root:
        """Until the types are chosen, the held-out tokens stay out of it."""
        own = self.tensors
        if "held_inputs" not in own:
            return Factor(own["inputs"], own["sinks"], own["sinks"][:, :0]).root(runs)
        factor = Factor(own["inputs"], own["sinks"], own["held_inputs"] * own["held_weights"].sqrt()[..., None])
        return factor.root(runs, own["held_share"][:, 0] if is_final else None)

    def row_weights(self, outputs: slice) -> Tensor:
        found = self.tensors["gradients"]
        found = (found if found.ndim == 2 else found.diagonal(0, 1, 2))[:, outputs]
        return found + _LEAST_ROW * found.mean(1, keepdim=True).clamp_min(1e-30)

    def rows(self, outputs: slice) -> Root | None:
        """None if only the diagonal was measured."""
        if (gradients := self.tensors["gradients"]).ndim == 2:
            return None
        held = self.tensors.get("held_gradients", gradients[:, :0])[..., outputs]
        return Factor(gradients[:, outputs, outputs], held[:, :0], held).root([1])

    def _left_by_row_feedback(self, outputs: slice) -> Tensor:
        """The share [matrices, 1] of random errors' cost on the held-out tokens that stays once rows pass them on."""
        if (rows := self.rows(outputs)) is None:
            return self.tensors["inputs"].new_ones(len(self.tensors["inputs"]), 1)
        held = self.tensors["held_gradients"][..., outputs].take_along_dim(rows.order[:, None], 2).mT
        left = torch.linalg.solve_triangular(row_feedback(rows), held, upper=True, unitriangular=True)
        return ((left.square().sum((1, 2)) + 1e-30) / (held.square().sum((1, 2)) + 1e-30))[:, None]

    def prices(self, columns: Root, outputs: Sequence[slice]) -> Tensor:
        """[modules, matrices, width], for the modules that have those outputs.

        What a unit of `errors @ columns.upper` in each column really costs on the held-out tokens, each under its own
        gradient, over what the Hessians say. It is 1 where nothing was held out.
        """
        if "held_inputs" not in self.tensors:
            return columns.upper.new_ones(len(outputs), *columns.order.shape)
        inputs, powers = (
            self.tensors["held_inputs"].take_along_dim(columns.order[:, None], 2),
            self.tensors["held_powers"],
        )
        costs = solve_rows(columns.upper, inputs).square_().mT @ powers
        # A few tokens bear much of a cost, so its scale, the mean of |g|²|x|², is taken from all of them.
        sizes, is_usual = (
            torch.linalg.vector_norm(inputs, dim=2, keepdim=True),
            self.tensors["held_weights"][..., None] > 0,
        )
        typical = (sizes * is_usual).sum(1, keepdim=True) / is_usual.sum(1, keepdim=True).clamp_min(1)
        held = sizes.where(is_usual, sizes.minimum(typical)).square().mT @ powers
        rows = torch.stack([self.row_weights(own).sum(1, keepdim=True) for own in outputs], 2)
        share, trace = (
            self.tensors["held_share"][..., None],
            self.tensors["inputs"].diagonal(0, 1, 2).sum(1)[:, None, None],
        )
        found = (costs / held.clamp_min(1e-30) * (1 - share) * trace + costs * share / rows).permute(2, 0, 1)
        return found * torch.stack([self._left_by_row_feedback(own) for own in outputs])
