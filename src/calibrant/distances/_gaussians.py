"""Distances to a Gaussian for each class. Their moments are gathered without holding the training set in float64."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from calibrant.arrays import Floats, Integers, unit_length
from calibrant.distances._base import Distance, chunks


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
        self.__dict__.pop("_half_norms", None)
        return np.asarray(within + (offsets.T * counts) @ offsets / len(vectors))

    def _measure(self, vectors: Floats) -> Floats:
        white = (self._scaled(vectors) - self.centre_) @ self.whitening_
        nearest = (white @ self.means_.T - self._half_norms).argmax(1)
        return np.asarray(np.linalg.norm(white - self.means_[nearest], axis=1))

    @cached_property
    def _half_norms(self) -> Floats:
        return np.asarray((self.means_**2).sum(1) / 2)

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


class GaussianMixture(Distance):
    """Negative log-likelihood under one Gaussian per class, less the lowest value that it could take.

    A class can have fewer rows than dimensions, so its covariance is shrunk towards a sphere.
    """

    def __init__(self, shrinkage: float = 0.1) -> None:
        self.shrinkage = shrinkage

    def check_settings(self) -> None:
        check_shrinkage(self.shrinkage)

    def _fit(self, vectors: Floats, labels: Integers) -> None:
        means, whitenings, peaks = [], [], []
        for count, mean, scatter in class_moments(vectors, labels):
            # A lone row has no spread, and would make a spike that dwarfs every other class.
            if count > 1 and scatter.any():
                white = whitening(scatter / count, self.shrinkage)
                means.append(mean)
                whitenings.append(white.astype(np.float32))
                peaks.append(np.log(count) + np.log(np.diag(white)).sum())
        if not means:
            raise ValueError("a Gaussian mixture needs a class with two different rows; use knn")
        self.means_, self.whitenings_ = np.array(means), np.array(whitenings)
        self.log_peaks_ = np.array(peaks) - np.logaddexp.reduce(peaks)

    def _measure(self, vectors: Floats) -> Floats:
        squares = [
            (((vectors - mean) @ white) ** 2).sum(1) for mean, white in zip(self.means_, self.whitenings_, strict=True)
        ]
        return np.asarray(np.maximum(-np.logaddexp.reduce(self.log_peaks_[:, None] - np.array(squares) / 2), 0))


def class_moments(
    vectors: Floats, labels: Integers, scale: Callable[[Floats], Floats] = lambda chunk: chunk
) -> Iterator[tuple[int, Floats, Floats]]:
    """Each class's row count, mean and scatter matrix."""
    for label in np.unique(labels):
        members = vectors[labels == label]
        mean = np.sum([scale(chunk).sum(0) for chunk in chunks(members)], axis=0) / len(members)
        scatter = np.zeros((vectors.shape[1],) * 2)
        for chunk in chunks(members):
            centred = scale(chunk) - mean
            scatter += centred.T @ centred
        yield len(members), mean, scatter


def whitening(covariance: Floats, shrinkage: float) -> Floats:
    """W such that |xW| is the Mahalanobis length. Layer norm makes the covariance singular, so it is shrunk."""
    from scipy import linalg

    identity = np.eye(len(covariance))
    variance = max(float(np.trace(covariance)) / len(covariance), 1e-12)
    factor = linalg.cholesky((1 - shrinkage) * covariance + shrinkage * variance * identity, lower=True)
    return np.asarray(linalg.solve_triangular(factor, identity, lower=True).T)


def check_shrinkage(shrinkage: float) -> None:
    if not 0 < shrinkage <= 1:
        raise ValueError(f"shrinkage must be above 0 and at most 1, not {shrinkage}")
