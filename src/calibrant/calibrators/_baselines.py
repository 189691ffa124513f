"""Methods that fit nothing: the softmax as it is, and scores that only rank."""

from typing import Literal

import numpy as np

from calibrant.arrays import Floats
from calibrant.calibrators._base import Calibrator, Detector
from calibrant.calibrators._maths import log_softmax
from calibrant.signals import Signal


class Uncalibrated(Calibrator):
    """p = softmax(logits). It detects by confidence, or by entropy, as the paper does for SNGP."""

    def __init__(self, detect_by: Literal["confidence", "entropy"] = "confidence") -> None:
        self.detect_by = detect_by

    def check_settings(self) -> None:
        if self.detect_by not in ("confidence", "entropy"):
            raise ValueError(f"detect_by must be 'confidence' or 'entropy', not {self.detect_by!r}")

    def _log_proba(self, logits: Floats, distances: Floats) -> Floats:
        return log_softmax(logits)

    def _score(self, logits: Floats, distances: Floats) -> Floats:
        return _minus_entropy(logits) if self.detect_by == "entropy" else self._log_odds(logits, distances)


class Energy(Detector):
    """log Σ exp(logits) (Liu et al. 2020)."""

    def _score(self, logits: Floats, distances: Floats) -> Floats:
        return np.asarray(logits.max(1) - log_softmax(logits).max(1))


class Entropy(Detector):
    """Minus the entropy of the softmax."""

    def _score(self, logits: Floats, distances: Floats) -> Floats:
        return _minus_entropy(logits)


class _RawDistance(Detector):
    def _score(self, logits: Floats, distances: Floats) -> Floats:
        return -distances[:, 0]


class RawNeighbours(_RawDistance):
    signals = (Signal("knn"),)


class RawMahalanobis(_RawDistance):
    signals = (Signal("mahalanobis"),)


class RawNormalisedMahalanobis(_RawDistance):
    signals = (Signal("mahalanobis_normalised"),)


class RawRelativeMahalanobis(_RawDistance):
    signals = (Signal("mahalanobis_relative"),)


def _minus_entropy(logits: Floats) -> Floats:
    log_proba = log_softmax(logits)
    return np.asarray((np.exp(log_proba) * log_proba).sum(1))
