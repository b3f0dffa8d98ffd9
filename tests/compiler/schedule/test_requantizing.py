"""The shortened arithmetic after integer kernels, against the steps that the graph spells out."""

import numpy as np
import pytest

from compiler.graphs import Graph


@pytest.mark.parametrize("separate", [False, True])
def test_clamps_residuals_and_ties_round_as_written(tmp_path, separate):
    """Scales are powers of two, so every step is exact, ties abound, and no result may differ."""
    graph = Graph()
    op = graph.op

    def coding(scale, zero, dtype="uint8"):
        return graph.parameter(np.float32(scale)), graph.parameter(np.array(zero, dtype))

    x = op("DequantizeLinear", graph.input(1, 20, 5, 7, dtype="uint8"), *coding(1 / 16, 131))

    def product(groups=1):
        codes = graph.parameter(graph.values((20, 20 // groups, 3, 3), "int8") // 50)
        scales = graph.parameter(np.float32(2.0 ** graph.random.integers(-5, -2, 20)))
        bias = graph.parameter(np.float32(graph.random.integers(-16, 16, 20) / 8))
        return op("Conv", x, op("DequantizeLinear", codes, scales, axis=0), bias, group=groups, pads=[1] * 4)

    def clipped(value):
        return op("Clip", value, np.float32(-1.3), np.float32(6))

    inner = coding(1 / 8, 101)
    joined = op("Sub", x, op("DequantizeLinear", op("QuantizeLinear", product(), *inner), *inner))
    for value, grid in (
        (op("Relu", joined), coding(1 / 8, 3)),
        (clipped(product(20)), coding(1 / 32, -7, "int8")),
        (clipped(product()), coding(-1 / 16, 129)),
        (op("Relu", product()), coding(-1 / 16, 200)),
    ):
        graph.check(op("QuantizeLinear", value, *grid))
    assert all(len(np.unique(codes)) > 50 for codes in graph.expected().values())
    graph.verify(tmp_path, separate=separate)
