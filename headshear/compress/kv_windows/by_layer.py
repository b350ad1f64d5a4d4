"""One window size for whole layers, as a stock class holds it: which layers slide, and the folds of their sinks."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from headshear.calibration.sequences import Sequences
from headshear.compress.kv_windows.by_head import slash_by_layer
from headshear.compress.kv_windows.effects import errors_of, slash_of
from headshear.compress.kv_windows.queries import sample_queries
from headshear.compress.kv_windows.sinks import Fold, SinkFit, tiles_of
from headshear.execution.logits import Predictions, mean_divergence, predict
from headshear.models import Layer, Model, dimensions, installed
from headshear.models.changes.plans import Plan, Sliding
from headshear.models.costs import held_tokens
from headshear.system import Compute, shown_by
from headshear.system.disk_cache.entries import cached

_SMALLEST = 2
_SHORT_TEXTS, _SHORT_LENGTH = 48, 8
# A first prediction counts as one of this many, as in a short prompt.
_PROMPT_TOKENS = 256
# For the card.
_LIMITS = (
    "A sliding layer forgets older tokens, so check recall at the length that you use.",
    "It needs a runtime that knows GraniteSWA, as recent releases of transformers, vLLM and llama.cpp do.",
)


def folded_plan(model: Model, size: int, folds: dict[int, Fold]) -> Plan:
    """A sink logit adds nothing to the output, so values are measured from the sink's, which O's bias adds back."""
    plan = Plan(sliding=Sliding(size, tuple(sorted(folds))))
    for index, fold in folds.items():
        layer = Layer(model, index)
        by_head = fold.value.repeat_interleave(layer.heads.heads // layer.heads.kv_heads, 0).flatten()
        added = {"k": fold.key_bias.flatten(), "v": -fold.value.flatten(), "o": layer.weight("o").cpu() @ by_head}
        weights = {"self_attn.sinks": fold.logits}
        for name, change in added.items():
            bias = layer.bias(name)
            weights[f"{layer.path(name)}.bias"] = change if bias is None else bias.float().cpu() + change
        plan.add(index, {}, weights)
    return plan


def _short_texts(sequences: Tensor, length: int) -> Tensor:
    return sequences.flatten().unfold(0, length, max(1, sequences.numel() // _SHORT_TEXTS))[:_SHORT_TEXTS]


def _divergence(model: Model, plan: Plan, original: Predictions, compute: Compute) -> float:
    with installed(model, plan):
        return mean_divergence(model, original, compute)


def first_token_harm(model: Model, size: int, folds: dict[int, Fold], sequences: Tensor, compute: Compute) -> Tensor:
    """The KL [folds] of a text's first prediction under each fold alone.

    The first token has no other to attend to. Where its own value still matters, the stand-in takes much of it away.
    """
    with shown_by(None):
        original = predict(model, _short_texts(sequences, 2), compute)
        plans = (folded_plan(model, size, {index: fold}) for index, fold in folds.items())
        return torch.tensor([_divergence(model, plan, original, compute) for plan in plans])


def layers_to_spare(model: Model, sparing: Callable[[int], Plan], sequences: Tensor, compute: Compute) -> int:
    """How many of the first layers must have no fold, at most a quarter of all.

    They turn whatever token comes first into the sink. A fold there can stop that, for first tokens unlike the few
    that it was fitted on, and the model is then ruined. So many short texts are tried.
    """
    most = math.ceil(dimensions(model).layers / 4)
    with shown_by(None):
        original = predict(model, _short_texts(sequences, _SHORT_LENGTH), compute, _SHORT_LENGTH // 2)
        sound = _divergence(model, sparing(most), original, compute)
        settled = (first for first in range(most) if _divergence(model, sparing(first), original, compute) <= 2 * sound)
        return next(settled, most)


@dataclass(frozen=True)
class LayerChoices:
    model: Model
    # Those that may slide.
    layers: list[int]
    context: int
    runtime: str | None = None

    def _saved(self, size: int, count: int) -> float:
        held, whole = (held_tokens(window, self.context, self.runtime) for window in (size, None))
        return count / dimensions(self.model).layers * (1 - held / whole)

    def most_removable(self) -> float:
        return self._saved(_SMALLEST, len(self.layers))

    def _measure(self, sequences: Sequences, size: int) -> dict[str, Tensor]:
        layers = [Layer(self.model, index) for index in self.layers]
        tables: dict[str, Tensor] = {}
        for layer, samples in sample_queries(self.model, layers, sequences.tokens, sequences.compute):
            fit = SinkFit(list(tiles_of(samples)), size)
            fit.refine(sequences.compute.seed)
            found = vars(fit.fold()) | {
                "errors": errors_of(fit.changes()[:, None], samples),
                "slash": slash_of(samples),
            }
            tables |= {f"{layer.index}.{name}": values.cpu() for name, values in found.items()}
        return tables

    def at_size(self, sequences: Sequences, size: int, count: int | None = None) -> Plan:
        """The `count` layers that lose least slide, or else all that may."""
        key = sequences.key(self.model) | {"layers": self.layers, "size": size}
        tables = cached("windows", key, lambda: self._measure(sequences, size))
        folds = {i: Fold(*(tables[f"{i}.{part.name}"] for part in fields(Fold))) for i in self.layers}
        harms = first_token_harm(self.model, size, folds, sequences.tokens, sequences.compute) / _PROMPT_TOKENS
        errors = {i: float(tables[f"{i}.errors"] + harm) for i, harm in zip(folds, harms, strict=True)}

        def sparing(first: int) -> Plan:
            """The `first` layers slide only if they must, and then without a fold."""
            ranked = sorted(self.layers, key=lambda index: (index < first, errors[index]))[:count]
            plan = folded_plan(self.model, size, {index: folds[index] for index in ranked if index >= first})
            return replace(plan, sliding=Sliding(size, tuple(sorted(ranked))))

        plan = sparing(spared := layers_to_spare(self.model, sparing, sequences.tokens, sequences.compute))
        plan.findings = {
            "context": self.context,
            "size": size,
            "sliding_layers": list(plan.sliding.layers if plan.sliding else ()),
            "layers_before_the_sink": spared,
            "limits": list(_LIMITS),
            "slash_scores": slash_by_layer(self.model, tables),
        }
        return plan

    def removing(self, sequences: Sequences, share: float) -> Plan:
        """Half of the cache that remains goes to the window. The rest keeps some layers whole, for recall."""
        total = dimensions(self.model).layers
        count = min(len(self.layers), math.ceil(total * 2 * share / (1 + share) - 1e-9))
        while count < len(self.layers) and self._saved(_SMALLEST, count) < share - 1e-9:
            count += 1
        too_long = bisect.bisect(
            range(self.context + 1), False, _SMALLEST, key=lambda n: self._saved(n, count) < share - 1e-9
        )
        return self.at_size(sequences, max(too_long - 1, _SMALLEST), count)
