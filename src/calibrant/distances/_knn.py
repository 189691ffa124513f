"""Distances to the k-th nearest training row."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from calibrant.arrays import Floats, Integers, unit_length
from calibrant.distances._base import Distance, chunks
from calibrant.distances._gaussians import check_shrinkage, class_moments, whitening
from calibrant.distances._search import (
    Search,
    cluster_search,
    open_search,
    product_search,
    sketch_search,
    sort_into_groups,
)

# The index works in float32, so near ties can come back in the wrong order.
_SPARE_CANDIDATES = 4
_QUERIES_IN_CACHE = 8


class NearestNeighbours(Distance):
    """Unsquared Euclidean distance to the k-th nearest training embedding (Sun et al. 2022).

    With `normalize`, both sides are first scaled to unit length. Above `exact_up_to` training rows the
    search is approximate: it looks into the `probes` nearest of 2√n clusters.
    """

    def __init__(self, k: int = 10, normalize: bool = True, exact_up_to: int = 100_000, probes: int = 32) -> None:
        self.k = k
        self.normalize = normalize
        self.exact_up_to = exact_up_to
        self.probes = probes

    def check_settings(self) -> None:
        for name, value in (("k", self.k), ("probes", self.probes)):
            if value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")

    def check_rows(self, rows: int) -> None:
        if self.k > rows:
            raise ValueError(f"k exceeds reference rows (k = {self.k}, {rows} training rows); lower k or add rows")

    def neighbours(self, embeddings: ArrayLike, count: int) -> tuple[Floats, Integers]:
        """Distances to the `count` nearest training rows, nearest first, and those rows' indices."""
        found = [self._neighbours(chunk, count) for chunk in self._queries(embeddings)]
        return np.concatenate([d for d, _ in found]), np.concatenate([i for _, i in found])

    def _fit(self, vectors: Floats, labels: Integers) -> None:
        # Centred, because float32 dot products lose the differences between vectors far from the origin.
        self.centre_ = np.sum([self._scaled(chunk).sum(0) for chunk in chunks(vectors)], axis=0) / len(vectors)
        self.reference_ = np.empty(vectors.shape, np.float32)
        start = 0
        for chunk in chunks(vectors):
            self.reference_[start : start + len(chunk)] = self._scaled(chunk) - self.centre_
            start += len(chunk)
        self.clusters_: Floats | None = None
        if len(vectors) > self.exact_up_to:
            self.clusters_, self.sizes_, self.rows_ = sort_into_groups(self.reference_)
        for stale in ("_search", "_search_for_one"):
            self.__dict__.pop(stale, None)

    def _measure(self, vectors: Floats) -> Floats:
        return self._neighbours(vectors, self.k)[0][:, -1]

    def _neighbours(self, vectors: Floats, count: int) -> tuple[Floats, Integers]:
        queries = self._scaled(vectors) - self.centre_
        search = self._search_for_one if len(queries) == 1 and self.clusters_ is None else self._search
        candidates = search(queries.astype(np.float32), min(count + _SPARE_CANDIDATES, len(self.reference_)))
        # Measured again in float64, so that neither the device nor the batch changes a distance.
        exact = np.empty(candidates.shape)
        for start in range(0, len(queries), _QUERIES_IN_CACHE):
            part = slice(start, start + _QUERIES_IN_CACHE)
            gaps = self.reference_[candidates[part]] - queries[part, None]
            exact[part] = np.sqrt(np.einsum("ijk,ijk->ij", gaps, gaps))
        if self.clusters_ is not None:
            candidates = self.rows_[candidates]
        order = np.lexsort((candidates, exact))[:, :count]
        return np.take_along_axis(exact, order, 1), np.take_along_axis(candidates, order, 1)

    def _scaled(self, vectors: Floats) -> Floats:
        return unit_length(vectors) if self.normalize else vectors

    @cached_property
    def _search(self) -> Search:
        if self.clusters_ is None:
            return open_search(self.reference_, self.device, self.k + _SPARE_CANDIDATES)
        return cluster_search(self.reference_, self.clusters_, self.sizes_, self.probes)

    @cached_property
    def _search_for_one(self) -> Search:
        return sketch_search(self.reference_, product_search(self.reference_))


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
