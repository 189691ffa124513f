"""Nearest-neighbour search: exact for many queries, exact for one, and approximate."""

import math
import warnings
from collections.abc import Callable

import numpy as np

from calibrant.arrays import Floats, Integers
from calibrant.distances._base import chunks
from calibrant.distances._faiss import flat_index

# Queries and k, to each query's k nearest rows, in any order: their squared distances in float32, and their indices.
Search = Callable[[Floats, int], tuple[Floats, Integers]]

_COSTS_AT_ONCE = 2**24
# With fewer, a product spends its time reading the rows.
_FEWEST_QUERIES_AT_ONCE = 256
_COLUMNS_IN_GROUP = 32
_AXES = 64
_ROWS_FOR_AXES = 4096
_FIRST_GUESSES = 64
# Far above float32's rounding of a squared distance, as a share of the squared lengths.
_SLACK = 1e-4
_ROWS_PER_CENTRE = 24
_ROWS_AT_ONCE = 8192
_COLUMNS_AT_ONCE = 32


def open_search(reference: Floats, device: str, count: int) -> Search:
    """Exact search for up to `count` rows: FAISS where it can be had, else a bare product in numpy or torch."""
    if (index := flat_index(reference, device, count)) is not None:
        search: Search = index.search
        return search
    if device == "cpu":
        return product_search(reference)
    from calibrant.torch_search import torch_search

    return torch_search(reference, device)


def product_search(reference: Floats) -> Search:
    half_norms = np.einsum("ij,ij->i", reference, reference) / 2
    step = max(_COSTS_AT_ONCE // len(reference), _FEWEST_QUERIES_AT_ONCE)

    def search(queries: Floats, count: int) -> tuple[Floats, Integers]:
        kept, found = np.empty((len(queries), count), np.float32), np.empty((len(queries), count), np.int64)
        room = np.empty((min(step, len(queries)), len(reference)), np.float32)
        for start in range(0, len(queries), step):
            part = slice(start, start + step)
            costs = np.matmul(queries[part], reference.T, out=room[: len(found[part])])
            found[part] = least(np.subtract(half_norms, costs, out=costs), count)
            kept[part] = np.take_along_axis(costs, found[part], 1)
        return _squares(kept, queries), found

    return search


def _squares(costs: Floats, queries: Floats) -> Floats:
    """A cost is half a row's squared length, less its product with the query."""
    return np.asarray(2 * costs + np.einsum("ij,ij->i", queries, queries)[:, None])


def least(costs: Floats, count: int) -> Integers:
    """The columns of each line's `count` least costs, in any order.

    They lie in the `count` groups of columns with the least minima, and a minimum is far cheaper than a partition.
    """
    lines, columns = costs.shape
    groups = columns // _COLUMNS_IN_GROUP
    if groups < 4 * count:
        return _partition(costs, count)
    grouped = groups * _COLUMNS_IN_GROUP
    minima = costs[:, :grouped].reshape(lines, _COLUMNS_IN_GROUP, groups).min(1)
    members = (_partition(minima, count)[:, :, None] + np.arange(0, grouped, groups)).reshape(lines, -1)
    candidates = np.hstack([members, np.tile(np.arange(grouped, columns), (lines, 1))])
    return np.take_along_axis(candidates, _partition(np.take_along_axis(costs, candidates, 1), count), 1)


def _partition(costs: Floats, count: int) -> Integers:
    return np.argpartition(costs, min(count, costs.shape[1]) - 1, axis=1)[:, :count]


def sketch_search(reference: Floats) -> Search:
    """Exact search for one query at a time, where reading every row from memory is the whole cost.

    A row's sketch is its coordinates on the main axes, and the length of the rest. Sketches are never further
    apart than their rows, so they rule most rows out. When they rule out too little, every row is read.

    The products are taken row by row. A whole product would wake the BLAS's threads, which then spin on the cores
    that the model needs for the next message, and double its time.
    """
    sample = reference[:: max(len(reference) // _ROWS_FOR_AXES, 1)].astype(np.float64)
    axes = np.linalg.eigh(sample.T @ sample)[1][:, -_AXES:].copy()

    def sketch(vectors: Floats) -> Floats:
        main = vectors @ axes
        rest = np.einsum("ij,ij->i", vectors, vectors) - np.einsum("ij,ij->i", main, main)
        return np.column_stack([main, np.sqrt(np.maximum(rest, 0))]).astype(np.float32)

    sketches = np.concatenate([sketch(chunk) for chunk in chunks(reference)])
    squares, half_norms = (1 - _SLACK) * np.vecdot(sketches, sketches), np.vecdot(reference, reference) / 2

    def search(query: Floats, count: int) -> tuple[Floats, Integers]:
        def squared_distances(rows: Integers) -> Floats:
            gaps = reference[rows] - query
            return np.asarray(np.einsum("ij,ij->i", gaps, gaps))

        (own,) = sketch(query.astype(np.float64))
        at_least = squares - np.vecdot(sketches, 2 * own) + (1 - _SLACK) * (own @ own)
        guesses = min(count + _FIRST_GUESSES, len(reference))
        reach = np.sort(squared_distances(np.argpartition(at_least, guesses - 1)[:guesses]))[count - 1]
        rows = np.flatnonzero(at_least <= reach)
        if not count <= len(rows) <= len(reference) / 5:
            costs = half_norms - np.vecdot(reference, query)
            nearest = _partition(costs[None], count)
            return _squares(costs[nearest], query), nearest
        found = squared_distances(rows)
        nearest = np.argsort(found, kind="stable")[None, :count]
        return found[nearest], rows[nearest]

    return search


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
    """Approximate search: a query looks only into the nearest of the groups that `sort_into_groups` made.

    FAISS's inverted file does the same one query at a time, from a second copy of the vectors. Here each
    group meets all of its queries in one matrix product, and nothing is copied.
    """
    ends = np.cumsum(sizes)
    half_norms, half_centres = (np.einsum("ij,ij->i", vectors, vectors) / 2 for vectors in (reference, centres))

    def search(queries: Floats, count: int) -> tuple[Floats, Integers]:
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
            cost = half_norms - queries[[short]] @ reference.T
            found[short] = least(cost, count)
            costs[short] = cost[0, found[short]]
        return _squares(costs, queries), found

    return search
