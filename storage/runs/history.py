"""Runs: what each was and how it ended, finding one by name, and the one that its suite's later runs must match."""

import json
import os
import re
import secrets
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import duckdb

from calibrant._version import __version__
from calibrant.errors import InputError, RunError
from calibrant.storage.artifacts import Ref
from calibrant.storage.results.database import OFFLINE, connect_to_runs, load_table, query
from calibrant.storage.results.result_files import require_sound_results
from calibrant.storage.results.tables import RUN_TABLES, append, create_tables
from calibrant.storage.runs.live import LiveRun
from calibrant.storage.store import Store

Ending = Literal["completed", "failed", "interrupted", "crashed"]

_LIBRARIES = (
    "torch", "transformers", "datasets", "nlpaug", "faiss-cpu", "faiss-gpu", "kneed", "numpy", "scipy",
    "scikit-learn", "prefect", "duckdb", "mlflow",
)  # fmt: skip
LOST_REMEDY = "restore it from a backup, or run its suite again and, if it was the baseline, accept another"
_RUNS_NAMED = """SELECT *, run_id IN (SELECT run_id FROM stored.cells) AS has_results FROM runs
                 WHERE ? IN (run_id, suite, 'latest') AND status <> 'running' ORDER BY started_at DESC"""
_FIRST_BASELINE = """
SELECT run_id FROM runs SEMI JOIN stored.cells USING (run_id) WHERE suite = ? AND status = 'completed'
ORDER BY run_id = ?, started_at DESC LIMIT 1"""
# A suite's newest run with results, and its baseline. Cells are written last, so they imply all the other rows.
_LOST = """
WITH named AS (
    SELECT run_id, coalesce(r.suite, k.suite, run_id) AS suite, started_at
    FROM (SELECT run_id FROM stored.cells UNION SELECT run_id FROM runs WHERE status = 'completed')
    LEFT JOIN runs r USING (run_id) LEFT JOIN stored.records k USING (run_id)
), mattering AS (
    SELECT arg_max(run_id, coalesce(started_at, try_strptime(run_id[:15], '%Y%m%d-%H%M%S') + INTERVAL 1 SECOND))
    FROM named GROUP BY suite UNION SELECT run_id FROM baselines
), found(run_id, part) AS (
    SELECT run_id, if(status = 'running', 'runs/start', 'runs/end') FROM stored.runs
    UNION SELECT unnest(?::VARCHAR[]), 'runs/end' UNION SELECT run_id, 'artifacts' FROM stored.artifacts
    UNION SELECT run_id, 'records' FROM stored.records UNION SELECT run_id, 'cells' FROM stored.cells
    UNION SELECT run_id, 'figures' FROM stored.figures
)
SELECT DISTINCT run_id, split_part(part, '/', 1)
FROM (FROM mattering, (SELECT unnest(['runs/start', 'runs/end', 'artifacts', 'records', 'cells', 'figures']))
      EXCEPT FROM found) AS lost(run_id, part) ORDER BY ALL"""


def new_run_id() -> str:
    return f"{_now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def record_start(
    store: Store, run_id: str, suite: str, settings: str, device: str, flow_run: str | None, origin: str | None = None
) -> None:
    """`origin` is the file that the suite came from."""
    row = {"suite": suite, "status": "running", "started_at": _now(), "recorded_at": _now(), "settings": settings}
    row |= {"code_version": _code_version(), "libraries": json.dumps(_libraries()), "device": device}
    append(store, "runs", run_id, [row | {"prefect_flow_run": flow_run, "origin": origin}])


def record_end(store: Store, run_id: str, status: Ending) -> None:
    """Does nothing for a run that never started, or has already ended."""
    events = events_of(store, run_id)
    if events and all(event["status"] == "running" for event in events):
        append(store, "runs", run_id, [events[0] | {"status": status, "recorded_at": _now()}])


def unended(store: Store) -> list[str]:
    """The runs that have a start and no end."""
    rows = _of_runs(store, "SELECT run_id FROM stored.runs GROUP BY run_id HAVING bool_and(status = 'running')")
    return [row["run_id"] for row in rows]


def events_of(store: Store, run_id: str) -> list[dict[str, Any]]:
    """A run's rows: one from its start, and one from its end."""
    return _of_runs(store, "FROM stored.runs WHERE run_id = ? ORDER BY recorded_at", run_id)


def run_named(connection: Any, store: Store, name: str) -> dict[str, Any]:
    """Its row of `runs`, by its id, its suite's name or `latest`. `NAME~1` is the run before that."""
    earlier = re.fullmatch(r"(.*)~(\d+)", name, re.DOTALL)
    base, back = (earlier[1], int(earlier[2])) if earlier else (name, 0)
    if not (ended := query(connection, _RUNS_NAMED, base)):
        what = "a file, and not" if os.path.isfile(name) else "neither a file nor"  # noqa: PTH113
        raise InputError(f"{name!r} is {what} a run in {store.root}; `calibrant sql 'FROM runs'` lists the runs")
    last = ended[0]
    # Passing over it would check or export an older model in the place of the new one.
    if not back and not last["has_results"]:
        raise InputError(
            f"run {last['run_id']} ({last['status']}) has no results; run its suite again, or give an earlier run's id"
        )
    runs = [last, *(run for run in ended[1:] if run["has_results"])]
    if back >= len(runs):
        raise InputError(f"{base} has only {len(runs)} run(s), so there is no {name}; run its suite again first")
    return runs[back]


def lost_runs(store: Store, connection: Any) -> list[tuple[str, str]]:
    """Each run that matters and has lost rows, with the table that lacks them. Its other tables still name it."""
    under_way = [live.run_id for live in LiveRun.all(store)]
    lost = connection.execute(_LOST, [under_way]).fetchall()
    # A run may have ended since the connection read its rows.
    return [(run_id, table) for run_id, table in lost if table != "runs" or len(events_of(store, run_id)) < 2]


def connect_to_whole_runs(store: Store) -> duckdb.DuckDBPyConnection:
    """Raises RunError if a run's rows are damaged or lost, for callers that must not take an earlier run for it."""
    require_sound_results(store, RUN_TABLES)
    connection = connect_to_runs(store)
    for run_id, table in lost_runs(store, connection):
        raise RunError(f"{store.results / table} has lost a file of run {run_id}; {LOST_REMEDY}")
    return connection


def baseline_for(store: Store, suite: str, run_id: str) -> str | None:
    """The suite's baseline. If it has none yet, a completed run becomes it: the one before `run_id`, or that one."""
    with connect_to_runs(store) as connection:
        for row in query(connection, "FROM baselines WHERE suite = ?", suite):
            return str(row["run_id"])
        for row in query(connection, _FIRST_BASELINE, suite, run_id):
            _record_baseline(store, row["run_id"])
            return str(row["run_id"])
    return None


def accept_baseline(store: Store, name: str) -> tuple[str, str]:
    """Makes a run, named as for `export`, its suite's baseline. Returns the suite's name and the run's id."""
    with connect_to_whole_runs(store) as connection:
        run = run_named(connection, store, name)
        needed = query(connection, "SELECT kind, key FROM stored.artifacts WHERE run_id = ?", run["run_id"])
    if run["status"] != "completed":
        raise InputError(f"run {run['run_id']} is not whole ({run['status']}); give a run that completed")
    for row in needed:
        store.artifacts.require(Ref(**row))
    _record_baseline(store, run["run_id"])
    return run["suite"], run["run_id"]


def _record_baseline(store: Store, run_id: str) -> None:
    create_tables(store)
    append(store, "baselines", run_id, [{"accepted_at": _now()}])


def _of_runs(store: Store, sql: str, *parameters: object) -> list[dict[str, Any]]:
    with duckdb.connect(config=OFFLINE) as connection:
        connection.execute("CREATE SCHEMA stored")
        load_table(connection, store, "runs")
        return query(connection, sql, *parameters)


def _now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


def _libraries() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _code_version() -> str:
    """The release, and the commit when calibrant runs from a checkout or was installed from one."""
    checkout = Path(__file__).resolve().parents[2]
    with suppress(OSError, subprocess.CalledProcessError, KeyError, metadata.PackageNotFoundError):
        if (checkout / ".git").exists():
            command = ["git", "describe", "--always", "--dirty"]
            commit = subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout
        else:
            origin = json.loads(metadata.distribution("calibrant").read_text("direct_url.json") or "{}")
            commit = origin["vcs_info"]["commit_id"][:7]
        return f"{__version__}+{commit.strip()}"
    return __version__
