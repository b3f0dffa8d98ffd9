"""The kernel of `Attention`, for few queries and for many, against ONNX Runtime."""

import numpy as np
import pytest

from compiler.ranged import RangedGraph
from modelbuild_compiler.frontend.importer import import_model
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.ir.kernel import Attention, Contraction
from modelbuild_compiler.lowering.module import lower
from modelbuild_compiler.target.processor import PORTABLE


def banded(graph):
    """Whole blocks of keys are hidden before and after a band, and each query sees at least one."""

    def draw(shape):
        queries, keys = np.ogrid[: shape[-2], : shape[-1]]
        middle = np.minimum(queries + shape[-1] // 2, shape[-1] - 1)
        return np.broadcast_to(
            (np.abs(keys - middle) < 9) & ((keys == middle) | graph.values(shape, "bool")), shape
        )

    return draw


def with_shared_heads():
    graph = RangedGraph(opset=23, queries=(1, 150, 64), keys=(1, 210, 100))
    operands = [graph.input(2, heads, axis, 32) for heads, axis in ((6, "queries"), (2, "keys"), (2, "keys"))]
    graph.check(graph.op("Attention", *operands, graph.input(1, 1, "queries", "keys", draw=banded(graph))))
    return graph


def test_masks_biases_and_sizes(tmp_path):
    graph = with_shared_heads()
    operands = [graph.input(1, 2, axis, size) for axis, size in (("queries", 8), ("keys", 8), ("keys", 20))]
    bias = graph.input(1, 2, "queries", "keys", scale=30)
    graph.check(graph.op("Tanh", graph.op("Attention", *operands, bias, scale=2.0, softcap=3.0)))
    graph.check(graph.op("Attention", *[operands[1]] * 3, is_causal=1))
    manifest, _ = graph.verify(tmp_path)
    assert manifest.kernels < 16


@pytest.mark.parametrize("device", ["x86-64-v3", "raspberry-pi-5"])
def test_on_other_processors(tmp_path, device):
    with_shared_heads().verify(tmp_path, device, draws=2)


def spelled_out(graph, shape, mask=None, guard=False):
    """`mask` changes the scaled scores."""
    *outer, queries, keys = shape
    left, right, values = (graph.input(*outer, *rest) for rest in ((queries, 16), (16, keys), (keys, 32)))
    scores = graph.op("Div", graph.op("MatMul", left, right), graph.constant(4.0, "float32"))
    weights = graph.op("Softmax", mask(scores) if mask else scores, axis=-1)
    if guard:
        weights = graph.op("Where", graph.op("IsNaN", weights), graph.constant(0.0, "float32"), weights)
    graph.check(graph.op("MatMul", weights, values))


def test_attention_that_is_spelled_out_is_one_kernel_and_keeps_its_meaning(tmp_path):
    graph = RangedGraph(queries=(1, 70, 40), keys=(1, 130, 100))
    lowest = np.finfo("float32").min

    def shown(shape):
        """The first query sees nothing, and the others see keys from the middle on, or up to it."""
        queries, keys = np.ogrid[: shape[-2], : shape[-1]]
        return (queries > 0) & ((keys < shape[-1] // 2) == graph.pick(True, False))

    def added(hidden):
        bias = graph.input(
            "queries", "keys", draw=lambda shape: np.where(shown(shape), 0, hidden).astype("f")
        )
        return lambda scores: graph.op("Mul", graph.op("Add", bias, scores), graph.constant(0.5, "float32"))

    def filled(scores):
        return graph.op("Where", graph.input("queries", "keys", draw=shown), scores, graph.constant(lowest))

    for guard in (False, True):
        spelled_out(graph, (2, 3, "queries", "keys"), added(-np.inf), guard)
    spelled_out(graph, (3, "queries", "keys"), added(lowest))
    spelled_out(graph, ("queries", "keys"), filled)
    graph.verify(tmp_path, draws=6)
    module = import_model(split_model(graph.model()).graph, graph.dims).module
    cores = [type(kernel.core) for kernel in lower(module, PORTABLE).kernels]
    assert cores.count(Attention) == 4
    assert Contraction not in cores
