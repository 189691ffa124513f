"""FAISS at its best. The OpenBLAS in its wheel takes a CPU that it does not know for one of 2004."""

import os
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch

_KERNELS = {"AVX512": "SkylakeX", "AVX2": "Haswell"}


def working_blas() -> dict[str, str]:
    """The variable that names this CPU's kernels. OpenBLAS reads it when it is loaded."""
    kernels = _KERNELS.get(torch.backends.cpu.get_cpu_capability())
    return {"OPENBLAS_CORETYPE": kernels} if kernels else {}


def import_faiss() -> Any:
    with patch.dict(os.environ, working_blas()):
        return import_module("faiss")
