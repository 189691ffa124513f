"""A run with nothing to compute, which needs no Prefect, and what spares the others their start."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from helpers import outputs_suite, record_run, sql

from calibrant.flows import launch
from calibrant.flows.run import execution
from calibrant.storage import mlflow_mirror
from calibrant.storage.files import cache_file, copy_empty_database, keep_empty_database
from calibrant.storage.results.database import connect, connect_to_runs, one_database
from calibrant.storage.results.tables import append
from calibrant.storage.runs import history
from calibrant.storage.store import Store
from calibrant.suites.loading import parse_suite


class ServerStartedError(Exception):
    pass


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A baseline, and the results of a far worse model, which no run has compared with it."""
    folder = tmp_path_factory.mktemp("stored")
    suites = {}
    for name, noise in (("good", 1.0), ("worse", 4.0)):
        (folder / name).mkdir()
        suites[name] = outputs_suite(folder / name, noise=noise) | {"fail_on_regression": True}
        run_id = record_run(suites[name], folder / "store")
        history.baseline_for(Store(folder / "store"), "own", run_id)
    launch._device_file(Store(folder / "store")).write_text('["cpu", "float32"]')
    return folder / "store", suites


@pytest.fixture
def store(stored, tmp_path):
    return Store(shutil.copytree(stored[0], tmp_path / "store"))


@pytest.fixture
def copies(monkeypatch):
    """The runs that were copied to MLflow."""
    copied = []

    def mirror(store, *_):
        for marker in (store.work / "unmirrored").iterdir():
            copied.append(marker.name)
            marker.unlink()

    monkeypatch.setattr(execution, "mirror_pending", mirror)
    return copied


@pytest.fixture
def run(stored, store, copies, monkeypatch):
    def refuse(_):
        raise ServerStartedError

    monkeypatch.setattr(launch, "prefect_session", refuse)
    return lambda name: launch.run_suite(parse_suite(stored[1][name], Path.cwd(), "suite"), store)


@pytest.mark.slow
def test_it_is_recorded_compared_and_reported_and_only_news_is_copied_at_once(run, store, copies):
    worse = run("worse")
    assert worse.exit_code == 1 and worse.ending["name"] == "Regressed" and copies == [worse.run_id]
    changed, unchanged = run("good"), run("good")
    assert copies[1:] == [changed.run_id] and not unchanged.problems and unchanged.rows[0]["ece"] > 0
    (row,) = sql(store.root, "FROM runs JOIN baseline_checks USING (run_id) WHERE run_id = ?", unchanged.run_id)
    assert (row["status"], row["outcome"], row["prefect_flow_run"]) == ("completed", "unchanged", None)
    assert unchanged.run_id in store.report_of(unchanged.run_id).read_text()

    # A run that MLflow missed is not kept waiting, and takes the postponed one along.
    mlflow_mirror.mark_pending(store, worse.run_id)
    last = run("good")
    assert set(copies[2:]) == {worse.run_id, unchanged.run_id, last.run_id}


def test_a_run_that_is_stopped_before_it_is_compared_is_not_completed(run, store, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(execution, "apply_gate", stop)
    with pytest.raises(KeyboardInterrupt):
        run("worse")
    statuses = [row["status"] for row in sql(store.root, "FROM runs ORDER BY started_at")]
    assert statuses == ["completed", "completed", "interrupted"]


@pytest.mark.parametrize("reason", ["a damaged result", "a flow run left open", "other GPUs"])
def test_prefect_is_started_for(reason, run, store, monkeypatch):
    if reason == "a damaged result":
        for path in store.root.glob("artifacts/cell/*/calibrator.npz"):
            os.truncate(path, 10)
    elif reason == "a flow run left open":
        history.record_start(store, "killed", "own", "{}", "cpu", "its-flow-run")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(ServerStartedError):
        run("good")


def test_connections_that_share_a_database_see_new_rows_and_not_each_others_changes(store):
    first, second = (row["run_id"] for row in sql(store.root, "FROM runs ORDER BY started_at"))
    with one_database(store):
        with connect(store, as_of=first) as connection:
            assert connection.sql("SELECT DISTINCT run_id FROM predictions").fetchall() == [(first,)]
            connection.execute("DROP VIEW latest_runs")
        append(store, "problems", second, [{"kind": "warning", "subject": "new"}])
        with connect_to_runs(store) as connection:
            assert connection.sql("SELECT run_id FROM latest_runs").fetchall() == [(second,)]
            assert connection.sql("FROM problems WHERE subject = 'new'").fetchall()


def test_a_cached_database_has_no_secret_and_is_used_only_if_sound_and_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert not copy_empty_database("prefect", tmp_path / "early.db") and not (tmp_path / "early.db").exists()
    with closing(sqlite3.connect(tmp_path / "first.db")) as first:
        first.executescript("""CREATE TABLE alembic_version AS SELECT 'abc' AS version;
                               CREATE TABLE configuration AS SELECT 'a-secret' AS value""")
    keep_empty_database("prefect", tmp_path / "first.db", "configuration")
    (kept,) = (tmp_path / "calibrant").iterdir()
    assert b"a-secret" not in kept.read_bytes()
    assert [path.stat().st_mode & 0o777 for path in (kept.parent, kept)] == [0o700, 0o600]
    assert copy_empty_database("prefect", tmp_path / "second.db")
    with closing(sqlite3.connect(tmp_path / "second.db")) as second:
        assert second.execute("SELECT * FROM alembic_version").fetchall() == [("abc",)]

    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: kept.stat().st_uid + 1)
        assert not copy_empty_database("prefect", tmp_path / "third.db")
        with pytest.raises(PermissionError):
            cache_file("any")
    for size in (5000, 0):
        os.truncate(kept, size)
        assert not copy_empty_database("prefect", tmp_path / "third.db")


@pytest.mark.slow
def test_mlflow_works_on_the_cached_database_and_learns_nothing_of_the_first_store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in ("first-store", "second-store"):
        store = Store(tmp_path / name).create()
        monkeypatch.chdir(store.root)
        client = mlflow_mirror.open_client(store)
        assert mlflow_mirror.experiment_for(client, store, name) == "1"
        assert {each.name for each in client.search_experiments()} == {"Default", name}
    (kept,) = tmp_path.glob("calibrant/mlflow-*.db")
    assert b"first-store" not in kept.read_bytes()
