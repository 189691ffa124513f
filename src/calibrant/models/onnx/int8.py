"""Rewrites a transformer's ONNX graph to multiply in int8. Heads, pooling and attention's own products stay float32.

ONNX Runtime's own quantiser has one scale for all of a text's activations, which a few large channels then set.
Dividing each channel by the root of its usual peak, and multiplying the weights by that, halves the error
(after Xiao et al. 2023).
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass, TopologicalSortPass

from calibrant.arrays import Floats

# Seven bits. Without VNNI, x86 adds two products in 16 bits, and 2 × 255 × 127 would saturate there and not elsewhere.
_LARGEST_WEIGHT = 63
_LARGEST_EMBEDDING = 127
_CONTRIB = "com.microsoft"


class _Product(NamedTuple):
    """`result` is states @ weight + bias."""

    result: ir.Value
    states: ir.Value
    weight: Floats
    bias: ir.Value | None


def quantise(model: ir.Model, run: Callable[[ir.Model], Iterable[Mapping[str, Any]]]) -> None:
    """In place. `run` gives a model's outputs, by name, for each of some typical texts."""
    graph, body = model.graph, _body(model.graph)
    products = [product for node in body if (product := _as_product(node))]
    inputs = list(dict.fromkeys(product.states for product in products))
    # From the end, since one product's result may be the next one's states.
    for states, peaks in zip(inputs[::-1], _peaks(model, inputs, run)[::-1], strict=True):
        # A channel that was quiet on these texts must not be blown up on others.
        divisors = np.sqrt(np.maximum(peaks, max(float(np.median(peaks)), 1e-6)))
        evened = _add(graph, "Mul", states, (1 / divisors).astype(np.float32))
        for product in (each for each in products if each.states is states):
            weight, scales = _rounded(product.weight * divisors[:, None], _LARGEST_WEIGHT, axis=0)
            result = _add(
                graph, "DynamicQuantizeMatMul", evened, weight, scales[0], None, product.bias, domain=_CONTRIB
            )
            product.result.replace_all_uses_with(result)
    _quantise_vocabulary(graph, body)
    graph.opset_imports[_CONTRIB] = 1
    ir.passes.Sequential(TopologicalSortPass(), RemoveUnusedNodesPass(), NameFixPass())(model)


def _body(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that lead to the last states, whose mean every graph gives last."""
    needed, nodes = {graph.outputs[-1]}, []
    for node in reversed(graph):
        if needed.intersection(node.outputs):
            needed.update(filter(None, node.inputs))
            nodes.append(node)
    return nodes[::-1]


def _as_product(node: ir.Node) -> _Product | None:
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    is_plain = not settings.get("transA") and settings.get("alpha", 1) == settings.get("beta", 1) == 1
    if node.op_type not in ("MatMul", "Gemm") or not is_plain or (weight := _matrix(node.inputs[1])) is None:
        return None
    states, _, bias, *_ = (*node.inputs, None)
    assert states is not None
    product = _Product(node.outputs[0], states, weight.T if settings.get("transB") else weight, bias)
    return product if bias is not None else _with_bias(product)


def _with_bias(product: _Product) -> _Product:
    """torch adds a layer's bias in a node of its own, and those cost a short text a tenth of its time."""
    users = list(product.result.consumers())
    if len(users) == 1 and users[0].op_type == "Add":
        for bias in filter(None, users[0].inputs):
            if bias.const_value is not None and tuple(bias.const_value.shape) == product.weight.shape[1:]:
                return product._replace(result=users[0].outputs[0], bias=bias)
    return product


def _matrix(value: ir.Value | None) -> Floats | None:
    """The value, if it is a constant matrix of floats. One that layers share comes through a transposition."""
    source = value.producer() if value else None
    if source is not None and source.op_type == "Transpose":
        matrix = _matrix(source.inputs[0])
        return None if matrix is None else matrix.T
    tensor = value.const_value if value else None
    return (
        tensor.numpy() if tensor is not None and tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) == 2 else None
    )


def _peaks(
    model: ir.Model, values: list[ir.Value], run: Callable[[ir.Model], Iterable[Mapping[str, Any]]]
) -> list[Floats]:
    """For each value, each channel's largest magnitude."""
    usual = len(model.graph.outputs)
    model.graph.outputs.extend(values)
    names = [str(value.name) for value in values]
    peaks: list[Any] = [0] * len(names)
    for found in run(model):
        largest = (np.abs(found[name]).reshape(-1, found[name].shape[-1]).max(0) for name in names)
        peaks = list(map(np.maximum, peaks, largest))
    while len(model.graph.outputs) > usual:
        model.graph.outputs.pop()
    return peaks


def _quantise_vocabulary(graph: ir.Graph, body: list[ir.Node]) -> None:
    """The longest table of embeddings is half of a small model's size. Each of its rows gets a scale."""
    lookups = [node for node in body if node.op_type == "Gather" and not node.attributes.get_int("axis")]
    tables = {node.inputs[0]: matrix for node in lookups if (matrix := _matrix(node.inputs[0])) is not None}
    for table in sorted(tables, key=lambda each: len(tables[each]))[-1:]:
        rows, scales = (_constant(graph, part) for part in _rounded(tables[table], _LARGEST_EMBEDDING, axis=1))
        for node in (each for each in lookups if each.inputs[0] is table):
            found = _add(graph, "Cast", _add(graph, "Gather", rows, node.inputs[1]), to=int(ir.DataType.FLOAT))
            node.outputs[0].replace_all_uses_with(
                _add(graph, "Mul", found, _add(graph, "Gather", scales, node.inputs[1]))
            )


def _rounded(matrix: Floats, largest: int, axis: int) -> tuple[Any, Any]:
    """Whole numbers up to `largest`, and the scales that bring them back."""
    scales = (np.abs(matrix).max(axis, keepdims=True).clip(min=1e-12) / largest).astype(np.float32)
    return np.round(matrix / scales).astype(np.int8), scales


def _add(graph: ir.Graph, operator: str, *inputs: Any, domain: str = "", **attributes: int) -> ir.Value:
    """Appends a node, and returns its output. An array among the inputs becomes a constant."""
    values = [_constant(graph, each) if isinstance(each, np.ndarray) else each for each in inputs]
    node = ir.node(operator, values, attributes, domain=domain, outputs=[ir.val(f"int8_result_{len(graph)}")])
    graph.append(node)
    return node.outputs[0]


def _constant(graph: ir.Graph, array: Any) -> ir.Value:
    name = f"int8_constant_{len(graph.initializers)}"
    graph.register_initializer(value := ir.val(name, const_value=ir.tensor(np.ascontiguousarray(array), name=name)))
    return value
