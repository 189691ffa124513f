"""Runs a suite or the monitor from a command or from Python. With nothing to compute, Prefect is not even imported."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from calibrant.flows.servers.prefect_server import PrefectServer, password_file, prefect_session, quiet_libraries
from calibrant.flows.servers.recovery import WITHOUT_PREFECT, has_dead_flow_runs, recover
from calibrant.flows.servers.services import Service, python_module
from calibrant.hashing import key_of
from calibrant.models.recipe import Precision
from calibrant.storage.files import write_whole
from calibrant.storage.results.database import one_database
from calibrant.storage.results.database_file import refresh_database
from calibrant.storage.results.tables import create_tables
from calibrant.storage.store import Store

if TYPE_CHECKING:
    from calibrant.flows.monitor_pass import Findings, MonitorOptions
    from calibrant.flows.planning.plan import Plan
    from calibrant.flows.run.runners import StepRunner
    from calibrant.flows.run.scheduling import ProgressListener
    from calibrant.flows.run.summary import Summary
    from calibrant.monitoring.windows import MonitoredExport
    from calibrant.suites.schema import Suite


def run_suite(
    suite: "Suite",
    store: Store,
    mirror: Path | None = None,
    dask: str | None = None,
    listener: "ProgressListener | None" = None,
) -> "Summary":
    """Runs the steps of a suite that the store lacks, as a Prefect flow. The arguments are those of `calibrant.run`.

    A step that fails is one of the summary's problems, and raises nothing. InputError means that nothing has run, and
    RunError that the run could not go on, or was cancelled in Prefect.
    """
    from calibrant.flows.planning.plan import check_suite_name, make_plan
    from calibrant.flows.run.scheduling import ProgressListener

    listener, store = listener or ProgressListener(), store.create()
    with one_database(store), ExitStack() as stack:
        check_suite_name(store, suite)
        stack.enter_context(quiet_libraries())

        @cache
        def server() -> PrefectServer:
            """The first call starts it. It boots while the run is planned."""
            return _start_server(stack, store)

        # Planned outside the flow, so that bad input never becomes a run.
        plan, last_device = None, None if dask else _last_device(store)
        if last_device:
            plan = make_plan(suite, mirror, *last_device, store.artifacts, before_trial=server)
            if not _needs_prefect(plan, store):
                return _run_alone(plan, store, listener)
        server()
        from calibrant.flows.run.flow_run import open_runner

        runner = stack.enter_context(open_runner(store, dask))
        device = runner.describe()
        if plan is None or device != last_device:
            plan = make_plan(suite, mirror, *device, store.artifacts)
        if not dask:
            write_whole(_device_file(store), json.dumps(device).encode())
            if not _needs_prefect(plan, store):
                return _run_alone(plan, store, listener)
        return _run_in_prefect(plan, runner, server(), listener)


def _needs_prefect(plan: "Plan", store: Store) -> bool:
    return bool(plan.missing(store.artifacts)) or has_dead_flow_runs(store)


def _run_alone(plan: "Plan", store: Store, listener: "ProgressListener") -> "Summary":
    from calibrant.flows.run.execution import Orchestrator, execute

    listener.launched(plan.suite.name, plan.device, "")
    on_death = python_module("calibrant.flows.servers.recovery", str(store.root), WITHOUT_PREFECT)
    with Service(store, "run", None, on_death):
        try:
            return execute(plan, Orchestrator(store), listener)
        except BaseException:
            with suppress(Exception):
                recover(store, with_prefect=False)
            raise


def _run_in_prefect(
    plan: "Plan", runner: "StepRunner", server: PrefectServer, listener: "ProgressListener"
) -> "Summary":
    from calibrant.flows.benchmark import FLOW_NAME
    from calibrant.flows.flow_runs import run_as_flow
    from calibrant.flows.run.execution import execute
    from calibrant.flows.run.flow_run import FlowRun, final_state

    store, name = runner.store, plan.suite.name
    _wait_for(server)
    password = f" (its password is in {password_file(store)})" if server.is_own else ""
    listener.launched(name, plan.device, server.url + password)
    try:
        return run_as_flow(FLOW_NAME, name, store, lambda: execute(plan, FlowRun(runner), listener), final_state)
    except BaseException:
        # Prefect calls a run Crashed even if it was stopped after its end. If this fails, the next run tries.
        with suppress(Exception):
            recover(store)
        raise


def _start_server(stack: ExitStack, store: Store) -> PrefectServer:
    server = stack.enter_context(prefect_session(store))
    # A new store's views take DuckDB a second, beside our imports. Whatever fails here is met again by the run.
    create_tables(store)
    stack.enter_context(ThreadPoolExecutor(1)).submit(refresh_database, store)
    return server


def _wait_for(server: PrefectServer) -> None:
    """While it boots, this imports what the run's end needs."""
    if server.is_own:
        # MLflow is only a mirror, whatever it raises.
        with suppress(Exception):
            import_module("mlflow.store.tracking.sqlalchemy_store")
    server.wait()


def _last_device(store: Store) -> tuple[str, Precision] | None:
    """What this machine last had. Asking takes torch's import, and is left to the runs that compute."""
    with suppress(OSError, ValueError, TypeError):
        name, precision = json.loads(_device_file(store).read_bytes())
        return name, precision
    return None


def _device_file(store: Store) -> Path:
    visible = {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}
    cards = sorted(path.name for pattern in ("nvidia[0-9]*", "kfd") for path in Path("/dev").glob(pattern))
    return store.work / f"device-{key_of(socket.gethostname(), version('torch'), visible, cards)}.json"


def run_monitor(export: "MonitoredExport", options: "MonitorOptions", store: Store) -> "Findings":
    """One pass of the monitor. Unless it has nothing new, it is a Prefect flow run that is named after the export."""
    from calibrant.flows.monitor_pass import NotScoredError, read_pass

    store = store.create()
    with quiet_libraries(), ExitStack() as stack:
        reading = None
        with suppress(NotScoredError):
            reading = stack.enter_context(read_pass(export, options, store, may_score=False))
        if reading and not reading.has_news:
            return reading.finish(lambda _: None)
        server = _start_server(stack, store)
        from calibrant.flows.flow_runs import run_as_flow
        from calibrant.flows.monitor import FLOW_NAME, final_state, finish_pass, logged_pass

        _wait_for(server)
        work = partial(finish_pass, reading, store) if reading else partial(logged_pass, export, options, store)
        return run_as_flow(FLOW_NAME, export.folder.name, store, work, final_state)
