"""The step that converts a float32 graph to fp16, keeping in float32 what overflows or loses too much.

Weights are stored in fp16 under their own names. Products run in fp16, and so do simple operations on
their results. Norms, softmax, reductions and whatever meets a constant, such as a mask, run in float32.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from modelbuild.api import ActionError, Context, suggest
from modelbuild_rules.onnx.learned_scales import has_quantizers
from modelbuild_rules.onnx.steps import HalfArguments
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel
from modelbuild_rules.shared.graphs.inference import infer_values

_HALF, _FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT

_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_SIMPLE = {"Add", "Concat", "Expand", "Flatten", "Gather", "Identity", "LeakyRelu", "MaxPool", "Neg", "Relu"}
_SIMPLE |= {"Reshape", "Shape", "Slice", "Split", "Squeeze", "Sub", "Transpose", "Unsqueeze"}


def convert(context: Context) -> None:
    model = OnnxModel.read(context.input("model"))
    if has_quantizers(model.proto.graph):
        raise ActionError('the model was trained for int8, and keeps its scales. Remove precision = "fp16".')
    to_half(model, _kept_nodes(model.proto.graph, HalfArguments.of(context).keep_fp32))
    model.write(context.out)


def with_rounding(model: OnnxModel) -> OnnxModel:
    """The model with each fp16 value really rounded, as it is on a device that computes in fp16.

    On processors, ONNX Runtime keeps float32 between fp16 nodes, which hides overflow. It cannot see
    through a sequence.
    """
    model = model.copy()
    graph, types = model.proto.graph, infer_values(model.proto)
    names, varying = walk.Names(graph), walk.activations(graph)
    first = names.fresh("first")
    nodes = [helper.make_node("Constant", [], [first], value_int=0)]
    for node in graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in varying and name in types and types[name].elem_type == _HALF:
                node.output[index], held = names.fresh(f"{name}_unrounded"), names.fresh(f"{name}_held")
                nodes.append(helper.make_node("SequenceConstruct", [node.output[index]], [held]))
                nodes.append(helper.make_node("SequenceAt", [held, first], [name]))
    walk.set_nodes(graph, nodes)
    return model


def _kept_nodes(graph: onnx.GraphProto, patterns: list[str]) -> set[str]:
    kept = set()
    for pattern in patterns:
        found = {n.name for n in graph.node if pattern == n.op_type or walk.is_within(n.name, pattern)}
        if not found:
            modules = {node.name.partition("/")[0] for node in graph.node}
            raise ActionError(f"keep_fp32: '{pattern}' matches no node. {suggest(pattern, modules)}")
        kept |= found
    return kept


def to_half(model: OnnxModel, kept: set[str]) -> None:
    """Every value keeps its name, so that the two graphs can be compared node by node."""
    graph = model.proto.graph
    del graph.value_info[:]
    types = {n: _FLOAT for n, value in infer_values(model.proto).items() if value.elem_type == _FLOAT}
    # Outputs keep their declared type, and branches and loops are left as they are.
    pinned = {value.name for value in graph.output}
    pinned |= {name for node in graph.node if any(walk.subgraphs(node)) for name in walk.reads(node)}
    exact = {n for node in graph.node if node.op_type == "BatchNormalization" for n in node.input[3:]}
    exact |= {name for node in graph.node if node.name in kept for name in node.input}
    for tensor in graph.initializer:
        if tensor.name in types and tensor.name not in pinned | exact:
            array = model.array(tensor)
            if array.ndim and np.abs(array).max(initial=0) <= np.finfo(np.float16).max:
                tensor.CopyFrom(numpy_helper.from_array(array.astype(np.float16), tensor.name))
                types[tensor.name] = _HALF

    names = walk.Names(graph)
    nodes: list[onnx.NodeProto] = []
    casts: dict[str, str] = {}

    def as_type(name: str, wanted: int) -> str:
        if types.get(name, wanted) == wanted:
            return name
        if name not in casts:
            casts[name] = names.fresh(f"{name}_{'fp16' if wanted == _HALF else 'fp32'}")
            nodes.append(helper.make_node("Cast", [name], [casts[name]], f"{casts[name]}/Cast", to=wanted))
        return casts[name]

    too_large = {tensor.name for tensor in graph.initializer if tensor.data_type == _FLOAT}
    for node in graph.node:
        present = {types[name] for name in node.input if name in types}
        is_half = (
            bool(present)
            and node.name not in kept
            and all(name in types or node.op_type not in _PRODUCTS for name in node.input if name)
        )
        is_half &= (node.op_type in _PRODUCTS and not too_large.intersection(node.input)) or (
            node.op_type in _SIMPLE and present == {_HALF}
        )
        node.input[:] = [as_type(name, _HALF if is_half else _FLOAT) for name in node.input]
        nodes.append(node)
        for index, name in enumerate(node.output):
            if is_half and name in types and name in pinned:
                casts[name] = node.output[index] = names.fresh(f"{name}_fp16")
                nodes.append(helper.make_node("Cast", [casts[name]], [name], f"{name}/Cast", to=_FLOAT))
            elif is_half and name in types:
                types[name] = _HALF
    walk.set_nodes(graph, nodes)
