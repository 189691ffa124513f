"""FAISS's exact index, from faiss-cpu or faiss-gpu."""

import importlib.util
import os
import sys
from functools import cache
from typing import Any

from calibrant._environment import survive_forks
from calibrant.arrays import Floats

_KIND_OF_CPU = "OPENBLAS_CORETYPE"
# OpenBLAS's kernels, the fastest first, with the instructions that each needs.
_KERNELS = {
    "SkylakeX": ("AVX2", "FMA3", "AVX512F", "AVX512CD", "AVX512BW", "AVX512DQ", "AVX512VL"),
    "Haswell": ("AVX2", "FMA3"),
}
_MOST_FOUND_ON_GPU = 2048
_NUMBERS_WORTH_A_PRODUCT = 4096
_QUERIES_BY_ROWS = 1024, 8192


def flat_index(reference: Floats, device: str, count: int) -> Any:
    """An index of `reference` on `device`, or None if FAISS cannot find `count` rows there, or only slowly."""
    # On macOS, FAISS's OpenMP and torch's cannot share a process.
    if sys.platform == "darwin" or not importlib.util.find_spec("faiss"):
        return None
    faiss, knows_cpu = load_faiss()
    if not (knows_cpu if device == "cpu" else count <= _MOST_FOUND_ON_GPU and faiss.get_num_gpus()):
        return None
    index = faiss.IndexFlatL2(reference.shape[1])
    if device != "cpu":
        index = faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), int(device.partition(":")[2] or 0), index)
    index.add(reference)
    return index


@cache
def load_faiss() -> tuple[Any, bool]:
    """The module, and whether its BLAS knows the CPU, which it can only be told while it loads."""
    is_ours = "faiss" not in sys.modules
    told = blas_kernels() if is_ours else {}
    os.environ.update(told)
    try:
        import faiss
    finally:
        # Other libraries, and child processes, have newer copies of OpenBLAS that choose better by themselves.
        for name in told:
            os.environ.pop(name, None)
    if is_ours:
        # As it comes, it reads every row again for each query unless there are hundreds, at up to 7 times the cost.
        usual = faiss.cvar.distance_compute_blas_threshold
        faiss.cvar.distance_compute_blas_threshold = min(usual, _NUMBERS_WORTH_A_PRODUCT)
        # On two threads, its own blocks of 4,096 queries by 1,024 rows take half as long again.
        faiss.cvar.distance_compute_blas_query_bs, faiss.cvar.distance_compute_blas_database_bs = _QUERIES_BY_ROWS
    survive_forks()
    return faiss, is_ours or not blas_kernels()


def blas_kernels() -> dict[str, str]:
    """The variable that names this CPU's kernels, unless the user has set it.

    The OpenBLAS in FAISS's wheel takes a CPU that it does not know for one of 2004, and is then several times slower.
    """
    # What the CPU and the system both support. FAISS reads the same table.
    has = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    usable = [name for name, needs in _KERNELS.items() if all(map(has.get, needs))]
    return {_KIND_OF_CPU: usable[0]} if usable and _KIND_OF_CPU not in os.environ else {}
