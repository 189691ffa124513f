import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.distances._gaussians import check_shrinkage, class_moments, whitening
from calibrant.distances._knn import NearestNeighbours


class WhitenedNeighbours(NearestNeighbours):
    """Mahalanobis distance to the k-th nearest training row, under the covariance within classes.

    Whitening brings out the directions that fine-tuning squeezed, where unusual texts differ most.
    """

    def __init__(self, k: int = 1, shrinkage: float = 0.001, exact_up_to: int = 100_000, probes: int = 32) -> None:
        super().__init__(k, False, exact_up_to, probes)
        self.shrinkage = shrinkage

    def check_settings(self) -> None:
        super().check_settings()
        check_shrinkage(self.shrinkage)

    def _fit(self, vectors: Floats, labels: Integers) -> None:
        within = sum(scatter for _, _, scatter in class_moments(vectors, labels))
        self.whitening_ = whitening(np.asarray(within) / len(vectors), self.shrinkage)
        super()._fit(vectors, labels)

    def _scaled(self, vectors: Floats) -> Floats:
        return vectors @ self.whitening_
