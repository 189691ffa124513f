"""Approximate search: rows are grouped by k-means, and a query looks only into the nearest groups.

FAISS's inverted file does the same one query at a time, from a second copy of the vectors. Here each
group meets all of its queries in one matrix product, and nothing is copied.
"""

import math
import warnings

import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.distances._search import Search, least

_ROWS_PER_CENTRE = 24
_ROWS_AT_ONCE = 8192
_COLUMNS_AT_ONCE = 32


def sort_into_groups(reference: Floats) -> tuple[Floats, Integers, Integers]:
    """Reorders the rows in place. Returns the groups' centres and sizes, and each row's former position."""
    from sklearn.cluster import KMeans

    count = min(math.ceil(2 * math.sqrt(len(reference))), len(reference))
    sample = reference[np.random.default_rng(0).permutation(len(reference))[: count * _ROWS_PER_CENTRE]]
    with warnings.catch_warnings():
        # Repeated texts can leave fewer distinct rows than centres, which does no harm.
        warnings.filterwarnings("ignore", "Number of distinct clusters")
        means = KMeans(count, init="random", n_init=1, max_iter=10, random_state=0, copy_x=False).fit(sample)
    del sample
    blocks = (reference[start : start + _ROWS_AT_ONCE] for start in range(0, len(reference), _ROWS_AT_ONCE))
    owners = np.concatenate([means.predict(block) for block in blocks])
    order, sizes = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=count)
    for start in range(0, reference.shape[1], _COLUMNS_AT_ONCE):
        reference[:, start : start + _COLUMNS_AT_ONCE] = reference[order, start : start + _COLUMNS_AT_ONCE]
    return means.cluster_centers_[sizes > 0], sizes[sizes > 0], order


def cluster_search(reference: Floats, centres: Floats, sizes: Integers, probes: int) -> Search:
    ends = np.cumsum(sizes)
    half_norms, half_centres = (np.einsum("ij,ij->i", vectors, vectors) / 2 for vectors in (reference, centres))

    def search(queries: Floats, count: int) -> Integers:
        probed = least(half_centres - queries @ centres.T, probes)
        # The least costs so far, whose greatest rules out nearly every later row.
        costs, found = np.full((len(queries), count), np.inf, np.float32), np.full((len(queries), count), -1)
        limits = np.full(len(queries), np.inf, np.float32)
        askers = np.argsort(probed.ravel(), kind="stable") // probed.shape[1]
        by_group = np.split(askers, np.cumsum(np.bincount(probed.ravel(), minlength=len(centres)))[:-1])
        for start, end, asking in zip(ends - sizes, ends, by_group, strict=True):
            if not len(asking):
                continue
            cost = queries[asking] @ reference[start:end].T
            np.subtract(half_norms[start:end], cost, out=cost)
            gains = cost.min(1) < limits[asking]
            gaining, merged = asking[gains], np.hstack([costs[asking[gains]], cost[gains]])
            best = least(merged, count)
            kept = np.take_along_axis(found[gaining], best.clip(max=count - 1), 1)
            found[gaining] = np.where(best < count, kept, start + best - count)
            costs[gaining] = np.take_along_axis(merged, best, 1)
            limits[gaining] = costs[gaining].max(1)
        for short in np.flatnonzero((found < 0).any(1)):
            found[short] = least(half_norms - queries[[short]] @ reference.T, count)
        return found

    return search
