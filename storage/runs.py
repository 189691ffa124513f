"""A run's own record: what it was, on what it ran, and how it ended."""

import json
import secrets
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import duckdb

from calibrant._version import __version__
from calibrant.storage.database import OFFLINE, load_table, query
from calibrant.storage.store import Store
from calibrant.storage.tables import append

Ending = Literal["completed", "failed", "interrupted", "crashed"]

_LIBRARIES = (
    "torch", "transformers", "datasets", "nlpaug", "faiss-cpu", "faiss-gpu", "kneed", "numpy", "scipy",
    "scikit-learn", "prefect", "duckdb", "mlflow",
)  # fmt: skip


def new_run_id() -> str:
    return f"{_now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def record_start(
    store: Store, run_id: str, suite: str, settings: str, device: str, flow_run: str, origin: str | None = None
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
    checkout = Path(__file__).resolve().parents[1]
    with suppress(OSError, subprocess.CalledProcessError, KeyError, metadata.PackageNotFoundError):
        if (checkout / ".git").exists():
            command = ["git", "describe", "--always", "--dirty"]
            commit = subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout
        else:
            origin = json.loads(metadata.distribution("calibrant").read_text("direct_url.json") or "{}")
            commit = origin["vcs_info"]["commit_id"][:7]
        return f"{__version__}+{commit.strip()}"
    return __version__
