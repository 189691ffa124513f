"""The flow, as deployments start it."""

from typing import Any

from prefect import flow

from calibrant._environment import data_mirror
from calibrant.flows.flow_runs import about_parameters, state_after, worker_store
from calibrant.flows.planning.plan import check_suite_name, make_plan
from calibrant.flows.run.execution import execute
from calibrant.flows.run.flow_run import FlowRun, final_state, open_runner
from calibrant.flows.run.scheduling import ProgressListener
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
    opened = worker_store(store)
    try:
        with about_parameters():
            check_suite_name(opened, loaded := load_suite(suite))
        with open_runner(opened, dask or None) as runner, runner.gpu_lock():
            plan = make_plan(loaded, data_mirror(data_dir), *runner.describe(), opened.artifacts)
            return final_state(execute(plan, FlowRun(runner), ProgressListener()))
    except Exception as error:  # Prefect would log whatever is raised
        return state_after(error, opened)
