"""Exact nearest-neighbour search: numpy's matrix product on a CPU, and FAISS or torch on a GPU.

faiss-cpu is left out, because the BLAS in its wheel runs several times too slowly on a CPU that it does not know.
"""

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from calibrant.arrays import Floats, Integers

# Queries and k, to the indices of each query's k nearest rows, in any order.
Search = Callable[[Floats, int], Integers]

_FAISS_GPU_MAX_K = 2048
_COSTS_AT_ONCE = 2**24
# With fewer, a product spends its time reading the rows.
_FEWEST_QUERIES_AT_ONCE = 256
_COLUMNS_IN_GROUP = 32


def open_search(reference: Floats, device: str, k: int) -> Search:
    if device == "cpu":
        return product_search(reference)
    if k <= _FAISS_GPU_MAX_K and importlib.util.find_spec("faiss"):
        import faiss

        if faiss.get_num_gpus():
            flat = faiss.IndexFlatL2(reference.shape[1])
            index: Any = faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), int(device.partition(":")[2] or 0), flat)
            index.add(reference)
            return lambda queries, count: np.asarray(index.search(queries, count)[1])
    from calibrant.torch_search import torch_search

    return torch_search(reference, device)


def product_search(reference: Floats) -> Search:
    half_norms = np.einsum("ij,ij->i", reference, reference) / 2
    step = max(_COSTS_AT_ONCE // len(reference), _FEWEST_QUERIES_AT_ONCE)

    def search(queries: Floats, count: int) -> Integers:
        found = np.empty((len(queries), count), np.int64)
        room = np.empty((min(step, len(queries)), len(reference)), np.float32)
        for start in range(0, len(queries), step):
            block = queries[start : start + step]
            costs = np.matmul(block, reference.T, out=room[: len(block)])
            found[start : start + step] = least(np.subtract(half_norms, costs, out=costs), count)
        return found

    return search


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
