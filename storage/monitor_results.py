"""The monitor's windows and groups, in the result tables and in MLflow."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from calibrant.monitoring.curves import Interval
from calibrant.monitoring.windows import Assessment
from calibrant.storage.database import connect, query
from calibrant.storage.mlflow_mirror import experiment_for, open_client
from calibrant.storage.store import Store
from calibrant.storage.tables import ESTIMATED, MEASURED, append

Row = dict[str, Any]

_KEY_TAG = "calibrant.window"
_PENDING = "unmirrored-windows"


def window_row(found: Assessment) -> Row:
    """A window's own columns of the view `monitor_windows`."""
    window = found.window
    row: Row = {"window": window.name, "n": len(window.rows), **vars(found.verdict), "starts_at": window.starts_at}
    for name in ESTIMATED:
        row |= _with_ends(name, getattr(found.estimate, name, None))
    row["labelled"] = window.measured.labelled if window.measured else 0
    for name in MEASURED:
        row |= _with_ends(f"measured_{name}", getattr(window.measured, name, None))
    return row


def group_rows(found: Assessment) -> list[Row]:
    """Its groups' own columns of the view `monitor_groups`."""
    return [
        {"rank": rank, "topic": ", ".join(group.topic.words) or None, "share": group.topic.share}
        | _with_ends("growth", group.topic.growth)
        | {"nearest_intent": group.nearest_intent, "examples": list(group.examples)}
        for rank, group in enumerate(found.groups, 1)
    ]


def record(store: Store, run_id: str, windows: Sequence[Row], groups: Sequence[Row]) -> None:
    """Each row has its window's `key`. The windows go last, so that none is seen without its groups."""
    if windows:
        mark_windows_pending(store)
    now = datetime.now(UTC).replace(tzinfo=None)
    append(store, "monitor_groups", run_id, groups)
    append(store, "monitor_windows", run_id, [row | {"recorded_at": now} for row in windows])


def current(store: Store, keys: Collection[str]) -> tuple[list[Row], list[Row]]:
    """The windows with these keys that no later result has replaced, and their groups."""
    with connect(store, only_current=True) as connection:
        among = "WHERE key IN (SELECT unnest(?::VARCHAR[])) ORDER BY starts_at"
        windows = query(connection, f"FROM monitor_windows {among}", list(keys))
        return windows, query(connection, f"FROM monitor_groups {among}, rank", list(keys))


def mark_windows_pending(store: Store) -> None:
    """The next `mirror_windows` then compares MLflow with the store."""
    (store.work / _PENDING).touch()


def mirror_windows(store: Store) -> None:
    """Leaves MLflow with one run for each current window, in an experiment for each export's name."""
    with FileLock(store.work / "mlflow.lock"):
        if not (store.work / _PENDING).exists():
            return
        with connect(store, only_current=True) as connection:
            windows = query(connection, "FROM monitor_windows ORDER BY starts_at")
            ours = {row["key"] for row in query(connection, "SELECT DISTINCT key FROM stored.monitor_windows")}
        for name in {Path(row["export"]).name for row in windows}:
            client = open_client(store)
            experiment = experiment_for(client, store, f"monitor-{name}")
            wanted = {row["key"]: row for row in windows if Path(row["export"]).name == name}
            for run in client.search_runs([experiment], max_results=50_000):
                key = run.data.tags.get(_KEY_TAG)
                # A team's server also has the windows of other stores.
                if key in ours and (run.info.status != "FINISHED" or wanted.pop(key, None) is None):
                    client.delete_run(run.info.run_id)
            for row in wanted.values():
                _mirror(client, experiment, row)
        (store.work / _PENDING).unlink()


def _mirror(client: Any, experiment: str, row: Row) -> None:
    from mlflow.entities import Metric, Param

    moment = int((row["starts_at"] or row["recorded_at"]).replace(tzinfo=UTC).timestamp() * 1000)
    tags = {_KEY_TAG: row["key"], "calibrant.status": row["status"], "mlflow.note.content": row["reason"]}
    run = client.create_run(experiment, moment, tags, row["window"]).info.run_id
    figures = {name: value for name, value in row.items() if isinstance(value, int | float)}
    metrics = [
        Metric(f"estimated_{name}" if name.startswith(ESTIMATED) else name, value, moment, 0)
        for name, value in figures.items()
    ]
    about = [Param(name, row[name][:500]) for name in ("export", "export_id", "logs", "every", "timezone") if row[name]]
    client.log_batch(run, metrics, about)
    client.set_terminated(run, "FINISHED", moment)


def _with_ends(name: str, interval: Interval | None) -> Row:
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval or (None,) * 3, strict=True))
