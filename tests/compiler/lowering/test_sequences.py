"""Recurrent layers and Fourier transforms agree with ONNX Runtime."""

import numpy as np

from compiler import cases
from compiler.graphs import Graph


def test_random_recurrent_layers(tmp_path):
    graph = Graph(cases.SEED)
    for operator in ["LSTM", "GRU"] * 4 + ["RNN"]:
        cases.recurrent(graph, operator)
    _, warnings = graph.verify(tmp_path)
    assert warnings == []


def test_a_long_sequence_is_one_loop_on_every_thread(tmp_path):
    graph = Graph()
    weights = graph.weight(1, 4 * 200, 6), graph.weight(1, 4 * 200, 200, scale=0.05)
    graph.check(graph.op("LSTM", graph.input(500, 1, 6), *weights, hidden_size=200))
    manifest, _ = graph.verify(tmp_path, separate=True)
    assert manifest.kernels <= 3


def test_fourier_transforms(tmp_path):
    graph = Graph()
    op, check = graph.op, graph.check
    window = op("HannWindow", 32)
    check(op("STFT", graph.input(2, 200, 1), 12, window))
    check(op("STFT", graph.input(1, 50, 2), 5, "", 16, onesided=0))
    check(op("DFT", graph.input(3, 20, 4, 1), 16, 1, onesided=1))
    check(op("DFT", graph.input(3, 10, 2), np.int64(12), inverse=1))
    graph.verify(tmp_path)


def test_int8_recurrent_weights_stay_int8_in_the_library(tmp_path):
    graph = Graph()

    def weights(shape, scales):
        scale = graph.parameter(graph.random.uniform(0.0005, 0.001, scales).astype("float32"))
        return graph.op("DequantizeLinear", graph.weight(*shape, dtype="int8"), scale, axis=1)

    for operator, shape, scales, direction in (
        ("LSTM", (2, 4 * 256, 256), 4 * 256, "bidirectional"),
        ("GRU", (1, 3 * 256, 256), (), "forward"),
    ):
        inputs = graph.input(4, 2, 256), weights(shape, scales), weights(shape, scales)
        graph.check(graph.op(operator, *inputs, hidden_size=256, direction=direction))
    manifest, _ = graph.verify(tmp_path)
    assert manifest.library_bytes < sum(len(tensor.raw_data) for tensor in graph.stored) + 150_000
