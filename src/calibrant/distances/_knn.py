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
# Squared distances are nearly tied within this share of the squared lengths, which is 100 of float32's steps.
_NEAR_TIE = 1e-5
_PAIRS_IN_CACHE = 64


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
        return self._in_chunks(embeddings, count, slice(count))

    def measure_with_rows(self, embeddings: ArrayLike, count: int) -> tuple[Floats, Integers]:
        """The distance to the k-th nearest training row, and the indices of the `count` nearest, from one search."""
        lengths, rows = self._in_chunks(embeddings, max(self.k, count), slice(self.k - 1, self.k))
        return lengths[:, 0], rows[:, :count]

    def _in_chunks(self, embeddings: ArrayLike, count: int, ranks: slice) -> tuple[Floats, Integers]:
        found = [self._neighbours(chunk, count, ranks) for chunk in self._queries(embeddings)]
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
        for stale in ("_search", "_search_for_one", "_row_hashes"):
            self.__dict__.pop(stale, None)

    def _measure(self, vectors: Floats) -> Floats:
        return self._neighbours(vectors, self.k, slice(self.k - 1, self.k))[0][:, 0]

    def _neighbours(self, vectors: Floats, count: int, ranks: slice) -> tuple[Floats, Integers]:
        """The distances at those `ranks`, and the `count` nearest rows. In a tie, the earlier row is first."""
        queries, asked = self._scaled(vectors) - self.centre_, min(count + _SPARE_CANDIDATES, len(self.reference_))
        search = self._search_for_one if len(queries) == 1 and self.clusters_ is None else self._search
        rough, candidates = search(queries.astype(np.float32), asked)
        lines, order = np.arange(len(queries))[:, None], rough.argsort(1)
        rough, candidates = rough[lines, order], candidates[lines, order]
        # Those ranks and near ties are measured again in float64, so that no device, library or batch changes them.
        rounding = _NEAR_TIE * (np.einsum("ij,ij->i", queries, queries)[:, None] + rough[:, -1:])
        gap_before = np.ones((len(queries), asked + 1), bool)
        gap_before[:, 1:-1] = rough[:, 1:] - rough[:, :-1] > rounding
        wanted = ~(gap_before[:, :-1] & gap_before[:, 1:])
        wanted[:, ranks] = True
        exact = np.full(candidates.shape, np.nan)
        exact[wanted] = self._distances(queries, wanted.nonzero()[0], candidates[wanted])
        if self.clusters_ is not None:
            candidates = self.rows_[candidates]
        order = np.lexsort((candidates, exact, gap_before[:, :-1].cumsum(1)))
        exact, candidates = exact[lines, order], candidates[lines, order]
        if self.clusters_ is None and asked < len(self.reference_):
            # A row with more copies than were asked for: each search keeps other ones.
            for line in np.flatnonzero(exact[:, count - 1] == exact[:, -1]):
                tied = exact[line] == exact[line, -1]
                copies = np.isin(self._row_hashes, np.unique(self._row_hashes[candidates[line, tied]]))
                candidates[line, tied] = np.flatnonzero(copies)[: tied.sum()]
        return exact[:, ranks], candidates[:, :count]

    def _distances(self, queries: Floats, lines: Integers, rows: Integers) -> Floats:
        squares = np.empty(len(rows))
        for start in range(0, len(rows), _PAIRS_IN_CACHE):
            part = slice(start, start + _PAIRS_IN_CACHE)
            gaps = queries[lines[part]]
            gaps -= self.reference_[rows[part]]
            squares[part] = np.einsum("ij,ij->i", gaps, gaps)
        return np.sqrt(squares)

    def _scaled(self, vectors: Floats) -> Floats:
        return unit_length(vectors) if self.normalize else vectors

    @cached_property
    def _search(self) -> Search:
        if self.clusters_ is not None:
            return cluster_search(self.reference_, self.clusters_, self.sizes_, self.probes)
        if self.is_served:
            return product_search(self.reference_)
        return open_search(self.reference_, self.device, self.k + _SPARE_CANDIDATES)

    @cached_property
    def _row_hashes(self) -> Integers:
        return np.array([hash(row.tobytes()) for row in self.reference_])

    @cached_property
    def _search_for_one(self) -> Search:
        return sketch_search(self.reference_)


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
