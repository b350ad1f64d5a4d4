"""Calibration sequences, and the key that a measurement on them is cached under."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headshear.execution.precision import pick_dtype
from headshear.models import Model, model_digest
from headshear.system import Compute, InputError, warn
from headshear.system.devices import dtype_name
from headshear.system.disk_cache.entries import tensor_digest

# Part of every cache key. Raise it whenever a cached measurement changes its meaning.
_MEASUREMENT_VERSION = 3
# One sequence in this many is held out where a choice has to be judged on unseen text.
_HELD_OUT_EVERY = 8
# Held-out activations are kept whole, so beyond a few sequences they are limited to this many tokens.
_MOST_HELD_TOKENS, _HELD_IN_ANY_CASE = 4096, 2
TOKENS_PER_INPUT = 4


def hold_out(sequences: Tensor) -> tuple[Tensor, Tensor]:
    """(sequences to fit on, sequences to judge on), both spread over the text."""
    if len(sequences) < 2:
        raise InputError(
            "one sequence cannot be split to hold text out. Give more text or more samples.", "calibration"
        )
    every = min(_HELD_OUT_EVERY, len(sequences))
    held = torch.arange(len(sequences)) % every == every // 2
    return sequences[~held], sequences[held]


def held_count(count: int, length: int) -> int:
    """How many of `count` sequences check a Hessian that the rest measure. A single one cannot be split."""
    most = max(_HELD_IN_ANY_CASE, _MOST_HELD_TOKENS // length)
    return min(count - 1, most, max(1, count // _HELD_OUT_EVERY))


def held_mask(count: int, length: int) -> Tensor:
    """Boolean [count]: those sequences, spread over the text."""
    held = held_count(count, length)
    return torch.zeros(count, dtype=torch.bool).index_fill_(0, (2 * torch.arange(held) + 1) * count // (2 * held), True)


def warn_if_too_few(tokens: int, widest: int) -> None:
    if tokens < TOKENS_PER_INPUT * widest:
        warn(
            f"{tokens:,} calibration tokens are too few to measure inputs {widest:,} wide. "
            f"Give at least {TOKENS_PER_INPUT * widest:,}, and preferably ten times that.",
            public=True,
        )


def measurement_key(model: Model, compute: Compute) -> dict[str, Any]:
    """Everything but the text that a measurement of `model` depends on."""
    dtype = dtype_name(pick_dtype(model, compute))
    return {"version": _MEASUREMENT_VERSION, "model": model_digest(model), "dtype": dtype, "seed": compute.seed}


@dataclass(frozen=True)
class Sequences:
    # [sequences, tokens]
    tokens: Tensor
    compute: Compute
    # How much each prediction counts, where some count more than others.
    emphasis: Tensor | None = None

    def key(self, model: Model) -> dict[str, Any]:
        tensors = [("tokens", self.tokens), *([] if self.emphasis is None else [("emphasis", self.emphasis)])]
        return measurement_key(model, self.compute) | {"sequences": tensor_digest(tensors)}
