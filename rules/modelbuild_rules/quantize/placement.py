"""Decides which activations of a statically quantized graph are held in int8."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from modelbuild_rules.quantize.folding import PRODUCTS
from modelbuild_rules.quantize.layers import Layer
from modelbuild_rules.shared.graphs import walk

# These pick or move values, so their result keeps the scale of their input.
_CARRIERS = {"Flatten", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_CLAMPS = {"Clip", "Relu"}
_JOINS = {"Add", "Concat"}


@dataclass(frozen=True)
class Placement:
    #: Each quantized activation, and the activation whose range it takes.
    ranges: dict[str, str]
    #: Those that integer kernels produce, and that every reader therefore takes in int8. The others come
    #: from float operations, so only layers read them quantized, and a residual stream stays exact.
    shared: set[str]


def place(graph: onnx.GraphProto, layers: Sequence[Layer]) -> Placement:
    products = [layer for layer in layers if layer.is_product]
    integer = {layer.result for layer in products}
    for node in graph.node:
        sources = node.input if node.op_type in _JOINS else node.input[:1]
        if node.op_type in _CARRIERS | _CLAMPS | _JOINS and integer.issuperset(sources):
            integer.add(node.output[0])

    # Runtimes have integer convolutions only with int8 results. The last ones stay exact all the same.
    wanted, readers, inner = (
        {layer.source for layer in products},
        walk.readers(graph),
        _before_products(graph),
    )
    for layer in products:
        if layer.is_convolution and (result := layer.result) in inner:
            while len(readers[result]) == 1 and readers[result][0].op_type in _CLAMPS:
                result = readers[result][0].output[0]
            wanted.add(result)

    carriers = [node for node in graph.node if node.op_type in _CARRIERS and node.input[0] in integer]
    for node in reversed(carriers):
        if node.output[0] in wanted:
            wanted.add(node.input[0])
    ranges = {name: name for name in sorted(wanted)}
    for node in carriers:
        if node.output[0] in wanted:
            ranges[node.output[0]] = ranges[node.input[0]]
    return Placement(ranges, wanted & integer)


def _before_products(graph: onnx.GraphProto) -> set[str]:
    found: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type in PRODUCTS or (found.intersection(node.output) and node.op_type != "Shape"):
            found.update(node.input)
    return found
