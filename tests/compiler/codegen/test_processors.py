"""Each kind of processor gets its own integer instructions, and right answers. ARM runs under emulation."""

import re
import shutil
import subprocess

import numpy as np
import pytest

from compiler import cases
from compiler.graphs import Graph, platform
from harness import require
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.schedule.context import by_rule
from modelbuild_compiler.tunable import tunable_kernels
from modelbuild_rules.shared.devices.resolve import machine_for

INSTRUCTIONS = {
    "avx512-vnni": "vpdpbusd",
    "avx-vnni": "vpdpbusd",
    "x86-64-v4": "vpmaddwd",
    "x86-64-v3": "vpmaddwd",
    "sse2": "pmaddwd",
    "raspberry-pi-5": "sdot",
    "graviton3": "smmla",
    "raspberry-pi-4": "smlal",
}
BEYOND_QEMU = ("avx512-vnni", "avx-vnni", "x86-64-v4")
#: The mask and the value of each instruction's vector and by-element encodings.
ARM_ENCODINGS = {
    "sdot": [(0xBFE0FC00, 0x0E809400), (0xBFC0F400, 0x0F80E000)],
    "smmla": [(0xFFE0FC00, 0x4E80A400)],
    "smlal": [(0xBFE0FC00, 0x0E608000), (0xBFC0F400, 0x0F402000)],
}


def mnemonics(library, architecture):
    if architecture == "x86_64":
        require(shutil.which("objdump"), "binutils")
        return set(subprocess.check_output(["objdump", "--disassemble", library], text=True).split())
    # Weights may look like an instruction once or twice, and a register tile has dozens.
    words = np.fromfile(library, "<u4")
    return {
        name
        for name, forms in ARM_ENCODINGS.items()
        if sum((words & mask == value).sum() for mask, value in forms) >= 8
    }


def extremes():
    """Products of the largest bytes, which `pmaddubsw` would saturate, and their exact sums."""
    graph = Graph()
    data, weights = graph.values((7, 300), "uint8"), graph.values((300, 21), "int8")
    data[0], weights[:, 0], weights[:, 1] = 255, -128, 127
    product = graph.op("MatMulInteger", graph.given(data), graph.parameter(weights))
    graph.check(product)
    return graph, {product: data.astype("int32") @ weights}


@pytest.fixture(scope="module", params=INSTRUCTIONS)
def library(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    extremes()[0].build(folder, request.param)
    return request.param, folder


def test_integer_products_use_the_best_exact_instruction(library):
    device, folder = library
    rivals = {*INSTRUCTIONS.values(), "pmaddubsw", "vpmaddubsw"}
    assert mnemonics(folder / "model.so", platform(device).architecture) & rivals == {INSTRUCTIONS[device]}


def test_integer_products_are_exact(library):
    (device, folder), (graph, exact) = library, extremes()
    if device in BEYOND_QEMU and (obstacle := platform(device).obstacle()):
        pytest.skip(f"QEMU has neither VNNI nor AVX-512, and {obstacle}")
    graph.compare(graph.run(folder, device), exact)


@pytest.mark.parametrize("device", ["x86-64-v3", "raspberry-pi-4"])
def test_integer_winograd_is_exact(tmp_path, device):
    """With and without bands, padding and odd sizes, on the largest bytes."""
    graph, exact = Graph(), {}
    for shape, width, pad in (((1, 38, 25, 27), 50, 1), ((2, 250, 16, 15), 200, 0), ((1, 64, 24, 24), 64, 2)):
        data, weights = graph.values(shape, "uint8"), graph.values((width, shape[1], 3, 3), "int8")
        data[0, :, :5, :5], weights[0], weights[1] = 255, -128, 127
        operands = graph.given(data), graph.parameter(weights), graph.parameter(np.uint8(7))
        graph.check(product := graph.op("ConvInteger", *operands, pads=[pad] * 4))
        padded = np.pad(data.astype("float64") - 7, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        exact[product] = np.einsum("nchwij,ocij->nohw", windows, weights, optimize=True).astype("int32")
    graph.verify(tmp_path, device, exact)
    kernels = tunable_kernels(split_model(graph.model()).graph, machine_for(platform(device)), {})
    assert [kernel.decide(by_rule).get("winograd") for kernel in kernels].count(2) == 3


@pytest.mark.parametrize("device", ["x86-64-v3", "raspberry-pi-4", "raspberry-pi-5"])
def test_every_kind_of_kernel_is_right_at_other_vector_widths(tmp_path, device):
    graph = Graph(cases.SEED + len(device) + int(device[-1]))
    for add in [cases.convolution, cases.quantized_convolution] * 3 + [
        cases.pool,
        cases.matmul,
        cases.quantized_matmul,
    ]:
        add(graph)
    cases.recurrent(graph, "LSTM")
    op, check = graph.op, graph.check
    x = op("Conv", graph.input(1, 33, 24, 23), graph.weight(50, 33, 3, 3, scale=0.1), pads=[1] * 4)
    check(op("LogSoftmax", op("Gelu", op("LayerNormalization", x, graph.weight(23))), axis=1))
    check(op("Relu", graph.given(np.float32([np.nan, -1, 2] * 7))))
    check(
        op("MatMul", graph.input(5, 9, dtype="float16"), graph.weight(9, 20, dtype="float16")), relative=1e-3
    )
    graph.verify(tmp_path, device)


@pytest.mark.parametrize(
    ("device", "integers", "floats"),
    [
        ("android-arm64", "smlal", "fmla"),
        ("apple-m1", "sdot", "fmla"),
        ("armv7-linux", "vmlal.s16", r"vm(ul|la)\.f32\sq"),
        ("wasm", "i32x4.dot_i16x8_s", "f32x4.mul"),
        ("windows-x86-64", "vpmaddwd", r"vfmadd\d+ps.*ymm"),
    ],
)
def test_every_system_gets_its_own_vector_instructions(device, integers, floats):
    graph = extremes()[0]
    graph.check(graph.op("MatMul", graph.input(7, 40), graph.weight(40, 32)))
    assembly = graph.assembly(device)
    assert min(len(re.findall(pattern, assembly)) for pattern in (integers, floats)) >= 8
