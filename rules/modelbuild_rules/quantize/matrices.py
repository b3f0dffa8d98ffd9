"""The stored matrices that can be quantized in groups, and the graph that holds them so."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from modelbuild.api import ActionError, suggest
from modelbuild_rules.quantize.groups import Rounded
from modelbuild_rules.quantize.layers import SMALLEST_TABLE
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel

#: `DequantizeLinear` has blocks and 4 bits from here on.
GROUPS_OPSET = 21
_IR_VERSION = 10


@dataclass(frozen=True)
class Matrix:
    name: str
    #: The axis that products sum along, and that a table's entries lie along.
    axis: int
    size: int
    #: The data and the result of each product. A table may have none.
    products: tuple[tuple[str, str], ...]
    is_table: bool
    #: The names and the operators of the nodes that use it.
    users: tuple[str, ...]

    def matches(self, pattern: str) -> bool:
        return any(walk.is_within(name, pattern) for name in (self.name, *self.users))

    def rows(self, model: OnnxModel) -> np.ndarray:
        """Its values, with that axis last."""
        tensor = next(tensor for tensor in model.proto.graph.initializer if tensor.name == self.name)
        values = np.moveaxis(model.array(tensor), self.axis, 1)
        if not np.isfinite(values).all():
            raise ActionError(f"{self.name} holds NaN or infinity. Name it in `exclude`.")
        return np.ascontiguousarray(values)


def find_matrices(graph: onnx.GraphProto) -> list[Matrix]:
    """Those that are only multiplied by or looked up in, always along one axis."""
    readers, varying = walk.readers(graph), walk.activations(graph)
    outputs = {output.name for output in graph.output}

    def uses(name: str, flipped: int) -> list[tuple[onnx.NodeProto, int | None]]:
        found: list[tuple[onnx.NodeProto, int | None]] = [(onnx.NodeProto(), None)] * (name in outputs)
        for node in readers[name]:
            is_second = (
                list(node.input[1:2]) == [name] and node.input[0] in varying and name not in node.input[2:]
            )
            if node.op_type == "Transpose":
                found += uses(node.output[0], flipped ^ (walk.attribute(node, "perm", [1, 0]) == [1, 0]))
            elif node.op_type in ("MatMul", "Gemm") and is_second and not walk.attribute(node, "transA"):
                found.append((node, flipped ^ walk.attribute(node, "transB", 0)))
            elif node.op_type != "Shape":
                is_look_up = (
                    node.op_type == "Gather" and node.input[0] == name and not walk.attribute(node, "axis")
                )
                found.append((node, flipped ^ 1 if is_look_up else None))
        return found

    matrices = []
    for tensor in graph.initializer:
        if tensor.data_type != TensorProto.FLOAT or len(tensor.dims) != 2 or 0 in tensor.dims:
            continue
        found, size = uses(tensor.name, 0), math.prod(tensor.dims)
        products = tuple(
            (node.input[0], node.output[0]) for node, _ in found if node.op_type in ("MatMul", "Gemm")
        )
        if (
            len({axis for _, axis in found}) == 1
            and found[0][1] is not None
            and (products or size >= SMALLEST_TABLE)
        ):
            users = tuple(name for node, _ in found for name in (node.name, node.op_type))
            matrices.append(
                Matrix(tensor.name, found[0][1], size, products, len(products) < len(found), users)
            )
    return matrices


def without(matrices: Sequence[Matrix], exclude: Sequence[str]) -> list[Matrix]:
    for pattern in exclude:
        if not any(matrix.matches(pattern) for matrix in matrices):
            names = {matrix.name.removesuffix(".weight") for matrix in matrices}
            raise ActionError(
                f"exclude: '{pattern}' matches no layer with weights. {suggest(pattern, names)}"
            )
    return [matrix for matrix in matrices if not any(map(matrix.matches, exclude))]


def with_groups(model: OnnxModel, chosen: Mapping[Matrix, Rounded]) -> OnnxModel:
    """Each matrix keeps its name, and is followed by a `DequantizeLinear`."""
    model = model.copy()
    graph = model.proto.graph
    names, readers, replaced = walk.Names(graph), walk.readers(graph), {matrix.name for matrix in chosen}
    walk.keep(graph.initializer, lambda tensor: tensor.name not in replaced)
    walk.keep(graph.input, lambda value: value.name not in replaced)
    nodes, renamed = [], {}
    for matrix, rounded in chosen.items():
        axis, floats = matrix.axis, names.fresh(f"{matrix.name}_dequantized")
        renamed[matrix.name] = floats
        # ONNX Runtime has a kernel for a matrix that is stored as its product takes it.
        if axis == 1 and all(_is_transposition(node) for node in readers[matrix.name]):
            axis = 0
            renamed |= {node.output[0]: floats for node in readers[matrix.name]}
        codes, scales = (np.moveaxis(array, 1, axis) for array in (rounded.codes, rounded.scales))
        scale = names.fresh(f"{matrix.name}_scale")
        graph.initializer.extend(
            [_stored(codes, rounded.bits, matrix.name), numpy_helper.from_array(scales, scale)]
        )
        if scales.dtype == np.float16:
            nodes.append(
                helper.make_node(
                    "Cast", [scale], [scale := names.fresh(f"{scale}_wide")], to=TensorProto.FLOAT
                )
            )
        name = f"{matrix.name}/DequantizeLinear"
        nodes.append(
            helper.make_node(
                "DequantizeLinear", [matrix.name, scale], [floats], name, axis=axis, block_size=rounded.group
            )
        )
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    walk.set_nodes(graph, [*nodes, *(node for node in graph.node if node.output[0] not in renamed)])
    walk.prune(graph)
    model.proto.ir_version = max(model.proto.ir_version, _IR_VERSION)
    return model


def _is_transposition(node: onnx.NodeProto) -> bool:
    return node.op_type == "Transpose" and walk.attribute(node, "perm", [1, 0]) == [1, 0]


def _stored(codes: np.ndarray, bits: int, name: str) -> TensorProto:
    kind = helper.tensor_dtype_to_np_dtype(TensorProto.INT4 if bits == 4 else TensorProto.INT8)
    return numpy_helper.from_array(np.ascontiguousarray(codes).astype(kind), name)
