"""The Hessians of the embedding and of the output layer."""

import torch
from torch import Tensor

from headshear.calibration.hessians import Gram, capped
from headshear.calibration.sites import embedding_scale
from headshear.models import Model, dimensions
from headshear.system.processes import summed


class EmbeddingHessians:
    """An error e in token t's row costs about `doubt[t] · eᵀ states e` at the output, and `counts[t] · eᵀ gradients e`
    at the input. The states' mean, which can dwarf their spread, is kept apart from their covariance.
    """

    def __init__(self, model: Model) -> None:
        size, device = dimensions(model), model.device
        self._states, self._gradients = Gram(size.hidden, device), Gram(size.hidden, device)
        self._sum = torch.zeros(size.hidden, device=device)
        self._doubt = torch.zeros(size.vocabulary, device=device)
        self._scale = embedding_scale(model)

    def add_output(self, hidden: Tensor, labels: Tensor, weights: Tensor) -> None:
        """hidden: [tokens, hidden]; labels: [tokens, 2], drawn from the model's own predictions; weights: [tokens]."""
        with torch.autocast(self._sum.device.type, enabled=False):
            self._states.add(hidden := hidden.to(self._sum))
        self._sum += hidden.sum(0)
        # One of two unlike labels is t with probability p(1 - p), the curvature in t's logit.
        shares = (weights * (labels[:, 0] != labels[:, 1]) / 2).repeat_interleave(2).cpu()
        self._doubt += labels.flatten().cpu().bincount(shares, len(self._doubt))[: len(self._doubt)].to(self._doubt)

    def add_input(self, gradient: Tensor) -> None:
        with torch.autocast(self._sum.device.type, enabled=False):
            self._gradients.add(capped(gradient).flatten(0, 1).to(self._sum))

    def tensors(self, sequences: Tensor) -> dict[str, Tensor]:
        tokens = sequences.numel()
        mean = summed(self._sum).cpu().double() / tokens
        return {
            "states": (self._states.total().cpu().double() / tokens - mean[:, None] * mean).float(),
            "mean": mean.float(),
            "doubt": summed(self._doubt).cpu() / tokens,
            "gradients": self._gradients.total().cpu() * self._scale**2 / tokens,
            "counts": sequences.flatten().cpu().bincount(minlength=len(self._doubt)) / tokens,
        }
