"""Which intents keep a certificate's error by themselves, and what each of the others lacks.

A certificate bounds the error over all intents, so a frequent good one can hide a bad one. Here each is put to the same
exact test on its own certifying rows, and the intents divide a risk of their own.

Those rows also chose the threshold. So an intent must pass at every threshold from an anchor, which the proposing rows
choose, to the certificate's. A false pass then needs one at the nearest false threshold on either side of the anchor,
and neither of those two depends on the certifying rows.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from calibrant.arrays import Booleans, Integers
from calibrant.calibration.accepting import Scores
from calibrant.calibration.bound import Counts, Risk, p_value_of_excess, passes, rough_p_value
from calibrant.calibration.rules import LabelledEvidence, in_tens
from calibrant.certificate import ANY_ANSWER, Certificate
from calibrant.classes import Classes

Verdict = Literal["safe", "unproven", "past the bound", "not accepted"]

_GROWTHS = (1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 15, 20, 30, 50, 100)
_CLEAR_CONTRADICTION = 0.01
# The quantiles of an intent's confidences among which its anchor is chosen.
_ANCHORS = np.linspace(0, 0.9, 10)


@dataclass(frozen=True)
class IntentStanding:
    """One answered intent under a certificate. The counts are of certifying rows. docs/sql.md describes each field."""

    intent: str
    verdict: Verdict
    max_error: float
    has_own_bound: bool
    n_answered: int
    n_accepted: int
    n_wrong: int
    n_out_of_scope: int
    error: float | None
    confused_with: str | None
    n_confused: int
    n_labelled: int
    taken_for: str | None
    n_taken_for: int
    labels_needed: int | None


@dataclass(frozen=True)
class IntentRows:
    """The rows that a certificate was made from, with the true column of each certifying one."""

    proposing: LabelledEvidence
    certifying: LabelledEvidence
    labels: Integers
    # None for a sample of traffic. They can only withdraw a pass.
    test: LabelledEvidence | None
    # The share to which the out-of-scope rows are weighted, if any.
    oos_rate: float | None
    # Of the in-scope and the out-of-scope rows that the owner adds, the shares that propose or certify.
    shares: tuple[float, float]


def standings(certificate: Certificate, lines: int, classes: Classes, rows: IntentRows) -> Iterator[IntentStanding]:
    """For a `certificate` that is certified, and is one of so many `lines`. Every "safe" holds at once.

    An intent with a bound of its own is judged by the certificate.
    """
    assert certificate.max_error is not None and certificate.accept_at is not None
    evidence, max_error, rate = rows.certifying.evidence, certificate.max_error, rows.oos_rate or 0.0
    columns = [column for column in range(len(classes.names)) if column not in classes.refusals]
    # Two sides of the anchor, and any of the lines might have been the one that is shown.
    level = (1 - certificate.confidence) / (2 * lines * len(columns))
    risk = Risk(max_error, rate, 1 - level)
    proposed, tested = rows.proposing.scores(rows.oos_rate).smoothed(), rows.certifying.scores(rows.oos_rate)
    accepted, wrong = certificate.decide(evidence) == "accept", np.asarray(rows.certifying.wrong, bool)
    bounded = {each.column: each for each in certificate.intents}
    for column in columns:
        answered, own = np.asarray(evidence.predicted == column), bounded.get(column)
        counts = tested.only(answered & accepted).counts(ANY_ANSWER, max_error)
        error, needed = counts.error(rate) if counts.accepted + counts.leaked else None, None
        foreseen = proposed.only(np.asarray(rows.proposing.evidence.predicted == column))
        verdict: Verdict = "not accepted"
        if own:
            verdict, needed = "safe" if own.accept_at else verdict, own.labels_needed
        elif _is_clearly_past(counts, risk, level) or _test_rows_object(certificate, column, rows):
            verdict = "past the bound"
        elif error is not None and _passes_from_anchor(foreseen, tested.only(answered), certificate.accept_at, risk):
            verdict = "safe"
        elif error is not None:
            verdict, growth = "unproven", _growth(counts, risk)
            sizes = np.add(proposed.sizes, tested.sizes) / rows.shares
            needed = in_tens(float(sizes @ [1, bool(rate)]) * (growth - 1)) if growth else None
        mistaken = answered & accepted & wrong
        confused_with, n_confused = _commonest(rows.labels, mistaken & rows.certifying.inside, classes.names)
        missed = (rows.labels == column) & ~answered & ~np.isin(np.asarray(evidence.predicted), classes.refusals)
        taken_for, n_taken_for = _commonest(np.asarray(evidence.predicted), missed, classes.names)
        yield IntentStanding(
            intent=classes.names[column],
            verdict=verdict,
            max_error=own.max_error if own else max_error,
            has_own_bound=own is not None,
            n_answered=int(answered.sum()),
            n_accepted=int((answered & accepted).sum()),
            n_wrong=int(mistaken.sum()),
            n_out_of_scope=int((mistaken & rows.certifying.outside).sum()),
            error=error,
            confused_with=confused_with,
            n_confused=n_confused,
            n_labelled=int((rows.labels == column).sum()),
            taken_for=taken_for,
            n_taken_for=n_taken_for,
            labels_needed=needed,
        )


def _passes_from_anchor(proposed: Scores, tested: Scores, accept_at: float, risk: Risk) -> bool:
    """For one intent's rows. Its anchor is where the proposing rows expect the clearest pass."""

    def passes_at(threshold: float) -> bool:
        return passes(tested.counts(threshold, risk.max_error), risk, 1 - risk.confidence)

    def forecast(threshold: float) -> float:
        return rough_p_value(proposed.expected(threshold, risk.max_error, *tested.sizes), risk)

    if not passes_at(accept_at):
        return False
    seen = proposed.values[proposed.values > 0]
    anchor = min(np.quantile(seen, _ANCHORS).tolist(), key=forecast) if len(seen) else ANY_ANSWER
    low, high = sorted((anchor, accept_at))
    # Right answers only help, so between the two it is enough to test wherever a wrong one has just come in.
    at_errors = np.unique(tested.values[(tested.wrong > 0) & (tested.values > low) & (tested.values < high)])
    return all(map(passes_at, (anchor, *at_errors.tolist())))


def _is_clearly_past(counts: Counts, risk: Risk, level: float) -> bool:
    # A group's errors may all be one, so the counts shrink alike, and are not rounded against the intent.
    sizes = counts.in_scope, counts.accepted, counts.wrong, counts.out_of_scope, counts.leaked
    return p_value_of_excess(Counts(*(size // counts.design_effect for size in sizes)), risk) <= level


def _test_rows_object(certificate: Certificate, column: int, rows: IntentRows) -> bool:
    if (test := rows.test) is None:
        return False
    risk = Risk(certificate.max_error or 0.0, rows.oos_rate or 0.0)
    accepted = (certificate.decide(test.evidence) == "accept") & (test.evidence.predicted == column)
    counts = test.scores(risk.oos_rate).only(accepted).counts(ANY_ANSWER, risk.max_error)
    return _is_clearly_past(counts, risk, _CLEAR_CONTRADICTION)


def _growth(counts: Counts, risk: Risk) -> float | None:
    """About how many times the rows would pass. Up to one error is added, since a flawless few may be luck."""
    expected = replace(counts, wrong=counts.wrong + min(risk.max_error * counts.accepted / 4, 1))

    def would_pass(growth: float) -> bool:
        more = expected.scaled_to(counts.in_scope * growth, counts.out_of_scope * growth if risk.oos_rate else 0)
        return rough_p_value(more, risk) <= (1 - risk.confidence) / 4

    if expected.error(risk.oos_rate) >= risk.max_error:
        return None
    return next(iter(_GROWTHS[bisect_left(_GROWTHS, True, key=would_pass) :]), None)


def _commonest(columns: Integers, rows: Booleans, names: Sequence[str]) -> tuple[str | None, int]:
    found = Counter(sorted(columns[rows].tolist())).most_common(1)
    return (names[found[0][0]], found[0][1]) if found else (None, 0)
