"""The graphs by which the ONNX specification defines some operators in terms of others."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.folding import onnx_type
from modelbuild_compiler.frontend.parameters import all_nodes

_ONNX = ("", "ai.onnx")


def definition(node: onnx.NodeProto, inputs: Sequence[Any], opset: int) -> tuple[onnx.GraphProto, int]:
    """A graph with the operator's inputs and the node's outputs, and the opset that it is written in."""
    schema: Any = (
        onnx.defs.get_schema(node.op_type, opset)
        if node.domain in _ONNX
        else onnx.defs.get_schema(node.op_type, domain=node.domain)
    )
    if schema.has_context_dependent_function:
        kinds = [onnx.TypeProto() if value is None else onnx_type(value) for value in inputs]
        texts = node.SerializeToString(), [kind.SerializeToString() for kind in kinds]
        function = onnx.FunctionProto.FromString(schema.get_context_dependent_function(*texts))
    else:
        function = schema.function_body
    if not function.node:
        raise CompileError("ONNX does not define it for these attributes and inputs")
    # An output that the node leaves out is not computed, so the first stands in for it.
    names = [
        name if used else function.output[0] for name, used in zip(function.output, node.output, strict=False)
    ]
    formal, results = ([onnx.ValueInfoProto(name=name) for name in each] for each in (function.input, names))
    graph = onnx.GraphProto(node=function.node, input=formal, output=results)
    defaults = {name: entry.default_value for name, entry in schema.attributes.items()}
    _bind(graph, defaults | {entry.name: entry for entry in node.attribute})
    return graph, next((each.version for each in function.opset_import if each.domain in _ONNX), opset)


def _bind(graph: onnx.GraphProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    """Fills in the attributes that refer to the operator's own, and drops those that have no value."""
    for node in all_nodes(graph):
        for entry in [entry for entry in node.attribute if entry.ref_attr_name]:
            name, value = entry.name, given[entry.ref_attr_name]
            if value.type:
                entry.CopyFrom(value)
                entry.name = name
            else:
                node.attribute.remove(entry)
