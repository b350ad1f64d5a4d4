"""What cutting the parts of layers takes."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from headshear.calibration.needs import hessian_needs, shapes_of
from headshear.calibration.options import Calibration
from headshear.compress.pruning.compensation import CHECKED, compensation_length
from headshear.execution.workload import Needs, Workload
from headshear.models import MLP
from headshear.system import Step, Work


def compensating(load: Workload, sequences: int, length: int) -> tuple[Work, int]:
    """The work of error compensation and its check, and the bytes of states that wait between layers."""
    length, hidden = compensation_length(load.model, sequences, length), load.size.hidden
    sums = Work(sequences * length * load.neurons * (1.2 * load.neurons + 4 * hidden), doubles=load.neurons**3)
    passes = load.forward(2 * sequences + 3 * CHECKED, length) + load.output(4 * CHECKED * length)
    return passes + sums * len(load.layers), sequences * length * (16 * hidden + load.dtype.itemsize * load.neurons)


def cutting_needs(load: Workload, options: Calibration, parts: Sequence[str], method: str, removed: int) -> Needs:
    shapes, is_fisher = shapes_of(load, parts), method == "fisher"
    prunes = bool(shapes_of(load, [MLP] * (MLP in parts)))
    needs = Needs() if method == "svd" else hessian_needs(load, options, shapes, widened=prunes and is_fisher)
    kept = max(0, sum(load.parts[part] for part in parts) - removed) * load.model.dtype.itemsize
    # The originals stay, so that the edit can be undone.
    memory = needs.memory | {"installing": kept * (not load.streamed)}
    algebra = Work(doubles=sum(columns**2 * (5 * rows + 14 * columns) for rows, columns in shapes))
    work = needs.work | {Step.DECOMPOSING: algebra}
    if is_fisher and "qk" in parts:
        # Spot checks run in float32, on two short sequences, from each layer to the last.
        length = min(needs.length, 256)
        memory["spot checks"] = load.one_layer(torch.float32) + 16 * length * load.size.vocabulary
        work[Step.CHECKING] = (load.forward(1, length) + load.output(length)).in_float32() * (len(load.layers) + 2)
    work[Step.SOLVING], states = algebra * 0.15, 0
    if is_fisher and prunes:
        work[Step.COMPENSATING], states = compensating(load, needs.sequences, needs.length)
    waiting = needs.waiting + 8 * sum(load.parts[part] for part in parts if part != MLP) + kept + states
    return replace(
        needs,
        memory=memory,
        solving=(5 if prunes else 7) * 8 * max(map(max, shapes), default=0) ** 2,
        waiting=waiting,
        work=work,
        widest=needs.widest * (method != "power"),
    )
