"""Approximate search: rows are grouped by k-means, and a query looks only into the nearest groups.

FAISS's inverted file does the same one query at a time, from a second copy of the vectors. Here each
group meets all of its queries in one matrix product, and nothing is copied.
"""

import math
import warnings

import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.distances._search import Search

_ROWS_PER_CENTRE = 24
_ROWS_AT_ONCE = 8192


def cluster(reference: Floats) -> tuple[Floats, Integers]:
    """The centres, and each row's."""
    from sklearn.cluster import KMeans

    count = min(math.ceil(2 * math.sqrt(len(reference))), len(reference))
    sample = reference[np.random.default_rng(0).permutation(len(reference))[: count * _ROWS_PER_CENTRE]]
    with warnings.catch_warnings():
        # Repeated texts can leave fewer distinct rows than centres, which does no harm.
        warnings.filterwarnings("ignore", "Number of distinct clusters")
        means = KMeans(count, init="random", n_init=1, max_iter=10, random_state=0, copy_x=False).fit(sample)
    blocks = (reference[start : start + _ROWS_AT_ONCE] for start in range(0, len(reference), _ROWS_AT_ONCE))
    return means.cluster_centers_, np.concatenate([means.predict(block) for block in blocks])


def cluster_search(reference: Floats, centres: Floats, owners: Integers, probes: int) -> Search:
    members = _grouped(owners, len(centres))
    half_norms = np.einsum("ij,ij->i", reference, reference) / 2
    half_centres = np.where(np.bincount(owners, minlength=len(centres)), (centres**2).sum(1) / 2, np.inf)
    probes = min(probes, len(centres))

    def search(queries: Floats, count: int) -> Integers:
        probed = _least(half_centres - queries @ centres.T, probes)
        # A line for each query and group that it probes.
        costs, found = np.full((probed.size, count), np.inf, np.float32), np.full((probed.size, count), -1)
        for rows, lines in zip(members, _grouped(probed.ravel(), len(centres)), strict=True):
            if len(rows) and len(lines):
                cost = half_norms[rows] - queries[lines // probes] @ reference[rows].T
                best = _least(cost, count)
                costs[lines, : len(rows)], found[lines, : len(rows)] = np.take_along_axis(cost, best, 1), rows[best]
        best = _least(costs.reshape(len(queries), -1), count)
        nearest = np.take_along_axis(found.reshape(len(queries), -1), best, 1)
        for short in np.flatnonzero((nearest < 0).any(1)):
            nearest[short] = _least(half_norms - queries[[short]] @ reference.T, count)
        return nearest

    return search


def _grouped(owners: Integers, groups: int) -> list[Integers]:
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners, minlength=groups))[:-1])


def _least(costs: Floats, count: int) -> Integers:
    """The columns of each line's `count` least costs, in any order."""
    return np.argpartition(costs, min(count, costs.shape[1]) - 1, axis=1)[:, :count]
