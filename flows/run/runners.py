"""Runs steps in threads of this process. cluster.py extends it to the workers of a Dask cluster."""

import os
import socket
import threading
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Self

import torch
from filelock import FileLock
from prefect.client.schemas.objects import TaskRunResult
from prefect.task_runners import ThreadPoolTaskRunner

from calibrant._environment import end_openmp_team
from calibrant.models.devices import describe_device, local_devices
from calibrant.models.recipe import Precision
from calibrant.storage.store import Store
from calibrant.tasks.prefect_tasks import TASKS
from calibrant.tasks.prepare import Corrupt
from calibrant.tasks.side_process import stop_side_processes
from calibrant.tasks.step import Step, WorkerRole

# Threads share one interpreter lock, so more of them only hold more memory.
_MOST_CPU_THREADS = 4
# Each has an endpoint to itself, and threads of its own for the requests.
_MOST_LLM_STEPS = 4
# A process takes seconds to start.
_ROWS_WORTH_A_PROCESS = 2000


class StepRunner:
    """This machine: one GPU-role step on each device, and the other steps beside them."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        # Closing waits for running steps. Those of a stopped run end by themselves when they next report.
        if error_type is None:
            self._stack.close()
        else:
            threading.Thread(target=self._stack.close, daemon=True).start()

    def gpu_lock(self) -> AbstractContextManager[object]:
        """Waits until no other deployment of this store uses this machine's GPUs."""
        # Counted, not probed: a GPU that another deployment has filled would fail the probe.
        path = self.store.work / f"gpus-{socket.gethostname()}.lock"
        return FileLock(path) if torch.cuda.device_count() else nullcontext()

    def describe(self) -> tuple[str, Precision]:
        """The kind of device that GPU-role steps get, and the precision that suits it."""
        return describe_device()

    def start(self) -> None:
        """Called inside the flow."""
        end_openmp_team()
        self._stack.callback(stop_side_processes)
        threads = len(local_devices()) + _MOST_CPU_THREADS + _MOST_LLM_STEPS
        self._threads: Any = self._stack.enter_context(ThreadPoolTaskRunner(max_workers=threads))

    def require(self, roles: Iterable[WorkerRole]) -> None:
        """Raises InputError if nothing here runs the steps of one of these roles."""

    def slots(self, role: WorkerRole) -> int:
        """How many steps of a role may run at once."""
        if role == "LLM":
            return _MOST_LLM_STEPS
        return len(local_devices()) if role == "GPU" else min(max((os.cpu_count() or 1) // 2, 1), _MOST_CPU_THREADS)

    def lost(self, role: WorkerRole) -> str | None:
        """Why steps of this role can no longer run, if so. Raises RunError if no step can."""
        return None

    def submit(self, step: Step, run_id: str, after: list[Any]) -> Any:
        """Returns Prefect's future. `after` are those of the steps that it needed."""
        # Noise is pure Python, and in a thread it would starve the steps that feed a GPU.
        has_gpu = local_devices() != ("cpu",)
        aside = isinstance(step, Corrupt) and (has_gpu or step.clean.size >= _ROWS_WORTH_A_PROCESS)
        return self._submit(self._threads, step, run_id, after, aside)

    def _submit(self, tasks: Any, step: Step, run_id: str, after: list[Any], aside: bool = False) -> Any:
        # Ids, not futures: Dask would rerun a finished step whose small result died with its worker.
        needs = {"step": {TaskRunResult(id=future.task_run_id) for future in after}}
        parameters = {"step": step, "store": str(self.store.root), "run_id": run_id, "aside": aside}
        return tasks.submit(TASKS[step.stage], parameters, dependencies=needs)
