"""Calibration errors. Each gathers the residuals (correct - confidence) and sums their absolute values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from calibrant.arrays import Floats, Integers
from calibrant.metrics._bootstrap import Statistic

_GRID = np.linspace(0, 1, 201)
_FLOOR_DRAWS = 100


@dataclass(frozen=True)
class CalibrationError(Statistic):
    confidence: Floats
    gather: Any
    kernel: Floats | None

    def floor(self, weights: Floats) -> float:
        """What these confidences would score on average if they were exactly right: chance alone."""
        chance = np.random.default_rng(0).random((self.rows, _FLOOR_DRAWS))
        residuals = (chance < self.confidence[:, None]) - self.confidence[:, None]
        return float(_total(self.gather @ (residuals * weights[:, None]), self.kernel).mean() / weights.sum())


def bin_of(confidence: Floats, bins: int) -> Integers:
    return np.searchsorted(np.arange(1, bins) / bins, confidence, side="left")


def equal_width(confidence: Floats, correct: Floats, bins: int) -> CalibrationError:
    return _error(confidence, correct, _gather(bin_of(confidence, bins), np.ones(len(confidence)), bins))


def equal_mass(confidence: Floats, correct: Floats, bins: int) -> CalibrationError:
    edges = np.sort(confidence)[(np.arange(1, bins) * len(confidence) - 1) // bins]
    return _error(confidence, correct, _gather(np.searchsorted(edges, confidence), np.ones(len(confidence)), bins))


def smooth(confidence: Floats, correct: Floats) -> CalibrationError:
    """The bandwidth is the one that equals the error it gives. Resamples keep the sample's bandwidth."""
    scaled = confidence * (len(_GRID) - 1)
    lower = np.minimum(scaled.astype(np.int64), len(_GRID) - 2)
    gather = _gather(lower, 1 - (scaled - lower), len(_GRID)) + _gather(lower + 1, scaled - lower, len(_GRID))
    gathered = gather @ (correct - confidence) / len(confidence)
    low, high = 0.0, 1.0
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if _total(gathered, _kernel(middle)) > middle else (low, middle)
    return _error(confidence, correct, gather, _kernel(high))


def _kernel(bandwidth: float) -> Floats:
    """A Gaussian reflected at 0 and 1, so that no residual leaks out."""
    last = len(_GRID) - 1
    lags = np.arange(2 * last)
    periodic = sum(np.exp(-0.5 * ((lags / last + shift) / bandwidth) ** 2) for shift in (-4, -2, 0, 2))
    at, source = np.ogrid[: last + 1, : last + 1]
    kernel: Floats = np.take(periodic, at - source, mode="wrap") + np.take(periodic, at + source, mode="wrap")
    kernel[[0, -1]] /= 2
    return np.asarray(kernel / kernel.sum(0))


def _gather(targets: Integers, shares: Floats, count: int) -> Any:
    return sparse.csr_array((shares, (targets, np.arange(len(targets)))), shape=(count, len(targets)))


def _total(gathered: Floats, kernel: Floats | None) -> Floats:
    return np.asarray(np.abs(gathered if kernel is None else kernel @ gathered).sum(0))


def _error(confidence: Floats, correct: Floats, gather: Any, kernel: Floats | None = None) -> CalibrationError:
    residuals = gather.multiply((correct - confidence)[None]).tocsr()
    return CalibrationError(
        len(confidence),
        lambda weights: _total(residuals @ weights, kernel) / weights.sum(0),
        confidence,
        gather,
        kernel,
    )
