"""The kernel of `Attention`, for few queries and for many, against ONNX Runtime."""

import numpy as np
import pytest

from compiler.ranged import RangedGraph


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
