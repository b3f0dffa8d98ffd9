"""Brings a graph with fake quantizers to the form that runtimes make integer kernels of. No value changes."""

import onnx
from onnx import helper, numpy_helper

from modelbuild_rules.onnx.steps import QuantizedResults
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# These give only zeros and values that they were given, so their results are quantized if those are.
_CARRIERS = {
    "Flatten",
    "Identity",
    "MaxPool",
    "Relu",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}
_ROLES = ("q_values", "q_scale", "q_zero_point")


def has_quantizers(graph: onnx.GraphProto) -> bool:
    return any(node.op_type == "DequantizeLinear" for node in graph.node)


def to_integers(model: OnnxModel) -> QuantizedResults:
    graph = model.proto.graph
    _store_operands(model)
    _mark_carried(graph)
    walk.prune(graph)
    decoded = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    for node in graph.node:
        if node.op_type == "Transpose" and node.input[0] in decoded:
            decoded.add(node.output[0])
    products = [node for node in graph.node if node.op_type in _PRODUCTS]
    floats = [node.name for node in products if not decoded.issuperset(node.input[:2])]
    return QuantizedResults(int8_layers=len(products) - len(floats), float_layers=floats)


def _store_operands(model: OnnxModel) -> None:
    """Rounds the weights now. They and the scales are initializers, so retraining changes only parameters."""
    graph = model.proto.graph
    known, names, wishes = {tensor.name for tensor in graph.initializer}, walk.Names(graph), {}
    for node in graph.node:
        if known.issuperset(walk.reads(node)):
            known.update(node.output)
        if node.op_type == "DequantizeLinear":
            for name, role in zip(node.input, _ROLES, strict=False):
                if name in known and name not in wishes:
                    wishes[name] = names.fresh(f"{node.name.partition('/')[0]}.{role}")
    constant = model.copy()
    walk.keep(constant.proto.graph.node, lambda node: node.output[0] in known)
    del constant.proto.graph.input[:]
    for name, array in Reference(constant, list(wishes))({}).items():
        graph.initializer.append(numpy_helper.from_array(array, wishes[name]))
    for node in graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            node.input[:] = [wishes.get(name, name) for name in node.input]


def _mark_carried(graph: onnx.GraphProto) -> None:
    """Training puts no quantizer after a ReLU or a pool, but the next product has to be told of the scale."""
    names, nodes = walk.Names(graph), list[onnx.NodeProto]()
    grids: dict[str, list[str]] = {}
    carried: set[str] = set()
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and walk.attribute(node, "axis") is None:
            grids[node.output[0]] = list(node.input[1:])
        elif node.op_type in _CARRIERS and node.input[0] in grids:
            grids[node.output[0]] = grids[node.input[0]]
            carried.add(node.output[0])
        elif node.op_type in _PRODUCTS and (source := node.input[0]) in carried:
            for operator in ("QuantizeLinear", "DequantizeLinear"):
                result = names.fresh(f"{source}_{operator}")
                nodes.append(helper.make_node(operator, [node.input[0], *grids[source]], [result], result))
                node.input[0] = result
        nodes.append(node)
    walk.set_nodes(graph, nodes)
