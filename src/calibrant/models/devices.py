"""Mixed precision, seeding and out-of-memory retries, the same on a CPU and a GPU."""

import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from calibrant.models.cpu_layers import cpu_capabilities
from calibrant.models.recipe import Precision

T = TypeVar("T")

# Held while a model loads: from_pretrained patches globals and draws from the global generator.
LOADING = threading.Lock()


def default_device() -> str:
    """Where an export runs."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    if precision == "float32":
        return in_float32(device)
    return torch.autocast(device.type, dtype=getattr(torch, precision))


def in_float32(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, enabled=False)


def lacks_native(precision: Precision) -> bool:
    """Whether this machine's CPU only emulates `precision`, and so is slower in it than in float32."""
    flags = {"bfloat16": ("avx512_bf16", "amx_bf16", "bf16"), "float16": ("amx_fp16", "fp16_arith")}
    return precision in flags and not any(map(cpu_capabilities().get, flags[precision]))


def seed_device(device: torch.device, seed: int) -> None:
    """torch.manual_seed would reseed the other GPUs too, in the middle of their own steps."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def fit_in_memory(work: Callable[[int], T], size: int) -> tuple[T, int]:
    """Calls `work(size)`, halving the size while the device runs out of memory. Returns the size that fit."""
    while True:
        try:
            return work(size), size
        except torch.OutOfMemoryError:
            if size == 1:
                raise
        # Outside the handler, whose traceback keeps the failed tensors alive.
        torch.cuda.empty_cache()
        size = (size + 1) // 2
