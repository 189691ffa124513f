"""An exact test that the error among accepted messages is below a limit.

With r the out-of-scope share, A the share of in-scope rows accepted, e the error among those, and q the
share of out-of-scope rows accepted, the error is at most α when (1 - r) A (e - α) + r (1 - α) q ≤ 0.
A is replaced by a lower bound. The counts behind e and q are then independent binomials, and the
p-value is the largest chance, anywhere on that boundary, of counts as good as those seen.

Rows that were drawn in groups are not independent. Their counts are divided by a design effect first, and the test is
then an approximation: no exact one exists while a group that the sample lacks may be of any size.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy

from calibrant.arrays import Floats, Integers

# The part of the allowed failure rate that is spent on bounding A.
_SPENT_ON_ACCEPTANCE = 0.04
_SPENT_ON_EXCESS = 0.0005
_BOUNDARY = np.linspace(0, 1, 129)


@dataclass(frozen=True)
class Risk:
    """The error to stay within, at this share of out-of-scope traffic and with this confidence."""

    max_error: float
    oos_rate: float = 0.0
    confidence: float = 0.95


@dataclass(frozen=True)
class Counts:
    """At one threshold. Those that are only expected may be fractions."""

    in_scope: float
    accepted: float
    wrong: float
    out_of_scope: float
    leaked: float
    # So many rows are worth one independent row.
    design_effect: float = 1.0

    def scaled_to(self, in_scope: float, out_of_scope: float) -> "Counts":
        """What so many other rows like these should give."""
        inner, outer = in_scope / max(self.in_scope, 1), out_of_scope / max(self.out_of_scope, 1)
        sizes = in_scope, self.accepted * inner, self.wrong * inner, out_of_scope, (self.leaked + 0.25) * outer
        # The test on two samples takes whole rows.
        inside, accepted, wrong, outside, leaked = map(round, sizes) if out_of_scope else sizes
        return Counts(inside, accepted, wrong, outside, leaked, self.design_effect)

    def as_independent(self) -> tuple[int, int, int, int, int]:
        """In whole independent rows, rounded against a pass."""
        rows = (math.floor(each / self.design_effect) for each in (self.in_scope, self.accepted, self.out_of_scope))
        wrong, leaked = (math.ceil(each / self.design_effect) for each in (self.wrong, self.leaked))
        in_scope, accepted, outside = rows
        return in_scope, accepted, min(wrong, accepted), outside, min(leaked, outside)

    def error(self, oos_rate: float) -> float:
        """Among the accepted, when the rows are weighted to traffic with that share out of scope."""
        inside, leaked = (1 - oos_rate) / max(self.in_scope, 1), oos_rate * self.leaked / max(self.out_of_scope, 1)
        accepted = inside * self.accepted + leaked
        return (inside * self.wrong + leaked) / accepted if accepted else 0.0


def typical_group(sizes: Floats | Integers) -> float:
    """The design effect if each group acts as one: the root mean square, over rows, of the size of a row's group.

    The plain mean would match the variance. But a few large groups also skew the count, and a sample often lacks them.
    """
    return float(np.sqrt(sizes**2 @ sizes / sizes.sum())) if sizes.any() else 1.0


def design_effect(rows: Floats | Integers, wrong: Floats | Integers, max_error: float) -> float:
    """How much more the count of errors varies than among independent rows, if the error is right at the limit.

    `rows` and `wrong` have a count for each group. The errors that were seen cluster as they were seen to. Those that
    the sample would have had to miss are taken to come in whole groups, so few errors never pass for independence.
    """
    total, errors = rows.sum(), wrong.sum()
    if not 0 < errors < total:
        return typical_group(rows)
    rate = errors / total
    seen = max(float(((wrong - rate * rows) ** 2).sum() / (errors * (1 - rate))), 1.0)
    missed = max(1 - rate / max_error, 0.0)
    return float(seen + missed * max(typical_group(rows) - seen, 0.0))


def passes(counts: Counts, risk: Risk, level: float) -> bool:
    """Whether the p-value is at most `level`. The rough one settles most passes."""
    return rough_p_value(counts, risk) <= level or p_value(counts, risk) <= level


def rough_p_value(counts: Counts, risk: Risk) -> float:
    """Quicker, from fewer pieces of the boundary. It can only be too large."""
    return _largest_chance(counts, risk, _BOUNDARY[::8])


def p_value(counts: Counts, risk: Risk) -> float:
    return _largest_chance(counts, risk, _BOUNDARY)


def p_value_of_excess(counts: Counts, risk: Risk) -> float:
    """The opposite test: the largest chance of counts as bad as these, if the error is within the limit."""
    alpha, rate, accepted, outside = risk.max_error, risk.oos_rate, counts.accepted, counts.out_of_scope
    if counts.error(rate) <= alpha:
        return 1.0
    if not rate or not outside or not counts.in_scope:
        return float(scipy.stats.binom.sf(counts.wrong - 1, accepted, alpha))
    # Here A is replaced by an upper bound.
    others = counts.in_scope - accepted
    most = scipy.special.betaincinv(accepted + 1, others, 1 - _SPENT_ON_EXCESS) if others > 0 else 1.0
    inside_weight, outside_weight = (1 - rate) * most, rate * (1 - alpha)
    wrong_per_leak = (outside_weight / outside) / (inside_weight / max(accepted, 1))
    leaks, errors = np.arange(outside + 1)[:, None], alpha * _BOUNDARY
    fewest_wrong = np.ceil(counts.wrong + (counts.leaked - leaks) * wrong_per_leak - 1e-9)
    # The corners above each piece of the boundary.
    leak_rates = np.minimum(inside_weight * (alpha - errors[:-1]) / outside_weight, 1)
    binom = scipy.stats.binom
    chances = binom.pmf(leaks, outside, leak_rates) * binom.sf(fewest_wrong - 1, accepted, errors[1:])
    return min(float(chances.sum(0).max()) + _SPENT_ON_EXCESS, 1.0)


def _largest_chance(counts: Counts, risk: Risk, pieces: np.ndarray) -> float:
    """`pieces` divides the boundary, from 0 to 1."""
    if not risk.oos_rate:
        wrong, right = (each / counts.design_effect for each in (counts.wrong, counts.accepted - counts.wrong))
        # The binomial's distribution function, in the form that takes fractions of rows.
        return float(scipy.special.betainc(right, wrong + 1, 1 - risk.max_error)) if right > 0 else 1.0
    alpha, rate = risk.max_error, risk.oos_rate
    inside, accepted, seen_wrong, outside, seen_leaked = counts.as_independent()
    if not accepted or not outside:
        return 1.0
    spent = _SPENT_ON_ACCEPTANCE * (1 - risk.confidence)
    inside_weight = (1 - rate) * scipy.special.betaincinv(accepted, inside - accepted + 1, spent)
    outside_weight = rate * (1 - alpha)
    per_wrong, per_leak = inside_weight / accepted, outside_weight / outside
    if per_wrong * seen_wrong + per_leak * seen_leaked >= inside_weight * alpha:
        return 1.0

    # Any ordering that rises with both counts is valid. This one, a rough upper bound, wastes little.
    def badness(wrong: np.ndarray, leaked: np.ndarray) -> np.ndarray:
        spread = np.sqrt(per_wrong**2 * (wrong + 1) + per_leak**2 * (leaked + 1))
        return np.asarray(per_wrong * wrong + per_leak * leaked + 1.645 * spread)

    seen = float(badness(np.array(seen_wrong), np.array(seen_leaked))) * (1 + 1e-12)
    leaks = np.arange(min(int(seen / per_leak), outside) + 1)
    # For each number of leaks, by bisection.
    most_wrong = np.full(len(leaks), -1)
    for bit in reversed(range((accepted + 1).bit_length())):
        more = most_wrong + 2**bit
        most_wrong = np.where((more <= accepted) & (badness(more, leaks) <= seen), more, most_wrong)
    leaks, most_wrong = leaks[most_wrong >= 0, None], most_wrong[most_wrong >= 0, None]
    # Below this error, the bound holds even if every out-of-scope row is accepted.
    least = max(alpha - outside_weight / inside_weight, 0)
    boundary = least + (alpha - least) * pieces
    # The corners under each piece of the boundary, so that the grid cannot miss the largest chance.
    errors = boundary[:-1]
    leak_rates = np.clip(inside_weight * (alpha - boundary[1:]) / outside_weight, 0, 1)
    chances = scipy.stats.binom.pmf(leaks, outside, leak_rates) * scipy.special.bdtr(most_wrong, accepted, errors)
    return min(float(chances.sum(0).max()) + spent, 1.0)
