"""One pass of the monitor over some logs: it scores, judges and records what the store lacks. It needs no Prefect."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from functools import partial
from pathlib import Path

import numpy as np

from calibrant.arrays import Integers
from calibrant.errors import InputError, one_line, unknown_name
from calibrant.files.spreadsheet import write_csv
from calibrant.files.table import tables_in
from calibrant.hashing import file_digest, key_of
from calibrant.monitoring.labelling import AUDIT, WORTH_LABELLING, Sheet, measure, sheets_to_label
from calibrant.monitoring.logs import LogFormat, Logs, Scores, score_log
from calibrant.monitoring.times import NO_TIME, PERIODS, one_reading, spans, zone_named
from calibrant.monitoring.windows import ALARM, FEWEST_MESSAGES, AuditFigures, MonitoredExport, Window
from calibrant.storage.artifacts import Artifacts, Ref
from calibrant.storage.files import replacing
from calibrant.storage.results import monitor_results
from calibrant.storage.results.compaction import compact_if_due
from calibrant.storage.results.database_file import refresh_database
from calibrant.storage.results.monitor_results import Row
from calibrant.storage.runs.history import new_run_id
from calibrant.storage.store import Store

_VERSION = 1
_TIMELESS = "no time"
_SCORES_FILE = "scores.npz"


@dataclass(frozen=True)
class MonitorOptions:
    """What to monitor, as `calibrant.monitor` takes it. Making one raises InputError for what is plainly wrong."""

    logs: Path
    form: LogFormat = field(default_factory=LogFormat)
    every: str | None = None
    labels: Path | None = None
    to_label: Path | None = None
    no_texts: bool = False

    def __post_init__(self) -> None:
        if self.every and self.every not in PERIODS:
            raise unknown_name("period", self.every, PERIODS)
        if (self.every or self.form.time_format) and not self.form.time:
            raise InputError("windows need each message's time; name its column with --time")
        zone_named(self.form.timezone)
        for path in filter(None, (self.logs, self.labels)):
            tables_in(path)
        if self.to_label and (self.to_label.is_file() or self.to_label.is_relative_to(self.logs)):
            raise InputError(f"{self.to_label} is a file or among the logs; give --to-label another folder")
        if self.to_label and any((self.to_label / name).exists() for name in (AUDIT, WORTH_LABELLING)):
            raise InputError(f"{self.to_label} already has rows to label; give --to-label a new folder")

    @property
    def period(self) -> str | None:
        """None if the logs are one window."""
        return (self.every or "day") if self.form.time else None


@dataclass(frozen=True)
class Findings:
    """The given logs' rows of the views `monitor_windows` and `monitor_groups`, and what to say beside them."""

    windows: list[Row]
    groups: list[Row]
    notes: list[str]

    @property
    def alarms(self) -> list[Row]:
        """The windows that have one."""
        return [row for row in self.windows if row["status"] == ALARM]


def run_pass(
    export: MonitoredExport, options: MonitorOptions, store: Store, on_alarm: Callable[[Row], None] = lambda _: None
) -> Findings:
    """`on_alarm` is given each window whose alarm is news, and never one that is as it was last time."""
    notes = [*export.limits(), *_unread(options.logs)]
    refresh_database(store)
    logs = _score(store.artifacts, export, options, notes.append)
    times = one_reading(logs.scores.day_first, logs.scores.month_first, options.logs) if options.period else None
    about: Row = {"export": str(export.folder), "export_id": export.identity, "logs": str(options.logs)}
    about |= {"every": options.period, "timezone": options.form.timezone}
    about["max_error"] = export.promise and export.promise.max_error
    given = _windows(options, logs, times, notes.append)
    # A measurement stays until new labels replace it.
    measured = monitor_results.measurements(store, about) | _measure(export, options, given, notes.append)
    given = [replace(window, measured=measured.get(window.name)) for window in given]
    by_key = {_key(export, options, logs, window): window for window in given}
    known = {row["key"] for row in monitor_results.current(store, by_key)[0]}
    fresh = {key: window for key, window in by_key.items() if key not in known}
    windows, groups = [], []
    for key, found in zip(fresh, export.assess(logs, list(fresh.values()), not options.no_texts), strict=True):
        windows.append(monitor_results.window_row(found) | about | {"key": key})
        groups += [row | {"key": key} for row in monitor_results.group_rows(found)]
    # Before they are recorded, so that a crash can repeat an alarm but not lose one.
    for row in Findings(windows, groups, notes).alarms:
        on_alarm(row)
    monitor_results.record(store, new_run_id(), windows, groups)
    if options.to_label:
        notes += _write_sheets(options.to_label, sheets_to_label(export, logs, given, times))
    findings = Findings(*monitor_results.current(store, by_key), notes)
    compact_if_due(store)
    try:
        monitor_results.mirror_windows(store)
    except Exception as error:  # MLflow is only a mirror, whatever it raises
        notes.append(f"warning: MLflow was not updated ({one_line(error, 120)}); the next pass will copy the results")
    return findings


def _score(artifacts: Artifacts, export: MonitoredExport, options: MonitorOptions, say: Callable[[str], None]) -> Logs:
    """Only files that are new or changed meet the model, and copies count once. The store keeps no text of them."""

    def build(path: Path, folder: Path) -> dict[str, int]:
        scores = score_log(export.predictor, export.reference.spelling, path, options.form, say)
        scores.save(folder / _SCORES_FILE)
        return {"rows": len(scores.identity)}

    files: dict[Ref, Path] = {}
    for path in (each for each in tables_in(options.logs) if each.stat().st_size):
        key = key_of(_VERSION, export.identity, file_digest(path), path.suffix.lower(), asdict(options.form))
        if (first := files.setdefault(Ref("log", key), path)) != path:
            say(f"{path.name} is a copy of {first.name}, and was left out.")
    new = [ref for ref in files if not artifacts.has(ref)]
    for ref in new:
        artifacts.ensure(ref, partial(build, files[ref]))
    sizes = {path: artifacts.facts(ref)["rows"] for ref, path in files.items()}
    if not sum(sizes.values()):
        raise InputError(f"{options.logs} holds no messages; give logs that have some")
    say(f"Scored {len(new)} new or changed file(s) of {len(files)}.")
    scores = Scores.load([artifacts.path(ref) / _SCORES_FILE for ref in files])
    return Logs(scores, sizes, export.predictor, options.form)


def _unread(logs: Path) -> list[str]:
    """Rotated and compressed logs have endings that name no format."""
    tables = set(tables_in(logs))
    names = [each.name for each in sorted(logs.rglob("[!.]*")) if each.is_file() and each not in tables]
    remedy = "unpack them, or give them their format's ending"
    return [f"warning: {len(names)} file(s) were not read, such as {names[0]}; {remedy}"] if names else []


def _windows(options: MonitorOptions, logs: Logs, times: Integers | None, say: Callable[[str], None]) -> list[Window]:
    if times is None or options.period is None:
        return [Window(options.logs.name, None, np.arange(len(logs.scores.identity)))]
    found = spans(times, options.period, zone_named(options.form.timezone))
    windows = [Window(span.name, span.starts_at, span.holds(times)) for span in found]
    if not windows:
        raise InputError(f"no message in {options.logs} has a time; name another column with --time")
    timeless = np.flatnonzero(times == NO_TIME)
    if len(timeless) >= FEWEST_MESSAGES:
        windows.append(Window(_TIMELESS, None, timeless))
    elif len(timeless):
        say(f"warning: {len(timeless)} message(s) have no time, and were left out.")
    return windows


def _measure(
    export: MonitoredExport, options: MonitorOptions, windows: list[Window], say: Callable[[str], None]
) -> dict[str, AuditFigures]:
    if not options.labels:
        return {}
    zone, pattern = zone_named(options.form.timezone), PERIODS.get(options.period or "", "")

    def window_at(seconds: int) -> str:
        return _TIMELESS if seconds == NO_TIME else datetime.fromtimestamp(seconds, zone).strftime(pattern)

    measured = measure(export, options.labels, window_at if options.period else options.logs.name, say)
    names = {window.name for window in windows}
    if unused := sum(each.labelled for name, each in measured.items() if name not in names):
        say(f"warning: {unused:,} labelled row(s) are in no window of these logs; give their logs too.")
    return measured


def _key(export: MonitoredExport, options: MonitorOptions, logs: Logs, window: Window) -> str:
    """From the window's messages, whatever their order and their files. Rounding allows for a model's batches."""
    messages = int(logs.scores.identity[window.rows].sum()), round(float(logs.scores.confidence[window.rows].mean()), 4)
    place = window.name, options.period or str(options.logs), options.form.timezone
    measured = asdict(window.measured) if window.measured else None
    return key_of(_VERSION, export.identity, place, messages, measured, options.no_texts)


def _write_sheets(folder: Path, sheets: dict[str, Sheet]) -> list[str]:
    """They hold messages, so only their owner can read them."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    written = {name: rows for name, rows in sheets.items() if rows}
    for name, rows in written.items():
        with replacing(folder / name) as draft:
            draft.touch(0o600)
            # Excel reads UTF-8 only after a byte-order mark.
            with draft.open("w", encoding="utf-8-sig", newline="") as file:
                write_csv(file, [list(rows[0]), *(list(row.values()) for row in rows)])
    return [f"Wrote {len(rows)} rows to label in {folder / name}" for name, rows in written.items()]
