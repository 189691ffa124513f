import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.distances._base import Distance, unit_length
from calibrant.distances._gaussians import check_shrinkage, class_moments, whitening


class Mahalanobis(Distance):
    """Distance to the nearest class mean, under one covariance for all classes (Lee et al. 2018)."""

    def __init__(self, shrinkage: float = 0.001) -> None:
        self.shrinkage = shrinkage

    def check_settings(self) -> None:
        check_shrinkage(self.shrinkage)

    def _fit(self, vectors: Floats, labels: Integers) -> None:
        self._fit_classes(vectors, labels)

    def _fit_classes(self, vectors: Floats, labels: Integers) -> Floats:
        """Returns the covariance of all rows around their overall mean."""
        counts, means, within = [], [], np.zeros((vectors.shape[1],) * 2)
        for count, mean, scatter in class_moments(vectors, labels, self._scaled):
            counts.append(count)
            means.append(mean)
            within += scatter / len(vectors)
        self.centre_ = np.average(means, axis=0, weights=counts)
        offsets = np.array(means) - self.centre_
        self.whitening_ = whitening(within, self.shrinkage)
        self.means_ = offsets @ self.whitening_
        return np.asarray(within + (offsets.T * counts) @ offsets / len(vectors))

    def _measure(self, vectors: Floats) -> Floats:
        white = (self._scaled(vectors) - self.centre_) @ self.whitening_
        nearest = (white @ self.means_.T - (self.means_**2).sum(1) / 2).argmax(1)
        return np.asarray(np.linalg.norm(white - self.means_[nearest], axis=1))

    def _scaled(self, vectors: Floats) -> Floats:
        return vectors


class NormalisedMahalanobis(Mahalanobis):
    """The same on embeddings of unit length (Müller and Hein 2025)."""

    def _scaled(self, vectors: Floats) -> Floats:
        return unit_length(vectors)


class RelativeMahalanobis(Mahalanobis):
    """The squared distance less that to one Gaussian over all classes (Ren et al. 2021).

    The difference can be negative, so it goes through exp(asinh(x)), which keeps its order.
    """

    def _fit(self, vectors: Floats, labels: Integers) -> None:
        self.background_ = whitening(self._fit_classes(vectors, labels), self.shrinkage)

    def _measure(self, vectors: Floats) -> Floats:
        background = (((vectors - self.centre_) @ self.background_) ** 2).sum(1)
        return np.asarray(np.exp(np.arcsinh(super()._measure(vectors) ** 2 - background)))
