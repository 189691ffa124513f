"""How far a text is from the training set. `fit(embeddings, labels)`, then `measure(embeddings)`."""

from calibrant.distances._base import Distance
from calibrant.distances._gmm import GaussianMixture
from calibrant.distances._knn import NearestNeighbours
from calibrant.distances._mahalanobis import Mahalanobis, NormalisedMahalanobis, RelativeMahalanobis
from calibrant.distances._whitened import WhitenedNeighbours
from calibrant.distances._words import UnfamiliarWords

__all__ = [
    "Distance",
    "GaussianMixture",
    "Mahalanobis",
    "NearestNeighbours",
    "NormalisedMahalanobis",
    "RelativeMahalanobis",
    "UnfamiliarWords",
    "WhitenedNeighbours",
]
