"""Finds the stored matrices that are dequantized in blocks, so that their bytes stay packed as parameters.

Importing this module does not import TVM.
"""

from collections import Counter
from collections.abc import Iterable
from math import prod

import onnx
from onnx import TensorProto, helper

#: The node that takes the place of such a `DequantizeLinear`. Values of 4 bits reach it as flat bytes.
DOMAIN, OPERATOR = "modelbuild", "GroupedWeights"

#: Their bits, and whether they are signed.
_TYPES: dict[int, tuple[int, bool]] = {
    TensorProto.INT4: (4, True),
    TensorProto.UINT4: (4, False),
    TensorProto.INT8: (8, True),
    TensorProto.UINT8: (8, False),
}


def is_blocked(node: onnx.NodeProto) -> bool:
    return node.op_type == "DequantizeLinear" and any(a.name == "block_size" and a.i for a in node.attribute)


def with_packed_groups(
    graph: onnx.GraphProto, every_node: Iterable[onnx.NodeProto]
) -> tuple[list[onnx.NodeProto], list[TensorProto]]:
    """The graph's nodes and initializers. The graph itself is left as it is."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    uses = Counter(name for node in every_node for name in node.input) + Counter(o.name for o in graph.output)
    nodes = []
    for node in graph.node:
        packed = [stored.get(name) for name in node.input[::2] if name] if is_blocked(node) else []
        if packed and all(
            t and len(t.dims) == 2 and t.data_type in _TYPES and uses[t.name] == 1 for t in packed
        ):
            weight, given = stored[node.input[0]], {a.name: a.i for a in node.attribute}
            bits, signed = _TYPES[weight.data_type]
            attributes = {
                "axis": given.get("axis", 1) % 2,
                "group": given["block_size"],
                "shape": list(weight.dims),
            }
            node = helper.make_node(
                OPERATOR,
                node.input,
                node.output,
                node.name,
                None,
                DOMAIN,
                bits=bits,
                signed=signed,
                **attributes,
            )
            stored |= {tensor.name: _as_bytes(tensor) for tensor in packed if tensor and bits == 4}
        nodes.append(node)
    return nodes, list(stored.values())


def _as_bytes(tensor: TensorProto) -> TensorProto:
    """Two values share a byte in each of the ways that ONNX stores them."""
    flat = TensorProto()
    flat.CopyFrom(tensor)
    flat.data_type, flat.dims[:] = TensorProto.UINT8, [(prod(tensor.dims) + 1) // 2]
    return flat
