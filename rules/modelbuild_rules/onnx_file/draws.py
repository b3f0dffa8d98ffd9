"""Replaces random operators with arithmetic, so that every runtime draws the same numbers.

An element's number is a random polynomial of its position, over a prime field. Any six elements of a draw are
thus independent and uniform, and so is each draw of the others.
"""

import math
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from modelbuild.api import ActionError
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.inference import infer_values

RANDOM_OPERATORS = {"Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}

#: The product of two remainders fits in an int64.
_PRIME = 2**31 - 1
_DEGREE = 5
#: This many odd multiples of half a step are all exact in float32, and lie strictly between 0 and 1.
_LEVELS = 2**23


def seed_draws(proto: onnx.ModelProto, seed: int) -> int:
    """Returns how many operators it replaced."""
    count = sum(node.op_type in RANDOM_OPERATORS for node in walk.all_nodes(proto.graph))
    _replace(proto.graph, _Writer(proto, seed), None)
    return count


def _replace(graph: onnx.GraphProto, writer: "_Writer", loop: onnx.NodeProto | None) -> None:
    for node in graph.node:
        for inner in walk.subgraphs(node):
            _replace(inner, writer, loop if node.op_type == "If" else node)
    if any(node.op_type in RANDOM_OPERATORS for node in graph.node):
        if loop:
            raise ActionError(f"`seed` would give each turn of {walk.describe(loop)} the same random numbers")
        parts = (writer.draw(node) if node.op_type in RANDOM_OPERATORS else [node] for node in graph.node)
        walk.set_nodes(graph, [node for part in parts for node in part])


class _Writer:
    def __init__(self, proto: onnx.ModelProto, seed: int) -> None:
        self._names, self._random = walk.Names(proto.graph), np.random.RandomState(seed)
        self._stem = ""
        self._nodes: list[onnx.NodeProto] = []
        self._types = {name: kind.elem_type for name, kind in infer_values(proto).items()}

    def draw(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        self._stem, self._nodes, emit = node.output[0], [], self._emit
        shape: Any
        count: Any
        if node.input:
            shape = emit("Shape", node.input[0])
            count, kind = emit("Size", node.input[0]), self._types.get(node.input[0])
        else:
            sizes = walk.attribute(node, "shape")
            shape, count, kind = np.array(sizes, np.int64), math.prod(sizes), None
        position = emit("Reshape", emit("Range", 0, count, 1), shape)
        values = self._uniform(position)
        if node.op_type == "Bernoulli":
            values = emit("Less", values, emit("Cast", node.input[0], to=TensorProto.FLOAT))
        elif "Normal" in node.op_type:
            # Box and Muller's transform.
            radius = emit("Sqrt", emit("Mul", emit("Log", values), -2.0))
            values = emit("Mul", radius, emit("Cos", emit("Mul", self._uniform(position), math.tau)))
            values = emit("Mul", values, walk.attribute(node, "scale", 1.0))
            values = emit("Add", values, walk.attribute(node, "mean", 0.0))
        else:
            low, high = walk.attribute(node, "low", 0.0), walk.attribute(node, "high", 1.0)
            values = emit("Add", emit("Mul", values, high - low), low)
        kind = walk.attribute(node, "dtype") or kind or TensorProto.FLOAT
        return [*self._nodes, helper.make_node("Cast", [values], node.output, node.name, to=kind)]

    def _uniform(self, position: str) -> str:
        emit = self._emit
        value, *coefficients = self._random.randint(1, _PRIME, _DEGREE + 1, np.int64).tolist()
        for coefficient in coefficients:
            value = emit("Mod", emit("Add", emit("Mul", value, position), coefficient), _PRIME)
        level = emit("Cast", emit("Mod", value, _LEVELS), to=TensorProto.FLOAT)
        return emit("Mul", emit("Add", level, 0.5), 1 / _LEVELS)

    def _emit(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """An operand is a value's name, or else a constant in int64 or float32."""
        inputs = [each if isinstance(each, str) else self._constant(each) for each in operands]
        name = self._names.fresh(f"{self._stem}/{operator}")
        self._nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def _constant(self, value: Any) -> str:
        array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        return self._emit("Constant", value=numpy_helper.from_array(array))
