"""Runs a suite or the monitor from a command or from Python. Importing this does not import Prefect."""

from pathlib import Path
from typing import TYPE_CHECKING

from calibrant.flows.run.progress import Watcher
from calibrant.flows.servers.prefect_server import password_file, prefect_session
from calibrant.storage.store import Store
from calibrant.suites.schema import Suite

if TYPE_CHECKING:
    from calibrant.flows.monitor_pass import Findings, MonitorOptions
    from calibrant.flows.run.summary import Summary
    from calibrant.monitoring.windows import MonitoredExport


def run_suite(
    suite: Suite, store: Store, *, mirror: Path | None = None, dask: str | None = None, watcher: Watcher | None = None
) -> "Summary":
    """Runs the steps of a suite that the store lacks, as a Prefect flow, and records the results.

    Args:
        suite: What to run.
        store: Where to keep it. It is made if need be.
        mirror: An offline mirror of the datasets.
        dask: A Dask scheduler's address. By default this machine does the work.
        watcher: Told of the progress.

    Returns:
        The run's figures and problems. A step that fails is one of the problems, and raises nothing.

    Raises:
        InputError: The suite, the store or a server's settings are at fault. Nothing has run.
        RunError: The run could not go on, or was cancelled in Prefect.
    """
    watcher = watcher or Watcher()
    with prefect_session(store.create()) as server:
        from calibrant.flows.benchmark import FLOW_NAME, final_state
        from calibrant.flows.inline import run_as_flow
        from calibrant.flows.planning.plan import check_suite_name, make_plan
        from calibrant.flows.run.execution import execute
        from calibrant.flows.run.runners import open_runner
        from calibrant.storage.mlflow_mirror import prepare_mirror

        # Planned outside the flow, so that bad input never becomes a run.
        with open_runner(store, dask) as runner:
            plan = make_plan(suite, mirror, *runner.describe(), store.artifacts)
            check_suite_name(store, suite)
            prepare_mirror(store)
            server.wait()
            password = f" (its password is in {password_file(store)})" if server.is_own else ""
            watcher.launched(plan, server.url + password)
            return run_as_flow(FLOW_NAME, suite.name, store, lambda: execute(plan, runner, watcher), final_state)


def run_monitor(export: "MonitoredExport", options: "MonitorOptions", store: Store) -> "Findings":
    """One pass of the monitor, as a Prefect flow that is named after the export."""
    with prefect_session(store.create()) as server:
        from calibrant.flows.inline import run_as_flow
        from calibrant.flows.monitor import FLOW_NAME, final_state, watch_aloud

        server.wait()
        return run_as_flow(
            FLOW_NAME, export.folder.name, store, lambda: watch_aloud(export, options, store), final_state
        )
