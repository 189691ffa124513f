"""The devices of this process. A GPU-role step has one to itself."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from queue import SimpleQueue

from calibrant.errors import one_line
from calibrant.models.recipe import Precision

_SETUP = threading.Lock()


@cache
def local_devices() -> tuple[str, ...]:
    """The GPUs on which torch can really compute, else the CPU. One line is logged for those that it cannot start."""
    import torch

    faults = {f"cuda:{index}": _fault_of(f"cuda:{index}") for index in range(torch.cuda.device_count())}
    usable = tuple(device for device, fault in faults.items() if fault is None) or ("cpu",)
    if broken := {device: fault for device, fault in faults.items() if fault}:
        logging.getLogger("calibrant").warning(
            "warning: CUDA cannot start on %s (%s), so this uses %s; install a torch built for this GPU and its driver",
            ", ".join(broken), next(iter(broken.values())), ", ".join(usable),
        )  # fmt: skip
    return usable


def describe_device() -> tuple[str, Precision]:
    """This process's kinds of device, and the fastest precision that suits them all."""
    import torch

    from calibrant.models.devices import lacks_native

    if local_devices() == ("cpu",):
        return "cpu", "float32" if lacks_native("bfloat16") else "bfloat16"
    names, native = set(), True
    for device in local_devices():
        with torch.cuda.device(device):
            names.add(torch.cuda.get_device_name())
            native &= torch.cuda.is_bf16_supported(including_emulation=False)
    return ", ".join(sorted(names)), "bfloat16" if native else "float16"


@contextmanager
def claimed_device() -> Iterator[str]:
    """Waits for a free device, and makes it the thread's current one."""
    import torch

    with _SETUP:
        free = _free_devices()
    device = free.get()
    try:
        with nullcontext() if device == "cpu" else torch.cuda.device(device):
            yield device
    finally:
        free.put(device)


def _fault_of(device: str) -> str | None:
    """torch also counts GPUs whose driver is too old, or for which it has no kernels. Only running one tells."""
    import torch

    try:
        torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return one_line(error, 120)
    return None


@cache
def _free_devices() -> SimpleQueue[str]:
    free: SimpleQueue[str] = SimpleQueue()
    for device in local_devices():
        free.put(device)
    return free
