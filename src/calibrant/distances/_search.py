"""Exact nearest-neighbour search, through whichever library suits the device."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from calibrant.arrays import Floats, Integers

# Queries and k, to the indices of each query's k nearest rows.
Search = Callable[[Floats, int], Integers]

_FAISS_GPU_MAX_K = 2048
_SCORES_AT_ONCE = 2**26


def open_search(reference: Floats, device: str, k: int) -> Search:
    # On macOS, FAISS and torch each bring an OpenMP runtime, and the two are reported to crash.
    if sys.platform == "darwin" or importlib.util.find_spec("faiss") is None:
        return torch_search(reference, device)
    import faiss

    if device != "cpu" and (faiss.get_num_gpus() == 0 or k > _FAISS_GPU_MAX_K):
        return torch_search(reference, device)
    index: Any = faiss.IndexFlatL2(reference.shape[1])
    if device != "cpu":
        index = faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), int(device.partition(":")[2] or 0), index)
    index.add(reference)
    return lambda queries, count: np.asarray(index.search(queries, count)[1])


def torch_search(reference: Floats, device: str) -> Search:
    import torch

    rows = torch.as_tensor(reference, device=device)
    half_norms = (rows * rows).sum(1) / 2

    def search(queries: Floats, count: int) -> Integers:
        blocks = torch.as_tensor(queries, device=device).split(max(_SCORES_AT_ONCE // len(rows), 1))
        return torch.cat([(block @ rows.T - half_norms).topk(count).indices for block in blocks]).cpu().numpy()

    return search
