"""Questions about a graph's wiring, and edits that keep it well formed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import onnx


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The graph's nodes and those inside its branches and loops."""
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def reads(node: onnx.NodeProto) -> list[str]:
    """The values that a node reads, counting those that its branches and loops mention."""
    names = [name for name in node.input if name]
    for inner in subgraphs(node):
        names += [name for child in inner.node for name in reads(child)]
        names += [output.name for output in inner.output]
    return names


def readers(graph: onnx.GraphProto) -> dict[str, list[onnx.NodeProto]]:
    found = defaultdict(list)
    for node in graph.node:
        for name in reads(node):
            found[name].append(node)
    return found


def producers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in graph.node for name in node.output if name}


def real_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must supply. Old files also list their initializers as inputs."""
    stored = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in stored]


def activations(graph: onnx.GraphProto) -> set[str]:
    """The values that depend on what the inputs hold, and not merely on their shapes."""
    found = {value.name for value in real_inputs(graph)}
    for node in graph.node:
        sources = node.input[:1] if node.op_type == "CastLike" else reads(node)
        if node.op_type not in ("Shape", "Size") and found.intersection(sources):
            found.update(name for name in node.output if name)
    return found


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def opset(proto: onnx.ModelProto) -> int:
    return next((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), 0)


def describe(node: onnx.NodeProto) -> str:
    return f"'{node.name or node.output[0]}' ({node.op_type})"


def is_within(name: str, pattern: str) -> bool:
    """Globs match whole segments: `layer1` takes in `layer1.0.conv1/Conv`, and not `layer10`."""
    return name == pattern or any(fnmatchcase(name, pattern + rest) for rest in ("", "[./]*"))


def keep(items: Any, wanted: Callable[[Any], bool]) -> None:
    """Filters a repeated field in place, without copying the tensors that stay."""
    for index in reversed(range(len(items))):
        if not wanted(items[index]):
            del items[index]


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """Replaces the nodes with `nodes`, which may be drawn from the present ones."""
    old = len(graph.node)
    graph.node.extend(list(nodes))
    del graph.node[:old]


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Renames values wherever they are mentioned."""
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for listed in (node.input, node.output):
            listed[:] = [names.get(name, name) for name in listed]
        for inner in subgraphs(node):
            rename(inner, names)


def take_free_names(graph: onnx.GraphProto, wishes: Mapping[str, str]) -> None:
    """Gives each initializer the name that it wishes for, unless another value has that name."""
    taken = {*producers(graph), *(value.name for value in (*graph.input, *graph.initializer))}
    granted = {}
    for tensor in graph.initializer:
        if (wish := wishes.get(tensor.name)) and wish not in taken:
            taken.add(wish)
            granted[tensor.name] = wish
    rename(graph, granted)


def prune(graph: onnx.GraphProto) -> None:
    """Removes the nodes, initializers and annotations that no output needs."""
    needed = {output.name for output in graph.output}
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(reads(node))
    unused = {tensor.name for tensor in graph.initializer} - needed
    keep(graph.node, lambda node: bool(needed.intersection(node.output)))
    keep(graph.initializer, lambda tensor: tensor.name in needed)
    keep(graph.input, lambda value: value.name not in unused)
    computed = producers(graph)
    keep(graph.value_info, lambda value: value.name in computed)


class Names:
    """Hands out value names that the graph does not use yet."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._taken = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        self._taken.update(name for node in all_nodes(graph) for name in (*node.input, *node.output))

    def fresh(self, wish: str) -> str:
        name, count = wish, 0
        while name in self._taken:
            count += 1
            name = f"{wish}_{count}"
        self._taken.add(name)
        return name
