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
