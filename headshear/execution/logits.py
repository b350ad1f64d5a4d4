"""Losses and divergences from final hidden states, a few rows of logits at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headshear.execution.precision import at_the_output, batches, computing, mixed_precision, pick_dtype
from headshear.execution.readout import CPU_TILE_TOKENS, OwnLogits, final_hidden, logits_at_once
from headshear.execution.readout import OutputLayer as OutputLayer
from headshear.execution.walker import LayerWalker, check_walk
from headshear.models import Model, layers_of
from headshear.models.describing.profiles import failure
from headshear.system import Compute, RunError, track
from headshear.system.devices import dtype_name, is_finite
from headshear.system.disk_cache.mapped import is_large, is_streamed, spilled
from headshear.system.processes import gathered, own, shared_map

_TILE_ROWS = 1024
_SAMPLING_BLOCK = 128


@dataclass(frozen=True)
class Predictions:
    """What a model predicted for some windows, in a form far smaller than its logits."""

    windows: Tensor
    # [windows, targets, hidden]: the states that predict each window's last `targets` tokens.
    hidden: Tensor
    head: OutputLayer


def require_finite(values: Tensor, what: str, dtype: torch.dtype) -> None:
    if not is_finite(values):
        way_out = "Check the model's weights." if dtype == torch.float32 else "Run again with dtype float32."
        raise RunError(f"{what} held NaN or infinity when computed in {dtype_name(dtype)}. {way_out}")


@torch.no_grad()
def predict(
    model: Model, windows: Tensor, compute: Compute, targets: int | None = None, phase: str = "Scoring"
) -> Predictions:
    """Run windows [windows, tokens] through the model. `targets` keeps only that many of the last predictions."""
    dtype = pick_dtype(model, compute)
    first = 0 if targets is None else windows.shape[1] - 1 - targets
    own_batches = own(batches(windows, model, compute))
    # Casting a large model whole would take more than the model does.
    walks = is_streamed(model) or (is_large(model) and dtype != model.dtype and not failure(model, check_walk))
    if walks:
        walker = LayerWalker(model, windows.shape[1], dtype)
        states = walker.first_inputs(own_batches)
        for layer in track(layers_of(model), phase):
            states = walker.advance(layer, states)
        finals = (walker.normed(batch) for batch in states)
    else:
        finals = (final_hidden(model, batch) for batch in track(own_batches, phase))
    with (at_the_output if walks else computing)(model, dtype):
        head = OutputLayer.of(model)
        if not isinstance(head, OwnLogits):
            hidden = [final[:, first:-1].to("cpu", dtype, copy=True) for final in finals]
            return Predictions(windows, torch.cat(gathered(hidden)), head)
        # Whole logits are large, so they wait on disk.
        logits = [spilled(final[:, first:-1].cpu().contiguous()) for final in finals]
        return Predictions(windows, spilled(torch.cat(gathered(logits))), head)


def divergence_terms(probabilities: Tensor, expected: Tensor, found: Tensor) -> Tensor:
    """Each token's term p (log p - log q) of KL(p || q), from p, log p and log q. It overwrites `found`.

    Callers add the terms up in their own order, on whose rounding plans and recovered weights depend.
    """
    return torch.sub(expected, found, out=found).mul_(probabilities)


def _normalised(logits: Tensor) -> tuple[Tensor, Tensor]:
    """log_softmax and logsumexp of each row. The second falls out of the first, which is one fused pass."""
    log_probabilities = logits.log_softmax(-1)
    return log_probabilities, logits[:, 0] - log_probabilities[:, 0]


def _score_rows(
    head: OutputLayer, hidden: Tensor, labels: Tensor, reference: tuple[OutputLayer, Tensor] | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Losses, divergences and agreements [rows], from tiles of the vocabulary that stay close to a CPU's cores."""
    size = CPU_TILE_TOKENS if hidden.is_cpu else max(1, logits_at_once(hidden.device) // (2 * len(hidden)))
    label_logits = hidden.new_zeros(len(hidden), dtype=torch.float32)
    totals, reference_totals, gaps, peaks = [], [], [], []
    for start in range(0, len(head.weight), size):
        tile = slice(start, start + size)
        logits = head.logits(hidden, tile)
        picked = logits.gather(1, (labels - start).clamp(0, logits.shape[1] - 1)[:, None])[:, 0]
        label_logits = picked.where(labels >= start, label_logits)
        totals.append(_normalised(logits)[1])
        if reference is not None:
            expected = reference[0].logits(reference[1], tile).to(logits.device)
            within_tile, total = _normalised(expected)
            reference_totals.append(total)
            top, choice = expected.max(-1, keepdim=True)
            peaks.append(torch.stack([top[:, 0], logits.gather(1, choice)[:, 0], logits.amax(-1)]))
            gaps.append(divergence_terms(within_tile.exp_(), expected, logits).sum(-1))
    total = torch.stack(totals).logsumexp(0)
    if reference is None:
        return total - label_logits, torch.zeros_like(total), torch.ones_like(total)
    masses, (theirs, at_theirs, ours) = torch.stack(reference_totals), torch.stack(peaks, 1)
    divergences = (masses.softmax(0) * torch.stack(gaps)).sum(0) + (total - masses.logsumexp(0))
    return total - label_logits, divergences, (at_theirs.gather(0, theirs.argmax(0)[None])[0] >= ours.amax(0)).float()


@torch.no_grad()
def compared(predictions: Predictions, reference: Predictions | None) -> tuple[Tensor, Tensor | None, Tensor]:
    """As `score`, and 1 wherever the reference's likeliest token is also the likeliest here."""
    head, (count, targets, _) = predictions.head, predictions.hidden.shape
    hidden, device = predictions.hidden.flatten(0, 1), head.weight.device
    labels = predictions.windows[:, -targets:].flatten().to(device)

    def score_tile(start: int) -> Tensor:
        rows = slice(start, start + _TILE_ROWS)
        other = None if reference is None else (reference.head, reference.hidden.flatten(0, 1)[rows])
        return torch.stack(_score_rows(head, hidden[rows].to(device), labels[rows], other)).cpu()

    with mixed_precision(device, head.dtype):
        tiles = shared_map(score_tile, range(0, len(hidden), _TILE_ROWS), "Computing the loss")
    losses, divergences, agreed = torch.cat(tiles, 1).view(3, count, targets)
    require_finite(losses + divergences, "The model's logits", head.dtype)
    return losses, None if reference is None else divergences, agreed


def score(predictions: Predictions, reference: Predictions | None = None) -> tuple[Tensor, Tensor | None]:
    """Each target's loss [windows, targets] in nats and, given a reference, KL(reference || predictions)."""
    return compared(predictions, reference)[:2]


def mean_divergence(model: Model, reference: Predictions, compute: Compute) -> float:
    """KL(reference || model), on the reference's own windows and targets."""
    predictions = predict(model, reference.windows, compute, reference.hidden.shape[1], "Checking")
    divergences = score(predictions, reference)[1]
    assert divergences is not None
    return float(divergences.mean())


def token_losses(model: Model, windows: Tensor, compute: Compute, targets: int | None = None) -> Tensor:
    """Next-token losses [windows, targets] in nats."""
    return score(predict(model, windows, compute, targets))[0]


def _pick(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Where `uniform` [..., 1] falls among `weights` [..., n], and how far into that weight, from 0 to 1."""
    cumulative = weights.cumsum(-1)
    target = uniform * cumulative[..., -1:]
    index = torch.searchsorted(cumulative, target, right=True).clamp_max(weights.shape[-1] - 1)
    width = weights.gather(-1, index)
    return index, (1 - (cumulative.gather(-1, index) - target) / width.clamp_min(1e-30)).clamp(0, 1 - 1e-6)


def sample_rows(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Indices [rows, draws] from each row's distribution, given uniform noise [rows, draws].

    It picks a block of the vocabulary and then a token in it, which is far faster than `multinomial`.
    """
    rows, size = probabilities.shape
    if size % _SAMPLING_BLOCK:
        probabilities = torch.nn.functional.pad(probabilities, (0, -size % _SAMPLING_BLOCK))
    blocks = probabilities.view(rows, -1, _SAMPLING_BLOCK)
    block, within = _pick(blocks.sum(-1), uniform.to(blocks.device))
    offset, _ = _pick(blocks[torch.arange(rows, device=blocks.device)[:, None], block], within[..., None])
    return (block * _SAMPLING_BLOCK + offset[..., 0]).clamp_max(size - 1)
