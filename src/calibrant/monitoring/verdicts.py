"""A window's status, with its reasons in words, and the status now. An alarm needs a whole interval past a margin."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from calibrant.monitoring.estimate import Estimate, Interval
from calibrant.monitoring.topics import Topic

OK, UNJUDGED, WARNING, ALARM = "ok", "unjudged", "warning", "alarm"
_WORST_FIRST = (ALARM, WARNING, UNJUDGED)
FEWEST_MESSAGES = 200
# How a reason names a topic, for Python and for SQL.
TOPIC_WORDS = r"a topic \([^)]*\)"
ASKS_FOR_AUDIT = "the estimates are unsafe, and only an audit can tell the error"
_MOST_OUT_OF_SCOPE, _MORE_OUT_OF_SCOPE = 0.8, 0.1
# A certificate may be tight, so an estimate is often a little past its bound by chance.
_PAST_THE_BOUND = 1.1
# For a warning and for an alarm, as shares of the window.
_BORDERLINE, _MISSPELT, _UNKNOWN_LABELS = (0.05, 0.1), (0.03, 0.06), (0.0, 0.01)
# An LLM always invents some labels. Their share may grow so much past its sample's, which is itself an estimate.
_USUAL_GROWTH = 1.5
_MOST_UNREADABLE = 0.02
# The share of messages for which the classifier was down, from which that is a warning, and an alarm.
_DOWN = 0.02, 0.2
_MOST_NAMED = 5


@dataclass(frozen=True)
class Promise:
    """A certificate's bound on the accepted error, and the share out of scope for which it holds, if that is known."""

    max_error: float
    oos_rate: float | None


class Verdict(NamedTuple):
    """`reason` is empty when the status is ok."""

    status: str
    reason: str


@dataclass(frozen=True)
class Observed:
    """All that a window is judged by. Without an estimate, `why_unjudged` says why there is none."""

    size: int
    estimate: Estimate | None = None
    why_unjudged: str = ""
    topics: Sequence[Topic] = ()
    # Lines that could not be read, and how many answers had each label that the export lacks.
    unreadable: int = 0
    unknown_labels: Mapping[str, int] = field(default_factory=dict)
    # The accepted error of its labelled rows, and of those together with the earlier windows'.
    measured: Interval | None = None
    pooled: Interval | None = None
    down: int = 0
    # The share of such answers in the export's own sample.
    usually_unknown: float = 0.0

    @property
    def unlike_reference(self) -> float:
        """At most about this share of the messages is visibly unlike the rows on which the estimates rest."""
        if self.estimate is None:
            return 0.0
        changes = (self.estimate.misspelt, _MISSPELT), (self.estimate.borderline, _BORDERLINE)
        shifted = max(figure.high if figure.low > margins[0] else 0.0 for figure, margins in changes)
        return max(shifted, sum(topic.reach for topic in self.topics))


def without_words(reason: str) -> str:
    """A reason that may leave the store: it no longer names a topic by the customers' words."""
    return re.sub(TOPIC_WORDS, "a topic", reason)


def judge(seen: Observed, promise: Promise | None) -> Verdict:
    """`promise` is None for an export that certifies nothing."""
    is_cleared = bool(promise and seen.measured and seen.measured.high <= promise.max_error)
    findings = [*_topics(seen.topics, is_cleared), *_unknown_labels(seen)]
    if promise:
        findings += [
            *_measured_errors(seen, promise),
            *(() if is_cleared else _estimated_error(seen.estimate, promise)),
        ]
    findings += _changes(seen.estimate) if seen.estimate else [Verdict(UNJUDGED, seen.why_unjudged)]
    if seen.unreadable > _MOST_UNREADABLE * (seen.size + seen.unreadable) and seen.unreadable > 1:
        findings.append(Verdict(WARNING, f"{seen.unreadable:,} of its lines cannot be read"))
    if seen.down > max(_DOWN[0] * seen.size, 1):
        status = ALARM if seen.down > _DOWN[1] * seen.size else WARNING
        findings.append(
            Verdict(status, f"its classifier was down for {seen.down:,} messages, and their answers say why")
        )
    findings.sort(key=lambda finding: _WORST_FIRST.index(finding.status))
    reasons = [finding.reason for finding in findings]
    reasons += [ASKS_FOR_AUDIT] if seen.unlike_reference and not seen.measured else []
    return Verdict(findings[0].status if findings else OK, "; ".join(reasons))


def _topics(topics: Sequence[Topic], is_cleared: bool) -> Iterator[Verdict]:
    for topic in topics:
        name = f" ({', '.join(topic.words)})" if topic.words else ""
        reason = f"a topic{name} near {topic.nearest_intent} has grown by {topic.growth.value:.0%} of all messages"
        if topic.looks_known:
            reason += ", and is answered as surely as a known one"
        yield Verdict(ALARM if topic.is_certain and not topic.looks_known and not is_cleared else WARNING, reason)


def _unknown_labels(seen: Observed) -> Iterator[Verdict]:
    if count := sum(seen.unknown_labels.values()):
        labels = sorted(seen.unknown_labels, key=lambda label: (-seen.unknown_labels[label], label))
        named = ", ".join(map(repr, labels[:_MOST_NAMED])) + (" and others" if labels[_MOST_NAMED:] else "")
        reason = f"{count:,} answer(s) have a label that the export lacks, {named}, and they count as refusals"
        usual, (warning, alarm) = _USUAL_GROWTH * seen.usually_unknown, _UNKNOWN_LABELS
        yield from _past(Interval.counted(count, seen.size), (usual + warning, usual + alarm), reason)


def _measured_errors(seen: Observed, promise: Promise) -> Iterator[Verdict]:
    """A window's own few labels are often past the bound by chance, so they give no warning."""
    if seen.measured and seen.measured.low > promise.max_error:
        yield _broken(ALARM, promise, "measured error", seen.measured)
    elif seen.pooled and seen.pooled.value > promise.max_error:
        status = ALARM if seen.pooled.low > promise.max_error else WARNING
        yield _broken(status, promise, "measured error of all audits so far", seen.pooled)


def _estimated_error(estimate: Estimate | None, promise: Promise) -> Iterator[Verdict]:
    if estimate is None or (error := estimate.accepted_error) is None or error.value <= promise.max_error:
        return
    # Few reference rows leave the error vague, but the share that the certificate assumed can still be plainly wrong.
    if (
        (rate := estimate.oos_rate)
        and promise.oos_rate is not None
        and rate.low > promise.oos_rate + _MORE_OUT_OF_SCOPE
    ):
        cause = f", and {rate.value:.0%} is out of scope where the bound assumes {promise.oos_rate:.0%}"
        yield Verdict(ALARM, _broken(ALARM, promise, "estimated error", error).reason + cause)
    elif error.low > promise.max_error or error.value > _PAST_THE_BOUND * promise.max_error:
        yield _broken(ALARM if error.low > promise.max_error else WARNING, promise, "estimated error", error)


def _broken(status: str, promise: Promise, kind: str, error: Interval) -> Verdict:
    chance = "is probably" if status == ALARM else "may be"
    # An estimate's interval may be widened afterwards, so it is left to the window's columns.
    ends = f" ({error.low:.1%} to {error.high:.1%})" if kind.startswith("measured") else ""
    reason = f"the error bound of {promise.max_error:.1%} {chance} broken: the {kind} is {error.value:.1%}{ends}"
    return Verdict(status, reason)


def _changes(estimate: Estimate) -> Iterator[Verdict]:
    misspelt, borderline = estimate.misspelt, estimate.borderline
    if (rate := estimate.oos_rate) and rate.value > _MOST_OUT_OF_SCOPE:
        status = ALARM if rate.low > _MOST_OUT_OF_SCOPE else WARNING
        yield Verdict(status, f"about {rate.value:.0%} of messages look out of scope, so the estimates may be off")
    reason = f"{misspelt.value:.0%} more of the messages have typos, foreign or rare words than expected"
    yield from _past(misspelt, _MISSPELT, reason)
    yield from _past(
        borderline, _BORDERLINE, f"{borderline.value:.0%} more of the messages are borderline than expected"
    )


def _past(figure: Interval, margins: tuple[float, float], reason: str) -> Iterator[Verdict]:
    if figure.low > margins[0]:
        yield Verdict(ALARM if figure.low > margins[1] else WARNING, reason)


class Now(NamedTuple):
    """The `latest` window that says how things stand, and the first of the unbroken run that has its status."""

    latest: Mapping[str, Any]
    since: Mapping[str, Any]

    @classmethod
    def of(cls, windows: Sequence[Mapping[str, Any]]) -> "Now":
        """From the rows of `monitor_windows` of one export and source, the oldest first."""
        timed = [row for row in windows if row["starts_at"]] or windows
        # Messages without a time may be the newest.
        if timeless := [row for row in windows if not row["starts_at"] and row["status"] == ALARM]:
            return cls(timeless[0], timeless[0])
        examined = [row for row in timed if row["accuracy"] is not None or row["status"] == ALARM]
        # A window that has just begun hides no alarm. Any other status does not speak for later windows that nobody
        # judged, or for one that is small because its lines cannot be read.
        is_outdated = not examined or examined[-1] not in timed[-2:] or timed[-1]["status"] == WARNING
        if is_outdated and not (examined and examined[-1]["status"] == ALARM):
            examined = list(timed)
        run = list(takewhile(lambda row: row["status"] == examined[-1]["status"], reversed(examined)))
        return cls(run[0], run[-1])

    @property
    def status(self) -> str:
        return str(self.latest["status"])

    def __str__(self) -> str:
        return f"{self.status} since {self.since['window']}" if self.since["starts_at"] else self.status


def pooled_audit(windows: Sequence[Mapping[str, Any]]) -> Mapping[str, Any] | None:
    """Of one export's rows of `monitor_windows`, that whose pooled figures have the most labels, if it has an error."""
    fullest = max(windows, key=lambda row: row["pooled_labelled"] or 0)
    return None if fullest["pooled_accepted_error"] is None else fullest


def audit_in_words(audit: Mapping[str, Any]) -> str:
    error, low, high = (audit[f"pooled_accepted_error{end}"] for end in ("", "_low", "_high"))
    return (
        f"Measured on {audit['pooled_labelled']:,} labelled messages of all windows: {error:.1%} of the accepted "
        f"are wrong ({low:.1%} to {high:.1%}, however often one looks)."
    )
