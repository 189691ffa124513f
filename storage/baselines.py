"""The run that a suite's later runs are compared with."""

from datetime import UTC, datetime

from calibrant.errors import InputError
from calibrant.storage.artifacts import Ref
from calibrant.storage.database import connect, query, require_sound_records
from calibrant.storage.saved_runs import run_named
from calibrant.storage.store import Store
from calibrant.storage.tables import append, create_tables

# Before this run if there is one, as in a store from before baselines.
_FIRST_BASELINE = """
SELECT run_id FROM runs SEMI JOIN stored.cells USING (run_id) WHERE suite = ? AND status = 'completed'
ORDER BY run_id = ?, started_at DESC LIMIT 1"""


def baseline_for(store: Store, suite: str, run_id: str) -> str | None:
    """The suite's baseline. If it has none yet, a completed run becomes it: the one before `run_id`, or that one."""
    with connect(store, only_current=True) as connection:
        for row in query(connection, "FROM baselines WHERE suite = ?", suite):
            return str(row["run_id"])
        for row in query(connection, _FIRST_BASELINE, suite, run_id):
            _record(store, row["run_id"])
            return str(row["run_id"])
    return None


def accept_baseline(store: Store, name: str) -> tuple[str, str]:
    """Makes a run, named as for `export`, its suite's baseline. Returns the suite's name and the run's id."""
    require_sound_records(store)
    with connect(store, only_current=True) as connection:
        run = run_named(connection, store, name)
        needed = query(connection, "SELECT kind, key FROM stored.artifacts WHERE run_id = ?", run["run_id"])
    if run["status"] != "completed":
        raise InputError(f"run {run['run_id']} is not whole ({run['status']}); give a run that completed")
    for row in needed:
        store.artifacts.require(Ref(**row))
    _record(store, run["run_id"])
    return run["suite"], run["run_id"]


def _record(store: Store, run_id: str) -> None:
    create_tables(store)
    append(store, "baselines", run_id, [{"accepted_at": datetime.now(UTC).replace(tzinfo=None)}])
