"""Rows for people to label, and the figures that the random ones give when they come back."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from scipy import stats

from calibrant.arrays import Booleans, Integers
from calibrant.data.labels import match_label
from calibrant.data.tables.own import PICKED_BECAUSE, is_picked
from calibrant.deploy.runtime.answerers import TableOptions
from calibrant.errors import InputError
from calibrant.files.table import tables_in
from calibrant.monitoring.estimate import Interval
from calibrant.monitoring.logs import Logs
from calibrant.monitoring.times import NO_TIME, read_time
from calibrant.monitoring.windows import FEWEST_MESSAGES, AuditFigures, MonitoredExport, Window

AUDIT, WORTH_LABELLING = "audit.csv", "worth-labelling.csv"
_AUDITED, _PICKED, _PICKED_A_GROUP = 500, 200, 25
_TIME, _LABEL = "time", "label"

Sheet = list[dict[str, object]]


def sheets_to_label(
    export: MonitoredExport, logs: Logs, windows: Sequence[Window], times: Integers | None
) -> dict[str, Sheet]:
    """By file name: a plain random sample of the windows' messages, and the other rows that would teach most."""
    rows = np.concatenate([window.rows for window in windows])
    audited = logs.sample(rows, _AUDITED).tolist()
    reasons: dict[int, str] = {}
    for latest in export.assess(logs, [window for window in windows if len(window.rows) >= FEWEST_MESSAGES][-1:]):
        for group in latest.groups:
            reason = f"growing topic: {', '.join(group.topic.words)}"
            reasons |= dict.fromkeys(group.rows[:_PICKED_A_GROUP].tolist(), reason)
    doubt = np.abs(logs.scores.confidence[rows] - (export.accept_at or 0.5))
    for row in rows[np.argsort(doubt, kind="stable")[: 10 * _PICKED]].tolist():
        reasons.setdefault(row, "near the threshold")
    messages = logs.messages(np.array([*audited, *reasons]))

    def line(row: int) -> dict[str, object]:
        """A message under the names by which `run` and `predict` find its columns."""
        seconds = NO_TIME if times is None else int(times[row])
        time = "" if seconds == NO_TIME else datetime.fromtimestamp(seconds, UTC).isoformat()
        when = {} if times is None else {_TIME: time}
        texts = dict(zip(("text", "text_pair"), messages[row].example, strict=False))
        return {**when, **texts, **export.predictor.answerer.cells(messages[row]), _LABEL: ""}

    seen, picked = {messages[row].example for row in audited}, []
    for row, reason in reasons.items():
        if messages[row].example not in seen:
            seen.add(messages[row].example)
            picked.append(line(row) | {PICKED_BECAUSE: reason})
    return {AUDIT: list(map(line, audited)), WORTH_LABELLING: picked[:_PICKED]}


def measure(
    export: MonitoredExport, labels: Path, window_at: Callable[[int], str] | str, say: Callable[[str], None]
) -> dict[str, AuditFigures]:
    """By window, from the labelled rows of audit samples. `window_at` names a time's window, or is the only window."""
    classes, outcomes = export.predictor.answerer.classes, defaultdict(list)
    # Where each is first seen. Notes go to Prefect, so they quote no cell.
    unknown_labels: dict[str, str] = {}
    keep = [_LABEL] if isinstance(window_at, str) else [_LABEL, _TIME]
    for path in tables_in(labels):
        if is_picked(path, None, None):
            say(f"{path.name} was not drawn at random, so it measures nothing; add its rows to the training data.")
            continue
        answers = export.predictor.predict_file(path, TableOptions(keep=keep, say=say))
        for row, (message, answer) in enumerate(answers, 1):
            label, *time = message.kept
            if not label.strip():
                continue
            cell = "".join(time).strip()
            seconds = {*read_time(cell, UTC)} - {NO_TIME} if cell else {NO_TIME}
            if len(seconds) != 1:
                raise InputError(f"{path}, row {row}: cannot read the time {cell[:40]!r}; keep it as {AUDIT} had it")
            if (number := match_label(label, classes)) is None:
                unknown_labels.setdefault(label.strip(), f"{path.name} row {row}")
            is_right = number is not None and classes[number] == answer.label and answer.confidence > 0
            window = window_at if isinstance(window_at, str) else window_at(seconds.pop())
            outcomes[window].append((number is None, is_right, answer.decision == "accept"))
    if unknown_labels:
        places = ", ".join(list(unknown_labels.values())[:8])
        say(f"{len(unknown_labels)} label(s) that the classifier lacks count as out of scope, as in {places}.")
    if not outcomes:
        say(f"{labels} has no labelled row of a random sample, so nothing was measured.")
    return {window: _audit_figures(*np.array(rows).T) for window, rows in outcomes.items()}


def _audit_figures(outside: Booleans, right: Booleans, accepted: Booleans) -> AuditFigures:
    error = _share(~right[accepted]) if accepted.any() else None
    return AuditFigures(len(outside), _share(outside), _share(right), error)


def _share(hits: Booleans) -> Interval:
    """With Clopper and Pearson's exact interval."""
    low, high = stats.binomtest(int(hits.sum()), len(hits)).proportion_ci()
    return Interval(float(hits.mean()), float(low), float(high))
