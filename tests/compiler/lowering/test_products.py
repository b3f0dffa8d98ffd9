"""Convolutions, pools and matrix products agree with ONNX Runtime, whatever their geometry."""

import numpy as np
import pytest

from compiler import cases
from compiler.graphs import Graph


@pytest.mark.parametrize(
    ("add", "count"),
    [
        pytest.param(cases.convolution, 24, id="convolution"),
        pytest.param(lambda graph: cases.convolution(graph, transposed=True), 8, id="transposed"),
        pytest.param(cases.pool, 12, id="pool"),
        pytest.param(cases.matmul, 14, id="matmul"),
        pytest.param(cases.quantized_convolution, 12, id="int8 convolution"),
        pytest.param(
            lambda graph: cases.quantized_convolution(graph, transposed=True), 3, id="int8 transposed"
        ),
        pytest.param(cases.quantized_matmul, 7, id="int8 matmul"),
    ],
)
def test_random_cases(tmp_path, add, count):
    graph = Graph(cases.SEED)
    for _ in range(count):
        add(graph)
    _, warnings = graph.verify(tmp_path)
    assert warnings == []


def test_large_and_unusual_windows(tmp_path):
    graph = Graph()
    op, check = graph.op, graph.check
    # Enough tiles for each size of Winograd's transform, with partial tiles and partial vectors.
    check(op("Conv", graph.input(1, 40, 30, 27), graph.weight(50, 40, 3, 3), pads=[1, 0, 1, 2]))
    check(op("Conv", graph.input(1, 64, 13, 14), graph.weight(64, 64, 3, 3), pads=[1, 1, 1, 1]))
    check(op("Conv", graph.input(2, 256, 22, 26), graph.weight(200, 256, 3, 3), pads=[1, 1, 1, 1]))
    # Few output channels, with vectors along the input channels or along the groups.
    for depth, width in ((32, 3), (24, 1), (64, 6)):
        x = op("Transpose", graph.input(1, 7, 9, depth), perm=[0, 3, 1, 2])
        check(op("Conv", x, graph.weight(width, depth, 3, 3), graph.weight(width), pads=[1] * 4))
    check(op("ConvTranspose", x, graph.weight(64, 1, 4, 4), group=64, strides=[2, 2], pads=[1] * 4))
    check(op("Conv", graph.input(1, 8, 200), graph.weight(8, 1, 41), group=8, pads=[20, 20]))
    check(op("Conv", graph.input(1, 8, 90), graph.weight(8, 1, 3), group=8, dilations=[32], pads=[64, 0]))
    check(op("Conv", graph.input(1, 3, 32, 32), graph.weight(20, 3, 8, 8), strides=[8, 8]))
    # Windows with taps that read nothing but padding.
    check(op("AveragePool", graph.input(1, 20, 7, 7), kernel_shape=[320] * 2, strides=[320] * 2, ceil_mode=1))
    check(op("Conv", graph.input(1, 16, 5, 9), graph.weight(16, 16, 3, 3), dilations=[6, 6], pads=[6] * 4))
    padded = op("Pad", graph.input(1, 16, 9, 9), [0, 0, 0, 1, 0, 0, 4, 1])
    check(op("Conv", padded, graph.input(8, 16, 3, 3), strides=[2, 2]))
    x, w = graph.input(1, 4, 9, 10), graph.weight(4, 4, 2, 3)
    for mode in ("SAME_UPPER", "SAME_LOWER"):
        check(op("Conv", x, w, auto_pad=mode, strides=[2, 2]), mode)
        check(op("ConvTranspose", x, w, auto_pad=mode, strides=[2, 2]), mode)
        check(op("MaxPool", x, kernel_shape=[2, 3], auto_pad=mode, strides=[2, 2]), mode)
    check(op("ConvTranspose", x, w, strides=[2, 2], output_shape=[17, 20]))
    check(op("MatMul", graph.input(9), graph.weight(2, 9, 20)))
    check(op("MatMul", graph.input(4, 33), graph.weight(33)))
    check(op("MatMul", graph.input(3, 5, dtype="int64"), graph.weight(5, 9, dtype="int64")))
    check(
        op(
            "Gemm",
            graph.input(7, 5),
            graph.weight(6, 7),
            graph.weight(5, 1),
            transA=1,
            transB=1,
            alpha=0.5,
            beta=2.0,
        )
    )
    check(op("Einsum", graph.input(2, 5, 3, 8), graph.input(2, 7, 3, 8), equation="bihd,bjhd->bhij"))
    graph.verify(tmp_path)


def test_integer_operators(tmp_path):
    graph = Graph()
    op, check = graph.op, graph.check
    x, zero = graph.input(1, 6, 7, 8, dtype="uint8"), graph.weight(dtype="uint8")
    check(
        op(
            "ConvInteger",
            x,
            graph.weight(5, 6, 3, 3, dtype="uint8"),
            zero,
            graph.weight(dtype="uint8"),
            pads=[1] * 4,
        )
    )
    check(op("ConvInteger", x, graph.weight(6, 1, 3, 3, dtype="uint8"), zero, group=6, pads=[1] * 4))
    scales = [graph.parameter(np.float32(scale)) for scale in (0.02, 0.003, 0.1)]

    def coded(*shape):
        weights = graph.weight(*shape, dtype="uint8")
        return x, scales[0], zero, weights, scales[1], graph.weight(dtype="uint8"), scales[2], zero

    check(op("QLinearConv", *coded(9, 6, 2, 2), graph.weight(9, dtype="int32")), absolute=1)
    check(op("QLinearMatMul", *coded(8, 11)), absolute=1)
    for data in (graph.input(2, 5, 24), graph.given(np.zeros((2, 5, 24), "float32"))):
        values, scale, offset = op("DynamicQuantizeLinear", data, outputs=3)
        product = op("MatMulInteger", values, graph.parameter(graph.values((24, 20), "int8") // 2), offset)
        check(op("Mul", op("Cast", product, to=1), scale), relative=2e-3)
    pooled = op("MaxPool", op("DequantizeLinear", x, scales[0], zero), kernel_shape=[3, 3], pads=[1] * 4)
    check(op("QuantizeLinear", pooled, scales[0], zero))
    check(op("MatMul", graph.input(3, 10), cases.dequantized_weight(graph, (10, 20), 1)))
    graph.verify(tmp_path)


@pytest.mark.parametrize(("device", "separate"), [("host", False), ("host", True), ("raspberry-pi-5", False)])
def test_products_of_weights_alone(tmp_path, device, separate):
    """They run before inference: on the build machine, or on the device if parameters are separate."""
    graph = Graph()
    op, weight = graph.op, graph.weight
    integers = [cases.dequantized_input(graph, shape, weight) for shape in ((5, 33), (33, 40))]
    for known in (
        op("MatMul", weight(20, 40), weight(40, 70)),
        op("MatMul", weight(9, 32), weight(32, 3)),
        op("MatMul", *integers),
        op("Conv", weight(1, 16, 5, 5), weight(20, 16, 3, 3), pads=[1] * 4),
        op("MaxPool", weight(1, 40, 4, 4), kernel_shape=[2, 2]),
        op("GRU", weight(3, 1, 4), weight(1, 60, 4), weight(1, 60, 20, scale=0.2), hidden_size=20),
    ):
        graph.check(op("Add", known, graph.input()))
    graph.verify(tmp_path, device, separate=separate)
