"""What sampling a text and measuring Hessians on it take."""

from collections.abc import Hashable, Sequence

from headshear.calibration.decoding import LONGEST_SAMPLE, samples_at_once, sampling_bytes
from headshear.calibration.hessians import FOLDED_SHARE
from headshear.calibration.options import Calibration, added_sequences
from headshear.data.sources import SAMPLED
from headshear.data.windows import window_length
from headshear.execution.workload import Needs, Workload
from headshear.models import kv_bytes_per_token
from headshear.system import Step, Work
from headshear.system.capacity import block_bytes, usable_memory

Shape = tuple[int, int]


def shapes_of(load: Workload, parts: Sequence[str]) -> list[Shape]:
    return [layer.shape(part) for layer in load.layers for part in parts if layer.has(part)]


def sampling_needs(load: Workload, count: int, length: int) -> tuple[dict[str, int], dict[Hashable, Work]]:
    """The memory and the work of `count` sequences, which may be none."""
    steps, per_token = min(length, LONGEST_SAMPLE), kv_bytes_per_token(load.model, load.dtype)
    memory = min(sampling_bytes(load.model, load.device), per_token * length * count)
    memory += 3 * load.logits(32) + load.whole_cast()
    if load.streamed:
        layers = load.in_layers * load.dtype.itemsize
        has_room = load.weights() + layers + 4 * block_bytes(load.device) <= usable_memory(load.device)
        memory += layers if has_room and not load.on_host else load.one_layer()
    at_once = samples_at_once(load.model, load.device, load.dtype, steps)
    work = load.decoding(count * -(-length // steps), steps, at_once)
    return ({"sampling": memory}, {Step.SAMPLING: work}) if count else ({}, {})


def backward_work(load: Workload, count: int, length: int, walks: bool) -> Work:
    """A walk runs each layer again on its way back."""
    return load.forward(count, length) * (3.6 if walks else 2.6) + load.output(1.5 * count * length)


def hessian_needs(load: Workload, options: Calibration, shapes: list[Shape], widened: bool) -> Needs:
    """For matrices of these shapes. `widened` is as for `added_sequences`."""
    added, length = sum(added_sequences(options, widened).values()), window_length(options.seq_len, load.model)
    count, hidden, layers = options.samples + added, load.size.hidden, len(load.layers)
    memory, work = sampling_needs(load, added + options.samples * (options.text in SAMPLED), length)
    values, widest = sum(rows**2 + columns**2 for rows, columns in shapes), max(map(max, shapes), default=hidden)
    tokens = load.batch_tokens(length, count)
    saved, logits = load.saved(tokens, length), 3 * load.logits(tokens)
    if load.walks:
        # Beside what it saves, a layer is given its inputs and the gradient at its outputs.
        passing = max(8 * widest**2, 3 * saved // 2 + 8 * hidden * tokens)
        memory["calibrating"] = load.one_layer() + max(logits, 4 * values // layers + passing)
    else:
        memory["calibrating"] = 4 * values + saved * (layers + 1) + logits
    # The products of an MLP's neurons, the only inputs wider than the rest, are in the run's precision.
    wide = sum(columns**2 for _, columns in shapes if columns == load.neurons)
    sums = Work(1.2 * wide, 1.2 * (values - wide), elements=8 * sum(map(sum, shapes))) * (count * length)
    cached = int(FOLDED_SHARE * 4 * values)
    return Needs(
        memory,
        on_host=8 * values // layers,
        waiting=4 * values * (not load.is_large),
        cached=cached,
        # Every layer's inputs wait for the backward pass, and make way for its Hessians.
        scratch=max(0, 4 * hidden * length * count * (layers + 3) - cached) * load.is_large,
        work=work | {Step.CALIBRATING: backward_work(load, count, length, load.walks) + sums},
        sequences=count,
        length=length,
        widest=max((columns for _, columns in shapes), default=0),
    )
