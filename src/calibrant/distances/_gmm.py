import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.distances._base import Distance
from calibrant.distances._gaussians import check_shrinkage, class_moments, whitening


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
