"""Runs a suite or the monitor from a command or from Python. Importing this does not import Prefect."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from calibrant.flows.run.scheduling import ProgressListener
from calibrant.flows.servers.prefect_server import password_file, prefect_session
from calibrant.storage.store import Store
from calibrant.suites.schema import Suite

if TYPE_CHECKING:
    from calibrant.flows.monitor_pass import Findings, MonitorOptions
    from calibrant.flows.run.summary import Summary
    from calibrant.monitoring.windows import MonitoredExport


def run_suite(
    suite: Suite,
    store: Store,
    mirror: Path | None = None,
    dask: str | None = None,
    listener: ProgressListener | None = None,
) -> "Summary":
    """Runs the steps of a suite that the store lacks, as a Prefect flow. The arguments are those of `calibrant.run`.

    A step that fails is one of the summary's problems, and raises nothing. InputError means that nothing has run, and
    RunError that the run could not go on, or was cancelled in Prefect.
    """
    listener = listener or ProgressListener()
    with prefect_session(store.create()) as server:
        from calibrant.flows.benchmark import FLOW_NAME
        from calibrant.flows.flow_runs import run_as_flow
        from calibrant.flows.planning.plan import check_suite_name, make_plan
        from calibrant.flows.run.execution import execute, final_state, open_runner
        from calibrant.flows.servers.recovery import recover

        # Planned outside the flow, so that bad input never becomes a run.
        check_suite_name(store, suite)
        with open_runner(store, dask) as runner:
            plan = make_plan(suite, mirror, *runner.describe(), store.artifacts)
            server.wait()
            password = f" (its password is in {password_file(store)})" if server.is_own else ""
            listener.launched(suite.name, plan.device, server.url + password)
            try:
                return run_as_flow(FLOW_NAME, suite.name, store, lambda: execute(plan, runner, listener), final_state)
            except BaseException:
                # Prefect calls a run Crashed even if it was stopped after its end. If this fails, the next run tries.
                with suppress(Exception):
                    recover(store)
                raise


def run_monitor(export: "MonitoredExport", options: "MonitorOptions", store: Store) -> "Findings":
    """One pass of the monitor, as a Prefect flow that is named after the export."""
    with prefect_session(store.create()) as server:
        from calibrant.flows.flow_runs import run_as_flow
        from calibrant.flows.monitor import FLOW_NAME, final_state, logged_pass

        server.wait()
        name = export.folder.name
        return run_as_flow(FLOW_NAME, name, store, lambda: logged_pass(export, options, store), final_state)
