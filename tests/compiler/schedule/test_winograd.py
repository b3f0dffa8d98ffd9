"""The ways of Winograd's algorithm: along which axes, and where its weights are transformed."""

from dataclasses import replace

import numpy as np
import pytest

from compiler.graphs import Graph, platform
from compiler.ranged import RangedGraph
from compiler.schedule.records import record_for
from modelbuild_compiler.compile import compile_model
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.ir.kernel import Kernel, WinogradSlices
from modelbuild_compiler.profiling.layers import demand_of
from modelbuild_compiler.schedule import winograd_ways
from modelbuild_compiler.schedule.context import Revision, by_rule
from modelbuild_compiler.schedule.records import applicable
from modelbuild_compiler.sizes import typical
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


def at_random(graph, device, way, dims=None):
    """Records that take this way, with any answers to the other questions."""

    def chooser(name, options, default):
        return way if name == "winograd" else graph.pick(*options)

    kernels = tunable_kernels(split_model(graph.model()).graph, machine_for(platform(device)), dims or {})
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


@pytest.mark.parametrize(("device", "separate"), [("host", True), ("raspberry-pi-5", False), ("wasm", False)])
def test_tiles_of_three_give_the_same_results(tmp_path, device, separate):
    graph = Graph(3)
    for images, depth, height, width, columns in [(1, 96, 14, 14, 64), (2, 19, 22, 9, 35), (1, 16, 2, 4, 16)]:
        x, weights = graph.input(images, depth, height, width), graph.weight(columns, depth, 3, 3, scale=0.1)
        graph.check(graph.op("Relu", graph.op("Conv", x, weights, graph.weight(columns), pads=[1] * 4)))
    manifest, _ = graph.verify(tmp_path, device, separate=separate, schedules=at_random(graph, device, 3))
    assert manifest.kernels_tuned == 3


@pytest.fixture
def in_registers(monkeypatch):
    """With fewer registers the same code runs, only slowly, and QEMU has no AVX-512."""
    monkeypatch.setattr(winograd_ways, "_FEWEST_REGISTERS", 16)


@pytest.mark.parametrize("seed", range(2))
def test_weights_transformed_in_registers_serve_tiles_that_overhang(tmp_path, in_registers, seed):
    graph = Graph(seed)
    # The last tiles end outside the image down, across, both ways or neither. Some groups span images.
    shapes = [(1, 7, 7), (3, 5, 8), (2, 8, 6), (1, 14, 13), (5, 3, 2), (1, 3, 9), (2, 15, 4), (1, 9, 10)]
    for images, height, width in shapes:
        depth, columns = graph.pick(64, 67, 96), graph.pick(64, 70)
        x, weights = graph.input(images, depth, height, width), graph.weight(columns, depth, 3, 3, scale=0.05)
        graph.check(graph.op("Conv", x, weights, graph.weight(columns), pads=[1] * 4))
    manifest, _ = graph.verify(tmp_path, schedules=at_random(graph, "host", 24))
    assert manifest.kernels_tuned == len(shapes)


@pytest.mark.parametrize(
    ("device", "way"),
    [("host", 24), ("host", 34), ("raspberry-pi-5", 34), ("wasm", 34), ("host", 4), ("host", 3)],
)
def test_few_tiles_serve_every_size_of_a_range(tmp_path, in_registers, device, way):
    graph = RangedGraph(way, images=(1, 3, 1), height=(1, 30, 7), width=(2, 27, 9))
    x = graph.input("images", 66, "height", "width")
    y = graph.op("Conv", x, graph.weight(66, 66, 3, 3, scale=0.05), graph.weight(66), pads=[1] * 4)
    graph.check(graph.op("Relu", graph.op("Add", x, y)))
    manifest, _ = graph.verify(tmp_path, device, draws=6, schedules=at_random(graph, device, way, graph.dims))
    assert manifest.kernels_tuned == 1


def test_slices_of_integers_are_exact_at_every_size(tmp_path):
    graph = RangedGraph(images=(1, 2, 1), height=(1, 20, 7), width=(1, 20, 7))
    x, weights = (
        graph.input("images", 130, "height", "width", dtype="int8"),
        graph.weight(70, 130, 3, 3, dtype="int8"),
    )
    graph.check(graph.op("ConvInteger", x, weights, graph.parameter(np.int8(-100)), pads=[1] * 4))
    manifest, _ = graph.verify(tmp_path, "x86-64-v3", schedules=at_random(graph, "x86-64-v3", 32, graph.dims))
    assert manifest.kernels_tuned == 1


@pytest.mark.parametrize(
    ("device", "way", "depth", "size"),
    [("host", 43, 3, 7), ("wasm", 44, 5, 5), ("host", 54, 19, 3), ("raspberry-pi-5", 53, 16, 3)],
)
def test_stems_and_strides_serve_every_size_of_a_range(tmp_path, device, way, depth, size):
    graph = RangedGraph(way, images=(1, 2, 1), height=(25, 70, 48), width=(25, 60, 48))
    x, weights = (
        graph.input("images", depth, "height", "width"),
        graph.weight(35, depth, size, size, scale=0.1),
    )
    y = graph.op("Conv", x, weights, graph.weight(35), strides=[2, 2], pads=[size // 2] * 4)
    graph.check(graph.op("Relu", y))
    manifest, _ = graph.verify(tmp_path, device, draws=6, schedules=at_random(graph, device, way, graph.dims))
    assert manifest.kernels_tuned == 1


def deep(graph, height, width):
    x = graph.input(1, 256, height, width)
    graph.check(graph.op("Conv", x, graph.weight(256, 256, 3, 3), pads=[1] * 4))
    return split_model(graph.model()).graph


@pytest.mark.parametrize(("device", "products"), [("avx512-vnni", 121), ("x86-64-v3", 144)])
def test_a_small_image_takes_few_products_at_fixed_and_ranged_sizes(device, products):
    def multiply_adds(model, dims):
        plan = compile_model(model, machine_for(platform(device)), dims).code.plan
        return sum(typical(demand_of(call.kernel).multiply_adds) for call in plan.run.calls) / 256**2

    ranged = RangedGraph(side=(1, 40, 7))
    assert multiply_adds(deep(Graph(), 7, 7), {}) == products
    assert multiply_adds(deep(ranged, "side", "side"), ranged.dims) == 144


def test_a_depth_with_only_thin_or_thick_slices_takes_the_thick_ones():
    graph = Graph()
    graph.check(
        graph.op("Conv", graph.input(1, 12 * 263, 7, 7), graph.weight(64, 12 * 263, 3, 3), pads=[1] * 4)
    )
    kernels = tunable_kernels(split_model(graph.model()).graph, machine_for(platform("avx512-vnni")), {})
    (decisions,) = (found for kernel in kernels if "winograd" in (found := kernel.decide(by_rule)))
    assert (decisions["winograd"], decisions["slices"]) == (24, 12)


@pytest.mark.parametrize("side", [7, "side"])
def test_records_from_before_slices_in_registers_keep_their_code(side):
    graph = RangedGraph(side=(1, 40, 7))
    model, way = deep(graph, side, side), 24 if side == 7 else 4
    kernels = tunable_kernels(model, machine_for(platform("avx512-vnni")), {} if side == 7 else graph.dims)
    (kernel,) = (k for k in kernels if "winograd" in k.decide(by_rule))
    earlier = replace(kernel, revision=Revision.PHASES)
    record = record_for(earlier, lambda name, _, default: way if name == "winograd" else default)
    decisions = {
        name: answer for name, answer in record.decisions.items() if name not in ("slices", "unrolled")
    }
    chosen, (warning,) = applicable([kernel], {kernel.id: [replace(record, decisions=decisions)]})
    assert chosen == {kernel.id: decisions}
    assert "predate today's rule" in warning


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
