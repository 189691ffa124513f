"""Calibration errors. Each gathers the residuals (correct - confidence) and sums their absolute values."""

from typing import Any

import numpy as np
import scipy

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.metrics._bootstrap import Statistic

_GRID = np.linspace(0, 1, 201)
FLOOR_DRAWS = 100


class CalibrationError(Statistic):
    """`gather` is bins × rows: each row's share in each bin. A `kernel` smooths the bins' sums."""

    def __init__(self, confidence: Floats, correct: Floats, gather: Any, kernel: Floats | None = None) -> None:
        self._confidence, self._gather, self._kernel = confidence, gather, kernel
        residuals = gather.multiply((correct - confidence)[None]).tocsr()
        super().__init__(len(confidence), lambda weights: _total(residuals @ weights, kernel) / weights.sum(0))

    def floor(self, weights: Floats) -> float:
        """What these confidences would score on average if they were exactly right: chance alone."""
        chance = np.random.default_rng(0).random((self.rows, FLOOR_DRAWS))
        residuals = (chance < self._confidence[:, None]) - self._confidence[:, None]
        return float(_total(self._gather @ (residuals * weights[:, None]), self._kernel).mean() / weights.sum())


def bin_of(confidence: Floats, bins: int) -> Integers:
    return np.searchsorted(np.arange(1, bins) / bins, confidence, side="left")


def equal_width(confidence: Floats, correct: Floats, bins: int) -> CalibrationError:
    return CalibrationError(confidence, correct, _gather(bin_of(confidence, bins), bins))


def equal_mass(confidence: Floats, correct: Floats, bins: int) -> CalibrationError:
    edges = np.sort(confidence)[(np.arange(1, bins) * len(confidence) - 1) // bins]
    return CalibrationError(confidence, correct, _gather(np.searchsorted(edges, confidence), bins))


def smooth(confidence: Floats, correct: Floats) -> CalibrationError:
    """The bandwidth is the one that equals the error it gives. Resamples keep the sample's bandwidth."""
    scaled = confidence * (len(_GRID) - 1)
    lower = np.minimum(scaled.astype(np.int64), len(_GRID) - 2)
    gather = _gather(lower, len(_GRID), 1 - (scaled - lower)) + _gather(lower + 1, len(_GRID), scaled - lower)
    gathered = gather @ (correct - confidence) / len(confidence)
    low, high = 0.0, 1.0
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if _total(gathered, _kernel(middle)) > middle else (low, middle)
    return CalibrationError(confidence, correct, gather, _kernel(high))


def classwise(probabilities: Floats, labels: Integers, bins: int) -> float:
    """Nearly every probability is in its class's first bin, so only the others are binned, and it gets the rest."""
    rows, classes = probabilities.shape
    row, column = np.divmod(np.flatnonzero(probabilities > 1 / bins), classes)
    high = probabilities[row, column]
    slots = bin_of(high, bins) * classes + column
    residuals = np.bincount(slots, (labels[row] == column) - high, bins * classes).reshape(bins, classes)
    first = np.bincount(labels, minlength=classes) - probabilities.sum(0) - residuals.sum(0)
    return float((np.abs(first).sum() + np.abs(residuals).sum()) / (rows * classes))


def ece_by_line(confidence: Floats, correct: Booleans, bins: int = 10) -> Floats:
    """The ECE of many candidate confidences for the same rows at once, one candidate a line."""
    lines, rows = confidence.shape
    slots = bin_of(confidence, bins) + bins * np.arange(lines)[:, None]
    residuals = np.bincount(slots.ravel(), (correct - confidence).ravel(), lines * bins)
    return np.asarray(np.abs(residuals).reshape(lines, bins).sum(1) / rows)


def _kernel(bandwidth: float) -> Floats:
    """A Gaussian reflected at 0 and 1, so that no residual leaks out."""
    last = len(_GRID) - 1
    lags = np.arange(2 * last)
    periodic = sum(np.exp(-0.5 * ((lags / last + shift) / bandwidth) ** 2) for shift in (-4, -2, 0, 2))
    at, source = np.ogrid[: last + 1, : last + 1]
    kernel: Floats = np.take(periodic, at - source, mode="wrap") + np.take(periodic, at + source, mode="wrap")
    kernel[[0, -1]] /= 2
    return np.asarray(kernel / kernel.sum(0))


def _gather(targets: Integers, count: int, shares: Floats | float = 1.0) -> Any:
    rows = len(targets)
    return scipy.sparse.csr_array((np.broadcast_to(shares, rows), (targets, np.arange(rows))), shape=(count, rows))


def _total(gathered: Floats, kernel: Floats | None) -> Floats:
    return np.asarray(np.abs(gathered if kernel is None else kernel @ gathered).sum(0))
