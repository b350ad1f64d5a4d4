"""The per-head power rule of arXiv 2601.08297, Appendix C, as docs/methods.md reconstructs it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headshear.core.anatomy import Layer, Model
from headshear.core.devices import batches, computing, pick_dtype, solver_device
from headshear.core.logits import embed, final_hidden, require_finite
from headshear.core.options import Compute
from headshear.core.progress import track
from headshear.core.runtime.families import head_dim
from headshear.core.walker import Listener, listening


@dataclass(frozen=True)
class HeadSVD:
    """Each head's weight as `up @ down`, where row l of `down` is s_l · v_l."""

    up: Tensor  # [heads, head_dim, directions]
    down: Tensor  # [heads, directions, hidden]

    @classmethod
    def of(cls, weight: Tensor, width: int) -> "HeadSVD":
        heads = weight.unflatten(0, (-1, width)).to(solver_device(weight.device), torch.float64)
        left, values, right = torch.linalg.svd(heads, full_matrices=False)
        return cls(left.to(weight), (values[..., None] * right).to(weight))


def power_shares(svd: HeadSVD, inputs: Tensor, bias: Tensor | None) -> Tensor:
    """Shares of each head's power [prompts, heads, 1 + directions], the bias's first. inputs: [prompts, tokens, in]."""
    outputs = torch.nn.functional.linear(inputs, svd.down.flatten(0, 1)).float()
    power = outputs.square().mean(1).unflatten(1, svd.down.shape[:2])
    of_bias = power.new_zeros(len(svd.down)) if bias is None else bias.float().view(len(svd.down), -1).square().sum(1)
    power = torch.cat([of_bias.expand(len(power), -1)[..., None], power], -1)
    return power / power.sum(-1, keepdim=True).clamp_min(1e-30)


def kept_directions(shares: Tensor, threshold: float, min_rank: int) -> Tensor:
    """The fewest directions whose power, with the bias's, reaches `threshold`. shares: [1 + directions]."""
    ranked = shares[1:].double().sort(descending=True, stable=True)
    # Comparing what would be lost keeps a threshold of 1 exact, however the shares round.
    lost = ranked.values.flip(0).cumsum(0) / shares.double().sum().clamp_min(1e-30)
    return ranked.indices[: max(min_rank, int((lost > 1 - threshold).sum()))]


@torch.no_grad()
def measure_power(
    model: Model, layers: list[Layer], windows: Tensor, compute: Compute, count_bias: bool
) -> dict[str, Tensor]:
    """Tensors named LAYER.q.KIND and LAYER.k.KIND: the SVD's up and down, and the mean shares of power."""
    tensors = {}

    def recorder(layer: Layer, name: str) -> Listener:
        svd, site = HeadSVD.of(layer.weight(name), head_dim(model.config)), f"{layer.index}.{name}"
        bias = layer.bias(name) if count_bias else None
        shares = svd.down.new_zeros(len(svd.down), 1 + svd.down.shape[1])
        tensors.update({f"{site}.up": svd.up, f"{site}.down": svd.down, f"{site}.shares": shares})

        def record(inputs: Tensor, _: Tensor) -> None:
            shares.add_(power_shares(svd, inputs, bias).sum(0) / len(windows))

        return record

    dtype = pick_dtype(model, compute)
    recorders = [(layer.projection(name), recorder(layer, name)) for layer in layers for name in "qk"]
    with listening(recorders), computing(model, dtype):
        for batch in track(batches(windows, model, compute), "Calibrating"):
            final_hidden(model, embed(model, batch))
    for name, values in tensors.items():
        require_finite(values, f"The activations of layer {name.rpartition('.')[0]}", dtype)
    return {name: values.cpu() for name, values in tensors.items()}
