"""The memory, disk and work that quantising takes."""

from collections.abc import Hashable
from dataclasses import replace

from headshear.calibration.held_out import GRADIENT_STRIDE
from headshear.calibration.needs import backward_work, hessian_needs, shapes_of
from headshear.calibration.options import Calibration
from headshear.calibration.sequences import held_count
from headshear.compress.planning.needs import compensating
from headshear.compress.quantize import finishing
from headshear.compress.quantize.batches import TRIES, rows_at_once
from headshear.compress.quantize.quantizer import FEWEST_SAMPLED
from headshear.compress.quantize.shrinkage import SHRINKAGES, TRIED_COLUMNS
from headshear.execution.workload import Needs, Workload
from headshear.models import MLP, PARTS
from headshear.models.description import chosen_experts
from headshear.models.experts import Experts, all_experts
from headshear.system import Step, Work

# What a rounded weight takes in the cache, with its scales.
_ROUNDED_BYTES = 1.15


def _distilling_work(load: Workload, count: int, length: int) -> Work:
    held, length = held_count(count, length), min(length, finishing.LENGTH)
    steps = min(finishing.STEPS, count - held)
    training = backward_work(load, steps, length, load.walks) + load.output(2 * steps * length)
    passes = load.forward(steps + 3 * held, length) + load.output(4 * held * length)
    return (training + passes + load.reading() * (4 + steps / 4)) * bool(held)


def _shrinking_work(width: int, held: int) -> Work:
    tried = min(width, TRIED_COLUMNS)
    return Work(singles=tried**3 + 128 * tried * held, elements=40 * tried**2) * len(SHRINKAGES)


def _experts_work(load: Workload, experts: Experts, tokens: int, held: int) -> Work:
    """Each expert runs both ways on its tokens for its two Hessians, which are then shrunk and factored."""
    share, (hidden, neurons) = chosen_experts(load.model) / experts.count, experts.module.down_proj.shape[1:]
    each = Work(singles=6 * hidden * neurons * tokens * share, elements=20 * (hidden + neurons) * tokens * share)
    for width in (hidden, neurons):
        each += Work(singles=width**3 + 2 * width**2 * (tokens + held) * share, elements=60 * width**2)
        each += _shrinking_work(width, int(held * share))
    return each * experts.count


def quantizing_needs(load: Workload, calibration: Calibration, types: int, files: int, bits: list[float]) -> Needs:
    """`types` is how many a matrix may be offered. `bits` are about those of the `files` that may be finished."""
    hidden, layers, shapes = load.size.hidden, len(load.layers), shapes_of(load, PARTS)
    needs, experts = hessian_needs(load, calibration, shapes, widened=True), all_experts(load.model)
    routed = 6 * hidden * needs.length * needs.sequences * len(experts)
    held, widest = held_count(needs.sequences, needs.length) * needs.length, max(load.neurons, hidden)
    kept = 2 * held * (sum(columns + rows // GRADIENT_STRIDE for rows, columns in shapes) + hidden * layers)
    # Every group of columns is a round of small operations, whatever its rows.
    columns, weights = sum(6 * hidden + load.neurons for _ in load.layers), load.in_layers + load.table / 2
    squares, shrinking = load.neurons**2 + 4 * hidden**2, _shrinking_work(hidden, held) * 5
    cubes = load.neurons**3 + 4 * hidden**3
    factoring = (Work(singles=cubes + 2 * squares * held, elements=60 * squares) + shrinking) * layers
    factoring = sum((_experts_work(load, own, needs.length * needs.sequences, held) for own in experts), factoring)
    trying = Work(elements=25 * TRIES, singles=4 * widest)
    work: dict[Hashable, Work] = {
        Step.ESTIMATING: factoring + Work(elements=25 * TRIES * FEWEST_SAMPLED * columns * types),
        Step.ROUNDING: (factoring + shrinking * layers + trying * weights + Work(calls=20 * columns)) * files,
    }
    expanded = load.total * load.model.dtype.itemsize
    memory = {"installing": load.model.dtype.itemsize * load.parts["other"] * (load.streamed and not load.on_host)}
    finished, distilled = (
        sum(own < most for own in bits) for most in (finishing.MOST_BITS, finishing.MOST_DISTILLED_BITS)
    )
    refitting, states = Work(), 0
    if finished and (dense := sum(layer.has(MLP) for layer in load.layers)):
        refitting, states = compensating(load, needs.sequences, needs.length)
        refitting += (Work(singles=load.neurons**3) + shrinking * 0.4 + trying * (hidden * load.neurons)) * dense
    if finished:
        work[Step.FINISHING] = refitting * finished + _distilling_work(load, needs.sequences, needs.length) * distilled
        # The original stays beside the rounded copy.
        passing = needs.memory["calibrating"] if load.walks else load.saved(finishing.LENGTH, finishing.LENGTH) * layers
        memory["finishing"] = expanded * (not load.streamed) + passing * bool(distilled)
    return replace(
        needs,
        memory=needs.memory | memory,
        solving=4
        * (8 * widest**2 + 4 * widest * held + 5 * min(load.layer, hidden * rows_at_once(hidden, load.device))),
        on_host=max(needs.on_host, 10 * load.table),
        waiting=needs.waiting + expanded * load.is_large + kept * (not load.is_large) + states,
        cached=needs.cached + int(_ROUNDED_BYTES * load.total * files) + routed + kept,
        work=needs.work | work,
    )
