"""Whether another runtime computes the logits that headshear does."""

import functools
import math
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headshear.execution.logits import predict
from headshear.models import Model
from headshear.models.describing.structure import is_experts
from headshear.system import Compute, RunError, shown_by

SHORT_TEXT = "The river rose through the night, and by morning the lower town had moved its boats to the hill."
# A runtime may differ by this much, and by this many times what rounding activations does to the model.
_LEAST_LIMIT, _NOISE_TIMES = 0.01, 2.0


def _logits(model: Model, tokens: list[int]) -> Tensor:
    with shown_by(None):
        predictions = predict(model, torch.tensor([tokens]), Compute(dtype="float32"))
    return predictions.head.logits(predictions.hidden[0]).cpu()


def _in_eight_bits(block: int, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    blocks = arguments[0].unflatten(-1, (-1, math.gcd(arguments[0].shape[-1], block)))
    steps = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-20) / 127
    return ((blocks / steps).round() * steps).flatten(-2), *arguments[1:]


def _gap(found: Tensor, wanted: Tensor) -> float:
    """As a share of the logits' spread, at the median position: a near tie in a router may spoil any single one."""
    # A runtime may leave out padding, and rule some tokens out.
    kept = torch.nonzero(~found.isneginf().all(0))[:, 0]
    found, wanted = (side[:, kept] - side[:, kept].mean(1, keepdim=True) for side in (found, wanted))
    return float(((found - wanted).norm(dim=1) / wanted.norm(dim=1).clamp_min(1e-20)).median())


@torch.no_grad()
def require_same_logits(model: Model, tokens: list[int], theirs: np.ndarray, runtime: str, block: int | None) -> str:
    """How near they are, in words. A runtime may round activations to 8 bits, in blocks of that size.

    Models differ widely in how they amplify that, so it is measured too.
    """
    ours = _logits(model, tokens)
    with ExitStack() as hooks:
        for module in model.modules():
            if block and (isinstance(module, nn.Linear) or is_experts(module)):
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(_in_eight_bits, block)))
        limit = _LEAST_LIMIT + _NOISE_TIMES * _gap(_logits(model, tokens), ours)
    if not (gap := _gap(torch.from_numpy(theirs).float().view(len(tokens), -1)[:-1], ours)) <= limit:
        raise RunError(f"The logits in {runtime} are {gap:.1%} off headshear's, and rounding explains {limit:.1%}.")
    return f"within {max(gap, 0.001):.1%}"
