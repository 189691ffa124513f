"""The flow, as deployments and the command start it."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.states import Completed, Failed

from calibrant._environment import keep_libraries_quiet
from calibrant.errors import InputError
from calibrant.flows.execution import Watcher, execute
from calibrant.flows.planning.plan import Plan, make_plan
from calibrant.flows.runners import Runner, open_runner
from calibrant.flows.summary import Summary
from calibrant.storage.store import Store
from calibrant.suites.loading import load_suite

FLOW_NAME = "calibrant"
# Dask workers are sent the flow with its parameters and all that its body names, so it may only name functions.
_PLANNED_WORK: ContextVar[Callable[[], Summary]] = ContextVar("planned work")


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
    loaded = load_suite(suite)
    runner = open_runner(_lasting_store(store).create(), dask or None)
    mirror = data_dir or os.environ.get("CALIBRANT_DATA_DIR")
    plan = make_plan(loaded, Path(mirror) if mirror else None, *runner.describe())
    return _final_state(execute(plan, runner, Watcher()))


def run_planned(plan: Plan, runner: Runner, watcher: Watcher) -> Summary:
    """The same flow for a plan made beforehand, so that bad input never becomes a run."""
    summaries: list[Summary] = []

    def work() -> Summary:
        summaries.append(execute(plan, runner, watcher))
        return summaries[0]

    _PLANNED_WORK.set(work)
    state = _planned(plan.suite.name, str(runner.store.root), return_state=True)
    if not summaries:
        state.result()
    return summaries[0]


# Prefect reads braces in a run's name as a template.
@flow(name=FLOW_NAME, flow_run_name="{suite}", persist_result=False)
def _planned(suite: str, store: str) -> Any:
    return _final_state(_do_planned_work())


def _do_planned_work() -> Summary:
    return _PLANNED_WORK.get()()


def _final_state(summary: Summary) -> Any:
    if summary.failed:
        return Failed(message=f"Run {summary.run_id} had failures; see the view `failures`")
    return Completed(message=f"Run {summary.run_id}")


def _lasting_store(given: str | None) -> Store:
    root = Path(given or os.environ.get("CALIBRANT_STORE") or ".").expanduser()
    if not root.is_absolute():
        raise InputError(
            "a worker runs in a temporary folder, so the store would be lost; "
            "give the parameter `store`, or the worker's CALIBRANT_STORE, an absolute path"
        )
    return Store(root)
