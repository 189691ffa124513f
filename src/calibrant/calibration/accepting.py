"""The threshold from which to accept, or how many more labels one would take."""

from dataclasses import dataclass, replace

import numpy as np

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.calibration.bound import Counts, Risk, design_effect, p_value, passes, rough_p_value, typical_group
from calibrant.certificate import ANY_ANSWER

_SHARES = np.linspace(0.01, 1, 199)
# Where the search starts, relative to the most promising acceptance, and each start's part of the risk.
_STARTS = ((0.65, 0.3), (0.82, 0.4), (1.0, 0.3))
_LOG_ODDS_OF_ROUNDING = 1e-3
_GROWTHS = (1, 1.5, 2, 3, 4, 6, 10, 20)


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

    @property
    def sizes(self) -> tuple[int, int]:
        return int((~self.apart).sum()), int(self.apart.sum())

    def only(self, rows: Booleans) -> "Scores":
        """As if no other row could be accepted."""
        return replace(self, values=np.where(rows, self.values, 0.0))

    def counts(self, threshold: float, max_error: float) -> Counts:
        return self.expected(threshold, max_error, *self.sizes)

    def expected(self, threshold: float, max_error: float, in_scope: float, out_of_scope: float) -> Counts:
        """The counts that so many rows like these would give."""
        accepted, (inside, outside) = self.values >= threshold, self.sizes
        kept, leaked = accepted & ~self.apart, (accepted & self.apart).sum()
        inner, outer = in_scope / max(inside, 1), out_of_scope / max(outside, 1)
        sizes = in_scope, kept.sum() * inner, self.wrong[kept].sum() * inner, out_of_scope, leaked * outer
        return Counts(*map(round, sizes), design_effect=self._design_effect(kept, max_error))

    def _design_effect(self, accepted: Booleans, max_error: float) -> float:
        if self.groups is None:
            return 1.0
        rows, wrong, apart = (np.bincount(self.groups, each) for each in (accepted, accepted * self.wrong, self.apart))
        return max(design_effect(rows, wrong, max_error), typical_group(apart))


def accept_threshold(proposing: Scores, certifying: Scores, risk: Risk, floor: float = 0.0) -> float | None:
    """The loosest threshold that passes, testing from strict to loose by Wiens's fallback procedure.

    A test that passes hands its share of the risk to the next, and one that fails loses it, so the chance of any
    false pass stays within the whole. The thresholds and the starts come from the proposing rows alone.
    """
    if not len(candidates := _candidates(proposing, floor)):
        return None
    expected = (proposing.expected(each, risk.max_error, *certifying.sizes) for each in candidates[::4])
    best = _SHARES[::4][np.argmin([p_value(each, risk) for each in expected])]
    levels = np.zeros(len(candidates))
    for position, part in _STARTS:
        levels[np.searchsorted(_SHARES, position * best)] += part * (1 - risk.confidence)
    accept_at, carried = None, 0.0
    for threshold, level in zip(candidates, levels, strict=True):
        if carried + level and passes(certifying.counts(threshold, risk.max_error), risk, carried + level):
            accept_at, carried = float(threshold), carried + level
        else:
            carried = 0.0
    return accept_at


def growth_needed(proposing: Scores, certifying: Scores, risk: Risk) -> tuple[float, float] | None:
    """About how many times the in-scope and the out-of-scope rows would certify. None if 20 times as many won't."""
    groups = None
    if proposing.groups is not None and certifying.groups is not None:
        groups = np.r_[proposing.groups, certifying.groups]
    columns = (np.r_[vars(proposing)[name], vars(certifying)[name]] for name in ("values", "wrong", "apart"))
    pooled, (inside, outside) = Scores(*columns, groups), certifying.sizes
    thresholds, outside_growths = _candidates(proposing, 0.0)[::8], _GROWTHS if risk.oos_rate else (1,)
    level = (1 - risk.confidence) / 4

    def would_certify(more_in: float, more_out: float) -> bool:
        counts = (pooled.expected(each, risk.max_error, inside * more_in, outside * more_out) for each in thresholds)
        return max(more_in, more_out) > 1 and any(rough_p_value(each, risk) <= level for each in counts)

    for more_in in (growth for growth in _GROWTHS if would_certify(growth, outside_growths[-1])):
        return more_in, next(growth for growth in outside_growths if would_certify(more_in, growth))
    return None


def _candidates(proposing: Scores, floor: float) -> Floats:
    if not len(values := proposing.values[~proposing.apart & (proposing.values > 0)]):
        return values
    quantiles = np.quantile(values, 1 - _SHARES, method="lower")
    return np.array([max(just_below(float(each)), floor, ANY_ANSWER) for each in quantiles])


def just_below(chance: float) -> float:
    """A threshold that keeps rows of this chance above it, even when another batch or machine rounds otherwise.

    Repeats of a text and equal scores all have one confidence, so a threshold right on it could move them all at once.
    """
    return chance * (1 - _LOG_ODDS_OF_ROUNDING * (1 - chance) - 1e-12)
