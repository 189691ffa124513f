"""What people meet in the store's own Prefect."""

import sqlite3
import threading
from contextlib import closing
from dataclasses import dataclass

import httpx
import pytest
from helpers import in_prefect, outputs_suite, record_run, write_suite

from calibrant.errors import CancelledError
from calibrant.flows.servers.apps import MLFLOW_ADDRESS
from calibrant.flows.servers.prefect_server import close_connections, password_file, prefect_session
from calibrant.storage.runs.history import baseline_for
from calibrant.storage.store import Store
from calibrant.tasks.step import Step

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("served") / "store").create()
    with prefect_session(store) as server:
        server.wait()
        auth = tuple(password_file(store).read_text().split(":"))
        with httpx.Client(base_url=server.url, auth=auth, timeout=120, trust_env=False) as client:
            yield store, client


def as_a_worker_runs(store, **parameters):
    """The flow run's state, log and artifacts."""
    from prefect import get_client
    from prefect.exceptions import FailedRun
    from prefect.flow_engine import flow_run_logger, run_flow

    from calibrant.flows.benchmark import benchmark

    with get_client(sync_client=True) as client:
        run = client.create_flow_run(benchmark, parameters=parameters | {"store": str(store.root)})
        with pytest.raises(FailedRun):
            run_flow(benchmark, flow_run=run, error_logger=flow_run_logger(run))
        close_connections()
        state = client.read_flow_run(run.id).state
    log, artifacts = (
        "\n".join(str(text) for (text,) in in_prefect(store.root, f"SELECT {what} WHERE flow_run_id = '{run.id}'"))
        for what in ("message FROM log", "data FROM artifact")
    )
    assert "Finished in state" in log and "Traceback" not in log and "unexpected exception" not in log, log
    return state, log, artifacts


def test_a_typo_in_a_suite_is_named(served, tmp_path):
    suite = write_suite(tmp_path / "own.yaml", outputs_suite(tmp_path) | {"methods": ["dac_pluss"]})
    state, *_ = as_a_worker_runs(served[0], suite=str(suite))
    assert state.name == "Refused" and "did you mean 'dac_plus'?" in state.message


def test_a_reused_regression_says_why_it_has_no_tasks_and_its_links_open(served, tmp_path):
    store, client = served
    record_run(outputs_suite(tmp_path), store.root)
    baseline_for(store, "own", "")
    record_run(content := outputs_suite(tmp_path, noise=4), store.root)
    state, log, artifacts = as_a_worker_runs(store, suite=str(write_suite(tmp_path / "own.yaml", content)))
    assert state.name == "Regressed" and state.is_failed()
    assert all("so this run has no tasks" in text for text in (log, artifacts))

    (report,) = store.root.glob("reports/*.html")
    link = f"/reports/{report.name}"
    assert f"({link})" in artifacts and "(/mlflow/#/experiments/1/runs" in artifacts
    page = client.get(link)
    assert page.content == report.read_bytes() and page.headers["content-security-policy"].startswith("sandbox")
    assert [client.get(link, auth=auth).status_code for auth in (None, ("calibrant", "wrong"))] == [401, 401]
    assert client.get("/reports/absent.html").status_code == 404
    assert "calibrant ui" in client.get("/mlflow/").text
    (store.work / MLFLOW_ADDRESS).write_text("http://127.0.0.1:5001")
    assert client.get("/mlflow/").headers["location"] == "http://127.0.0.1:5001"


@dataclass(frozen=True)
class Late(Step):
    stage = "calibrate"
    settings = None
    outputs = ()


def test_a_step_whose_run_has_been_stopped_is_cancelled(served):
    from prefect import runtime

    from calibrant.flows.flow_runs import run_as_flow
    from calibrant.flows.servers.recovery import settle_tasks
    from calibrant.tasks.prefect_tasks import TASKS

    store = served[0]

    def work():
        TASKS["calibrate"](Late("late"), str(store.root), "stopped", return_state=True)
        settle_tasks(runtime.flow_run.id, 1)
        raise CancelledError

    with pytest.raises(CancelledError):
        run_as_flow("calibrant", "stopped", store, work, None)
    for table, name in (("flow_run", "stopped"), ("task_run", "calibrate late")):
        assert in_prefect(store.root, f"SELECT state_type FROM {table} WHERE name = '{name}'") == [("CANCELLED",)]


def test_a_start_is_not_lost_while_the_database_is_busy(served):
    store, client = served
    flow = client.post("/api/flows/", json={"name": "busy"}).json()["id"]
    deployment = client.post("/api/deployments/", json={"name": "busy", "flow_id": flow}).json()["id"]
    # So that the request below reaches the database at once.
    client.post(start := f"/api/deployments/{deployment}/create_flow_run", json={}).raise_for_status()
    with closing(sqlite3.connect(store.root / "prefect/prefect.db", 60, check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        (release := threading.Timer(2, other.rollback)).start()
        answer = client.post(start, json={})
        release.join()
    assert answer.status_code == 201
    assert len(in_prefect(store.root, f"SELECT id FROM flow_run WHERE deployment_id = '{deployment}'")) == 2
