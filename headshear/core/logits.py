"""Losses and divergences from final hidden states, a few rows of logits at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headshear.core.anatomy import Model
from headshear.core.devices import batches, computing, dtype_name, mixed_precision, pick_dtype
from headshear.core.errors import RunError
from headshear.core.options import Compute
from headshear.core.progress import track

# Logits held at once. On a CPU their float32 copy stays under the size from which malloc maps fresh pages.
_CPU_LOGITS = 2**23 - 2**16
_ACCELERATOR_LOGITS = 2**27


def embed(model: Model, token_ids: Tensor) -> Tensor:
    return model.get_input_embeddings()(token_ids).float()


def final_hidden(model: Model, embeddings: Tensor) -> Tensor:
    """What the output head receives [batch, tokens, hidden]."""
    return model.base_model(inputs_embeds=embeddings, use_cache=False).last_hidden_state


@dataclass(frozen=True)
class Head:
    """A model's output layer. It outlives the model's edits, so that an original can be compared with later."""

    weight: Tensor
    softcap: float | None

    @classmethod
    def of(cls, model: Any) -> "Head":
        """Call inside `computing`, so that the weight is in the precision of the run."""
        return cls(
            model.get_output_embeddings().weight.detach(), getattr(model.config, "final_logit_softcapping", None)
        )

    def chunks(self, rows: int) -> list[slice]:
        size = max(32, (_CPU_LOGITS if self.weight.device.type == "cpu" else _ACCELERATOR_LOGITS) // len(self.weight))
        return [slice(start, start + size) for start in range(0, rows, size)]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = torch.nn.functional.linear(hidden.to(self.weight.device, self.weight.dtype), self.weight).float()
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap

    def log_probabilities(self, hidden: Tensor) -> Tensor:
        return self.logits(hidden).log_softmax(-1)


@dataclass(frozen=True)
class Predictions:
    """What a model predicted for some windows, in a form far smaller than its logits."""

    windows: Tensor
    # [windows, targets, hidden]: the states that predict each window's last `targets` tokens.
    hidden: Tensor
    head: Head


def require_finite(values: Tensor, what: str, dtype: torch.dtype) -> None:
    if not values.isfinite().all():
        way_out = "Check the model's weights." if dtype == torch.float32 else "Run again with dtype float32."
        raise RunError(f"{what} held NaN or infinity when computed in {dtype_name(dtype)}. {way_out}")


@torch.no_grad()
def predict(
    model: Model, windows: Tensor, compute: Compute, targets: int | None = None, phase: str = "Scoring"
) -> Predictions:
    """Run windows [windows, tokens] through the model. `targets` keeps only that many of the last predictions."""
    dtype = pick_dtype(model, compute)
    first = 0 if targets is None else windows.shape[1] - 1 - targets
    with computing(model, dtype):
        hidden = [
            final_hidden(model, embed(model, batch))[:, first:-1].to("cpu", dtype)
            for batch in track(batches(windows, model, compute), phase)
        ]
        return Predictions(windows, torch.cat(hidden), Head.of(model))


@torch.no_grad()
def score(predictions: Predictions, reference: Predictions | None = None) -> tuple[Tensor, Tensor | None]:
    """Each target's loss [windows, targets] in nats and, given a reference, KL(reference || predictions)."""
    head, (count, targets, _) = predictions.head, predictions.hidden.shape
    hidden = predictions.hidden.flatten(0, 1)
    labels = predictions.windows[:, -targets:].reshape(-1, 1).to(head.weight.device)
    losses, divergences = torch.empty(len(hidden)), torch.zeros(len(hidden))
    with mixed_precision(head.weight.device, head.weight.dtype):
        for rows in track(head.chunks(len(hidden)), "Computing the loss"):
            log_probabilities = head.log_probabilities(hidden[rows])
            losses[rows] = -log_probabilities.gather(1, labels[rows])[:, 0]
            if reference is not None:
                expected = reference.head.log_probabilities(reference.hidden.flatten(0, 1)[rows]).to(labels.device)
                gaps = log_probabilities.neg_().add_(expected)
                divergences[rows] = gaps.mul_(expected.exp_()).sum(-1)
    require_finite(losses + divergences, "The model's logits", head.weight.dtype)
    return losses.view(count, targets), None if reference is None else divergences.view(count, targets)


def token_losses(model: Model, windows: Tensor, compute: Compute, targets: int | None = None) -> Tensor:
    """Next-token losses [windows, targets] in nats."""
    return score(predict(model, windows, compute, targets))[0]


def sample_rows(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """One index [rows, 1] from each row's distribution, given uniform noise [rows, 1]. Far faster than multinomial."""
    cumulative = probabilities.cumsum(-1)
    return torch.searchsorted(cumulative, uniform.to(cumulative.device) * cumulative[:, -1:]).clamp_max(
        cumulative.shape[-1] - 1
    )
