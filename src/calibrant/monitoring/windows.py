"""What an export makes of each window of logs: figures, growing topics, and a status with its reasons in words.

An alarm needs a whole interval past a margin.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import numpy as np

import calibrant.deploy.runtime.manifest as layout
from calibrant.arrays import Integers
from calibrant.deploy.export.reference_rows import ReferenceRows
from calibrant.deploy.runtime.predictor import Predictor
from calibrant.errors import InputError
from calibrant.monitoring.estimate import Estimate, Interval, TrafficMixture
from calibrant.monitoring.logs import Logs
from calibrant.monitoring.topics import Topic, growing_topics

OK, WARNING, ALARM = "ok", "warning", "alarm"
FEWEST_MESSAGES = 200
# How a reason names a topic, for Python and for SQL.
TOPIC_WORDS = r"a topic \([^)]*\)"
_MOST_OUT_OF_SCOPE, _MORE_OUT_OF_SCOPE = 0.8, 0.1
# For a warning and for an alarm, as shares of the window.
_BORDERLINE, _MISSPELT, _NEW_TOPIC = (0.05, 0.1), (0.03, 0.06), (0.02, 0.05)
# Of a window's messages that are not accepted, so many are grouped.
MOST_GROUPED = 1000
# The texts of so many windows are held at once.
_WINDOWS_A_READ = 50
_EXAMPLES, _LONGEST_EXAMPLE = 3, 300


@dataclass(frozen=True)
class Promise:
    """A certificate's bound on the accepted error, and the share out of scope for which it holds."""

    max_error: float
    oos_rate: float


@dataclass(frozen=True)
class Verdict:
    """`reason` is empty when the status is ok."""

    status: str
    reason: str


def without_words(reason: str) -> str:
    """A reason that may leave the store: it no longer names a topic by the customers' words."""
    return re.sub(TOPIC_WORDS, "a topic", reason)


def judge(
    estimate: Estimate | None, topics: Sequence[Topic], promise: Promise | None, measured_error: Interval | None = None
) -> Verdict:
    """`estimate` is None for a window that is too small, and `promise` for an export that certifies nothing.

    `measured_error` comes from labelled rows.
    """
    findings = [*_errors(estimate, measured_error, promise)] if promise else []
    for topic in topics:
        name = f" ({', '.join(topic.words)})" if topic.words else ""
        reason = f"a topic{name} has grown by {topic.growth.value:.0%} of all messages"
        findings += _past(topic.growth, _NEW_TOPIC, reason)
    too_few = Verdict(WARNING, f"too few messages to judge, where {FEWEST_MESSAGES} are needed")
    findings += _changes(estimate) if estimate else [too_few]
    findings.sort(key=lambda finding: finding.status != ALARM)
    return Verdict(findings[0].status if findings else OK, "; ".join(finding.reason for finding in findings))


def _errors(estimate: Estimate | None, measured: Interval | None, promise: Promise) -> Iterator[Verdict]:
    rate, estimated = (estimate.oos_rate, estimate.accepted_error) if estimate else (None, None)
    bound, void = promise.max_error, ""
    # Few reference rows leave the error vague, but the share that the certificate assumed can still be plainly wrong.
    if rate and rate.low > promise.oos_rate + _MORE_OUT_OF_SCOPE:
        void = f", and {rate.value:.0%} is out of scope where the bound assumes {promise.oos_rate:.0%}"
    for kind, error, cause in (("measured", measured, ""), ("estimated", estimated, void)):
        if error and error.value > bound:
            status, chance = (ALARM, "is probably") if error.low > bound or cause else (WARNING, "may be")
            figure = f"{error.value:.1%} ({error.low:.1%} to {error.high:.1%}){cause}"
            yield Verdict(status, f"the error bound of {bound:.1%} {chance} broken: the {kind} error is {figure}")


def _changes(estimate: Estimate) -> Iterator[Verdict]:
    doubt, misspelt, borderline = "so the estimates may be off", estimate.misspelt, estimate.borderline
    if (rate := estimate.oos_rate) and rate.value > _MOST_OUT_OF_SCOPE:
        status = ALARM if rate.low > _MOST_OUT_OF_SCOPE else WARNING
        yield Verdict(status, f"about {rate.value:.0%} of messages look out of scope, {doubt}")
    reason = f"{misspelt.value:.0%} more of the messages have typos, foreign or rare words than expected, {doubt}"
    yield from _past(misspelt, _MISSPELT, reason)
    reason = f"{borderline.value:.0%} more of the messages are borderline than expected, {doubt}"
    yield from _past(borderline, _BORDERLINE, reason)


def _past(figure: Interval, margins: tuple[float, float], reason: str) -> Iterator[Verdict]:
    if figure.low > margins[0]:
        yield Verdict(ALARM if figure.low > margins[1] else WARNING, reason)


@dataclass(frozen=True)
class AuditFigures:
    """Figures from the labelled rows of a window's random sample."""

    labelled: int
    oos_rate: Interval
    accuracy: Interval
    accepted_error: Interval | None


@dataclass(frozen=True)
class Window:
    """`rows` are positions in the logs. `starts_at` is in UTC, and None for logs without times."""

    name: str
    starts_at: datetime | None
    rows: Integers
    measured: AuditFigures | None = None


@dataclass(frozen=True)
class Group:
    """A topic, with its `rows` in the logs, the most typical first."""

    topic: Topic
    rows: Integers
    nearest_intent: str
    examples: tuple[str, ...]


@dataclass(frozen=True)
class Assessment:
    """A window that is too small has no estimate and no groups."""

    window: Window
    verdict: Verdict
    estimate: Estimate | None = None
    groups: tuple[Group, ...] = ()


class MonitoredExport:
    """An exported folder, ready to judge windows. Raises InputError if it has no reference rows."""

    def __init__(self, folder: Path, model: str | Path | None = None) -> None:
        # A pass that finds nothing new needs no model.
        self.predictor = Predictor(folder, model, load_models=False)
        if layout.REFERENCE_ROWS not in self.predictor.manifest.sha256:
            raise InputError(
                f"{folder} has no reference rows, as an earlier calibrant wrote it or its run had too few labels; "
                "write it again with `calibrant export RUN --out NEW_FOLDER`"
            )
        self.folder, self.identity = folder, self.predictor.id
        self.reference = ReferenceRows.load(folder / layout.REFERENCE_ROWS)
        certificate = self.predictor.manifest.thresholds
        self.accept_at = certificate.accept_at if certificate else None
        bound = certificate.max_error if certificate else None
        self.promise = Promise(bound, certificate.oos_rate) if certificate and bound else None
        self.mixture = TrafficMixture(self.reference, self.accept_at)

    def limits(self) -> Iterator[str]:
        """In words, what this export does not let the monitor see."""
        if self.promise is None:
            yield "This export promises no error bound, so only a change in the traffic can raise an alarm."
        if not self.mixture.knows_scope:
            yield "This export has too few out-of-scope rows to estimate their share; label some, and export again."
        if not self.reference.had_texts:
            yield "This export's rows had no texts, so groups are ranked by size and raise no alarm."

    def assess(self, logs: Logs, windows: Sequence[Window], with_texts: bool = True) -> Iterator[Assessment]:
        """Without texts, no word of any message is in the results."""
        accepted = self.mixture.accepts(logs.scores.readings)
        for start in range(0, len(windows), _WINDOWS_A_READ):
            batch = windows[start : start + _WINDOWS_A_READ]
            samples = [logs.sample(each.rows[~accepted[each.rows]], MOST_GROUPED) for each in batch]
            messages = logs.messages(np.concatenate(samples))
            for window, sample in zip(batch, samples, strict=True):
                measured = window.measured.accepted_error if window.measured else None
                if len(window.rows) < FEWEST_MESSAGES:
                    yield Assessment(window, judge(None, [], self.promise, measured))
                    continue
                estimate = self.mixture.estimate(logs.scores.readings.take(window.rows))
                expected = self.mixture.expected_unaccepted(estimate)
                texts = [" ".join(messages[row].example) for row in sample.tolist()]
                topics = growing_topics(texts, 1 - accepted[window.rows].mean(), self.reference, expected)
                groups = tuple(_group(topic, logs, sample, texts, with_texts) for topic in topics)
                compared = [group.topic for group in groups] if self.reference.had_texts else []
                yield Assessment(window, judge(estimate, compared, self.promise, measured), estimate, groups)


def _group(topic: Topic, logs: Logs, sample: Integers, texts: Sequence[str], with_texts: bool) -> Group:
    rows = sample[topic.members]
    if not with_texts:
        return Group(replace(topic, words=()), rows, logs.usual_intent(rows), ())
    distinct = list(dict.fromkeys(texts[member][:_LONGEST_EXAMPLE] for member in topic.members))
    # Spread over its more typical half, since the very first are often one message reworded.
    examples = distinct[:: max(len(distinct) // (2 * _EXAMPLES), 1)][:_EXAMPLES]
    return Group(topic, rows, logs.usual_intent(rows), tuple(examples))
