"""The threshold from which to accept, or how many more labels one would take."""

import math
from dataclasses import dataclass

import numpy as np

from calibrant.arrays import Floats
from calibrant.calibration.bound import Counts, Risk, p_value, passes, rough_p_value

_SHARES = np.linspace(0.01, 1, 199)
# Where the search starts, relative to the most promising acceptance, and each start's part of the risk.
_STARTS = ((0.65, 0.3), (0.82, 0.4), (1.0, 0.3))
_LOG_ODDS_OF_ROUNDING = 1e-3
_GROWTHS = (1, 1.5, 2, 3, 4, 6, 10, 20)


@dataclass(frozen=True)
class Confidences:
    """Of in-scope rows, of the wrong ones among them, and of out-of-scope rows."""

    inside: Floats
    wrong: Floats
    outside: Floats

    def as_one_sample(self) -> "Confidences":
        """For rows drawn as the traffic is: the out-of-scope ones need no weight, and are simply wrong."""
        return Confidences(np.r_[self.inside, self.outside], np.r_[self.wrong, self.outside], np.empty(0))

    def counts(self, threshold: float) -> Counts:
        accepted, wrong, leaked = (int((part >= threshold).sum()) for part in (self.inside, self.wrong, self.outside))
        return Counts(len(self.inside), accepted, wrong, len(self.outside), leaked)

    def expected(self, threshold: float, in_scope: float, out_of_scope: float) -> Counts:
        """The counts that so many other rows would give."""
        seen = self.counts(threshold)
        inner, outer = in_scope / seen.in_scope, out_of_scope / max(seen.out_of_scope, 1)
        sizes = in_scope, seen.accepted * inner, seen.wrong * inner, out_of_scope, (seen.leaked + 0.25) * outer
        return Counts(*map(round, sizes))


def accept_threshold(fitting: Confidences, certifying: Confidences, risk: Risk) -> float | None:
    """The loosest threshold that passes, testing from strict to loose by Wiens's fallback procedure.

    A test that passes hands its share of the risk to the next, and one that fails loses it, so the chance of any
    false pass stays within the whole. The thresholds and the starts come from the fitting rows alone.
    """
    candidates = _candidates(fitting)
    sizes = len(certifying.inside), len(certifying.outside)
    promise = [p_value(fitting.expected(threshold, *sizes), risk) for threshold in candidates[::4]]
    best = _SHARES[::4][np.argmin(promise)]
    levels = np.zeros(len(candidates))
    for position, part in _STARTS:
        levels[np.searchsorted(_SHARES, position * best)] += part * (1 - risk.confidence)
    accept_at, carried = None, 0.0
    for threshold, level in zip(candidates, levels, strict=True):
        if carried + level and passes(certifying.counts(threshold), risk, carried + level):
            accept_at, carried = float(threshold), carried + level
        else:
            carried = 0.0
    return accept_at


def rows_lacking(fitting: Confidences, certifying: Confidences, risk: Risk) -> tuple[float, float] | None:
    """About how many more in-scope and out-of-scope validation rows would certify. None if 20 times as many won't."""
    pooled = Confidences(*map(np.concatenate, zip(vars(fitting).values(), vars(certifying).values(), strict=True)))
    inside, outside = len(certifying.inside), len(certifying.outside)
    thresholds, outside_growths = _candidates(fitting)[::8], _GROWTHS if risk.oos_rate else (1,)
    level = (1 - risk.confidence) / 4

    def would_certify(more_in: float, more_out: float) -> bool:
        counts = (pooled.expected(each, inside * more_in, outside * more_out) for each in thresholds)
        return max(more_in, more_out) > 1 and any(rough_p_value(each, risk) <= level for each in counts)

    for more_in in (growth for growth in _GROWTHS if would_certify(growth, outside_growths[-1])):
        more_out = next(growth for growth in outside_growths if would_certify(more_in, growth))
        return len(pooled.inside) * (more_in - 1), len(pooled.outside) * (more_out - 1)
    return None


def _candidates(fitting: Confidences) -> Floats:
    # Above 0, which is a refusal's confidence.
    quantiles = np.quantile(fitting.inside, 1 - _SHARES, method="lower")
    return np.array([max(just_below(float(each)), math.ulp(0)) for each in quantiles])


def just_below(chance: float) -> float:
    """A threshold that keeps rows of this chance above it, even when another batch or machine rounds otherwise.

    Repeats of a text and equal scores all have one confidence, so a threshold right on it could move them all at once.
    """
    return chance * (1 - _LOG_ODDS_OF_ROUNDING * (1 - chance) - 1e-12)
