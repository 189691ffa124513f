import numpy as np

from calibrant.arrays import Booleans, Floats
from calibrant.calibrators._base import FitRows
from calibrant.calibrators._maths import check_oos_rate, traffic_weights
from calibrant.calibrators._temperature import TemperatureScaling, temperature_bounds


def _least_ece(logits: Floats, correct: Booleans, weights: Floats) -> float:
    """ECE jumps as rows change bins, so it is searched on a grid, then on a finer one."""
    from calibrant.metrics._calibration import bin_of

    shifted = (logits - logits.max(1, keepdims=True)).astype(np.float32)

    def error(temperature: float) -> float:
        # The floor keeps clear of subnormal numbers, which are slow.
        scaled = np.maximum(shifted * np.float32(1 / temperature), -60)
        confidence = 1 / np.einsum("ij->i", np.exp(scaled, out=scaled))
        return float(np.abs(np.bincount(bin_of(confidence, 10), weights * (correct - confidence))).sum())

    lowest, highest = temperature_bounds(logits)
    # Forty steps for each power of ten.
    coarse = np.geomspace(lowest, highest, round(40 * np.log10(highest / lowest)) + 1)
    best = int(np.argmin([error(t) for t in coarse]))
    return float(min(np.geomspace(coarse[max(best - 1, 0)], coarse[min(best + 1, len(coarse) - 1)], 41), key=error))


class EceTemperatureScaling(TemperatureScaling):
    """The T of least ECE on in-scope rows, as in Zhang's article for Expedia."""

    def _choose(self, rows: FitRows) -> float:
        return _least_ece(rows.clean.logits, rows.clean.correct, np.ones(len(rows.clean)))


class TrafficTemperatureScaling(TemperatureScaling):
    """The T of least ECE on traffic in which `oos_rate` of the rows are out of scope, and so wrong."""

    ood_rows = "required"

    def __init__(self, oos_rate: float = 0.22) -> None:
        self.oos_rate = oos_rate

    def check_settings(self) -> None:
        check_oos_rate(self.oos_rate)

    def _choose(self, rows: FitRows) -> float:
        inside, outside = rows.clean, rows.out_of_scope
        weights = traffic_weights(len(inside), len(outside), self.oos_rate)
        return _least_ece(np.r_[inside.logits, outside.logits], np.r_[inside.correct, outside.correct], weights)
