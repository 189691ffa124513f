"""The flow, as deployments start it."""

import os
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.states import Completed, Failed

from calibrant._environment import keep_libraries_quiet
from calibrant.errors import UNSETTLED, InputError
from calibrant.flows.inline import state_after
from calibrant.flows.planning.plan import check_suite_name, make_plan
from calibrant.flows.run.execution import execute
from calibrant.flows.run.progress import Watcher
from calibrant.flows.run.runners import open_runner
from calibrant.flows.run.summary import Summary
from calibrant.storage.store import Store
from calibrant.suites.loading import load_suite

FLOW_NAME = "calibrant"


@flow(name=FLOW_NAME, persist_result=False)
def benchmark(suite: str, store: str | None = None, data_dir: str | None = None, dask: str | None = None) -> Any:
    """Runs a suite, doing only what the store lacks.

    Args:
        suite: A built-in suite's name, or the absolute path of a YAML file.
        store: The store's absolute path. By default the worker's CALIBRANT_STORE.
        data_dir: An offline mirror of the datasets. By default the worker's CALIBRANT_DATA_DIR, else the Hub.
        dask: A Dask scheduler's address. By default the worker's own machine does the work.
    """
    keep_libraries_quiet()
    mirror = data_dir or os.environ.get("CALIBRANT_DATA_DIR")
    opened = lasting_store(store).create()
    try:
        loaded = load_suite(suite)
        with open_runner(opened, dask or None) as runner, runner.turn_on_gpus():
            plan = make_plan(loaded, Path(mirror) if mirror else None, *runner.describe(), runner.store.artifacts)
            check_suite_name(runner.store, loaded)
            return final_state(execute(plan, runner, Watcher()))
    except Exception as error:  # Prefect would log whatever is raised
        return state_after(error, opened)


def final_state(summary: Summary) -> State[Any]:
    """How a run shows in Prefect."""
    if any(problem.kind == "failed" for problem in summary.problems):
        return Failed(message=f"Run {summary.run_id} had failures; see the view `failures`")
    if summary.regressions:
        named = " ".join(f"{each.subject} is {each.message}." for each in summary.regressions)
        return Failed(name="Regressed", message=f"Run {summary.run_id}: {named}")
    if summary.exit_code == UNSETTLED:
        return Failed(name="Unsettled", message=f"Run {summary.run_id} could not be compared with its baseline")
    return Completed(message=f"Run {summary.run_id}")


def lasting_store(given: str | None) -> Store:
    """The store of a deployed flow."""
    root = Path(given or os.environ.get("CALIBRANT_STORE") or ".").expanduser()
    if not root.is_absolute():
        raise InputError(
            "a worker runs in a temporary folder, so the store would be lost; "
            "give the parameter `store`, or the worker's CALIBRANT_STORE, an absolute path"
        )
    return Store(root)
