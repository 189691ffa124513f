import numpy as np

from calibrant.arrays import Floats
from calibrant.calibrators._base import Calibrator, FitRows
from calibrant.calibrators._maths import log_softmax
from calibrant.calibrators._solvers import minimise, with_intercept
from calibrant.calibrators._temperature import best_temperature, bound_note


class DensityAwareTemperature(Calibrator):
    """p = softmax(logits / (a + b × d)), a > 0, b ≥ 0, fitted by Brier score on in-scope rows.

    After Tomani et al. 2023, who sum the distances of several layers; this has the last layer's alone.
    """

    takes_distance = True

    def _fit(self, rows: FitRows) -> None:
        clean = rows.clean
        temperature, typical = best_temperature(clean), float(clean.distances.mean()) or 1.0
        self.notes_ += (bound_note(temperature, clean.logits) or ())[1:]
        design = with_intercept(clean.distances / typical) * temperature
        truth = np.arange(clean.logits.shape[1]) == clean.labels[:, None]

        def loss(theta: Floats) -> tuple[float, Floats]:
            temperatures = design @ theta
            log_proba = log_softmax(clean.logits / temperatures[:, None])
            proba = np.exp(log_proba)
            sharpening = proba * (log_proba - (proba * log_proba).sum(1, keepdims=True))
            slopes = -2 * ((proba - truth) * sharpening).sum(1) / temperatures
            return float(((proba - truth) ** 2).sum(1).mean()), slopes @ design / len(clean)

        base, slope = minimise(loss, np.array([0.9, 0.1]), [(0.01, 100), (0, 100)]) * temperature
        self.base_, self.slope_ = float(base), float(slope / typical)

    def _log_proba(self, logits: Floats, distances: Floats) -> Floats:
        return log_softmax(logits / (self.base_ + self.slope_ * distances))
