"""Faster forms of torch's linear and dropout layers, for a CPU.

On x86, torch sends float32 products to MKL, which leaves the AVX-512 of AMD's processors unused. oneDNN, which torch
also ships, uses it, and can keep bfloat16 weights ready where autocast would convert them on every call.
"""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from calibrant.models.recipe import Precision

# oneDNN's layout of a weight suits the number of rows that it is told to expect, and works for any.
_EXPECTED_ROWS = 512
_DROPOUT_LEVELS = 2**16


def lay_out_weights(body: nn.Module, precision: Precision) -> None:
    """Gives each linear layer of a trained `body` a copy of its weights in `precision` and in oneDNN's own layout."""
    if not _is_faster_in_onednn(body, precision):
        return
    dtype = getattr(torch, precision)
    for layer in _layers(body, nn.Linear):
        weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().to(dtype), _EXPECTED_ROWS)
        bias = None if layer.bias is None else layer.bias.detach()
        layer.forward = partial(_laid_out_linear, layer, weight, bias)


@contextmanager
def training_layers(body: nn.Module, precision: Precision) -> Iterator[None]:
    """While it is open, the layers of `body` take the forms that train fastest on this CPU."""
    replaced: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    if next(body.parameters()).is_cpu:
        replaced |= {layer: partial(dropout, rate=layer.p) for layer in _layers(body, nn.Dropout) if layer.training}
    if precision == "float32" and _is_faster_in_onednn(body, precision):
        replaced |= {layer: partial(_onednn_linear, layer) for layer in _layers(body, nn.Linear)}
    for layer, forward in replaced.items():
        layer.forward = forward
    try:
        yield
    finally:
        for layer in replaced:
            del layer.forward


def dropout(states: Tensor, rate: float) -> Tensor:
    """torch's own draws one number at a time. This cuts four from each 64 bits, seeded by torch's generator."""
    if not 0 < rate < 1:
        return nn.functional.dropout(states, rate)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((states.numel() + 3) // 4)
    kept = bits.view(np.uint16)[: states.numel()] >= round(rate * _DROPOUT_LEVELS)
    # The scale is applied apart from the mask, where 16 bits would round it.
    return states * torch.from_numpy(kept.view(np.uint8)).view(states.shape).to(states.dtype) * (1 / (1 - rate))


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(states, weight)
        return _product(states, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        states, weight = context.saved_tensors
        by_output, inputs = gradients[0].reshape(-1, len(weight)), states.reshape(-1, weight.shape[1])
        by_bias = by_output.sum(0) if context.needs_input_grad[2] else None
        return _product(gradients[0], weight.T), _product(by_output.T, inputs.T), by_bias


def _onednn_linear(layer: nn.Linear, states: Tensor) -> Any:
    return _OneDnnLinear.apply(states, layer.weight, layer.bias)  # type: ignore[no-untyped-call]


def _laid_out_linear(layer: nn.Linear, weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
    # The copy has no gradient, and a layer that is called outside autocast, as a pooler is, stays in float32.
    wanted = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else states.dtype
    if torch.is_grad_enabled() or wanted != weight.dtype or not states.is_cpu or not states.numel():
        return nn.functional.linear(states, layer.weight, layer.bias)
    return _product(states.to(wanted), weight, bias)


def _product(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """states @ weight.T + bias"""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")
    return product


def _layers(body: nn.Module, kind: type[nn.Module]) -> list[Any]:
    """A subclass may compute something else, so it is left alone."""
    return [layer for layer in body.modules() if type(layer) is kind and "forward" not in vars(layer)]


def _is_faster_in_onednn(body: nn.Module, precision: Precision) -> bool:
    if not (next(body.parameters()).is_cpu and platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()):
        return False
    if precision == "bfloat16":
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    # With AVX2 alone, MKL is the faster of the two on AMD as well.
    cpu = torch.cpu.get_capabilities()
    return precision == "float32" and "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_f"))
