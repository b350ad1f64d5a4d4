"""Choosing a device, and all in which devices differ. An accelerator is asked what it can do, not known by name."""

import functools
from dataclasses import dataclass

import torch

from headshear.system.errors import InputError, first_line

HOST = torch.device("cpu")


def is_finite(values: torch.Tensor) -> bool:
    """By the least and the greatest, which is 50 times as fast as testing each."""
    return not values.numel() or bool(torch.stack(values.detach().aminmax()).isfinite().all())


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"{name!r} cannot be used ({first_line(error)}). Use auto, cpu, cuda or mps.", "device"
        ) from None


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _holds(device: torch.device, dtype: torch.dtype) -> bool:
    try:
        torch.empty(1, dtype=dtype, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


@functools.cache
def native_dtypes(device: torch.device) -> frozenset[torch.dtype]:
    """The 16-bit types in which the device's matrix products are fast."""
    if not is_accelerator(device):
        is_native = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_tile")))
        return frozenset([torch.bfloat16] * is_native)
    ask = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    is_native = ask(including_emulation=False) if ask else _holds(device, torch.bfloat16)
    return frozenset([torch.float16, *[torch.bfloat16] * is_native])


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def solver_device(device: torch.device) -> torch.device:
    """Where float64 linear algebra runs. MPS has none."""
    return device if is_accelerator(device) and _holds(device, torch.float64) else HOST


@dataclass(frozen=True)
class Memory:
    """An accelerator's bytes. `free` includes what torch has cached, and `held` is what our tensors take."""

    total: int
    free: int
    held: int


def shares_host_memory(device: torch.device) -> bool:
    """A Mac's GPU has no memory of its own to report."""
    return is_accelerator(device) and not hasattr(torch.get_device_module(device), "mem_get_info")


def memory_of(device: torch.device) -> Memory:
    module = torch.get_device_module(device)
    if shares_host_memory(device):
        total, held = module.recommended_max_memory(), module.current_allocated_memory()
        return Memory(total, total - held, held)
    (free, total), held = module.mem_get_info(device), module.memory_allocated(device)
    return Memory(total, free + module.memory_reserved(device) - held, held)


def tensor_peak(device: torch.device) -> int | None:
    """The most bytes that tensors have taken, if the device counts them."""
    count = getattr(torch.get_device_module(device), "max_memory_allocated", None) if is_accelerator(device) else None
    return count(device) if count else None
