"""Splits an ONNX model into its structure and its weights, so that compiling outlives retraining.

In the structure, a parameter is an initializer that has a name, a type and a shape but no data.
Importing this module does not import TVM.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, external_data_helper, helper, numpy_helper

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.feedback import KEY
from modelbuild_compiler.frontend.bounded import BOUNDED_PAIRS, has_bounded_pairs
from modelbuild_compiler.frontend.grouped import with_packed_groups
from modelbuild_compiler.frontend.narrow import widen_stored

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
# For each operator, the first of the inputs whose values decide shapes or generated code.
_FIRST_STRUCTURAL_INPUT = {
    **dict.fromkeys(["BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow", "If", "Range"], 0),
    **dict.fromkeys((f"Reduce{name}" for name in _REDUCTIONS.split()), 1),
    **dict.fromkeys(["AffineGrid", "CumSum", "Dropout", "Expand", "OneHot", "Pad", "Pow", "Reshape"], 1),
    **dict.fromkeys(["Resize", "SequenceAt", "Slice", "Split", "SplitToSequence", "Squeeze", "Tile"], 1),
    **dict.fromkeys(["DFT", "STFT", "TopK", "Trilu", "Unsqueeze", "Upsample"], 1),
    **dict.fromkeys(["CenterCropPad", "Col2Im", "CumProd", "SequenceErase", "Unpack"], 1),
    "MelWeightMatrix": 0,
    "Compress": 1,
    "NonMaxSuppression": 2,
    **dict.fromkeys(["MaxUnpool", "SequenceInsert"], 2),
}
# The positions of a quantized operand and of its zero point.
_ZERO_POINTS = {
    "DequantizeLinear": (0, 2),
    "MatMulInteger": (1, 3),
    "ConvInteger": (1, 3),
    "QLinearConv": (3, 5),
    "QLinearMatMul": (3, 5),
    "QGemm": (3, 5),
    "QAttention": (1, 7),
    "MatMulIntegerToFloat": (1, 5),
    "DynamicQuantizeMatMul": (1, 3),
}


@dataclass(frozen=True)
class SplitModel:
    """`graph` serializes to equal bytes for equal structures. `values` are in the order of its parameters."""

    graph: onnx.ModelProto
    values: dict[str, np.ndarray]


def split_model(source: Path | onnx.ModelProto) -> SplitModel:
    """Separate the parameters from a model. External data is mapped, not read, so it may be of any size."""
    if isinstance(source, Path):
        model, folder = onnx.load(source, load_external_data=False), source.parent
    else:
        model, folder = source, Path()
    nodes, tensors = with_packed_groups(model.graph, all_nodes(model.graph))
    stored = {tensor.name: _array(tensor, folder) for tensor in tensors}
    used = {name for node in all_nodes(model.graph) for name in node.input}
    used.update(output.name for output in model.graph.output)

    structure = onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=sorted(model.opset_import, key=lambda opset: opset.domain),
        functions=model.functions,
        metadata_props=[entry for entry in model.metadata_props if entry.key.startswith(KEY)],
    )
    graph = structure.graph
    graph.name = "main"
    graph.node.extend(nodes)
    graph.input.extend(_declaration(value) for value in model.graph.input if value.name not in stored)
    graph.output.extend(_declaration(value) for value in model.graph.output)
    for node in all_nodes(graph):
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
        for tensor in _held_tensors(node):
            if external_data_helper.uses_external_data(tensor):
                tensor.CopyFrom(numpy_helper.from_array(_array(tensor, folder), tensor.name))

    values, structural = {}, _structural_names(graph, stored)
    for name in sorted(used & stored.keys()):
        array = stored[name]
        if name in structural or array.size == 0:
            graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            values[name] = array
            graph.initializer.add(
                name=name,
                dims=array.shape,
                data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
                data_location=TensorProto.EXTERNAL,
            )
    if has_bounded_pairs(all_nodes(graph), stored):
        graph.metadata_props.add(key=BOUNDED_PAIRS)
    widen_stored(structure, values)
    return SplitModel(structure, values)


def is_parameter(tensor: TensorProto) -> bool:
    """Whether `split_model` took this initializer's values out."""
    return tensor.data_location == TensorProto.EXTERNAL


def all_nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """The nodes of a graph and of the graphs nested in it."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def _declaration(value: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(name=value.name, type=value.type)


def _held_tensors(node: onnx.NodeProto) -> Iterator[TensorProto]:
    for attribute in node.attribute:
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from attribute.g.initializer


def _array(tensor: TensorProto, folder: Path) -> np.ndarray:
    if not external_data_helper.uses_external_data(tensor):
        return numpy_helper.to_array(tensor)
    info = external_data_helper.ExternalDataInfo(tensor)
    location = Path(info.location)
    if location.is_absolute() or ".." in location.parts:
        raise CompileError(f"the data of {tensor.name} lies outside the model's folder, at {location}")
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    try:
        return np.asarray(np.memmap(folder / location, dtype, "r", info.offset or 0, tuple(tensor.dims)))
    except (OSError, ValueError) as error:
        raise CompileError(f"cannot read the data of {tensor.name} from {location}: {error}") from error


def _backwards(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Each node before all that it reads, which include the graphs nested in it."""
    for node in reversed(graph.node):
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _backwards(attribute.g)


def _structural_names(graph: onnx.GraphProto, stored: dict[str, np.ndarray]) -> set[str]:
    """The values that the compiler has to know, and everything that they are computed from."""
    nodes = list(all_nodes(graph))
    varying = {value.name for value in graph.input} - stored.keys()
    for node in nodes:
        if node.op_type not in ("Shape", "Size") and varying.intersection(node.input):
            varying.update(node.output)

    names: set[str] = set()
    for node in _backwards(graph):
        if node.op_type == "If":
            for branch in node.attribute:
                pairs = zip(node.output, branch.g.output, strict=False)
                names.update(own.name for name, own in pairs if name in names)
        if node.op_type == "Loop":
            names.update(node.input[:2])
        if node.op_type in _FIRST_STRUCTURAL_INPUT:
            names.update(node.input[_FIRST_STRUCTURAL_INPUT[node.op_type] :])
        if node.op_type not in ("Shape", "Size") and (names.intersection(node.output) - varying):
            names.update(node.input[:1] if node.op_type == "CastLike" else node.input)
        # One index selects a slice.
        if node.op_type == "Gather" and node.input[1] in stored and stored[node.input[1]].size == 1:
            names.add(node.input[1])
        # Pools compare quantized values, which needs a positive scale.
        if node.op_type == "DequantizeLinear" and np.any(stored.get(node.input[1], 1) < 0):
            names.add(node.input[1])
        # Signed weights with a zero point of 0 are symmetric, and get kernels that rely on it.
        weights, zero_point = _ZERO_POINTS.get(node.op_type, (0, len(node.input)))
        if zero_point < len(node.input) and node.input[weights] in stored:
            offset = stored.get(node.input[zero_point])
            if offset is not None and offset.dtype.kind == "i" and not offset.any():
                names.add(node.input[zero_point])
    return names
