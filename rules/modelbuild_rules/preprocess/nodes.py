"""Writes ONNX nodes as arithmetic."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from modelbuild_rules.shared.graphs import walk

SCOPE = "preprocess"


class Nodes:
    """Numbers become Constant nodes, since initializers would be offered as the model's parameters."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.written: list[onnx.NodeProto] = []
        self._names = walk.Names(graph)

    def add(self, operator: str, inputs: list[str], dtype: str, **attributes: Any) -> "Value":
        name = self._names.fresh(f"{SCOPE}/{operator}")
        self.written.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return Value(self, name, dtype)

    def constant(self, value: Any, dtype: str = "int64") -> "Value":
        return self.add("Constant", [], dtype, value=numpy_helper.from_array(np.array(value, dtype)))


@dataclass(frozen=True)
class Value:
    """Numbers take the type of the value that they meet."""

    nodes: Nodes
    name: str
    dtype: str

    def apply(self, operator: str, *others: Any, dtype: str | None = None, **attributes: Any) -> "Value":
        inputs = [self.name, *(self.like(other).name for other in others)]
        return self.nodes.add(operator, inputs, dtype or self.dtype, **attributes)

    def like(self, other: Any) -> "Value":
        return other if isinstance(other, Value) else self.nodes.constant(other, self.dtype)

    def along(self, operator: str, *axes: int, **attributes: Any) -> "Value":
        return self.apply(operator, self.nodes.constant(axes), **attributes)

    def cast(self, dtype: str) -> "Value":
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self if dtype == self.dtype else self.apply("Cast", dtype=dtype, to=to)

    def at_least(self, bound: Any) -> "Value":
        return self.apply("Max", bound)

    def at_most(self, bound: Any) -> "Value":
        return self.apply("Min", bound)

    def below(self, bound: Any) -> "Value":
        return self.apply("Less", bound, dtype="bool")

    def choose(self, yes: "Value", no: Any) -> "Value":
        return self.apply("Where", yes, yes.like(no), dtype=yes.dtype)

    def positions(self) -> "Value":
        """0, 1, 2 and so on, as many as this scalar says."""
        return self.like(0).apply("Range", self, 1)

    def __add__(self, other: Any) -> "Value":
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        """Of integers, rounded towards 0."""
        return self.apply("Div", other)

    def __mod__(self, other: Any) -> "Value":
        return self.apply("Mod", other)
