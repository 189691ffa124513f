"""One pass of the monitor over some logs: it reads, judges and records what the store lacks. It needs no Prefect."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from filelock import FileLock

from calibrant.errors import InputError, one_line, unknown_name
from calibrant.files.table import tables_in
from calibrant.files.table_file import Say
from calibrant.hashing import key_of
from calibrant.monitoring.audit import AuditFigures, Outcome, read_outcomes
from calibrant.monitoring.logs import LogFormat, Logs, read_logs
from calibrant.monitoring.sheets import check_new_folder, write_sheets
from calibrant.monitoring.times import NO_TIME, PERIODS, Span, period_for, spans, start_of, zone_named
from calibrant.monitoring.verdicts import (
    ALARM,
    ASKS_FOR_AUDIT,
    FEWEST_MESSAGES,
    UNJUDGED,
    Now,
    audit_in_words,
    pooled_audit,
)
from calibrant.monitoring.windows import MonitoredExport, Window
from calibrant.storage.artifacts import Ref
from calibrant.storage.replies import Replies
from calibrant.storage.results import monitor_results
from calibrant.storage.results.compaction import compact_if_due
from calibrant.storage.results.database_file import refresh_database
from calibrant.storage.results.monitor_results import Recorded, Row
from calibrant.storage.runs.history import new_run_id
from calibrant.storage.runs.live import cleanup_lock
from calibrant.storage.store import Store

_VERSION = 2
_TIMELESS = "no time"


@dataclass(frozen=True)
class MonitorOptions:
    """What to monitor, as `calibrant.monitor` takes it. Making one raises InputError for what is plainly wrong."""

    logs: Path
    form: LogFormat = field(default_factory=LogFormat)
    every: str | None = None
    source: str | None = None
    labels: Path | None = None
    to_label: Path | None = None
    no_texts: bool = False

    def __post_init__(self) -> None:
        if self.every and self.every not in PERIODS:
            raise unknown_name("period", self.every, PERIODS)
        zone_named(self.form.timezone)
        if self.form.since:
            start_of(self.form.since, self.form.timezone)
        for path in filter(None, (self.logs, self.labels)):
            tables_in(path)
        if self.to_label:
            check_new_folder(self.to_label, self.logs)

    @property
    def source_name(self) -> str:
        return self.source or " where ".join(filter(None, (str(self.logs), self.form.where)))


@dataclass(frozen=True)
class Findings:
    """The given logs' rows of the views `monitor_windows` and `monitor_groups`, and what to say beside them."""

    windows: list[Row]
    groups: list[Row]
    notes: list[str]
    # None if the export served none of the messages.
    now: Now | None


class NotScoredError(Exception):
    """A file of the logs has yet to meet the model."""


@dataclass(frozen=True)
class Reading:
    """A pass that has read its logs, and has recorded nothing yet."""

    # Whether it has a window to judge, or labels to keep.
    has_news: bool
    # Takes `on_alarm`.
    finish: Callable[[Callable[[Row], None]], Findings]


def run_pass(
    export: MonitoredExport, options: MonitorOptions, store: Store, on_alarm: Callable[[Row], None] = lambda _: None
) -> Findings:
    """`on_alarm` is given each window whose alarm is news, and never one that is as it was last time."""
    with read_pass(export, options, store) as reading:
        return reading.finish(on_alarm)


@contextmanager
def read_pass(
    export: MonitoredExport, options: MonitorOptions, store: Store, may_score: bool = True
) -> Iterator[Reading]:
    """Unless it `may_score`, it raises NotScoredError at the first file that needs the model."""
    notes, form, cache = [*export.limits()], options.form, _ScoredFiles(store, may_score)
    refresh_database(store)
    # A reply may quote its message.
    export.predictor.answerer.work_as_job(None if options.no_texts else Replies(store.root))
    with read_logs(options.logs, export.predictor, form, notes.append, export.reference.spelling, cache) as logs:
        notes += [f"Scored {cache.scored} new or changed file(s) of {cache.asked}."] if cache.asked else []
        every = _period(logs, options, notes.append)
        before = Recorded.of(store, options.source_name, every, form.timezone)
        given = options.labels and read_outcomes(options.labels, logs, export.predictor, before.labels, notes.append)
        new_labels = [each for each in given or () if each != before.labels.get(each.row_key)]
        labels = {**before.labels, **{each.row_key: each for each in new_labels}}
        windows = [_audited(each, labels, before, form) for each in _windows(logs, options, every, notes.append)]
        keys = {(each.export_id, each.span.name): _key(export, options, every, each) for each in windows}
        stored = {(row["export_id"], row["window"]): row for row in before.windows}
        fresh = [
            window
            for window, (name, key) in zip(windows, keys.items(), strict=True)
            if not _still_stands(stored.get(name), window, key, export, max(logs.quarters[name[0]]) <= window.span.last)
        ]

        def finish(on_alarm: Callable[[Row], None]) -> Findings:
            rows, groups = [], []
            for found in export.assess(logs, fresh, not options.no_texts):
                name = found.window.export_id, found.window.span.name
                rows.append(monitor_results.window_row(found) | _about(export, options, name[0]))
                rows[-1] |= {"key": keys[name], "every": every, "served": logs.are_served}
                groups += [row | {"key": keys[name]} for row in monitor_results.group_rows(found)]
                # Before they are recorded, so that a crash can repeat an alarm but not lose one.
                was = stored.get(name, {})
                if found.verdict.status == ALARM and (was.get("status"), was.get("n")) != (ALARM, rows[-1]["n"]):
                    on_alarm(rows[-1])
            monitor_results.record(store, new_run_id(), options.source_name, rows, groups, new_labels)
            if options.to_label:
                notes.extend(_write_rows_to_label(export, logs, windows, labels, options.to_label))
            after = Recorded.of(store, options.source_name, every, form.timezone) if rows else before
            return _findings(export, options, after, list(keys), [*notes, *_tidy(store)])

        yield Reading(bool(fresh or new_labels), finish)


def _tidy(store: Store) -> Iterator[str]:
    """Compacts the results and copies them to MLflow. Yields any warning."""
    compact_if_due(store)
    try:
        monitor_results.mirror_windows(store)
    except Exception as error:  # MLflow is only a mirror, whatever it raises
        yield f"warning: MLflow was not updated ({one_line(error, 120)}); the next pass will copy the results"


class _ScoredFiles:
    """Keeps each scored file's entries in the store. A pass works on copies, which `store clean` cannot remove."""

    def __init__(self, store: Store, may_score: bool) -> None:
        self._store, self._may_score, self.asked, self.scored = store, may_score, 0, 0

    def __call__(self, key: str, folder: Path, build: Callable[[Path], None]) -> None:
        ref, artifacts = Ref("log", key), self._store.artifacts
        self.asked += 1
        with FileLock(cleanup_lock(self._store)):
            if artifacts.has(ref):
                shutil.copytree(artifacts.path(ref), folder, dirs_exist_ok=True)
                return
        if not self._may_score:
            raise NotScoredError
        build(folder)
        self.scored += 1

        def keep(draft: Path) -> None:
            for path in folder.iterdir():
                shutil.copyfile(path, draft / path.name)

        with FileLock(cleanup_lock(self._store)):
            artifacts.ensure(ref, keep)


def _period(logs: Logs, options: MonitorOptions, say: Say) -> str | None:
    """None for logs without times, which are one window."""
    timed = [quarters for quarters in logs.quarters.values() if quarters.keys() - {NO_TIME}]
    if not timed:
        if options.every or options.form.time or options.form.time_format:
            raise InputError(f"no message in {options.logs} has a time; name the column of times with --time")
        say("The logs were one window, which can hide a recent change; name their column of times with --time.")
        return None
    # An export that has just begun to serve takes the period that the traffic has always needed.
    return options.every or period_for(sum(timed[1:], timed[0]), FEWEST_MESSAGES, zone_named(options.form.timezone))


def _windows(logs: Logs, options: MonitorOptions, every: str | None, say: Say) -> Iterator[Window]:
    """Export by export, in the order in which they began to serve."""
    for export_id, quarters in sorted(logs.quarters.items(), key=lambda each: min(each[1])):
        found = list(spans(quarters, every, zone_named(options.form.timezone))) if every else []
        for before, span in zip([None, *found], found, strict=False):
            window = Window.of(logs, export_id, span, before)
            # A file of which nothing can be read may be the newest.
            yield replace(window, unreadable=window.unreadable + logs.unplaced) if span is found[-1] else window
        timeless = Span(_TIMELESS if every else options.logs.name, None, NO_TIME, NO_TIME, quarters[NO_TIME])
        if not found or timeless.size >= FEWEST_MESSAGES:
            window = Window.of(logs, export_id, timeless, None)
            yield window if found else replace(window, unreadable=window.unreadable + logs.unplaced)
        elif timeless.size:
            say(f"warning: {timeless.size} message(s) have no time, and were left out.")


def _audited(window: Window, labels: Mapping[str, Outcome], recorded: Recorded, form: LogFormat) -> Window:
    """With the figures of its own labels, and of those together with all earlier ones."""
    span, since = window.span, start_of(form.since, form.timezone) if form.since else NO_TIME
    so_far = [
        each for each in labels.values() if each.export_id == window.export_id and since <= each.time <= span.last
    ]
    measured = AuditFigures.of([each for each in so_far if each.time >= span.first])
    measured = measured or recorded.earlier_audits.get((window.export_id, span.name))
    return replace(window, measured=measured, pooled=AuditFigures.of(so_far))


def _key(export: MonitoredExport, options: MonitorOptions, every: str | None, window: Window) -> str:
    place = options.source_name, every, options.form.timezone, window.span.name
    audits = [each and asdict(each) for each in (window.measured, window.pooled)]
    content = window.digest, window.span.size, window.unreadable, audits, options.no_texts
    return key_of(_VERSION, window.export_id, window.export_id == export.identity, place, content)


def _still_stands(stored: Row | None, window: Window, key: str, export: MonitoredExport, is_latest: bool) -> bool:
    """Whether the store's result for a window is as good as a new one, or better."""
    if stored is None or stored["key"] == key:
        return stored is not None
    if window.export_id != export.identity and stored["status"] != UNJUDGED:
        # Its own export judged it. An `ok` is kept only if it was of all these messages.
        return bool(stored["status"] == ALARM or stored["n"] >= window.span.size)
    # Rotation, or `since`, has cut off the start of the logs' first window. What is left of the latest is judged anew,
    # unless it is too little to end an alarm.
    is_cut = window.span.starts_at and not window.before and stored["n"] > window.span.size
    is_past = not is_latest or (stored["status"] == ALARM and window.span.size < FEWEST_MESSAGES)
    # Release 0.2 counted repeated lines, and no unreadable ones.
    is_comparable = stored["unreadable"] is not None
    has_new_labels = stored["labelled"] < (window.measured.labelled if window.measured else 0)
    return bool(is_cut and is_past and is_comparable and not has_new_labels)


def _about(export: MonitoredExport, options: MonitorOptions, export_id: str) -> Row:
    """An export whose folder was not given goes by its id."""
    is_own, promise = export_id == export.identity, export.examiner.promise
    about: Row = {"export": str(export.folder) if is_own else export_id, "export_id": export_id}
    about |= {"logs": str(options.logs), "source": options.source_name, "timezone": options.form.timezone}
    return about | {"max_error": promise.max_error if promise and is_own else None}


def _write_rows_to_label(
    export: MonitoredExport, logs: Logs, windows: list[Window], labels: Mapping[str, Outcome], folder: Path
) -> list[str]:
    if export.identity not in logs.quarters:
        raise InputError(f"{export.folder} served none of these messages; give --to-label with the export that did")
    notes = write_sheets(folder, *export.rows_to_label(logs, windows, labels), export.predictor)
    return notes or ["Every message of these logs has been labelled already."]


def _findings(
    export: MonitoredExport, options: MonitorOptions, recorded: Recorded, names: list[tuple[str, str]], notes: list[str]
) -> Findings:
    if options.no_texts:
        # Results of earlier passes may have some.
        windows, groups = (list(map(monitor_results.wordless, rows)) for rows in (recorded.windows, recorded.groups))
        recorded = replace(recorded, windows=windows, groups=groups)
    stored = {(row["export_id"], row["window"]): row for row in recorded.windows}
    windows = [stored[name] for name in names]
    shown = set(names)
    groups = [row for row in recorded.groups if (row["export_id"], row["window"]) in shown]
    if not (own := [row for row in windows if row["export_id"] == export.identity]):
        notes.append(f"Now: {UNJUDGED}, since the export {export.identity} served none of these messages.")
        return Findings(windows, groups, notes, None)
    # An alarm may have begun before the oldest file that is left.
    start = own[0]["starts_at"]
    earlier = [row for row in recorded.windows if row["export_id"] == export.identity and row["starts_at"] and start]
    later = _served_since(windows, own)
    now = Now.of([*(row for row in earlier if row["starts_at"] < start), *own, *later])
    if later:
        notes.append(f"warning: this export has served nothing since {later[0]['window']}; give the one that has.")
    if audit := pooled_audit(own):
        notes.append(audit_in_words(audit))
    notes.append(f"Now: {now}.")
    if ASKS_FOR_AUDIT in now.latest["reason"] and not options.to_label:
        began = now.since["starts_at"] and now.since["starts_at"].astimezone(zone_named(options.form.timezone))
        notes.append(f"To draw an audit, add {f'--since {began:%Y-%m-%d} ' if began else ''}--to-label FOLDER.")
    return Findings(windows, groups, notes, now)


def _served_since(windows: list[Row], own: list[Row]) -> list[Row]:
    """The windows after an export's last, as its own folder leaves them: a pass may go on after it was replaced."""
    last = max((row["starts_at"] for row in own if row["starts_at"]), default=None)
    later = {row["starts_at"]: row for row in windows if last and row["starts_at"] and row["starts_at"] > last}
    unjudged = {"status": UNJUDGED, "accuracy": None, "reason": "another export served it"}
    return [later[start] | unjudged for start in sorted(later)]
