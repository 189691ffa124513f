"""The Prefect task of each stage."""

import os
import socket
import time
from contextlib import nullcontext
from functools import partial
from typing import Any

from prefect import Task, task
from prefect.cache_policies import NO_CACHE

from calibrant._environment import end_openmp_team, keep_libraries_quiet
from calibrant.storage.live import LiveRun
from calibrant.storage.store import Store
from calibrant.tasks.devices import claimed_device
from calibrant.tasks.side_process import run_aside
from calibrant.tasks.step import Step, Workplace

STAGES = ("prepare", "corrupt", "finetune", "embed", "index", "calibrate")


def run_step(step: Step, store: str, run_id: str, aside: bool = False) -> dict[str, Any]:
    """Returns where it ran and for how long. With `aside`, that is another process."""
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
                step.run(Workplace(opened, device, report))
            finally:
                end_openmp_team()
            process = os.getpid()
    return {"worker": f"{socket.gethostname()}:{process}", "device": device, "seconds": time.monotonic() - started}


# The store decides what is reused. Prefect's own cache would miss a changed file behind a path.
TASKS: dict[str, Task[..., dict[str, Any]]] = {
    stage: task(name=stage, task_run_name="{step.name}", cache_policy=NO_CACHE, persist_result=False)(run_step)
    for stage in STAGES
}
