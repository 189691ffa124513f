"""ECE and PRAUC of many candidate scores for the same rows at once, one candidate a line."""

import numpy as np

from calibrant.arrays import Booleans, Floats
from calibrant.metrics._calibration import bin_of


def ece_by_line(confidence: Floats, correct: Booleans, bins: int = 10) -> Floats:
    lines, rows = confidence.shape
    slots = bin_of(confidence, bins) + bins * np.arange(lines)[:, None]
    residuals = np.bincount(slots.ravel(), (correct - confidence).ravel(), lines * bins)
    return np.asarray(np.abs(residuals).reshape(lines, bins).sum(1) / rows)


def prauc_by_line(scores: Floats, positives: int) -> Floats:
    """The first `positives` columns are the positives. Tied scores enter together."""
    precisions = np.empty(len(scores))
    for line, (every, own) in enumerate(zip(np.sort(-scores), np.sort(-scores[:, :positives]), strict=True)):
        precisions[line] = (own.searchsorted(own, "right") / every.searchsorted(own, "right")).mean()
    return precisions
