"""The threshold from which to accept, or how many more labels one would take."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import scipy

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.calibration.bound import Counts, Risk, design_effect, passes, rough_p_value, typical_group
from calibrant.calibrators._solvers import rising_logistic, with_intercept
from calibrant.certificate import ANY_ANSWER

_SHARES = np.linspace(0.01, 1, 199)
# Where the search starts, relative to the most promising acceptance, and each start's part of the risk. Stricter
# starts guard against a forecast that is too hopeful, but only one with risk to spare can afford them.
_ONE_START, _SEVERAL_STARTS, _TO_SPARE = ((1.0, 1.0),), ((0.35, 0.1), (0.65, 0.2), (1.0, 0.7)), 0.1
# Rows from above a floor have only the confidences for a forecast, which may be too modest as well. And one frequent
# mistake can end a search. So it starts again past the most promising acceptance, and at the floor.
_STARTS_ABOVE_FLOOR = ((0.35, 0.1), (0.65, 0.15), (1.0, 0.35), (1.4, 0.2), (np.inf, 0.2))
_LOG_ODDS_OF_ROUNDING = 1e-3
_GROWTHS = (1, 1.5, 2, 3, 4, 6, 10, 20, 30, 50, 100, 200, 500, 1000)
# Fewer rows that are all right say nothing of how often such rows are wrong.
_FEWEST_TO_EXTRAPOLATE = 20
# In rows: how much the confidences count beside the labels, in a forecast.
_TRUST_IN_CONFIDENCE = 4


@dataclass(frozen=True)
class Scores:
    """What a threshold is compared with, for labelled rows. A row that is never accepted has 0."""

    values: Floats
    # 1 or 0, or the chance of it for a row without a label.
    wrong: Floats
    # The out-of-scope rows, where they are weighted to a stated share. Otherwise they are simply wrong.
    apart: Booleans
    # Numbered from 0. None for rows that were drawn one by one.
    groups: Integers | None = None

    @cached_property
    def sizes(self) -> tuple[int, int]:
        return int((~self.apart).sum()), int(self.apart.sum())

    def only(self, rows: Booleans) -> "Scores":
        """As if no other row could be accepted."""
        return replace(self, values=np.where(rows, self.values, 0.0))

    def smoothed(self) -> "Scores":
        """For forecasts: each outcome, averaged with a curve through all of them, so that luck counts for half."""
        if not (rows := ~self.apart & (self.values > 0)).any():
            return self
        chances, trust = (
            self.values[rows].clip(1e-4, 1 - 1e-4),
            _TRUST_IN_CONFIDENCE / (rows.sum() + _TRUST_IN_CONFIDENCE),
        )
        odds, targets = scipy.special.logit(chances)[:, None], (1 - trust) * (1 - self.wrong[rows]) + trust * chances
        curve, wrong = rising_logistic(odds, targets, np.ones(len(odds)), 0.0), self.wrong.copy()
        wrong[rows] = (wrong[rows] + scipy.special.expit(-with_intercept(odds) @ curve)) / 2
        return replace(self, wrong=wrong)

    def counts(self, threshold: float, max_error: float) -> Counts:
        accepted, (inside, outside) = self.values >= threshold, self.sizes
        kept = accepted & ~self.apart if outside else accepted
        count, wrong = np.count_nonzero(kept), float(self.wrong @ kept)
        leaked = np.count_nonzero(accepted) - count
        return Counts(inside, int(count), wrong, outside, int(leaked), self._design_effect(kept, max_error))

    def expected(self, threshold: float, max_error: float, in_scope: float, out_of_scope: float) -> Counts:
        """The counts that so many other rows like these would give."""
        return self.counts(threshold, max_error).scaled_to(in_scope, out_of_scope)

    def _design_effect(self, accepted: Booleans, max_error: float) -> float:
        if self.groups is None:
            return 1.0
        groups = self.groups[accepted]
        effect = design_effect(np.bincount(groups), np.bincount(groups, self.wrong[accepted]), max_error)
        return max(effect, typical_group(np.bincount(self.groups, self.apart))) if self.sizes[1] else effect


@dataclass(frozen=True)
class Forecast:
    """What the proposing rows expect of the certifying ones, at thresholds from strict to loose."""

    # Of all the in-scope rows.
    shares: Floats
    p_values: Floats

    @classmethod
    def of(cls, proposing: Scores, sizes: tuple[int, int], risk: Risk, floor: float = 0.0, step: int = 1) -> Self:
        """For every `step`-th of the thresholds that would be tested."""
        counts = [proposing.expected(each, risk.max_error, *sizes) for each in _candidates(proposing, floor)[::step]]
        shares = [each.accepted / max(each.in_scope, 1) for each in counts]
        return cls(np.array(shares), np.array([rough_p_value(each, risk) for each in counts]))

    def accepted(self, level: float) -> float:
        """The share that a test at this level should accept, allowing for the luck of both sets of rows."""
        power = scipy.special.ndtr((scipy.special.ndtri(level) - scipy.special.ndtri(self.p_values)) / np.sqrt(2))
        return float((self.shares * power).max(initial=0))


def could_pass(proposing: Scores, sizes: tuple[int, int], risk: Risk) -> bool:
    """Whether certifying rows of these `sizes` should have enough answers to pass, if none were wrong."""
    flawless = replace(proposing.only(~proposing.apart), wrong=np.zeros(len(proposing.wrong)))
    return passes(flawless.expected(ANY_ANSWER, risk.max_error, *sizes), risk, 1 - risk.confidence)


def accept_threshold(proposing: Scores, certifying: Scores, risk: Risk, floor: float = 0.0) -> float | None:
    """The loosest threshold that passes, testing from strict to loose by Wiens's fallback procedure.

    A test that passes hands its share of the risk to the next, and one that fails loses it, so the chance of any
    false pass stays within the whole. The thresholds and the starts come from the proposing rows alone.
    """
    if not len(candidates := _candidates(proposing, floor)):
        return None
    # The test on two samples is slow, so its forecast is coarser.
    step, whole = 4 if risk.oos_rate else 2, 1 - risk.confidence
    promise = Forecast.of(proposing, certifying.sizes, risk, floor, step).p_values
    best, levels = _SHARES[::step][promise.argmin()], np.zeros(len(candidates))
    starts = _SEVERAL_STARTS if promise.min() < _TO_SPARE * whole else _ONE_START
    for position, part in _STARTS_ABOVE_FLOOR if floor else starts:
        levels[np.searchsorted(_SHARES, min(position * best, 1))] += part * whole
    accept_at, carried = None, 0.0
    for threshold, level in zip(candidates, levels, strict=True):
        if carried + level and passes(certifying.counts(threshold, risk.max_error), risk, carried + level):
            accept_at, carried = float(threshold), carried + level
        else:
            carried = 0.0
    return accept_at


def growth_needed(proposing: Scores, certifying: Scores, risk: Risk, most: int) -> tuple[float, float] | None:
    """About how many times the in-scope and the out-of-scope rows would certify. None if `most` times won't."""
    groups = None
    if proposing.groups is not None and certifying.groups is not None:
        groups = np.r_[proposing.groups, certifying.groups + proposing.groups.max(initial=0) + 1]
    values, wrong, apart = (
        np.r_[vars(proposing)[name], vars(certifying)[name]] for name in ("values", "wrong", "apart")
    )
    pooled, (inside, outside) = Scores(values, wrong, apart, groups), certifying.sizes
    growths = [growth for growth in _GROWTHS if growth <= most]
    outside_growths = growths if risk.oos_rate else [1]
    thresholds = [*_candidates(pooled, 0.0)[::8], ANY_ANSWER]
    thresholds = [at for at in thresholds if at == ANY_ANSWER or (pooled.values >= at).sum() >= _FEWEST_TO_EXTRAPOLATE]
    seen, level = [pooled.counts(at, risk.max_error) for at in thresholds], (1 - risk.confidence) / 4

    def would_certify(more_in: float, more_out: float) -> bool:
        counts = (each.scaled_to(inside * more_in, outside * more_out) for each in seen)
        return max(more_in, more_out) > 1 and any(rough_p_value(each, risk) <= level for each in counts)

    for more_in in (growth for growth in growths if would_certify(growth, outside_growths[-1])):
        return more_in, next(growth for growth in outside_growths if would_certify(more_in, growth))
    return None


def _candidates(proposing: Scores, floor: float) -> Floats:
    if not len(values := proposing.values[~proposing.apart & (proposing.values > 0)]):
        return values
    quantiles = np.quantile(values, 1 - _SHARES, method="lower")
    return np.array([max(just_below(each), floor, ANY_ANSWER) for each in quantiles.tolist()])


def just_below(chance: float) -> float:
    """A threshold that keeps rows of this chance above it, even when another batch or machine rounds otherwise.

    Repeats of a text and equal scores all have one confidence, so a threshold right on it could move them all at once.
    """
    return chance * (1 - _LOG_ODDS_OF_ROUNDING * (1 - chance) - 1e-12)
