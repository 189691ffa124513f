"""The devices of this process. A GPU-role step has one to itself."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from queue import SimpleQueue

from calibrant.models.recipe import Precision

_SETUP = threading.Lock()


@cache
def local_devices() -> tuple[str, ...]:
    import torch

    return tuple(f"cuda:{index}" for index in range(torch.cuda.device_count())) or ("cpu",)


def describe_device() -> tuple[str, Precision]:
    """This process's kind of device, and the precision that suits it."""
    import torch

    if local_devices() == ("cpu",):
        return "cpu", "float32"
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cuda.get_device_name(), "bfloat16" if native else "float16"


@contextmanager
def claimed_device() -> Iterator[str]:
    with _SETUP:
        free = _free_devices()
    device = free.get()
    try:
        yield device
    finally:
        free.put(device)


@cache
def _free_devices() -> SimpleQueue[str]:
    free: SimpleQueue[str] = SimpleQueue()
    for device in local_devices():
        free.put(device)
    return free
