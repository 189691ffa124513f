"""Exact nearest-neighbour search, through whichever library suits the device."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from calibrant._environment import survive_forks
from calibrant.arrays import Floats, Integers

# Queries and k, to the indices of each query's k nearest rows.
Search = Callable[[Floats, int], Integers]

_FAISS_GPU_MAX_K = 2048


def open_search(reference: Floats, device: str, k: int) -> Search:
    survive_forks()
    if not _faiss_suits(device, k):
        from calibrant.torch_search import torch_search

        return torch_search(reference, device)
    import faiss

    index: Any = faiss.IndexFlatL2(reference.shape[1])
    if device != "cpu":
        index = faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), int(device.partition(":")[2] or 0), index)
    index.add(reference)
    return lambda queries, count: np.asarray(index.search(queries, count)[1])


def _faiss_suits(device: str, k: int) -> bool:
    # On macOS, FAISS and torch each bring an OpenMP runtime, and the two are reported to crash.
    if sys.platform == "darwin" or importlib.util.find_spec("faiss") is None:
        return False
    import faiss

    return device == "cpu" or (faiss.get_num_gpus() > 0 and k <= _FAISS_GPU_MAX_K)
