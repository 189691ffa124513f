"""The Prefect task of each stage."""

import os
import socket
import time
import traceback
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from prefect import State, Task, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Failed

from calibrant._environment import end_openmp_team, keep_libraries_quiet
from calibrant.errors import RunError, describe_failure
from calibrant.storage.runs.live import LiveRun
from calibrant.storage.store import Store
from calibrant.tasks.devices import claimed_device
from calibrant.tasks.side_process import run_aside
from calibrant.tasks.step import Step, StepContext

STAGES = ("prepare", "corrupt", "finetune", "embed", "index", "calibrate")


class _StepError(RunError):
    """Prefect logs the repr of a failed state's data."""

    def __repr__(self) -> str:
        return "RunError(...)"


def failed_state(error: Exception, store: Store, data: object = None) -> State[Any]:
    """An error may quote a message, so its words go to the store, and Prefect gets only its kind."""
    with suppress(OSError), store.failures.open("a", encoding="utf-8", errors="replace") as file:
        print(time.ctime(), "".join(traceback.format_exception(error)), sep="\n", file=file)
    return Failed(message=f"{type(error).__name__}; the cause is in {store.failures}", data=data)


def run_step(step: Step, store: str, run_id: str, aside: bool = False) -> Any:
    """Returns where it ran and for how long, or a failed state. With `aside`, it runs in another process."""
    try:
        return _run(step, store, run_id, aside)
    except Exception as error:  # Prefect would log whatever is raised
        # The task's future raises the state's data, so the run still learns the cause.
        return failed_state(error, Store(store), _StepError(describe_failure(error)))


def _run(step: Step, store: str, run_id: str, aside: bool) -> dict[str, Any]:
    keep_libraries_quiet()
    opened = Store(store).open()
    report = partial(LiveRun(opened, run_id).report, step.id)
    with claimed_device() if step.role == "GPU" else nullcontext("cpu") as device:
        started = time.monotonic()
        report(0.0)
        if aside:
            process = run_aside(step, opened)
        else:
            try:
                step.run(StepContext(opened, device, report))
            finally:
                end_openmp_team()
            process = os.getpid()
    return {"worker": f"{socket.gethostname()}:{process}", "device": device, "seconds": time.monotonic() - started}


# The store decides what is reused. Prefect's own cache would miss a changed file behind a path.
TASKS: dict[str, Task[..., Any]] = {
    stage: task(name=stage, task_run_name="{step.name}", cache_policy=NO_CACHE, persist_result=False)(run_step)
    for stage in STAGES
}
