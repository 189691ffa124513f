import math

import numpy as np

from calibrant.arrays import Floats
from calibrant.calibrators._base import Calibrator, FitRows, Sample
from calibrant.calibrators._maths import log_softmax

_LOWEST, _HIGHEST = 0.01, 100.0
# The gap from the median logit to the top one, in a model trained through a softmax: its range, and a usual one.
_ORDINARY_GAPS, _USUAL_GAP = (0.25, 100.0), 5.0
# Its square still fits float32.
_WIDEST_GAP = 1e15
_MOST_STEPS = 200


def unit_of(logits: Floats) -> float:
    """1 for ordinary logits. For scores of another scale, such as cosines, the power of ten that they come in."""
    rows = logits[:: len(logits) // 64 + 1]
    gap = float(np.median(rows.max(1) - np.median(rows, axis=1)))
    is_ordinary = not gap or _ORDINARY_GAPS[0] <= gap <= _ORDINARY_GAPS[1]
    return 1.0 if is_ordinary else 10.0 ** min(max(round(math.log10(gap / _USUAL_GAP)), -12), 12)


def temperature_bounds(logits: Floats) -> tuple[float, float]:
    """0.01 and 100, widened to suit the scale of the scores."""
    unit = unit_of(logits)
    return _LOWEST * min(unit, 1), _HIGHEST * max(unit, 1)


def bound_note(temperature: float, logits: Floats) -> tuple[str, str] | None:
    """Which bound the temperature met, "lower" or "upper", and what to tell the user. None if it met neither."""
    remedies = {"lower": "calibrate on more rows, with some mistakes", "upper": "check the labels"}
    for (side, remedy), bound in zip(remedies.items(), temperature_bounds(logits), strict=True):
        if math.isclose(temperature, bound, rel_tol=1e-9):
            return side, f"the temperature stopped at its {side} bound, {bound:g}; {remedy}"
    return None


def best_temperature(sample: Sample) -> float:
    """At the least log loss, the expected gap to the top logit equals the true class's.

    The expected gap rises with T, so there is one such T, or the best is a bound. Its logarithm is
    nearly straight in log T, so Newton's method needs a few steps; halving keeps it in bounds.
    SciPy's brentq finds the same root of the same function in 2.2 times the time, on 3,000 rows of 150 classes.
    """
    lowest, highest = temperature_bounds(sample.logits)
    gaps = np.minimum(sample.logits.max(1, keepdims=True) - sample.logits, _WIDEST_GAP, dtype=np.float32)
    truth = gaps[np.arange(len(sample)), sample.labels].mean(dtype=float)
    if not truth:
        return lowest if gaps.any() else 1.0
    low, high, temperature = 0.0, math.inf, 1.0
    for _ in range(_MOST_STEPS):
        mean, variance = _gap_moments(gaps, temperature)
        low, high = (temperature, high) if mean < truth else (low, temperature)
        step = math.log(truth / mean) * mean * temperature / variance if mean and variance > 0 else math.nan
        following = temperature * math.exp(np.clip(step, -10, 10))
        if not low <= following <= high:
            following = math.sqrt(max(low, lowest / 2) * min(high, highest * 2))
        following = min(max(following, lowest), highest)
        if math.isclose(following, temperature, rel_tol=1e-6):
            return following
        temperature = following
    raise RuntimeError("the temperature did not converge")


def _gap_moments(gaps: Floats, temperature: float) -> tuple[float, float]:
    """The gap's mean and variance under the softmax, averaged over the rows."""
    odds, ones = gaps * np.float32(-1 / temperature), np.ones(gaps.shape[1], np.float32)
    total = np.exp(odds, out=odds) @ ones
    means = (np.multiply(odds, gaps, out=odds) @ ones / total).astype(float)
    return float(means.mean()), float((np.einsum("ij,ij->i", odds, gaps) / total - means**2).mean())


class TemperatureScaling(Calibrator):
    """p = softmax(logits / T), with the T of least log loss (Guo et al. 2017).

    `at_bound_` is "lower" or "upper" when no T within `temperature_bounds` is best, else None.
    """

    def _fit(self, rows: FitRows) -> None:
        self.temperature_ = self._choose(rows)
        met = bound_note(self.temperature_, rows.clean.logits)
        self.at_bound_ = met[0] if met else None
        self.notes_ += (met or ())[1:]

    def _choose(self, rows: FitRows) -> float:
        return best_temperature(rows.clean)

    def _log_proba(self, logits: Floats, distances: Floats) -> Floats:
        return log_softmax(logits / self.temperature_)
