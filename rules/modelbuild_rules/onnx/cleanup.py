"""Gives an exported graph its declared names, and removes all that depends on where the source lay."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Sequence

import onnx

from modelbuild.api import ActionError
from modelbuild_rules.onnx.origins import origins_of
from modelbuild_rules.shared.checks.signature import InputSpec
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.inference import resolve_casts


def clean_up(
    proto: onnx.ModelProto, inputs: Sequence[InputSpec], output_names: list[str], prefix: str
) -> dict[str, str]:
    """`prefix` is what the exporter put before the names of the model's parameters and modules.

    Returns the line of source behind each node, which the graph then no longer holds.
    """
    graph = proto.graph
    _name_dimensions(graph, inputs)
    _separate_outputs(graph)
    resolve_casts(proto)
    walk.prune(graph)
    _name_values(graph, [spec.name for spec in inputs] + output_names, prefix)
    _name_nodes(graph, prefix)
    origins = origins_of(graph)
    for part in (graph, *(inner for node in walk.all_nodes(graph) for inner in walk.subgraphs(node))):
        del part.value_info[:]
        for item in (part, *part.node, *part.input, *part.output, *part.initializer):
            item.ClearField("metadata_props")
            item.ClearField("doc_string")
    return origins


def inline_constants(graph: onnx.GraphProto, state_names: Collection[str]) -> None:
    """Leaves only the state_dict as initializers, since later stages offer those as parameters."""
    nodes = [
        onnx.helper.make_node("Constant", [], [tensor.name], f"{tensor.name}/Constant", value=tensor)
        for tensor in graph.initializer
        if tensor.name not in state_names
    ]
    walk.keep(graph.initializer, lambda tensor: tensor.name in state_names)
    walk.set_nodes(graph, [*nodes, *graph.node])


def _name_dimensions(graph: onnx.GraphProto, inputs: Sequence[InputSpec]) -> None:
    declared: dict[str, str] = {}
    for value, spec in zip(graph.input, inputs, strict=True):
        for dim, name in zip(value.type.tensor_type.shape.dim, spec.shape, strict=True):
            if isinstance(name, str):
                if not dim.dim_param:
                    raise ActionError(
                        f"'{name}' of the input '{spec.name}' is declared dynamic, but the export is valid "
                        f"only at {name} = {dim.dim_value}: the model's code turns that size into a Python "
                        "number, as len(x), int(…) and loops over it do. Use x.shape[…], or declare a fixed "
                        "size."
                    )
                declared.setdefault(dim.dim_param, name)
                dim.dim_param = name
    for value in graph.output:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = re.sub(r"\w+", lambda word: declared.get(word[0], word[0]), dim.dim_param)


def _separate_outputs(graph: onnx.GraphProto) -> None:
    """Gives every output a value of its own, also one that repeats an input, a weight or another output."""
    names, unclaimed = walk.Names(graph), set(walk.producers(graph))
    for output in graph.output:
        if output.name not in unclaimed:
            copy = names.fresh("output")
            graph.node.append(onnx.helper.make_node("Identity", [output.name], [copy]))
            output.name = copy
        unclaimed.discard(output.name)


def _name_values(graph: onnx.GraphProto, declared: list[str], prefix: str) -> None:
    """Declared names win over state_dict names, and those over the exporter's."""
    renamed = dict(zip((value.name for value in (*graph.input, *graph.output)), declared, strict=True))
    for tensor in graph.initializer:
        renamed[tensor.name] = tensor.name.removeprefix(prefix)
        if renamed[tensor.name] in declared:
            raise ActionError(
                f"'{renamed[tensor.name]}' names a parameter, and cannot name an input or output too"
            )
    names, claimed = walk.Names(graph), set(renamed.values())
    for node in walk.all_nodes(graph):
        for name in node.output:
            while name not in renamed and name in claimed:
                if (other := names.fresh(name)) not in claimed:
                    renamed[name] = other
    walk.rename(graph, renamed)


def _name_nodes(graph: onnx.GraphProto, prefix: str) -> None:
    """Names each node after its module, as in `layer1.0.conv1/Conv`."""
    seen: Counter[str] = Counter()
    for node in walk.all_nodes(graph):
        scopes = next((p.value for p in node.metadata_props if p.key == "pkg.torch.onnx.name_scopes"), "[]")
        modules = [
            scope.removeprefix(prefix) for scope in ast.literal_eval(scopes) if scope.startswith(prefix)
        ]
        name = "/".join([*modules[-1:], node.op_type])
        node.name = f"{name}_{seen[name]}" if seen[name] else name
        seen[name] += 1
