"""Prepares a float graph for quantizing: each product reads stored weights, with its batch norm folded in.

What is folded follows from the wiring alone, never from the weights' values.
"""

import math

import numpy as np
import onnx
from onnx import numpy_helper

from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel
from modelbuild_rules.shared.graphs.inference import infer_values, resolve_casts

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
RECURRENT = ("GRU", "LSTM", "RNN")

# A float tensor with a state_dict name must hold that very tensor, or `set_params` would mislead.
_FOLDED = ".folded"


def folded(original: OnnxModel) -> OnnxModel:
    model = original.copy()
    graph = model.proto.graph
    del graph.value_info[:]
    resolve_casts(model.proto)
    _drop_copies(model.proto)
    if any(node.op_type in RECURRENT for node in graph.node):
        _store_known_extents(model.proto)
    _store_computed_weights(model)
    _fold_batch_norms(model)
    walk.prune(graph)
    return model


def source_name(name: str) -> str:
    """The state_dict name of the tensor from which this one was folded."""
    return name.partition(_FOLDED)[0]


def output_axis(node: onnx.NodeProto) -> int:
    """The axis of a product's weight that counts its output channels."""
    return 0 if node.op_type == "Conv" or walk.attribute(node, "transB") else 1


def bias_of(node: onnx.NodeProto) -> str:
    return node.input[2] if len(node.input) > 2 else ""


def is_plain(node: onnx.NodeProto) -> bool:
    """Whether a product is just `input x weight + bias`, with one axis of its weight for the channels."""
    if node.op_type == "ConvTranspose":
        return bool(walk.attribute(node, "group", 1) == 1)
    factors = (walk.attribute(node, name, 1) for name in ("alpha", "beta"))
    return all(factor == 1 for factor in factors) and not walk.attribute(node, "transA")


def along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """`values`, shaped to broadcast along one axis."""
    return values.reshape([-1 if other == axis else 1 for other in range(rank)])


def _drop_copies(proto: onnx.ModelProto) -> None:
    graph = proto.graph
    outputs = {output.name for output in graph.output}
    sources: dict[str, str] = {}
    for node in graph.node:
        if node.op_type == "Identity" and node.output[0] not in outputs:
            sources[node.output[0]] = sources.get(node.input[0], node.input[0])
    walk.keep(graph.node, lambda node: node.output[0] not in sources)
    walk.rename(graph, sources)


def _store_known_extents(proto: onnx.ModelProto) -> None:
    """The exporter reorders a cell's gates by the width of its state, which it asks of an activation."""
    types = infer_values(proto)
    for node in proto.graph.node:
        if node.op_type == "Shape" and node.input[0] in types and types[node.input[0]].HasField("shape"):
            dims = types[node.input[0]].shape.dim[
                walk.attribute(node, "start", 0) : walk.attribute(node, "end")
            ]
            if all(dim.HasField("dim_value") for dim in dims):
                value = numpy_helper.from_array(np.array([dim.dim_value for dim in dims], np.int64))
                node.CopyFrom(onnx.helper.make_node("Constant", [], node.output, node.name, value=value))


def _store_computed_weights(model: OnnxModel) -> None:
    """Evaluates the weights that the graph transposes, splits or normalizes before it uses them."""
    graph = model.proto.graph
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    # For each constant, the initializers whose values it is made of.
    origins = {name: {name} for name in sizes}
    for node in graph.node:
        is_fixed = not node.op_type.startswith(("Random", "Bernoulli", "DequantizeLinear"))
        if is_fixed and all(name in origins for name in walk.reads(node)):
            read = () if node.op_type == "Shape" else walk.reads(node)
            origins |= {
                result: {origin for name in read for origin in origins[name]} for result in node.output
            }
    products = [node for node in graph.node if node.op_type in PRODUCTS and node.input[1] in origins]
    wanted = {name for node in products for name in node.input[1:] if name in origins and name not in sizes}
    norms = (node for node in graph.node if node.op_type == "BatchNormalization")
    wanted |= {name for node in norms for name in node.input[1:] if name in origins and name not in sizes}
    cells = (node for node in graph.node if node.op_type in RECURRENT)
    wanted |= {name for node in cells for name in node.input[1:3] if name in origins and name not in sizes}
    if not wanted:
        return
    constants = model.copy()
    del constants.proto.graph.input[:]
    values = Reference(constants, sorted(wanted), repeatable=True)({})

    names, stored = walk.Names(graph), {}
    for name in sorted(wanted):
        source = max(sorted(origins[name]), key=sizes.__getitem__, default=name)
        stored[name] = names.fresh(source + _FOLDED)
        graph.initializer.append(numpy_helper.from_array(values[name], stored[name]))
    for node in products:
        # The exporter spells "no bias" as computed zeros.
        if (bias := bias_of(node)) in wanted and not origins[bias] and not values[bias].any():
            del node.input[2]
    for node in graph.node:
        node.input[:] = [stored.get(name, name) for name in node.input]


def _fold_batch_norms(model: OnnxModel) -> None:
    graph = model.proto.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    producers, readers, names = walk.producers(graph), walk.readers(graph), walk.Names(graph)
    outputs = {output.name for output in graph.output}
    for norm in [node for node in graph.node if node.op_type == "BatchNormalization"]:
        node = producers.get(norm.input[0])
        if not node or node.op_type not in ("Conv", "ConvTranspose", "Gemm") or not is_plain(node):
            continue
        is_private = len(readers[norm.input[0]]) == 1 and norm.input[0] not in outputs
        needed = [name for name in (*node.input[1:], *norm.input[1:]) if name]
        if not is_private or len(norm.output) > 1 or not all(name in stored for name in needed):
            continue
        weight = model.array(stored[node.input[1]])
        gain, shift, mean, variance = (model.array(stored[n]).astype(np.float64) for n in norm.input[1:])
        gain = gain / np.sqrt(variance + walk.attribute(norm, "epsilon", 1e-5))
        bias = model.array(stored[bias_of(node)]) if bias_of(node) else 0
        arrays = (weight * along(gain, output_axis(node), weight.ndim), (bias - mean) * gain + shift)
        replaced = (node.input[1], bias_of(node) or norm.input[2])
        del node.input[1:]
        for old, array in zip(replaced, arrays, strict=True):
            node.input.append(name := names.fresh(source_name(old) + _FOLDED))
            graph.initializer.append(numpy_helper.from_array(array.astype(weight.dtype), name))
        # The product takes over the norm's result, and the norm is left without readers.
        node.output[0], norm.output[0] = norm.output[0], node.output[0]
