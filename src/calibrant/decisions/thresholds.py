"""Accept, clarify and reject thresholds, certified on rows that did not fit the calibrator."""

import math
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from calibrant.arrays import Floats
from calibrant.calibrators import TopLabelCalibrator
from calibrant.decisions.bound import Counts, Risk, p_value
from calibrant.evaluation.outputs import Outputs

# The shares of validation rows that fit the calibrator. The rest certify, which needs more rows.
FIT_SHARE, OOS_FIT_SHARE = 1 / 3, 1 / 4
_SHARES = np.linspace(0.01, 1, 199)
# Where the search starts, relative to the most promising acceptance, and each start's part of the risk.
_STARTS = ((0.65, 0.3), (0.82, 0.4), (1.0, 0.3))
_GROWTHS = (1, 1.5, 2, 3, 4, 6, 10, 20)


@dataclass(frozen=True)
class Thresholds:
    # None when nothing could be certified; `advice` then says what would help.
    accept_at: float | None
    reject_below: float
    advice: str | None = None

    def decide(self, confidence: Floats) -> NDArray[np.str_]:
        accepted = confidence >= (math.inf if self.accept_at is None else self.accept_at)
        return np.where(accepted, "accept", np.where(confidence < self.reject_below, "reject", "clarify"))


@dataclass(frozen=True)
class Judged:
    """Confidences of in-scope rows, of the wrong ones among them, and of out-of-scope rows."""

    inside: Floats
    wrong: Floats
    outside: Floats

    @classmethod
    def of(cls, method: TopLabelCalibrator, rows: Outputs) -> "Judged":
        confidence, inside = method.confidence(rows.logits, rows.distances), rows.labels >= 0
        wrong = inside & (method.predict(rows.logits) != rows.labels)
        return cls(confidence[inside], confidence[wrong], confidence[~inside])

    def counts(self, threshold: float) -> Counts:
        accepted, wrong, leaked = (int((part >= threshold).sum()) for part in (self.inside, self.wrong, self.outside))
        return Counts(len(self.inside), accepted, wrong, len(self.outside), leaked)

    def expected(self, threshold: float, in_scope: float, out_of_scope: float) -> Counts:
        """The counts that so many other rows would give."""
        seen = self.counts(threshold)
        inner, outer = in_scope / seen.in_scope, out_of_scope / max(seen.out_of_scope, 1)
        sizes = in_scope, seen.accepted * inner, seen.wrong * inner, out_of_scope, (seen.leaked + 0.25) * outer
        return Counts(*map(round, sizes))


def certify(fitted: Judged, held_out: Judged, risk: Risk) -> Thresholds:
    """Tests thresholds from strict to loose by Wiens's fallback procedure.

    A test that passes hands its share of the risk to the next, and one that fails loses it, so the
    chance of any false pass stays within the whole. The thresholds and the starts come from the fitted rows alone.
    """
    candidates = np.quantile(fitted.inside, 1 - _SHARES, method="lower")
    sizes = len(held_out.inside), len(held_out.outside)
    promise = [p_value(fitted.expected(threshold, *sizes), risk) for threshold in candidates[::4]]
    best = _SHARES[::4][np.argmin(promise)]
    levels = np.zeros(len(candidates))
    for position, part in _STARTS:
        levels[np.searchsorted(_SHARES, position * best)] += part * (1 - risk.confidence)
    accept_at, carried = None, 0.0
    for threshold, level in zip(candidates, levels, strict=True):
        if carried + level and p_value(held_out.counts(threshold), risk) <= carried + level:
            accept_at, carried = float(threshold), carried + level
        else:
            carried = 0.0
    reject_below = _reject_below(held_out.inside, risk)
    if accept_at is None:
        return Thresholds(None, reject_below, _advice(fitted, held_out, candidates[::8], risk))
    return Thresholds(accept_at, min(reject_below, accept_at))


def report(thresholds: Thresholds, risk: Risk, test: Judged | None) -> dict[str, Any]:
    """The thresholds, and their effect on test rows weighted to the traffic."""
    row = {"certified": thresholds.accept_at is not None, **asdict(thresholds), **asdict(risk)}
    names = "test_error", "test_accepted", "test_clarified", "test_rejected", "test_rejected_in_scope", "held_on_test"
    if test is None or not len(test.inside) or (risk.oos_rate and not len(test.outside)):
        return row | dict.fromkeys(names)

    def share(decision: str, inside: Floats) -> float:
        outside = (thresholds.decide(test.outside) == decision).mean() if risk.oos_rate else 0.0
        return float(
            (1 - risk.oos_rate) * (thresholds.decide(inside) == decision).sum() / len(test.inside)
            + risk.oos_rate * outside
        )

    shares = [share(decision, test.inside) for decision in ("accept", "clarify", "reject")]
    error = share("accept", test.wrong) / shares[0] if shares[0] else None
    turned_away = float((test.inside < thresholds.reject_below).mean())
    values = error, *shares, turned_away, None if error is None else error <= risk.max_error
    return row | dict(zip(names, values, strict=True))


def _reject_below(inside: Floats, risk: Risk) -> float:
    """The highest order statistic that, with the stated confidence, has at most `max_reject` below it."""
    safe = stats.binom.cdf(np.arange(len(inside)), len(inside), risk.max_reject) <= 1 - risk.confidence
    return float(np.sort(inside)[safe][-1]) if safe.any() else 0.0


def _advice(fitted: Judged, held_out: Judged, candidates: Floats, risk: Risk) -> str:
    pooled = Judged(*(np.r_[a, b] for a, b in zip(vars(fitted).values(), vars(held_out).values(), strict=True)))
    inside, outside = len(held_out.inside), len(held_out.outside)
    if risk.oos_rate and not outside:
        return "there are no out-of-scope rows to certify on; label about 200 to 500"
    for more_in, more_out in product(_GROWTHS, _GROWTHS if risk.oos_rate else (1,)):
        counts = (pooled.expected(threshold, inside * more_in, outside * more_out) for threshold in candidates)
        if max(more_in, more_out) > 1 and any(p_value(each, risk) <= (1 - risk.confidence) / 4 for each in counts):
            wanted = {
                "out-of-scope": len(pooled.outside) * (more_out - 1),
                "in-scope": len(pooled.inside) * (more_in - 1),
            }
            listed = [f"{math.ceil(count / 10) * 10} more {kind}" for kind, count in wanted.items() if count]
            return f"too few rows to certify; label about {' and '.join(listed)} validation rows"
    return "no threshold comes near that error, even with 20 times the rows; allow more errors or improve the model"
