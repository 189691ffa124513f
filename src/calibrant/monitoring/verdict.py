"""From a window's figures to its status, with the reasons in words. An alarm needs a whole interval past a margin."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from calibrant.monitoring.curves import Interval
from calibrant.monitoring.estimate import Estimate
from calibrant.monitoring.topics import Topic

OK, WARNING, ALARM = "ok", "warning", "alarm"
FEWEST_MESSAGES = 200
# How a reason names a topic, for Python and for SQL.
TOPIC_WORDS = r"a topic \([^)]*\)"
_MOST_OUT_OF_SCOPE, _MORE_OUT_OF_SCOPE = 0.8, 0.1
# For a warning and for an alarm, as shares of the window.
_BORDERLINE, _MISSPELT, _NEW_TOPIC = (0.05, 0.1), (0.03, 0.06), (0.02, 0.05)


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
    errors = _errors(estimate, measured_error, promise) if promise else ()
    too_few = Verdict(WARNING, f"too few messages to judge, where {FEWEST_MESSAGES} are needed")
    changes = _changes(estimate) if estimate else [too_few]
    findings = sorted([*errors, *_topics(topics), *changes], key=lambda finding: finding.status != ALARM)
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


def _topics(topics: Sequence[Topic]) -> Iterator[Verdict]:
    for topic in topics:
        name = f" ({', '.join(topic.words)})" if topic.words else ""
        reason = f"a topic{name} has grown by {topic.growth.value:.0%} of all messages"
        yield from _past(topic.growth, _NEW_TOPIC, reason)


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
