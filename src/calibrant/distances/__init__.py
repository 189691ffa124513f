"""How far a text is from the training set. `fit(embeddings, labels)`, then `measure(embeddings)`."""

from calibrant.distances._base import Distance
from calibrant.distances._gaussians import GaussianMixture, Mahalanobis, NormalisedMahalanobis, RelativeMahalanobis
from calibrant.distances._knn import NearestNeighbours, WhitenedNeighbours
from calibrant.distances._spelling import DamagedWords
from calibrant.distances._texts import UnfamiliarWords

__all__ = [
    "DamagedWords",
    "Distance",
    "GaussianMixture",
    "Mahalanobis",
    "NearestNeighbours",
    "NormalisedMahalanobis",
    "RelativeMahalanobis",
    "UnfamiliarWords",
    "WhitenedNeighbours",
]
