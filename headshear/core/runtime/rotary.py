"""RoPE tables with rescaled frequencies, for one layer or one key-value head."""

from typing import Any

import torch
from torch import Tensor


class PerHeadTable:
    """A cos or sin table [batch, kv heads, tokens, width], in the place of the one that all heads share.

    Stock attention multiplies queries and keys by the same table although their head counts differ,
    so the table is fitted to each as it is multiplied.
    """

    def __init__(self, table: Tensor) -> None:
        self.table = table
        self.shape = table.shape

    def unsqueeze(self, dim: int) -> "PerHeadTable":
        return self

    def __rmul__(self, states: Tensor) -> Tensor:
        return states * self.table.repeat_interleave(states.shape[1] // self.table.shape[1], dim=1)


def rotary_state(rotary: Any, layer_type: str | None) -> tuple[Tensor, float]:
    """The frequencies and amplitude in force now; dynamic and longrope scaling change them with the length."""
    prefix = "" if hasattr(rotary, "inv_freq") else f"{layer_type}_"
    return getattr(rotary, f"{prefix}inv_freq"), getattr(rotary, f"{prefix}attention_scaling")


def scaled_tables(
    frequencies: Tensor, amplitude: float, angles: list[list[float]], position_ids: Tensor, dtype: torch.dtype
) -> tuple[Any, Any]:
    """cos and sin with each pair's frequency scaled. angles: [kv heads or 1][pairs]."""
    device = position_ids.device
    scaled = frequencies.to(device, torch.float32) * torch.tensor(angles, dtype=torch.float32, device=device)
    turns = position_ids[:, None, :, None].float() * scaled[:, None, :]
    turns = torch.cat([turns, turns], -1)
    cos, sin = (turns.cos() * amplitude).to(dtype), (turns.sin() * amplitude).to(dtype)
    if len(angles) == 1:
        return cos[:, 0], sin[:, 0]
    return PerHeadTable(cos), PerHeadTable(sin)


def channel_gains(gains: Tensor, head_dim: int) -> Tensor:
    """Per-pair gains [heads, pairs] as per-channel ones [heads, head_dim]. Pair i is channels i and i + pairs."""
    unrotated = gains.new_ones(len(gains), head_dim - 2 * gains.shape[1])
    return torch.cat([gains, gains, unrotated], -1)
