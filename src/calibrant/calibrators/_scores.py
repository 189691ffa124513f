"""Detection scores. They rank rows and give no confidence."""

import numpy as np

from calibrant.arrays import Floats
from calibrant.calibrators._base import Detector
from calibrant.calibrators._maths import entropy, log_softmax
from calibrant.signals import Signal


class Energy(Detector):
    """log Σ exp(logits) (Liu et al. 2020)."""

    def _score(self, logits: Floats, distances: Floats) -> Floats:
        return np.asarray(logits.max(1) - log_softmax(logits).max(1))


class Entropy(Detector):
    """Minus the entropy of the softmax."""

    def _score(self, logits: Floats, distances: Floats) -> Floats:
        return -entropy(log_softmax(logits))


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
