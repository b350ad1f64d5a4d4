"""Faster CPU routes for two operations, swapped in only while headshear itself runs a model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from headshear.system.devices import HOST, native_dtypes

_QUERY_TILE = 128
# Below this many rows the change of layout costs more than it saves.
_FEWEST_ROWS, _FEWEST_WEIGHTS_ALONE = 128, 2**16
_FEW_ROWS, _VOCABULARY_ROWS = range(8, 257), 2**14


def _is_emulated(values: Tensor) -> bool:
    is_narrow = type(values.data) is Tensor and values.is_cpu and values.dtype in (torch.bfloat16, torch.float16)
    return is_narrow and values.dtype not in native_dtypes(HOST)


def _emulated(product: Callable[..., Tensor], dtype: torch.dtype, *operands: Tensor | None) -> Tensor:
    """A 16-bit product that rounds as hardware does. Where a CPU lacks that, torch's own is 200 times slower."""
    with torch.autocast("cpu", enabled=False):
        return product(*(None if values is None else values.to(dtype).float() for values in operands)).to(dtype)


def _product(first: Tensor, second: Tensor) -> Tensor:
    return _emulated(torch.matmul, first.dtype, first, second) if _is_emulated(first) else first @ second


def _suits_one_thread(inputs: Tensor, weight: Tensor) -> bool:
    """There oneDNN has to be called by name, which neither a gradient nor autocast follows."""
    is_plain = not (inputs.requires_grad or weight.requires_grad or torch.is_autocast_enabled("cpu"))
    return is_plain and weight.numel() >= _FEWEST_WEIGHTS_ALONE and torch.backends.mkldnn.is_available()


@functools.cache
def has_wide_vectors() -> bool:
    """On AMD only oneDNN uses AVX-512. Without that, MKL is faster, and three times so for 8,192 inputs."""
    return bool(torch.cpu.get_capabilities().get("avx512_f"))


def fast_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, in float32 on a CPU as a 1x1 convolution: that reaches oneDNN, which can outrun MKL."""
    if _is_emulated(weight):
        return _emulated(fast_linear, weight.dtype, inputs, weight, bias)
    plain = type(weight.data) is Tensor and weight.dtype == inputs.dtype == torch.float32
    reaches_onednn = inputs.is_cpu and (torch.get_num_threads() > 1 or _suits_one_thread(inputs, weight))
    rows = inputs.numel() // inputs.shape[-1]
    if plain and reaches_onednn and bias is None and rows in _FEW_ROWS and len(weight) >= _VOCABULARY_ROWS:
        # oneDNN copies its kernel into its own layout on every call, so the few rows take that role.
        return _convolved(weight, inputs.reshape(rows, -1)).T.contiguous().view(*inputs.shape[:-1], -1)
    if plain and reaches_onednn and rows >= _FEWEST_ROWS and has_wide_vectors():
        return _convolved(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def _convolved(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    image = inputs.reshape(1, -1, 1, inputs.shape[-1]).permute(0, 3, 1, 2)
    convolution = functional.conv2d if torch.get_num_threads() > 1 else torch.mkldnn_convolution
    outputs = convolution(
        image, weight[:, :, None, None], bias, padding=(0, 0), stride=(1, 1), dilation=(1, 1), groups=1
    )
    return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)


def add_linear(total: Tensor, inputs: Tensor, weight: Tensor) -> None:
    """In place where that is as fast, since a large product's new pages would each have to be faulted in."""
    if inputs.dtype == weight.dtype == total.dtype and not (total.is_cpu and has_wide_vectors()):
        total.addmm_(inputs, weight.T)
    else:
        total += fast_linear(inputs, weight)


def tiled_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """Attention as plain bfloat16 products over tiles of queries, which beat the fused CPU kernel.

    query: [batch, heads, queries, dim]; key, value: [batch, kv heads, keys, dim]; mask: boolean or None.
    """
    batch, heads, _, dim = query.shape
    query = (query * scale).bfloat16()
    key, value = key.bfloat16().contiguous().mT, value.bfloat16().contiguous()
    if query.shape[2] > _QUERY_TILE:
        # Laid out once as the products read them, or every tile would transpose its keys and their gradient.
        key = key.contiguous()
    hidden = torch.finfo(torch.bfloat16).min
    future = torch.full((_QUERY_TILE, _QUERY_TILE), hidden, dtype=torch.bfloat16).triu_(1) if causal else None
    outputs = []
    for index, tile in enumerate(query.split(_QUERY_TILE, 2)):
        start, size = index * _QUERY_TILE, tile.shape[2]
        end = start + size if causal else key.shape[3]
        grouped = _product(tile.reshape(batch, key.shape[1], -1, dim), key[..., :end])
        # Masking is hidden from autograd: softmax already gives masked scores no gradient.
        scores = grouped.data.view(batch, heads, size, end)
        if future is not None:
            scores[..., start:] += future[:size, :size]
        elif mask is not None:
            scores.masked_fill_(~mask[:, :, start : start + size], hidden)
        outputs.append(_product(grouped.softmax(-1), value[:, :, :end]).view(batch, heads, size, -1).transpose(1, 2))
    return torch.cat(outputs, 1).transpose(1, 2)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p or (attn_mask is not None and attn_mask.dtype != torch.bool):
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    is_step = query.shape[2] == 1 and not is_causal and (attn_mask is None or attn_mask.shape[-3:-2] == (1,))
    if is_step and torch.bfloat16 in native_dtypes(HOST):
        # The fused kernel reads a cache in place, and only once if a group's heads pose as one head's queries.
        grouped = query.reshape(*key.shape[:2], -1, query.shape[-1])
        found = functional.scaled_dot_product_attention(grouped, key, value, attn_mask, scale=scale)
        return found.reshape(*query.shape[:3], -1)
    return tiled_attention(query, key, value, attn_mask, is_causal, scale or query.shape[-1] ** -0.5)


@functools.cache
def _keep_freed_memory() -> None:
    """Stop glibc from handing each layer's activations back to the system and faulting them in again.

    It keeps blocks up to the size of the largest that it has seen freed, at most 32 MiB. Elsewhere this does nothing.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


class CpuKernels(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        _keep_freed_memory()
        self.routes: dict[Any, Callable[..., Tensor]] = {}
        if dtype not in native_dtypes(HOST):
            self.routes[functional.linear] = fast_linear
        if dtype == torch.bfloat16:
            self.routes[functional.scaled_dot_product_attention] = _attention

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.routes.get(func, func)(*args, **(kwargs or {}))
