"""Each disturbance ends with the figures of an undisturbed run, and leaves no process behind."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

import duckdb
import httpx
import pytest
from helpers import (
    FIGURES,
    answers,
    command,
    finish,
    flow_run,
    in_prefect,
    plan_of,
    processes_in,
    running,
    sql,
    stall_env,
    wait_until,
)
from mlflow import MlflowClient

from calibrant.flows.servers.services import free_port
from calibrant.storage.store import Store

pytestmark = pytest.mark.slow
OPEN = "SELECT name FROM {} WHERE state_type IN ('PENDING', 'RUNNING')"
LATEST = "run_id = (SELECT arg_max(run_id, started_at) FROM runs)"


@pytest.fixture
def store(tmp_path):
    yield tmp_path / "store"
    wait_until(lambda: not processes_in(tmp_path), 60)


@contextmanager
def stalled_run(finished, store, where, env=None):
    marker = store.with_name(f"stalled-in-{where}")
    env = stall_env(where, marker) | (env or {})
    with running("run", finished.suite, "--store", store, module="faults", env=env) as process:
        wait_until(lambda: marker.exists() or process.poll() is not None)
        assert marker.exists(), process.communicate()
        yield process


def made(store):
    return {path: path.stat().st_mtime_ns for path in store.glob("artifacts/*/*/artifact.json")}


def assert_nothing_is_running(store, env=None):
    wait_until(lambda: not processes_in(store), 60)
    assert not sql(store, "FROM runs WHERE status = 'running'")
    if env:
        (latest,) = sql(store, f"FROM runs WHERE {LATEST}")
        assert flow_run(env, latest["prefect_flow_run"])["state_type"] in ("CRASHED", "CANCELLED")
    else:
        assert not in_prefect(store, OPEN.format("flow_run")) and not in_prefect(store, OPEN.format("task_run"))


def steps_done(store):
    return [row["stage"] for row in sql(store, f"FROM steps WHERE status = 'done' AND {LATEST}")]


def test_kill_in_each_stage(finished, store, prefect_env):
    noisy = next(step.noisy.key for step in plan_of(finished.content).steps if step.stage == "corrupt")
    stages = ["texts", f"texts-{noisy}", "finetune", "outputs", "index", "cell", "record"]
    before = {}
    for where in stages:
        # The store's own server takes long to start, so only one kill has it.
        env = None if where == "finetune" else prefect_env
        with stalled_run(finished, store, where, env) as process:
            process.kill()
            process.wait()
        assert_nothing_is_running(store, env)
        assert before.items() <= made(store).items()
        before = made(store)
    command("run", finished.suite, "--store", store, env=prefect_env)
    assert made(store) == before and sql(store, FIGURES) == finished.figures
    statuses = [row["status"] for row in sql(store, "FROM runs ORDER BY started_at")]
    assert statuses == ["crashed"] * len(stages) + ["completed"]
    artifacts = Store(store).artifacts
    assert [artifacts.facts(ref)["resumed"] for ref in artifacts if ref.kind == "checkpoint"] == [True]


def test_ctrl_c_sigterm_and_the_cancel_button(finished, store, prefect_env):
    with stalled_run(finished, store, "finetune") as process:
        process.send_signal(signal.SIGINT)
        _, err = finish(process, expect=130, timeout=10)
    assert "interrupted" in err and "Traceback" not in err and not processes_in(store)
    assert_nothing_is_running(store)

    with stalled_run(finished, store, "outputs", prefect_env) as process:
        process.terminate()
        assert "Traceback" not in finish(process, expect=143, timeout=60)[1]
    assert_nothing_is_running(store, prefect_env)

    with stalled_run(finished, store, "index", prefect_env) as process:
        cancelled = sql(store, f"FROM runs WHERE {LATEST}")[0]["prefect_flow_run"]
        url = f"{prefect_env['PREFECT_API_URL']}/flow_runs/{cancelled}/set_state"
        httpx.post(url, json={"state": {"type": "CANCELLING", "name": "Cancelling"}}, timeout=60).raise_for_status()
        assert "calibrant: cancelled in Prefect" in finish(process, expect=1, timeout=60)[1]
    assert flow_run(prefect_env, cancelled)["state_type"] == "CANCELLED"
    of_run = {"flow_runs": {"id": {"any_": [cancelled]}}}
    tasks = httpx.post(f"{prefect_env['PREFECT_API_URL']}/task_runs/filter", json=of_run, timeout=60).json()
    assert {task["state_type"] for task in tasks} - {"COMPLETED"} == {"CANCELLED"}
    assert [row["status"] for row in sql(store, "FROM runs")] == ["interrupted"] * 3

    command("run", finished.suite, "--store", store, env=prefect_env)
    assert "prepare" not in steps_done(store) and sql(store, FIGURES) == finished.figures


def test_sigterm_during_an_export_leaves_nothing(finished, tmp_path):
    marker, out = tmp_path / "stalled", tmp_path / "exports/bot"
    arguments = "export", "latest", "--store", finished.store, "--out", out
    with running(*arguments, module="faults", env=stall_env("export", marker)) as process:
        wait_until(lambda: marker.exists() or process.poll() is not None)
        assert list(out.parent.iterdir())
        process.terminate()
        finish(process, expect=143, timeout=60)
    assert not list(out.parent.iterdir())


def test_two_runs_at_once_beside_an_open_shell(cli, finished, store):
    Store(store).create()
    cli("sql", "latest", "--store", store)
    with duckdb.connect(store / "results.duckdb") as shell, ExitStack() as stack:
        for process in [stack.enter_context(running("run", finished.suite, "--store", store)) for _ in range(2)]:
            assert "warning: MLflow" not in finish(process)[1]
        assert shell.sql(FIGURES).to_arrow_table().to_pylist() == finished.figures
        assert shell.sql("SELECT status FROM runs").fetchall() == [("completed",)] * 2
    assert_nothing_is_running(store)


def test_mlflow_hangs_and_is_mirrored_later(finished, store, prefect_env, tmp_path):
    shutil.copytree(finished.store, store)
    # An unchanged rerun would leave its copy for later.
    shutil.rmtree(min(store.glob("artifacts/cell/*")))
    port = free_port()
    env = prefect_env | {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}"}
    with socket.create_server(("127.0.0.1", port)):
        _, err = command("run", finished.suite, "--store", store, env=env)
    (run,) = sql(store, f"FROM runs WHERE {LATEST}")
    assert (
        datetime.now(UTC) - run["finished_at"].replace(tzinfo=UTC)
    ).total_seconds() < 200  # MLflow alone would wait 240
    assert "warning: MLflow" in err and sql(store, FIGURES) == finished.figures

    server = "server", "--backend-store-uri", f"sqlite:///{tmp_path}/team.db", "--port", port, "--workers", 1
    quick = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with running(*server, module="mlflow", env=quick, cwd=tmp_path, log=tmp_path / "mlflow.log"):
        wait_until(lambda: answers(f"{env['MLFLOW_TRACKING_URI']}/health"))
        command("run", finished.suite, "--store", store, env=env)
        client = MlflowClient(env["MLFLOW_TRACKING_URI"])
        mirrored = client.search_runs([client.get_experiment_by_name("tiny").experiment_id])
    assert [each.data.tags["calibrant.run_id"] for each in mirrored].count(run["run_id"]) == 5


def test_truncated_artifacts_are_made_again(finished, store, prefect_env):
    shutil.copytree(finished.store, store)
    for name in ("model.safetensors", "embeddings.npy", "index.npz", "calibrator.npz"):
        os.truncate(min(store.glob(f"artifacts/*/*/{name}")), 100)
    command("run", finished.suite, "--store", store, env=prefect_env)
    assert set(steps_done(store)) == {"calibrate", "embed", "finetune", "index"}
    assert len(sql(store, "FROM problems WHERE message LIKE 'it was damaged%'")) == 4
    assert sql(store, FIGURES) == finished.figures


@pytest.mark.parametrize("room", ["600k", "1800k"])
def test_a_full_disk(room, finished, store, prefect_env):
    store.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={room}", "tmpfs", store], check=False).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        _, err = command("run", finished.suite, "--store", store, env=prefect_env, expect=1)
        assert "the disk is full" in err and "Traceback" not in err
        subprocess.run(["mount", "-o", "remount,size=200m", store], check=True)
        before = made(store)
        command("run", finished.suite, "--store", store, env=prefect_env)
        assert before.items() <= made(store).items() and sql(store, FIGURES) == finished.figures
        assert not sql(store, "FROM runs WHERE status = 'running'")
    finally:
        subprocess.run(["umount", "--lazy", store], check=True)
