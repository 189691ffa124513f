import math

import numpy as np
from scipy.optimize import brentq

from calibrant.arrays import Floats
from calibrant.calibrators._base import Calibrator, FitRows, Sample
from calibrant.calibrators._maths import log_softmax

LOWEST, HIGHEST = 0.01, 100.0


def best_temperature(sample: Sample) -> float:
    """The log loss is convex in 1 / T, so its slope has one root, or the best T is a bound."""
    shifted = sample.logits - sample.logits.max(1, keepdims=True)
    truth = shifted[np.arange(len(sample)), sample.labels].mean()

    def slope(log_temperature: float) -> float:
        odds = np.exp(shifted * math.exp(-log_temperature))
        return float((np.einsum("ij,ij->i", odds, shifted) / odds.sum(1)).mean() - truth)

    if not shifted.any():
        return 1.0
    if slope(math.log(LOWEST)) <= 0:
        return LOWEST
    if slope(math.log(HIGHEST)) >= 0:
        return HIGHEST
    return math.exp(brentq(slope, math.log(LOWEST), math.log(HIGHEST), xtol=1e-12))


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
