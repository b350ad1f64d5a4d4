"""Matrices that a file holds and calibration does not reach, such as those of a multi-token prediction head."""

import math

import torch
from torch import Tensor

from headshear.compress.quantize.batches import Batch
from headshear.compress.quantize.block_types import BlockType, QuantizedMatrix
from headshear.compress.quantize.ldl import Root

# Without a Hessian a row's length means nothing, so the weights are cut into rows that round quickly.
_WIDTH = 1024


def plainly_rounded(values: Tensor, kind: BlockType, device: torch.device) -> QuantizedMatrix:
    """With the least squared error in each group."""
    pieces = values.reshape(-1, width := math.gcd(values.numel(), _WIDTH))
    root = Root(torch.arange(width)[None], torch.eye(width)[None]).to(device)
    batch = Batch([lambda rows: pieces[rows].to(device, torch.float32)], torch.ones(1, len(pieces)), root)
    return QuantizedMatrix(
        kind, **{name: own.view(len(values), -1) for name, own in batch.rounded(kind).tensors().items()}
    )
