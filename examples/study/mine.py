"""A study's own method and metric."""

import numpy as np
from scipy.special import log_softmax

from calibrant.calibrators import Calibrator, TemperatureScaling
from calibrant.metrics import ece


class Shrink(Calibrator):
    """Temperature scaling, with the logits shrunk by `gamma` for each standard deviation of unusual distance."""

    takes_distance = True

    def __init__(self, gamma: float = 0.1):
        self.gamma = gamma

    def _fit(self, rows):
        clean = rows.clean
        self.temperature_ = TemperatureScaling().fit(clean.logits, clean.labels).temperature_
        self.usual_, self.deviation_ = float(clean.distances.mean()), float(clean.distances.std())

    def _log_proba(self, logits, distances):
        excess = np.maximum(distances - self.usual_, 0) / self.deviation_
        return log_softmax(logits / self.temperature_ / (1 + self.gamma * excess), axis=1)


def top2_ece(probabilities, labels):
    """The calibration error of the claim that the label is one of the two likeliest."""
    top = np.argsort(probabilities, axis=1)[:, -2:]
    confidence = np.take_along_axis(probabilities, top, axis=1).sum(1)
    return ece(np.minimum(confidence, 1), (top == labels[:, None]).any(1))
