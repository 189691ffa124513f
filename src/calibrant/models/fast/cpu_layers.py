"""What this CPU can do, and linear layers that make use of it at inference.

On x86, torch sends float32 products to MKL, which leaves the AVX-512 of AMD's processors unused. oneDNN, which torch
also ships, uses it, and can keep bfloat16 weights ready where autocast would convert them on every call.
"""

import platform
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from calibrant.models.recipe import Precision

# oneDNN's layout of a weight suits the number of rows that it is told to expect, and works for any.
_EXPECTED_ROWS = 512


def cpu_capabilities() -> Mapping[str, Any]:
    """The CPU's `cpu_name`, and a true entry for each instruction set that it has."""
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    # Before torch 2.11. Outside Linux nothing is known, and so everything runs in plain float32.
    info = Path("/proc/cpuinfo")
    words = info.read_text().replace("avx512f", "avx512_f").split() if info.exists() else []
    return dict.fromkeys(words, True) | {"cpu_name": "AMD" if "AuthenticAMD" in words else platform.machine()}


def lay_out_weights(body: nn.Module, precision: Precision) -> None:
    """Gives each linear layer of a trained `body` a copy of its weights in `precision` and in oneDNN's own layout."""
    if not _is_faster_in_onednn(body, precision):
        return
    dtype = getattr(torch, precision)
    for layer in body.modules():
        # A subclass may compute something else, so it is left alone.
        if type(layer) is nn.Linear and "forward" not in vars(layer):
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().to(dtype), _EXPECTED_ROWS)
            bias = None if layer.bias is None else layer.bias.detach()
            vars(layer)["forward"] = partial(_laid_out_linear, layer, weight, bias)


def _laid_out_linear(layer: nn.Linear, weight: Tensor, bias: Tensor | None, states: Tensor) -> Any:
    # The copy has no gradient, and a layer that is called outside autocast, as a pooler is, stays in float32.
    wanted = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else states.dtype
    if torch.is_grad_enabled() or wanted != weight.dtype or not states.is_cpu or not states.numel():
        return nn.functional.linear(states, layer.weight, layer.bias)
    return torch.ops.mkldnn._linear_pointwise(states.to(wanted), weight, bias, "none", [], "")


def _is_faster_in_onednn(body: nn.Module, precision: Precision) -> bool:
    if not (next(body.parameters()).is_cpu and platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()):
        return False
    if precision == "bfloat16":
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    # With AVX2 alone, MKL is the faster of the two on AMD as well.
    cpu = cpu_capabilities()
    return precision == "float32" and "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_f"))
