"""The nodes that can be quantized, and which of them `exclude` names."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from modelbuild.api import ActionError, suggest
from modelbuild_rules.quantize.folding import PRODUCTS, RECURRENT, bias_of, is_plain, output_axis, source_name
from modelbuild_rules.shared.graphs import walk

# Smaller tables, such as those of token types, save nothing and reach every position.
SMALLEST_TABLE = 16384


@dataclass(frozen=True)
class Layer:
    """A product of an activation with a stored weight, a recurrent cell, or a look-up in a stored table."""

    #: The node's name, or else that of its result.
    name: str
    operator: str
    source: str
    weight: str
    #: Empty unless the node adds a stored vector.
    bias: str
    result: str
    #: The weight's axis of output channels.
    axis: int
    #: How many weights it has.
    size: int
    #: A recurrent cell's second weight, which multiplies its state.
    recurrence: str = ""

    @property
    def is_table(self) -> bool:
        return self.operator == "Gather"

    @property
    def is_product(self) -> bool:
        """Whether its input is quantized too."""
        return self.operator in PRODUCTS

    @property
    def is_convolution(self) -> bool:
        return self.operator.startswith("Conv")

    def matches(self, pattern: str) -> bool:
        # The older exporter's `/layer1/conv/Conv` is also known by its module's dotted name.
        names = (self.name, source_name(self.weight), self.name.lstrip("/").replace("/", "."))
        return pattern == self.operator or any(walk.is_within(name, pattern) for name in names)


def result_of(node: onnx.NodeProto) -> str:
    """The first output that has a name. A recurrent cell may give only its last state."""
    return next(filter(None, node.output), "")


def find_layers(graph: onnx.GraphProto) -> list[Layer]:
    """The layers of a folded graph, in its order."""
    shapes = {t.name: list(t.dims) for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    varying, layers = walk.activations(graph), []
    for node in graph.node:
        recurrence = ""
        if node.op_type in RECURRENT:
            source, weight, recurrence = node.input[:3]
            shape, axis, bias = shapes.get(weight, []), 1, ""
            is_layer = weight in shapes and recurrence in shapes
        elif node.op_type == "Gather" and not walk.attribute(node, "axis"):
            weight, source = node.input
            shape, axis, bias = shapes.get(weight, []), 1, ""
            is_layer = len(shape) == 2 and math.prod(shape) >= SMALLEST_TABLE
        elif node.op_type in PRODUCTS and node.input[1] in shapes:
            source, weight = node.input[:2]
            shape, axis, bias = shapes[weight], output_axis(node), bias_of(node)
            is_layer = source in varying and is_plain(node) and 0 not in shape
            is_layer &= len(shape) == 2 or node.op_type != "MatMul"
            bias = bias if is_layer and shapes.get(bias) == [shape[axis]] else ""
        else:
            continue
        if is_layer:
            result = result_of(node)
            name = node.name or result
            size = math.prod(shape) + math.prod(shapes.get(recurrence, [0]))
            layers.append(Layer(name, node.op_type, source, weight, bias, result, axis, size, recurrence))
    return layers


def without(layers: Sequence[Layer], exclude: Sequence[str]) -> list[Layer]:
    for pattern in exclude:
        if not any(layer.matches(pattern) for layer in layers):
            names = {
                name
                for layer in layers
                for name in (layer.name, source_name(layer.weight).removesuffix(".weight"))
            }
            raise ActionError(
                f"exclude: '{pattern}' matches no layer with weights. {suggest(pattern, names)}"
            )
    return [layer for layer in layers if not any(map(layer.matches, exclude))]
