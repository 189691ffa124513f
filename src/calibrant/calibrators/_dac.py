"""Distance-aware calibration, and the choice of its φ at the knee of a trade-off."""

import math
from dataclasses import dataclass

import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.calibrators._base import Calibrator, FitRows, Sample
from calibrant.calibrators._maths import expit, log_odds, log_softmax, mix_with_uniform
from calibrant.calibrators._temperature import best_temperature, note_bound

_GRID_START = 0.001
_TIE = 1e-12
# A front that bulges away from the ideal may still cross its chord near an end. Up to this share of the bulge, that is
# a ripple and no bend.
_RIPPLE = 0.1


@dataclass(eq=False, repr=False)
class Dac(Calibrator):
    """Distance-aware calibration (Gasparin and Detommaso): p = w × softmax + (1 - w) / K, w = exp(-φ d).

    φ is tried at 0 and at `grid_steps` logarithmic steps of φ × median(d) from 0.001 to `grid_end`,
    and the knee of the front of (ECE, 1 - PRAUC) is chosen; with no knee, the lowest ECE.

    Values that raise in-scope ECE on the fitting rows by more than `max_ece_increase` are ruled out, since the
    paper aims to improve in-domain calibration too. None gives the unconstrained knee. A given `phi` is used as it is.
    """

    takes_distance = True
    ood_rows = "required"

    grid_end: float = 1.0
    grid_steps: int = 200
    max_ece_increase: float | None = 0.0
    phi: float | None = None

    def check_settings(self) -> None:
        if self.phi is not None and not 0 <= self.phi < math.inf:
            raise ValueError(f"phi must be >= 0, not {self.phi}")
        if not _GRID_START < self.grid_end < math.inf or not 2 <= self.grid_steps <= 10_000:
            raise ValueError(f"grid_end must be above {_GRID_START}, and grid_steps from 2 to 10,000")
        if self.max_ece_increase is not None and not 0 <= self.max_ece_increase <= 1:
            raise ValueError(f"max_ece_increase must be a fraction from 0 to 1, not {self.max_ece_increase}")

    def _fit(self, rows: FitRows) -> None:
        self.phis_ = self._grid(rows.clean.distances) if self.phi is None else np.array([float(self.phi)])
        self.eces_, self.praucs_ = self._curve(rows)
        limit = math.inf if self.max_ece_increase is None else self.eces_[0] + self.max_ece_increase
        allowed = np.flatnonzero(self.eces_ <= limit)
        costs = self.eces_[allowed], 1 - self.praucs_[allowed]
        front, bend = pareto_front(*costs), knee(*costs)
        self.on_front_ = np.isin(np.arange(len(self.phis_)), allowed[front])
        self.has_knee_ = bend is not None
        self.phi_ = float(self.phis_[allowed[front[0] if bend is None else bend]])
        if self.phi is None and self.phi_ == 0:
            self.notes_.append(f"φ is 0, so DAC changes nothing: {self._why_zero(rows.clean, len(allowed))}")

    def _why_zero(self, clean: Sample, allowed: int) -> str:
        if allowed > 1:
            return "no allowed value detects enough more out-of-scope rows to be worth its ECE"
        confidence = np.exp(log_softmax(self._scaled(clean.logits)).max(1)).mean()
        return (
            f"it can only lower confidence, and every φ raised ECE on the fitting rows, where the model is "
            f"{confidence:.1%} confident and {clean.correct.mean():.1%} right; "
            "use ts_dac or dac_plus, or set max_ece_increase: null"
        )

    def _grid(self, distances: Floats) -> Floats:
        # The median is 0 when most rows repeat training texts.
        typical = float(np.median(distances) or distances.mean() or 1.0)
        return np.append(0.0, np.geomspace(_GRID_START, self.grid_end, self.grid_steps) / typical)

    def _curve(self, rows: FitRows) -> tuple[Floats, Floats]:
        """Only the top label matters here, so the other classes are lumped together."""
        from calibrant.metrics._calibration import ece_by_line
        from calibrant.metrics._ranking import prauc_by_line

        both = Sample.of(rows.clean, rows.out_of_scope)
        logits, distances = self._scaled(both.logits), both.distances[:, 0]
        odds, classes = log_odds(logits), logits.shape[1]
        # 1 - confidence, which unlike the confidence does not round away.
        doubt = expit(-odds) - np.expm1(-self.phis_[:, None] * distances) * (expit(odds) - 1 / classes)
        inside = len(rows.clean)
        return ece_by_line(1 - doubt[:, :inside], rows.clean.correct), prauc_by_line(-doubt, inside)

    def _scaled(self, logits: Floats) -> Floats:
        return logits

    def _log_proba(self, logits: Floats, distances: Floats) -> Floats:
        return mix_with_uniform(log_softmax(self._scaled(logits)), -self.phi_ * distances)


@dataclass(eq=False, repr=False)
class TemperatureThenDac(Dac):
    """Temperature scaling, then DAC on its probabilities.

    The knee is unconstrained by default: after temperature scaling, almost any φ raises ECE.
    """

    max_ece_increase: float | None = None

    def _fit(self, rows: FitRows) -> None:
        self.temperature_ = best_temperature(rows.clean)
        note_bound(self.temperature_, rows.clean.logits, self.notes_)
        super()._fit(rows)

    def _scaled(self, logits: Floats) -> Floats:
        return logits / self.temperature_


def pareto_front(x: Floats, y: Floats) -> Integers:
    """Indices of the points that nothing dominates, by rising x. Of repeated points, the first."""
    order = np.lexsort((y, x))
    best_before = np.r_[np.inf, np.minimum.accumulate(y[order])[:-1]]
    return np.asarray(order[y[order] < best_before])


def knee(x: Floats, y: Floats) -> int | None:
    """The maximum of Kneedle's difference curve on the front, the lower x on a tie. None if it has no bend.

    kneed's own answer is the first bend, not the largest, and is None on ties.
    """
    front = pareto_front(x, y)
    if len(front) < 3:
        return None
    from kneed import KneeLocator

    gaps = KneeLocator(x[front], y[front], curve="convex", direction="decreasing").y_difference
    if gaps.max() <= max(_RIPPLE * -gaps.min(), _TIE):
        return None
    return int(front[np.argmax(gaps >= gaps.max() - _TIE)])
