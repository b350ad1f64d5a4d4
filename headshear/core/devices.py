"""Choosing the device, the precision and the batch size."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from headshear.core.anatomy import Model
from headshear.core.cpu_kernels import CpuKernels
from headshear.core.errors import InputError, first_line
from headshear.core.options import Compute

# Tokens in one batch. A CPU is as fast on few, and memory grows with more.
_CPU_BATCH_TOKENS = 1024
_ACCELERATOR_BATCH_TOKENS = 4096


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"device: {name!r} cannot be used ({first_line(error)}). Use auto, cpu, cuda or mps."
        ) from None


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def pick_dtype(model: Model, compute: Compute, device: torch.device | None = None) -> torch.dtype:
    """The precision of matrix products. "auto" takes 16 bits only where they are native and round no weight."""
    if compute.dtype != "auto":
        return getattr(torch, compute.dtype)
    if model.dtype == torch.bfloat16 and has_native_bfloat16(device or model.device):
        return torch.bfloat16
    return torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def solver_device(device: torch.device) -> torch.device:
    """Where float64 linear algebra runs. MPS has none."""
    return device if device.type == "cuda" else torch.device("cpu")


def batches(windows: Tensor, model: Model, compute: Compute) -> tuple[Tensor, ...]:
    """Token windows [windows, tokens], in batches on the model's device."""
    tokens = _CPU_BATCH_TOKENS if model.device.type == "cpu" else _ACCELERATOR_BATCH_TOKENS
    return windows.to(model.device).split(compute.batch_size or max(1, tokens // windows.shape[1]))


@contextmanager
def _cast(module: nn.Module, matrices: torch.dtype, vectors: torch.dtype) -> Iterator[None]:
    """Frozen and cast for a while. Unlike `module.to`, this spares RoPE's tables and restores every bit."""
    saved = [(parameter, parameter.data, parameter.requires_grad) for parameter in module.parameters()]
    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        for parameter, values, _ in saved:
            parameter.requires_grad_(False)
            # Quantised weights are tensor subclasses, and keep their own format.
            if type(values) is Tensor and values.is_floating_point():
                parameter.data = values.to(matrices if values.ndim > 1 else vectors)
        yield
    finally:
        for parameter, values, trainable in saved:
            if type(values) is Tensor:
                parameter.data = values
            parameter.requires_grad_(trainable)
        for part, training in modes:
            part.training = training


@contextmanager
def mixed_precision(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Matrix products in `dtype`, through the fastest kernels for the device."""
    with ExitStack() as stack:
        if dtype != torch.float32:
            stack.enter_context(torch.autocast(device.type, dtype, cache_enabled=False))
        if device.type == "cpu":
            stack.enter_context(CpuKernels(dtype))
        yield


@contextmanager
def computing(module: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Run a model or layer for measurement: matrix products in `dtype`, norms and residual stream in float32.

    Feed it float32 hidden states, as `logits.final_hidden` does. Gradients reach activations, never weights.
    """
    with _cast(module, dtype, torch.float32), mixed_precision(next(module.parameters()).device, dtype):
        yield


@contextmanager
def generating(model: Model, dtype: torch.dtype) -> Iterator[None]:
    """Run a model wholly in `dtype`, so that its key-value cache is that small too."""
    with _cast(model, dtype, dtype), torch.no_grad(), ExitStack() as stack:
        if model.device.type == "cpu":
            stack.enter_context(CpuKernels(dtype))
        yield
