"""What recovery keeps of the original model, and the losses that measure an edited one against it."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from headshear.calibration.calibrator import Calibrator
from headshear.calibration.collecting import measure_hessians
from headshear.calibration.hessians import damped
from headshear.calibration.sequences import Sequences, hold_out
from headshear.execution.attention_calls import AttentionCall, recording_attention
from headshear.execution.logits import OutputLayer, Predictions, divergence_terms, predict
from headshear.execution.precision import computing, pick_dtype
from headshear.execution.walker import final_hidden
from headshear.models import dimensions
from headshear.models.anatomy import Model, attention_layers
from headshear.system import Compute
from headshear.system.disk_cache.mapped import stored

# The Hessian of an attention output is measured on this many tokens for each of its channels.
_TOKENS_PER_CHANNEL = 6
_DAMPING = 0.1


def _attention_hessians(model: Model, sequences: Tensor, compute: Compute) -> dict[int, Tensor]:
    """By layer, the matrix G for which an error e in the attention's output adds about eᵀGe / 2 to the divergence."""
    count = math.ceil(_TOKENS_PER_CHANNEL * dimensions(model).hidden / sequences.shape[1])
    spread = sequences[:: max(1, len(sequences) // count)][:count]
    sites = [f"{layer.index}.o" for layer in attention_layers(model)]
    measured = measure_hessians(model, sites, spread, compute, with_gradients=True)
    return {
        int(site.removesuffix(".o")): stored(model, damped(hessians["gradients"], _DAMPING).float())
        for site, hessians in measured
    }


class Teacher:
    """The original's predictions and attention modules, taken before any edit. Training needs no second model."""

    def __init__(self, model: Model, calibrator: Calibrator) -> None:
        fitted, held_out = hold_out(calibrator.windows(model))
        fitted, compute = calibrator.widened(model, fitted, by_default=True).tokens, calibrator.compute
        sequences = torch.cat([fitted, held_out])
        everything = predict(model, sequences, compute, phase="Recording the original")
        self.training, self.held_out = (
            replace(everything, windows=everything.windows[part], hidden=everything.hidden[part])
            for part in (slice(len(fitted)), slice(len(fitted), None))
        )
        self.key = Sequences(sequences, compute).key(model)
        self.parameters = list(model.parameters())
        self.hessians = _attention_hessians(model, fitted, compute)
        with computing(model, pick_dtype(model, compute)), recording_attention(model) as calls, torch.no_grad():
            final_hidden(model, fitted[:1].to(model.device))
        self._attention = {index: call.preserved() for index, call in calls.items()}
        self.modules = nn.ModuleList(call.module for call in self._attention.values())

    def attention_error(self, index: int, call: AttentionCall) -> Tensor:
        """The divergence to expect from this layer's attention alone, by its error on the input that it was given."""
        with torch.no_grad():
            wanted = self._attention[index].output(call.hidden)
        errors = call.output(call.hidden).float() - wanted.float()
        return (nn.functional.linear(errors, self.hessians[index].to(errors.device)) * errors).sum(-1).mean() / 2


@torch.no_grad()
def divergence_and_gradient(
    head: OutputLayer, hidden: Tensor, teacher: Predictions, sequence: int
) -> tuple[float, Tensor]:
    """The mean KL(teacher || student) over a sequence's states [targets, hidden], and its gradient at them."""
    total, gradient = 0.0, torch.empty_like(hidden)
    for rows in head.chunks(len(hidden)):
        logits = head.logits(hidden[rows])
        ours, theirs = logits.log_softmax(-1), teacher.head.log_probabilities(teacher.hidden[sequence, rows])
        wanted = theirs.exp()
        errors = ours.exp().sub_(wanted)
        total += float(divergence_terms(wanted, theirs, ours).sum())
        if head.softcap is not None:
            errors *= 1 - (logits / head.softcap) ** 2
        gradient[rows] = head.state_gradient(errors)
    return total / len(hidden), gradient / len(hidden)
