"""Compiles random graphs several to a library, and names the first node of each that goes wrong."""

import dataclasses
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from compiler.differential.generator import Discard, RandomGraph, declared, model_of
from compiler.differential.recipes import RECIPES
from compiler.graphs import build, platform
from modelbuild.runtime import load
from modelbuild_rules.tvm_tune.isolation import Failure, isolated

GRAPHS = 8
_DEVICES = [name for name in ("host", "sse2", "x86-64-v3") if not platform(name).obstacle()]
_PATIENCE_SECONDS = 600


def grow(seed, opset):
    graph = RandomGraph(seed, opset)
    wanted = graph.between(1, 6)
    while wanted:
        before = len(graph.nodes), len(graph.stored), len(graph.results), dict(graph.feed)
        try:
            graph.pick(*RECIPES)(graph)
            wanted -= len(graph.results) > before[2]
        except Discard:
            del graph.nodes[before[0] :], graph.stored[before[1] :], graph.results[before[2] :]
            graph.feed = before[3]
    return graph


@dataclasses.dataclass
class Batch:
    """Its number decides all: the graphs, their opset, the device, and whether parameters are separate."""

    number: int

    def __post_init__(self):
        random = np.random.default_rng(self.number)
        self.opset = int(random.choice([17, 18, 20, 21, 23]))
        self.device, self.separate = str(random.choice(_DEVICES)), random.random() < 0.3

    def faults(self):
        """A description of each graph that is refused, crashes, or gives other results than the reference."""
        graphs = [grow(self.number * GRAPHS + n, self.opset) for n in range(GRAPHS)]
        if not self._fault(graphs):
            return []
        found = [f"{fault}\n{self._text(graph)}" for graph in graphs if (fault := self._first_fault(graph))]
        return found or [f"batch {self.number} fails only as a whole: {self._fault(graphs)}"]

    def _first_fault(self, graph):
        """With every value as an output nothing is fused, so that may hide the fault."""
        return (fault := self._fault([graph])) and (
            self._fault([graph], everything=True) or f"fused: {fault}"
        )

    def _fault(self, graphs, everything=False):
        (result,) = isolated([partial(self._compare, graphs, everything)], _PATIENCE_SECONDS)
        return result.reason if isinstance(result, Failure) else result

    def _model(self, graphs, everything=False):
        nodes = [node for graph in graphs for node in graph.nodes]
        read = {name for node in nodes for name in node.input}
        values = [
            value
            for graph in graphs
            for position, value in enumerate(graph.results)
            if everything or value.name not in read or position % 5 == 4
        ]
        feed = {name: array for graph in graphs for name, array in graph.feed.items() if name in read}
        stored = [tensor for graph in graphs for tensor in graph.stored]
        return (
            model_of(nodes, feed, stored, [declared(v.name, v.array) for v in values], self.opset),
            feed,
            values,
        )

    def _compare(self, graphs, everything):
        model, feed, values = self._model(graphs, everything)
        with tempfile.TemporaryDirectory() as folder:
            build(model, Path(folder), self.device, self.separate)
            results = load(folder, threads=1)(**feed)
        makers = {name: node.op_type for node in model.graph.node for name in node.output}
        for value in values:
            found, about = (
                results[value.name],
                f"{makers[value.name]} {value.name} {value.dtype}{value.shape}",
            )
            if (found.shape, found.dtype) != (value.shape, value.array.dtype):
                return f"{about} is {found.dtype}{found.shape}"
            if (wrong := value.wrong(found)).any():
                given, wanted = found[wrong][:3].tolist(), value.array[wrong][:3].tolist()
                return f"{about}: {wrong.sum()} wrong, such as {given} for {wanted}"
        return None

    def _text(self, graph):
        arrays = graph.feed | {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.stored}
        lines = [
            f"  batch {self.number}: opset {self.opset}, {self.device}, separate parameters: {self.separate}"
        ]

        def shown(name):
            if name not in arrays:
                return name
            array, kind = arrays[name], "input" if name in graph.feed else "constant"
            return f"{kind} {array.dtype}{list(array.shape)}" + f"={array.tolist()}" * (0 < array.size < 5)

        for node in graph.nodes:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            if node.op_type == "Constant":
                arrays[node.output[0]] = onnx.numpy_helper.to_array(attributes["value"])
            else:
                call = f"{node.op_type}({', '.join(map(shown, node.input))})"
                lines.append(f"  {', '.join(node.output)} = {call} {attributes or ''}")
        return "\n".join(lines)
