"""A product and its reader give the same results in pieces of any shape, and take less memory so."""

import numpy as np
import pytest

from compiler.graphs import Graph, platform
from compiler.schedule.records import record_for
from modelbuild_compiler.compile import compile_model
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.ir.identity import from_json, to_json
from modelbuild_compiler.tunable import tunable_kernels
from modelbuild_rules.shared.devices.resolve import machine_for


@pytest.fixture
def small_caches(monkeypatch):
    """So that small tensors make chains."""
    monkeypatch.setattr("modelbuild_compiler.schedule.chain._spilled_bytes", lambda first, processor: 1)


def chains_in(graph, device="host"):
    kernels = tunable_kernels(split_model(graph.model()).graph, machine_for(platform(device)), {})
    return [kernel for kernel in kernels if kernel.members]


def widened(graph, *shape, channels):
    weights = graph.weight(channels, shape[1], *[1] * (len(shape) - 2), scale=0.3)
    return graph.op("Relu", graph.op("Conv", graph.input(*shape), weights, graph.weight(channels)))


def add_pairs(graph):
    op, weight = graph.op, graph.weight
    x = widened(graph, 2, 5, 13, 11, channels=96)
    graph.check(op("Conv", x, weight(96, 1, 3, 3), group=96, pads=[1] * 4))
    x = widened(graph, 1, 8, 23, 9, channels=70)
    x = op("Conv", x, weight(70, 1, 5, 3), group=70, pads=[4, 0, 1, 1], strides=[2, 1], dilations=[2, 1])
    graph.check(op("Add", x, graph.input(1, 70, 10, 8)))
    x = widened(graph, 1, 4, 7, 5, 6, channels=64)
    graph.check(op("MaxPool", x, kernel_shape=[3] * 3, strides=[2] * 3, pads=[1] * 6))
    x = op("Conv", graph.input(1, 16, 21, 20), weight(64, 16, 2, 2), strides=[2, 2], pads=[1] * 4)
    graph.check(op("MaxPool", x, kernel_shape=[2, 2]))
    x = graph.input(2, 53, 24)
    graph.check(op("Add", op("MatMul", op("Gelu", op("MatMul", x, weight(24, 100))), weight(100, 24)), x))

    scale, zero = graph.parameter(np.float32(2**-4)), graph.parameter(np.uint8(3))
    x = op("DequantizeLinear", graph.input(1, 8, 15, 12, dtype="uint8"), scale, zero)
    for shape, group in [((96, 8, 1, 1), 1), ((96, 1, 3, 3), 96)]:
        weights = op("DequantizeLinear", weight(*shape, dtype="int8"), graph.parameter(np.float32(2**-8)))
        codes = op("QuantizeLinear", op("Conv", x, weights, group=group), scale, zero)
        x = op("DequantizeLinear", codes, scale, zero)
    graph.check(codes)
    return 6


@pytest.mark.parametrize(("device", "seed"), [("host", 0), ("wasm", 1), ("raspberry-pi-5", 2)])
def test_pieces_of_any_shape_give_the_same_results(tmp_path, small_caches, device, seed):
    graph = Graph(seed)
    count = add_pairs(graph)

    def in_pieces(name, options, default):
        return graph.pick(*options[name in ("bands", "shares") :])

    records = {kernel.id: [record_for(kernel, in_pieces)] for kernel in chains_in(graph, device)}
    manifest, warnings = graph.verify(tmp_path, device, schedules=records)
    assert (manifest.kernels_tuned, warnings) == (count, [])


def test_a_result_that_something_else_needs_is_stored_whole(small_caches):
    graph = Graph()
    shown, shared, added = (widened(graph, 1, 4, 12, 12, channels=32) for _ in range(3))
    for name in (shown, graph.op("MaxPool", shown, kernel_shape=[2, 2])):
        graph.check(name)
    for side in (2, 3):
        graph.check(graph.op("MaxPool", shared, kernel_shape=[side] * 2))
    graph.check(graph.op("Add", graph.op("MaxPool", added, kernel_shape=[3, 3], pads=[1] * 4), added))
    assert chains_in(graph) == []


def test_the_rule_keeps_a_large_expansion_out_of_the_arena(tmp_path):
    graph = Graph()
    x = widened(graph, 1, 8, 256, 64, channels=192)
    graph.check(graph.op("Conv", x, graph.weight(192, 1, 3, 3), group=192, strides=[2, 2], pads=[1] * 4))
    graph.verify(tmp_path, "x86-64-v3")
    machine = machine_for(platform("x86-64-v3"))
    assert (
        compile_model(split_model(graph.model()).graph, machine, {}).code.arena_bytes < 4 * 192 * 256 * 64 / 2
    )
    (chain,) = chains_in(graph, "x86-64-v3")
    assert from_json(to_json(chain.kernel)) == chain.kernel
    assert chain.description == "chain float32 1x256x64x8, 8x192 -> 1x256x64x192 -> stencil 1x128x32x192"
