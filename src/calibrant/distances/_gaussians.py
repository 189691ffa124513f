"""Class means and covariances, gathered without holding the training set in float64."""

from collections.abc import Callable, Iterator

import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.distances._base import chunks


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
