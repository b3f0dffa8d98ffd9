"""Measures how far rounding alone moves a model's outputs, by running it with its rounding disturbed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.samples import Feed
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel
from modelbuild_rules.shared.graphs.inference import infer_values

#: Runs the reference again on these feeds, as another correct runtime might round.
Rerun = Callable[[Sequence[Feed]], list[Feed]]

#: How many of its type's epsilons a long sum is moved by, at most, beside its own size and its neighbours'.
SUM_EPSILONS = 8
QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")

# Runtimes add these up in different orders. Other results must stay as they are: `1 - mask` has to be 0.
_SUMS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "GRU", "LSTM", "RNN", "Attention", "ReduceMean"}
_SUMS |= {"GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization"}
# These turn the last bit of a large argument into the first of their result.
_PERIODIC = {"Cos", "Sin", "Tan"}
_EPSILONS: dict[int, float] = {onnx.TensorProto.FLOAT: 2.0**-23, onnx.TensorProto.DOUBLE: 2.0**-52}


def rerun_of(model: OnnxModel) -> Rerun:
    return lambda feeds: Reference(with_disturbed_sums(model), repeatable=True).run(feeds)


def with_disturbed_sums(model: OnnxModel) -> OnnxModel:
    model = model.copy()
    graph, types = model.proto.graph, infer_values(model.proto)
    names = walk.Names(graph)
    nodes: list[onnx.NodeProto] = []

    def emit(operator: str, *inputs: str, **attributes: Any) -> str:
        result = names.fresh(f"noise_{len(nodes)}")
        nodes.append(helper.make_node(operator, inputs, [result], **attributes))
        return result

    def disturbed(value: str, bound: float) -> str:
        # A sum that cancels out still carries the rounding of its terms, which are of the usual size.
        size = emit("Abs", value)
        size = emit("Add", size, emit("ReduceMean", size, keepdims=0))
        random = emit("RandomUniformLike", value, low=-bound, high=bound, seed=float(len(nodes)))
        return emit("Add", value, emit("Mul", size, random))

    for node in graph.node:
        source = types.get(node.input[0]) if node.input else None
        bound = SUM_EPSILONS * _EPSILONS.get(source.elem_type, 0) if source else 0
        if bound and node.op_type in _PERIODIC:
            node.input[0] = disturbed(node.input[0], bound / SUM_EPSILONS)
        nodes.append(node)
        if bound and node.op_type in _SUMS and (result := node.output[0]):
            node.output[0] = names.fresh(f"{result}_exact")
            disturbed(node.output[0], bound)
            nodes[-1].output[0] = result
    walk.set_nodes(graph, nodes)
    return model


def with_disturbed_quantizers(model: OnnxModel) -> OnnxModel:
    """The model with each value moved by up to one part in 10,000 just before it is quantized."""
    model = model.copy()
    graph = model.proto.graph
    names, varying = walk.Names(graph), walk.activations(graph)
    fast, small = names.fresh("frequency"), names.fresh("amplitude")
    graph.initializer.append(numpy_helper.from_array(np.array(1e4, np.float32), fast))
    graph.initializer.append(numpy_helper.from_array(np.array(1e-4, np.float32), small))
    stored = {tensor.name: tensor.data_type for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        is_half = any(stored.get(name) == onnx.TensorProto.FLOAT16 for name in node.input[1:2])
        if node.op_type in QUANTIZERS and node.input[0] in varying and not is_half:
            value = source = node.input[0]
            for operator, *others in (
                ["Mul", fast],
                ["Sin"],
                ["Mul", small],
                ["Mul", source],
                ["Add", source],
            ):
                nodes.append(helper.make_node(operator, [value, *others], [names.fresh(f"{source}_jitter")]))
                value = nodes[-1].output[0]
            node.input[0] = value
        nodes.append(node)
    walk.set_nodes(graph, nodes)
    return model
