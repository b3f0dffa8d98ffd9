"""The inner products of 64-bit ARM: their numbers under emulation, and the instructions of their loops."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

from compiler.graphs import Graph, platform
from compiler.ranged import RangedGraph
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.schedule.context import Revision, by_rule
from modelbuild_compiler.schedule.records import BY_ELEMENT, TuningResult
from modelbuild_compiler.tunable import tunable_kernels
from modelbuild_rules.shared.devices.resolve import machine_for

#: Rows, depth and columns: an odd row, and depths that leave every remainder of a load.
SHAPES = [(1, 72, 40), (7, 31, 21), (13, 132, 50)]
HALF_FMLA = r"fmla\tv\d+\.8h"


def inner_loops(assembly):
    """The lines of each loop that holds no other branch."""
    code = re.sub(r"^(\.Ltmp|\t\.).*\n", "", assembly, flags=re.MULTILINE)
    loops = re.findall(
        r"^(\.LBB\w+):\n((?:\t(?!b\.|b\t).*\n)*?)\t(?:b\.\w+\t|cbnz\t\w+, )\1$", code, re.MULTILINE
    )
    return [body.strip("\n").split("\n") for _, body in loops]


def products(dtype, shapes):
    graph, is_integer = Graph(), dtype == "int8"
    for rows, depth, columns in shapes:
        operands = graph.input(rows, depth, dtype=dtype), graph.weight(depth, columns, dtype=dtype)
        graph.check(graph.op("MatMulInteger" if is_integer else "MatMul", *operands))
    return graph


def add_convolution(graph, dtype, channels, **check):
    operands = graph.input(1, channels, 9, 11, dtype=dtype), graph.weight(24, channels, 3, 3, dtype=dtype)
    operator = "ConvInteger" if dtype == "int8" else "Conv"
    graph.check(graph.op(operator, *operands, pads=[1] * 4, strides=[2, 1]), **check)


@pytest.mark.parametrize("device", ["raspberry-pi-4", "raspberry-pi-5", "graviton3"])
def test_integer_tiles_are_exact(tmp_path, device):
    graph = products("int8", SHAPES)
    add_convolution(graph, "int8", 3)
    add_convolution(graph, "int8", 40)
    graph.verify(tmp_path, device)


def test_bytes_stay_integers_in_windows_and_clamps_keep_a_nan(tmp_path):
    graph = Graph()
    for channels in (5, 21):
        x, weights = (
            graph.input(1, channels, 6, 11, dtype="uint8"),
            graph.weight(channels, 1, 3, 3, dtype="int8"),
        )
        zero = graph.parameter(np.uint8(250))
        graph.check(graph.op("ConvInteger", x, weights, zero, group=channels, pads=[1] * 4))
        graph.check(graph.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    values = graph.given(np.float32([np.nan, -np.inf, np.inf, 0.5, 7] * 4))
    graph.check(graph.op("Clip", values, np.float32(0), np.float32(6)))
    graph.verify(tmp_path, "raspberry-pi-5")
    used = set(graph.assembly("raspberry-pi-5").split())
    assert {"smlal", "umax", "fmax", "fmin"} <= used and not {"fmla", "fcmgt"} & used


def test_a_record_from_before_these_loops_still_applies_and_is_exact(tmp_path):
    graph, records = products("int8", SHAPES[1:]), {}
    for kernel in tunable_kernels(split_model(graph.model()).graph, machine_for(platform("graviton3")), {}):
        decisions = replace(kernel, revision=Revision.FIRST).decide(by_rule)
        code, _ = kernel.code(decisions), decisions.pop(BY_ELEMENT, None)
        records[kernel.id] = [TuningResult(kernel.description, code, code, decisions)]
    manifest, (warning,) = graph.verify(tmp_path, "graviton3", schedules=records)
    assert manifest.kernels_tuned == manifest.kernels and "for 2 of the kernels predate" in warning


def test_a_depth_that_varies_is_read_to_its_end(tmp_path):
    graph = RangedGraph(rows=(1, 20, 8), depth=(1, 19, 8))
    graph.check(graph.op("MatMul", graph.input("rows", "depth"), graph.input("depth", 24)))
    graph.verify(tmp_path, "raspberry-pi-5", draws=6)


def test_long_sums_of_halves_do_not_drift(tmp_path):
    graph = products("float16", [*SHAPES, (3, 4099, 16)])
    graph.cases = dict.fromkeys(graph.cases, ("", 3e-3, 0))
    add_convolution(graph, "float16", 3, relative=3e-3)
    add_convolution(graph, "float16", 20, relative=3e-3)
    # In float16, a sum of ones stops at 2,048.
    ones = graph.given(np.ones((2, 5000), "float16")), graph.parameter(np.ones((5000, 8), "float16"))
    graph.check(graph.op("MatMul", *ones), relative=0)
    graph.verify(tmp_path, "raspberry-pi-5")


def test_halves_are_multiplied_only_where_the_graph_and_the_device_do():
    assert not re.search(HALF_FMLA, products("float16", SHAPES[-1:]).assembly("raspberry-pi-4"))
    graph = Graph()
    stored = graph.op("Cast", graph.weight(64, 32, dtype="float16"), to=TensorProto.FLOAT)
    graph.check(graph.op("MatMul", graph.input(8, 64), stored))
    assert not re.search(HALF_FMLA, graph.assembly("raspberry-pi-5"))


@pytest.mark.parametrize(
    ("device", "dtype", "instruction", "share"),
    [
        ("raspberry-pi-5", "float32", r"fmla\t.*\.s\[\d\]", 0.75),
        ("raspberry-pi-5", "float16", HALF_FMLA + r".*\.h\[\d\]", 0.75),
        ("raspberry-pi-5", "int8", r"sdot\t.*\.4b\[\d\]", 0.75),
        ("raspberry-pi-4", "int8", r"smlal2?\t.*\.h\[\d\]", 0.75),
        ("graviton3", "int8", r"smmla\t", 0.55),
    ],
)
def test_inner_loops_do_little_but_multiply(device, dtype, instruction, share):
    graph = products(dtype, [(60, 256, 96)])
    add_convolution(graph, dtype, 128)
    counts = {
        "\n".join(loop): Counter(bool(re.search(instruction, line)) for line in loop)
        for loop in inner_loops(graph.assembly(device))
    }
    tiles = {loop: count for loop, count in counts.items() if count[True] >= 32}
    assert len(tiles) >= 2
    for loop, count in tiles.items():
        assert count[True] >= share * count.total() and not re.search(r"\bsp\b|\tst[rp]\t|ld1r|dup", loop), (
            loop
        )
