"""The ways of Winograd's algorithm: along which axes, and where its weights are transformed."""

import numpy as np
import pytest

from compiler.graphs import Graph, platform
from compiler.schedule.records import record_for
from modelbuild_compiler.compile import compile_model
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.ir.kernel import Kernel, WinogradSlices
from modelbuild_compiler.profiling.layers import demand_of
from modelbuild_compiler.schedule.context import by_rule
from modelbuild_compiler.target.processor import processor_of
from modelbuild_compiler.tunable import tunable_kernels
from modelbuild_rules.shared.devices.resolve import machine_for


def test_every_way_gives_the_same_results(tmp_path):
    graph, machine = Graph(), machine_for(platform("host"))
    # Processors with fewer registers are not offered the last way.
    ways = [12, 14, *[24] * 3 * (processor_of(machine).lanes == 16)]
    for (images, height, width), _ in zip(
        [(1, 9, 14), (2, 30, 27), (1, 7, 7), (1, 3, 9), (3, 6, 9)], ways, strict=False
    ):
        x = graph.input(images, 66, height, width)
        graph.check(graph.op("Relu", graph.op("Conv", x, graph.weight(70, 66, 3, 3), pads=[1] * 4)))
    kernels = tunable_kernels(split_model(graph.model()).graph, machine, {})
    products = [kernel for kernel in kernels if kernel.kernel.steps == 9 * 66]
    records = {
        kernel.id: [
            record_for(kernel, lambda name, _, default, way=way: way if name == "winograd" else default)
        ]
        for kernel, way in zip(products, ways, strict=True)
    }
    manifest, _ = graph.verify(tmp_path, schedules=records)
    assert manifest.kernels_tuned == len(ways)


def at_random(graph, device, way):
    """Records that take this way, with any answers to the other questions."""

    def chooser(name, options, default):
        return way if name == "winograd" else graph.pick(*options)

    kernels = tunable_kernels(split_model(graph.model()).graph, machine_for(platform(device)), {})
    return {k.id: [record_for(k, chooser)] for k in kernels if "winograd" in k.decide(by_rule)}


@pytest.mark.parametrize("device", ["host", "raspberry-pi-5"])
def test_slices_of_any_shape_give_the_same_results(tmp_path, device):
    graph = Graph()
    # One tile, tiles that overlap, a prime depth, and columns that do not fill a panel.
    for images, depth, side, columns in [(1, 64, 3, 64), (1, 192, 9, 70), (3, 67, 6, 65), (1, 130, 14, 96)]:
        x, weights = (
            graph.input(images, depth, side, side + 1),
            graph.weight(columns, depth, 3, 3, scale=0.05),
        )
        graph.check(graph.op("Relu", graph.op("Conv", x, weights, graph.weight(columns), pads=[1] * 4)))
    manifest, _ = graph.verify(tmp_path, device, schedules=at_random(graph, device, 34))
    assert manifest.kernels_tuned == 4


@pytest.mark.parametrize("device", ["x86-64-v3", "wasm"])
def test_slices_of_integers_are_exact(tmp_path, device):
    graph = Graph()
    for depth, side, columns in [(512, 7, 128), (130, 5, 70), (67, 9, 65)]:
        x, weights = (
            graph.input(1, depth, side, side, dtype="int8"),
            graph.weight(columns, depth, 3, 3, dtype="int8"),
        )
        graph.check(graph.op("ConvInteger", x, weights, graph.parameter(np.int8(-100)), pads=[1] * 4))
    manifest, _ = graph.verify(tmp_path, device, schedules=at_random(graph, device, 32))
    assert manifest.kernels_tuned == 3


@pytest.mark.parametrize(("device", "separate"), [("host", True), ("raspberry-pi-5", False), ("wasm", False)])
def test_a_transform_along_one_axis_serves_any_rank_size_and_stride(tmp_path, device, separate):
    graph = Graph(len(device))
    for data, weights, attributes in [
        ((2, 3, 45, 20), (40, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
        ((1, 17, 23, 7), (19, 17, 5, 5), {"pads": [2, 4, 0, 3], "dilations": [1, 2]}),
        ((1, 16, 11, 4, 5), (32, 16, 3, 3, 3), {"pads": [1] * 6}),
        ((2, 24, 100), (70, 24, 11), {"strides": [3], "pads": [9, 2]}),
        ((1, 256, 61), (96, 256, 7), {}),
    ]:
        x = graph.op(
            "Conv", graph.input(*data), graph.weight(*weights), graph.weight(weights[0]), **attributes
        )
        graph.check(graph.op("Relu", x))

    def chooser(name, options, default):
        return graph.pick(*options[name == "winograd" :])

    kernels = tunable_kernels(split_model(graph.model()).graph, machine_for(platform(device)), {})
    records = {k.id: [record_for(k, chooser)] for k in kernels if "winograd" in k.decide(by_rule)}
    manifest, _ = graph.verify(tmp_path, device, separate=separate, schedules=records)
    assert manifest.kernels_tuned == 5


@pytest.mark.parametrize(
    ("device", "way", "separate"),
    [("host", 54, True), ("host", 55, False), ("raspberry-pi-5", 54, False), ("wasm", 53, False)],
)
def test_a_stride_of_two_gives_the_same_results_at_any_shape(tmp_path, device, way, separate):
    graph = Graph(way)
    # Tiles that overhang and overlap, padding on either side or none, and columns that fill no vector.
    for images, depth, height, width, columns, pads in [
        (1, 16, 29, 30, 16, [1] * 4),
        (2, 19, 37, 29, 67, [0, 0, 1, 1]),
        (1, 64, 56, 56, 128, [1] * 4),
        (3, 33, 19, 41, 34, [0] * 4),
    ]:
        x, weights = graph.input(images, depth, height, width), graph.weight(columns, depth, 3, 3, scale=0.1)
        x = graph.op("Conv", x, weights, graph.weight(columns), strides=[2, 2], pads=pads)
        graph.check(graph.op("Relu", x))
    records = at_random(graph, device, way)
    manifest, _ = graph.verify(tmp_path, device, separate=separate, schedules=records)
    assert manifest.kernels_tuned == 4


@pytest.mark.parametrize(
    ("data", "weights", "stride"),
    [
        ((1, 3, 224, 224), (64, 3, 7, 7), 2),
        ((1, 16, 26, 26, 26), (32, 16, 3, 3, 3), 1),
        ((1, 16, 65, 65), (128, 16, 3, 3), 2),
    ],
)
def test_the_rule_multiplies_less_in_stems_volumes_and_strides(data, weights, stride):
    graph = Graph()
    graph.check(
        graph.op("Conv", graph.input(*data), graph.weight(*weights), strides=[stride] * (len(data) - 2))
    )
    plan = compile_model(split_model(graph.model()).graph, machine_for(platform("x86-64-v3")), {}).code.plan
    direct = np.prod(weights) * np.prod(
        [(n - k) // stride + 1 for n, k in zip(data[2:], weights[2:], strict=True)]
    )
    assert 0.45 < sum(demand_of(call.kernel).multiply_adds for call in plan.run.calls) / direct < 0.6


def test_an_untuned_library_is_hardly_larger_than_its_weights(tmp_path):
    graph = Graph()
    x = graph.input(1, 128, 28, 28)
    for _ in range(6):
        x = graph.op("Conv", x, graph.weight(128, 128, 3, 3, scale=0.03), pads=[1] * 4)
    graph.check(x)
    manifest, _ = graph.verify(tmp_path)
    assert manifest.library_bytes < 1.1 * graph.model().ByteSize()


@pytest.mark.parametrize(("operator", "dtype"), [("Conv", "float32"), ("ConvInteger", "int8")])
def test_a_profile_counts_slices_in_their_own_arithmetic(operator, dtype):
    graph = Graph()
    x, weights = graph.input(1, 512, 7, 7, dtype=dtype), graph.weight(128, 512, 3, 3, dtype=dtype)
    zero = [graph.parameter(np.int8(-100))] if dtype == "int8" else []
    graph.check(graph.op(operator, x, weights, *zero, pads=[1] * 4))
    compiled = compile_model(split_model(graph.model()).graph, machine_for(platform("x86-64-v3")), {})
    kernels = compiled.code.plan.program.kernels
    (product,) = (k for k in kernels if isinstance(k, Kernel) and isinstance(k.core, WinogradSlices))
    assert demand_of(product).is_integer == (dtype == "int8")
