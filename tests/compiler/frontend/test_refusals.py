"""What cannot be compiled is refused by name."""

import onnx
import pytest

from compiler.graphs import Graph
from modelbuild.api import ActionError


def test_unsupported_operators_are_all_named_with_their_nodes(tmp_path):
    graph = Graph()
    x = graph.input(3, 3)
    graph.check(graph.op("Relu", graph.op("Bernoulli", x)))
    graph.nodes[-1].domain = "com.example"
    graph.check(graph.op("RandomUniformLike", x))
    graph.model = lambda: onnx.ModelProto(graph=onnx.GraphProto(node=graph.nodes))
    with pytest.raises(ActionError, match="Bernoulli: node 0\n  RandomUniformLike: node 2\n  Relu: node 1"):
        graph.build(tmp_path)


def test_a_shape_that_depends_on_an_input_is_refused_by_its_node(tmp_path):
    graph = Graph()
    graph.check(graph.op("Tile", graph.input(3), graph.given([2])))
    with pytest.raises(ActionError, match=r"node 0 \(Tile\).*input.1 must not depend on the model's inputs"):
        graph.build(tmp_path)
