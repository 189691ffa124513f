"""The Prefect task of each stage."""

import os
import socket
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

# SciPy would load these on first use, which two steps' threads may reach at once.
import scipy.sparse
import scipy.special  # noqa: F401
from prefect import State, Task, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Cancelled, Failed

from calibrant._environment import end_openmp_team, keep_libraries_quiet, sharing_cores
from calibrant.errors import describe_failure
from calibrant.storage.runs.live import LiveRun, RunEndedError
from calibrant.storage.store import Store
from calibrant.tasks.side_process import run_aside
from calibrant.tasks.step import Step, StepContext, StepError

STAGES = ("prepare", "corrupt", "finetune", "embed", "ask", "combine", "index", "calibrate")
_FINDING_DEVICES = threading.Lock()


def failed_state(error: Exception, store: Store, data: object = None) -> State[Any]:
    """An error may quote a message, so its words go to the store, and Prefect gets only its kind."""
    with suppress(OSError), store.failures.open("a", encoding="utf-8", errors="replace") as file:
        print(time.ctime(), "".join(traceback.format_exception(error)), sep="\n", file=file)
    return Failed(message=f"{type(error).__name__}; the cause is in {store.failures}", data=data)


def run_step(step: Step, store: str, run_id: str, aside: bool = False) -> Any:
    """Returns where it ran and for how long, or a failed state. With `aside`, it runs in another process."""
    paid = Counter[str]()
    try:
        return _run(step, store, run_id, aside, paid)
    except RunEndedError:
        return Cancelled(message="The run was stopped")
    except Exception as error:  # Prefect would log whatever is raised
        # The task's future raises the state's data, so the run still learns the cause.
        return failed_state(error, Store(store), StepError(describe_failure(error), paid))


def _run(step: Step, store: str, run_id: str, aside: bool, paid: Counter[str]) -> dict[str, Any]:
    keep_libraries_quiet()
    opened = Store(store).open()
    report = partial(LiveRun(opened, run_id).report, step.id)
    with _claimed_device() if step.role == "GPU" else nullcontext("cpu") as device:
        started = time.monotonic()
        report(0.0)
        context = StepContext(opened, device, report, paid)
        if aside:
            process = run_aside(step, opened)
        else:
            try:
                step.run(context)
            finally:
                end_openmp_team()
            process = os.getpid()
    where = {"worker": f"{socket.gethostname()}:{process}", "device": device}
    return {**where, "seconds": time.monotonic() - started, **paid}


@contextmanager
def _claimed_device() -> Iterator[str]:
    """A GPU-role step has a device to itself. This waits for a free one, and makes it the thread's current one."""
    import torch

    with _FINDING_DEVICES:
        free = _free_devices()
    device = free.get()
    try:
        with sharing_cores() if device == "cpu" else torch.cuda.device(device):
            yield device
        if device != "cpu":
            # FAISS and other processes cannot have the memory that torch keeps for later.
            torch.cuda.empty_cache()
    finally:
        free.put(device)


@cache
def _free_devices() -> SimpleQueue[str]:
    from calibrant.models.devices import local_devices

    free: SimpleQueue[str] = SimpleQueue()
    for device in local_devices():
        free.put(device)
    return free


# The store decides what is reused. Prefect's own cache would miss a changed file behind a path.
TASKS: dict[str, Task[..., Any]] = {
    stage: task(name=stage, task_run_name="{step.name}", cache_policy=NO_CACHE, persist_result=False)(run_step)
    for stage in STAGES
}
