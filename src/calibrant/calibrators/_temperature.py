import math

import numpy as np

from calibrant.arrays import Floats
from calibrant.calibrators._base import Calibrator, FitRows, Sample
from calibrant.calibrators._maths import log_softmax

LOWEST, HIGHEST = 0.01, 100.0
# Its square still fits float32.
_WIDEST_GAP = 1e15
_MOST_STEPS = 200


def best_temperature(sample: Sample) -> float:
    """At the least log loss, the expected gap to the top logit equals the true class's.

    The expected gap rises with T, so there is one such T, or the best is a bound. Its logarithm is
    nearly straight in log T, so Newton's method needs a few steps; halving keeps it in bounds.
    """
    gaps = np.minimum(sample.logits.max(1, keepdims=True) - sample.logits, _WIDEST_GAP, dtype=np.float32)
    truth = gaps[np.arange(len(sample)), sample.labels].mean(dtype=float)
    if not truth:
        return LOWEST if gaps.any() else 1.0
    low, high, temperature = 0.0, math.inf, 1.0
    for _ in range(_MOST_STEPS):
        mean, variance = _gap_moments(gaps, temperature)
        low, high = (temperature, high) if mean < truth else (low, temperature)
        step = math.log(truth / mean) * mean * temperature / variance if mean and variance > 0 else math.nan
        following = temperature * math.exp(np.clip(step, -10, 10))
        if not low <= following <= high:
            following = math.sqrt(max(low, LOWEST / 2) * min(high, HIGHEST * 2))
        following = min(max(following, LOWEST), HIGHEST)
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

    `at_bound_` is "lower" or "upper" when no T between 0.01 and 100 is best, else None.
    """

    def _fit(self, rows: FitRows) -> None:
        self.temperature_ = self._choose(rows)
        self.at_bound_ = {LOWEST: "lower", HIGHEST: "upper"}.get(self.temperature_)
        if self.at_bound_:
            self.notes_.append(
                f"the temperature stopped at its {self.at_bound_} bound, {self.temperature_:g}; "
                + ("calibrate on more rows, with some mistakes" if self.at_bound_ == "lower" else "check the labels")
            )

    def _choose(self, rows: FitRows) -> float:
        return best_temperature(rows.clean)

    def _log_proba(self, logits: Floats, distances: Floats) -> Floats:
        return log_softmax(logits / self.temperature_)
