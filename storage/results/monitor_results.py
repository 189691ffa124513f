"""The monitor's windows and groups, in the result tables and in MLflow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from calibrant.hashing import key_of
from calibrant.monitoring.audit import AuditFigures, Outcome
from calibrant.monitoring.estimate import Interval
from calibrant.monitoring.verdicts import ALARM, OK, UNJUDGED, Now, without_words
from calibrant.monitoring.windows import Assessment
from calibrant.storage.mlflow_mirror import experiment_for, open_client
from calibrant.storage.results.database import connect_to_runs, query
from calibrant.storage.results.result_files import check_table
from calibrant.storage.results.tables import ESTIMATED, MEASURED, append, write_table
from calibrant.storage.store import Store

Row = dict[str, Any]

_KEY_TAG = "calibrant.window"
_SERIES_TAG = "calibrant.series"
_NOTE_TAG, _PARENT_TAG = "mlflow.note.content", "mlflow.parentRunId"
# As in Prefect, nothing is green that was not examined.
_RUN_STATUS = {ALARM: "FAILED", UNJUDGED: "KILLED"}
_PARAMETERS = ("export", "export_id", "logs", "source", "every", "timezone")
_PENDING = "unmirrored-windows"
_WORDS_KEPT_FOR = timedelta(days=30)


def window_row(found: Assessment) -> Row:
    """A window's own columns of the view `monitor_windows`."""
    window, measured, pooled = found.window, found.window.measured, found.window.pooled
    row: Row = {"window": window.span.name, "starts_at": window.span.starts_at, **found.verdict._asdict()}
    row |= {"n": window.span.size, "unreadable": window.unreadable}
    for name in ESTIMATED:
        row |= _with_ends(name, window.accepted if name == "accepted" else getattr(found.estimate, name, None))
    for name in MEASURED:
        row |= _with_ends(f"measured_{name}", getattr(measured, name, None))
    row |= {"labelled": measured.labelled if measured else 0, "pooled_labelled": pooled.labelled if pooled else 0}
    return row | _with_ends("pooled_accepted_error", pooled.accepted_error if pooled else None)


def group_rows(found: Assessment) -> list[Row]:
    """Its topics' own columns of the view `monitor_groups`."""
    return [
        {"rank": rank, "topic": ", ".join(topic.words) or None, "share": topic.share}
        | _with_ends("growth", topic.growth)
        | {"nearest_intent": topic.nearest_intent, "examples": list(topic.examples)}
        for rank, topic in enumerate(found.topics, 1)
    ]


def record(
    store: Store, run_id: str, source: str, windows: Sequence[Row], groups: Sequence[Row], labels: Sequence[Outcome]
) -> None:
    """Windows and groups have their window's `key`. The windows go last, so that none is seen without its groups."""
    if windows:
        mark_windows_pending(store)
    stamp = {"source": source, "recorded_at": datetime.now(UTC).replace(tzinfo=None)}
    times = [datetime.fromtimestamp(each.time, UTC).replace(tzinfo=None) if each.time else None for each in labels]
    labelled = [each._asdict() | stamp | {"sent_at": time} for each, time in zip(labels, times, strict=True)]
    # `forget_old_words` must not meet the groups without their windows.
    with FileLock(store.work / "compaction.lock"):
        append(store, "monitor_labels", run_id, labelled)
        append(store, "monitor_groups", run_id, groups)
        append(store, "monitor_windows", run_id, [row | stamp for row in windows])


@dataclass(frozen=True)
class Recorded:
    """What a store has of one source: its windows of one length, the oldest first, their groups, and its labels."""

    windows: list[Row]
    groups: list[Row]
    labels: dict[str, Outcome]
    # By export and window. Release 0.2 kept an audit's figures, and not its rows.
    earlier_audits: dict[tuple[str, str], AuditFigures]

    @classmethod
    def of(cls, store: Store, source: str, every: str | None, timezone: str) -> Self:
        same = "coalesce(source, logs) = ? AND every IS NOT DISTINCT FROM ? AND timezone = ?"
        # Not from the view, since release 0.2 let a pass without labels replace a measured result.
        audited = f"""FROM stored.monitor_windows WHERE labelled > 0 AND source IS NULL AND {same}
            QUALIFY row_number() OVER (PARTITION BY export_id, "window" ORDER BY recorded_at DESC) = 1"""
        ours = f"FROM monitor_windows WHERE {same}"
        with connect_to_runs(store) as connection:
            windows, groups, audits = (
                query(connection, sql, source, every, timezone)
                for sql in (
                    f"{ours} ORDER BY starts_at, recorded_at",
                    f"FROM monitor_groups SEMI JOIN ({ours}) USING (run_id, key) ORDER BY starts_at, rank",
                    audited,
                )
            )
            columns = ", ".join(Outcome._fields).replace("time", "coalesce(epoch(sent_at), 0)::BIGINT")
            labels = connection.execute(f"SELECT {columns} FROM monitor_labels WHERE source = ?", [source]).fetchall()

        def figures(row: Row) -> AuditFigures:
            ends = ([row[f"measured_{name}{end}"] for end in ("", "_low", "_high")] for name in MEASURED)
            intervals: list[Any] = [None if each[0] is None else Interval(*each) for each in ends]
            return AuditFigures(row["labelled"], *intervals)

        outcomes = {each.row_key: each for each in map(Outcome._make, labels)}
        return cls(windows, groups, outcomes, {(row["export_id"], row["window"]): figures(row) for row in audits})


def forget_old_words(store: Store, dry_run: bool) -> list[Row]:
    """Removes the examples and topic words of results that were replaced or are over 30 days old. Figures stay.

    Each file is replaced in one step, so this may be killed at any moment. Returns each file's `path` in the store,
    and the `bytes` of text that it lost.
    """
    removed = {}
    store.work.mkdir(exist_ok=True)
    with FileLock(store.work / "compaction.lock"), connect_to_runs(store) as connection:
        since = datetime.now(UTC).replace(tzinfo=None) - _WORDS_KEPT_FOR
        kept = set(
            connection.execute("SELECT run_id, key FROM monitor_windows WHERE recorded_at > ?", [since]).fetchall()
        )
        for path in (path for name in ("groups", "windows") for path in check_table(store, f"monitor_{name}").sound):
            table = pq.ParquetFile(path).read()
            before = table.to_pylist()
            after = [row if (row["run_id"], row["key"]) in kept else wordless(row) for row in before]
            if after != before:
                removed[path] = _text_bytes(before) - _text_bytes(after)
                if not dry_run:
                    write_table(path, pa.Table.from_pylist(after, table.schema))
    if (failure := store.failures).exists():
        removed[failure] = failure.stat().st_size
        if not dry_run:
            failure.unlink()
    return [{"path": path.relative_to(store.root).as_posix(), "bytes": size} for path, size in removed.items()]


def wordless(row: Row) -> Row:
    """A window or a group without any word of a message."""
    return (
        {**row, "reason": without_words(row["reason"])} if "reason" in row else {**row, "topic": None, "examples": []}
    )


def _text_bytes(rows: Sequence[Row]) -> int:
    texts = (text or "" for row in rows for text in (row.get("reason"), row.get("topic"), *row.get("examples", ())))
    return sum(len(text.encode()) for text in texts)


def mark_windows_pending(store: Store) -> None:
    """The next `mirror_windows` then compares MLflow with the store."""
    (store.work / _PENDING).touch()


def mirror_windows(store: Store) -> None:
    """Leaves MLflow with one run for each current window, in an experiment for each export's name."""
    with FileLock(store.work / "mlflow.lock"):
        if not (store.work / _PENDING).exists():
            return
        with connect_to_runs(store) as connection:
            windows = query(connection, "FROM monitor_windows ORDER BY starts_at")
            ours = {row["key"] for row in query(connection, "SELECT DISTINCT key FROM stored.monitor_windows")}
        for name in {Path(row["export"]).name for row in windows}:
            client = open_client(store)
            experiment = experiment_for(client, store, f"monitor-{name}")
            wanted = {row["key"]: row for row in windows if Path(row["export"]).name == name}
            runs = client.search_runs([experiment], max_results=50_000)
            parents = _mirror_series(client, experiment, runs, list(wanted.values()))
            for run in runs:
                tags, run_id = run.data.tags, run.info.run_id
                # A team's server also has the windows of other stores.
                if (key := tags.get(_KEY_TAG)) not in ours:
                    continue
                # Release 0.2 sent a topic's words, and gave a window no parent.
                if (note := tags.get(_NOTE_TAG, "")) != without_words(note):
                    client.set_tag(run_id, _NOTE_TAG, without_words(note))
                if run.info.status != "RUNNING" and _PARENT_TAG in tags and key in wanted:
                    del wanted[key]
                else:
                    client.delete_run(run_id)
            for row in wanted.values():
                _mirror(client, experiment, parents[_series_of(row)], row, store)
        (store.work / _PENDING).unlink()


def outside_reason(window: Row, store: Store) -> str:
    """A window's reason for MLflow and Prefect, which get no word of a message but are told where to look."""
    reason = without_words(window["reason"])
    return f"{reason}; see the view monitor_groups in {store.root}" if "a topic" in reason else reason


def _series_of(window: Row) -> str:
    return key_of([window[name] for name in ("export_id", "source", "every", "timezone")])


def _mirror_series(client: Any, experiment: str, runs: Sequence[Any], windows: Sequence[Row]) -> dict[str, str]:
    """A parent for each export, source and length of window, which says how they stand now. Returns their ids."""
    parents = {run.data.tags[_SERIES_TAG]: run.info.run_id for run in runs if _SERIES_TAG in run.data.tags}
    for series in dict.fromkeys(map(_series_of, windows)):
        now = Now.of([row for row in windows if _series_of(row) == series])
        row = now.latest
        if series not in parents:
            parents[series] = client.create_run(experiment, _moment(now.since), {_SERIES_TAG: series}).info.run_id
        period = f"by {row['every']}" if row["every"] else "without times"
        name = f"{period}: {now} ({Path(row['source']).name}, export {row['export_id']})"
        client.update_run(parents[series], _RUN_STATUS.get(now.status, "FINISHED"), name)
    return parents


def _mirror(client: Any, experiment: str, parent: str, row: Row, store: Store) -> None:
    from mlflow.entities import Metric, Param

    moment, status = _moment(row), row["status"]
    tags = {_KEY_TAG: row["key"], "calibrant.status": status, _NOTE_TAG: outside_reason(row, store)}
    name = row["window"] if status == OK else f"{status}: {row['window']}"
    run = client.create_run(experiment, moment, tags | {_PARENT_TAG: parent}, name).info.run_id
    figures = {name: value for name, value in row.items() if type(value) in (int, float)}
    metrics = [
        Metric(f"estimated_{name}" if name.startswith(ESTIMATED) else name, value, moment, 0)
        for name, value in figures.items()
    ]
    about = [Param(name, row[name][:500]) for name in _PARAMETERS if row[name]]
    client.log_batch(run, metrics, about)
    client.set_terminated(run, _RUN_STATUS.get(status, "FINISHED"), moment)


def _moment(window: Mapping[str, Any]) -> int:
    return int((window["starts_at"] or window["recorded_at"]).replace(tzinfo=UTC).timestamp() * 1000)


def _with_ends(name: str, interval: Interval | None) -> Row:
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval or (None,) * 3, strict=True))
