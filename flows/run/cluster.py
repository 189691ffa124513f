"""Steps on a Dask cluster whose workers offer the resource GPU, CPU or LLM and share the store's folder."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, get_args

from dask.base import annotate
from distributed import Client
from prefect.context import SettingsContext, get_settings_context
from prefect_dask.task_runners import DaskTaskRunner

from calibrant._version import __version__
from calibrant.errors import InputError, RunError, one_line
from calibrant.flows.run.runners import StepRunner
from calibrant.flows.servers.prefect_server import close_connections, refusal_by_prefect
from calibrant.models.devices import describe_device
from calibrant.models.recipe import Precision
from calibrant.storage.store import Store
from calibrant.tasks.step import Step, WorkerRole

_ROLES: tuple[WorkerRole, ...] = get_args(WorkerRole)
_CONNECT_SECONDS = 10
_SECONDS_BETWEEN_COUNTS = 2
# Long enough for a worker's nanny to start it again.
_SECONDS_WITHOUT_WORKER = 60


class ClusterRunner(StepRunner):
    def __init__(self, store: Store, address: str) -> None:
        super().__init__(store)
        self._address = address
        logging.getLogger("distributed.client").addFilter(_is_no_cancellation)
        try:
            self._client = self._stack.enter_context(Client(address, timeout=_CONNECT_SECONDS, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(
                f"no Dask scheduler answers at {address} ({one_line(error, 80)}); start one, or correct --dask"
            ) from error
        self._counted_at = -float("inf")
        self._seen_at = dict.fromkeys(_ROLES, time.monotonic())
        self.require(("GPU", "CPU"))

    def require(self, roles: Iterable[WorkerRole]) -> None:
        for role in roles:
            if not self._offers()[role]:
                raise InputError(self._no_worker(role))

    def gpu_lock(self) -> AbstractContextManager[object]:
        # The scheduler gives each GPU one step at a time, whichever run it is of.
        return nullcontext()

    def describe(self) -> tuple[str, Precision]:
        workers = [address for address, offered in self._workers().items() if offered.get("GPU")]
        found: list[tuple[str, Precision]] = list(self._on_workers(describe_device, workers=workers).values())
        names, precisions = {name for name, _ in found}, {precision for _, precision in found}
        # Every GPU has float16, but a CPU only emulates it.
        in_float32 = "float32" in precisions or ("cpu" in names and "float16" in precisions)
        return ", ".join(sorted(names)), "float32" if in_float32 else max(precisions)

    def start(self) -> None:
        super().start()
        arguments = str(self.store.root), get_settings_context().serialize(), __version__
        for worker, fault in self._on_workers(_fault_on_worker, *arguments).items():
            if fault:
                raise InputError(f"the Dask worker {worker} {fault}")
        self._cluster = self._stack.enter_context(DaskTaskRunner(address=self._address))

    def slots(self, role: WorkerRole) -> int:
        # A step more than there are places, so that no worker waits for the flow.
        return self._offers()[role] + 1

    def lost(self, role: WorkerRole) -> str | None:
        with self._watching_scheduler():
            if self._offers()[role]:
                self._seen_at[role] = time.monotonic()
        return self._no_worker(role) if time.monotonic() - self._seen_at[role] > _SECONDS_WITHOUT_WORKER else None

    def submit(self, step: Step, run_id: str, after: list[Any]) -> Any:
        if step.stays_with_flow:
            return super().submit(step, run_id, after)
        with annotate(resources={step.role: 1}), self._watching_scheduler():
            return self._submit(self._cluster, step, run_id, after)

    @contextmanager
    def _watching_scheduler(self) -> Iterator[None]:
        """Without its scheduler, Dask's client raises errors of many kinds, or gives the last answer that it had."""
        try:
            yield
        finally:
            if self._client.status != "running":
                raise RunError(
                    f"the Dask scheduler at {self._address} has gone; finished steps are kept, so start it and rerun"
                )

    def _on_workers(self, function: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        try:
            return dict(self._client.run(function, *arguments, **options))
        except ImportError as error:
            raise InputError(f"a Dask worker cannot run calibrant ({one_line(error)}); install it there") from error

    def _workers(self) -> dict[str, dict[str, float]]:
        with self._watching_scheduler():
            workers = self._client.scheduler_info(n_workers=-1)["workers"]
        return {address: worker["resources"] for address, worker in workers.items()}

    def _offers(self) -> Counter[WorkerRole]:
        if time.monotonic() - self._counted_at > _SECONDS_BETWEEN_COUNTS:
            offers = self._workers().values()
            self._offered = Counter({role: sum(int(each.get(role, 0)) for each in offers) for role in _ROLES})
            self._counted_at = time.monotonic()
        return self._offered

    def _no_worker(self, role: WorkerRole) -> str:
        command = f"dask worker {self._address} --resources {role}=1"
        return f"no Dask worker offers the role {role}; start one with `{command}`"


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """A client that is closed while it looks for its lost scheduler logs a traceback of that."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def _fault_on_worker(store: str, settings: dict[str, Any], version: str) -> str | None:
    if version != __version__:
        return f"has calibrant {__version__}; install {version} there"
    if not Store(store).exists:
        return f"cannot see the store {store}; mount it at that path on every machine"
    # It would go on reporting its tasks to the server of the last run.
    close_connections()
    # The settings that its tasks will be sent.
    with SettingsContext(**settings):
        refusal = refusal_by_prefect()
    return refusal and f"cannot use Prefect, which every machine must reach: {refusal}"
