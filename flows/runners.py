"""Where steps run: threads of this process, or the workers of a Dask cluster."""

import os
import threading
from contextlib import ExitStack
from typing import Any, Self

from prefect.client.schemas.objects import TaskRunResult
from prefect.task_runners import ThreadPoolTaskRunner

from calibrant.models.recipe import Precision
from calibrant.storage.store import Store
from calibrant.tasks.devices import describe_device, local_devices
from calibrant.tasks.prefect_tasks import TASKS
from calibrant.tasks.step import Role, Step

# Threads share one interpreter lock, so more of them only hold more memory.
_MOST_CPU_THREADS = 4


class Runner:
    """This machine: one GPU-role step on each device, and CPU steps beside them."""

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

    def describe(self) -> tuple[str, Precision]:
        return describe_device()

    def start(self) -> None:
        """Called inside the flow."""
        threads = len(local_devices()) + _MOST_CPU_THREADS
        self._threads: Any = self._stack.enter_context(ThreadPoolTaskRunner(max_workers=threads))

    def slots(self, role: Role) -> int:
        return len(local_devices()) if role == "GPU" else min(max((os.cpu_count() or 1) // 2, 1), _MOST_CPU_THREADS)

    def lost(self, role: Role) -> str | None:
        """Why steps of this role can no longer run, if so."""
        return None

    def submit(self, step: Step, run_id: str, after: list[Any]) -> Any:
        return self._submit(self._threads, step, run_id, after)

    def _submit(self, runner: Any, step: Step, run_id: str, after: list[Any]) -> Any:
        # Ids, not futures: Dask would rerun a finished step whose small result died with its worker.
        needs = {"step": {TaskRunResult(id=future.task_run_id) for future in after}}
        parameters = {"step": step, "store": str(self.store.root), "run_id": run_id}
        return runner.submit(TASKS[step.stage], parameters, dependencies=needs)


def open_runner(store: Store, dask: str | None) -> Runner:
    if dask is None:
        return Runner(store)
    from calibrant.flows.cluster import ClusterRunner

    return ClusterRunner(store, dask)
