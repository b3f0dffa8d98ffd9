"""Finds the outputs that list what a graph selected by value, such as the boxes left after suppression."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx

from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.inference import infer_values

_RANKING = {"NonMaxSuppression", "TopK"}
_FILTERING = {"Compress", "NonZero", "Unique"}


@dataclass(frozen=True)
class Selection:
    #: The axes that may count the rows.
    axes: tuple[int, ...]
    #: Whether scores decide the rows' order, so that rounding can change it.
    is_ranked: bool


def selections_of(proto: onnx.ModelProto) -> Mapping[str, Selection]:
    graph = proto.graph
    if not any(node.op_type in _RANKING | _FILTERING for node in walk.all_nodes(graph)):
        return {}
    types, varying = infer_values(proto), walk.activations(graph)
    declared = {dim.dim_param for value in graph.input for dim in value.type.tensor_type.shape.dim} - {""}
    #: For each value that has a row for each thing selected: the operators, and the counts that they fix.
    origins: dict[str, set[tuple[str, int]]] = {}

    def axes(name: str, sources: set[tuple[str, int]]) -> tuple[int, ...] | None:
        if name not in types or not types[name].HasField("shape"):
            return None
        counts = {count for _, count in sources}
        return tuple(
            axis
            for axis, dim in enumerate(types[name].shape.dim)
            if dim.dim_param not in declared and (not dim.dim_value or dim.dim_value in counts)
        )

    for node in graph.node:
        if node.op_type in ("Shape", "Size") or not varying.intersection(node.output):
            continue
        sources = {source for name in walk.reads(node) for source in origins.get(name, ())}
        inner = (child for branch in walk.subgraphs(node) for child in walk.all_nodes(branch))
        for each in (node, *inner):
            if each.op_type in _RANKING | _FILTERING:
                sources.add((each.op_type, _fixed_count(each, types)))
        # A sum over the rows, as over a mixture's experts, leaves nothing that has an order.
        origins |= {name: sources for name in node.output if sources and axes(name, sources) != ()}
    return {
        name: Selection(axes(name, sources) or (0, 1), any(operator in _RANKING for operator, _ in sources))
        for name in (output.name for output in graph.output)
        if (sources := origins.get(name, set()))
    }


def _fixed_count(node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto.Tensor]) -> int:
    dims = types[node.output[0]].shape.dim if node.op_type == "TopK" and node.output[0] in types else ()
    return int(dims[walk.attribute(node, "axis", -1)].dim_value) if dims else 0
