"""fp16 models: what NVRTC makes of them, and what their tiles compute on the stand-in GPU."""

import re

import numpy as np
import onnx.reference
import pytest
from onnx import TensorProto

from compiler.graphs import Graph
from compiler.ranged import RangedGraph
from modelbuild_compiler.gpu import nvrtc
from modelbuild_compiler.gpu.kernels import contraction
from modelbuild_rules.shared.devices.table import BUILT_IN

HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT
#: ONNX Runtime and the library round at different places.
ROUNDING = 3e-3


def whole(graph, *shape):
    """Sums of products of these are exact in fp16, so one element out of place shows."""
    return graph.random.integers(-1, 2, shape).astype("float16")


def kernels_in(binary):
    """The PTX of each kernel."""
    return dict(re.findall(r"\.entry (\w+)\((.*?)\n}\n", binary.ptx.decode(), re.DOTALL))


def on_tensor_cores(binary):
    found = {name: re.findall(r"\bmma\.sync\S*", code) for name, code in kernels_in(binary).items()}
    assert all(each.endswith(".f32.f16.f16.f32") for instructions in found.values() for each in instructions)
    return [name for name, instructions in found.items() if instructions]


def test_every_tile_multiplies_exactly_to_its_ragged_edges(tmp_path, binaries, monkeypatch):
    tiles = contraction._TENSOR.tiles
    choices = iter([(tile, parts) for tile in tiles for parts in (1, 3)])
    monkeypatch.setattr(contraction, "_tiling", lambda *_: next(choices))
    monkeypatch.setenv("GPU_MOST_BLOCKS", "3")
    graph = Graph()
    for number, (rows, columns, _) in enumerate(tiles):
        data, weights = whole(graph, rows + 19, 200), whole(graph, 200, columns + 9)
        graph.check(graph.op("MatMul", graph.given(data), graph.parameter(weights)), relative=0)
        data, weights = whole(graph, 2, 21 + number, 9, 8), whole(graph, columns + 3, 21 + number, 3, 2)
        inputs = graph.given(data), graph.parameter(weights)
        graph.check(graph.op("Conv", *inputs, pads=[1, 0, 2, 1], strides=[1, 2]), relative=0)
    assert graph.verify(tmp_path)[1] == []
    assert len(on_tensor_cores(binaries[0])) == 2 * len(tiles)


def test_each_kind_of_product_is_on_tensor_cores(tmp_path, binaries):
    graph = Graph()
    for operator, data, weights, attributes in [
        ("Conv", (1, 3, 20, 17), (16, 3, 7, 7), {"pads": [3] * 4, "strides": [2, 2]}),
        ("Conv", (1, 8, 4, 5, 6), (12, 8, 3, 3, 3), {"pads": [1] * 6}),
        ("Conv", (2, 32, 30), (10, 16, 3), {"group": 2, "dilations": [2]}),
        ("ConvTranspose", (1, 16, 5, 4), (16, 8, 4, 4), {"strides": [2, 2]}),
        ("Gemm", (1, 1030), (40, 1030), {"transB": 1}),
    ]:
        inputs = graph.given(whole(graph, *data)), graph.parameter(whole(graph, *weights))
        graph.check(graph.op("Relu", graph.op(operator, *inputs, **attributes)), operator, relative=0)
    left, right = (graph.op("Neg", graph.given(whole(graph, 3, *shape))) for shape in ((7, 13), (13, 35)))
    graph.check(graph.op("MatMul", left, right), relative=0)
    assert graph.verify(tmp_path, separate=True)[1] == []
    assert len(on_tensor_cores(binaries[0])) == len(graph.cases)


def encoder_layer(graph, x, mask, width, size):
    """As `precision = "fp16"` leaves it: the softmax and the norm are in float32, between casts."""

    def cast(value, to):
        return graph.op("Cast", value, to=to)

    def linear(value):
        product = graph.op("MatMul", value, graph.weight(width, width, dtype="float16", scale=width**-0.5))
        return graph.op("Add", product, graph.weight(width, dtype="float16"))

    def heads(order):
        return graph.op("Transpose", graph.op("Reshape", linear(cast(x, HALF)), [0, 0, -1, size]), perm=order)

    scores = cast(graph.op("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), FLOAT)
    weights = graph.op("Softmax", graph.op("Add", graph.op("Mul", scores, np.float32(size**-0.5)), mask))
    mixed = graph.op(
        "Transpose", graph.op("MatMul", cast(weights, HALF), heads([0, 2, 1, 3])), perm=[0, 2, 1, 3]
    )
    total = graph.op("Add", cast(linear(graph.op("Reshape", mixed, [0, 0, width])), FLOAT), x)
    return graph.op("LayerNormalization", total, graph.weight(width), graph.weight(width))


def test_an_encoder_s_layer_is_six_launches_on_every_gpu(tmp_path, binaries, monkeypatch):
    graph = RangedGraph(length=(1, 70, 32))
    mask = graph.input(2, 1, 1, "length", draw=lambda shape: np.float32(-1e4) * graph.values(shape, "bool"))
    x = graph.input(2, "length", 48)
    graph.check(
        encoder_layer(graph, encoder_layer(graph, x, mask, 48, 24), mask, 48, 24), relative=2 * ROUNDING
    )
    monkeypatch.setenv("GPU_LOG", str(tmp_path / "log"))
    assert graph.verify(tmp_path, draws=0)[1] == []
    # In each of two runs, the input is rounded first.
    assert (tmp_path / "log").read_text().count("cuLaunchKernel") == 2 * (1 + 2 * 6)

    source = (tmp_path / "kernels.cu").read_text()
    for architecture in {device.cuda for device in BUILT_IN.values()} - {None}:
        binary = nvrtc.compile_source(source, architecture)
        products = [name for name in kernels_in(binary) if name.startswith(("attention", "contraction"))]
        assert on_tensor_cores(binary) == products
        assert binary.report.count(" 0 bytes spill stores") == len(kernels_in(binary))
        assert binary.cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_attention_is_one_kernel_at_any_size_of_head(tmp_path, binaries, dtype):
    graph = Graph(opset=23)
    for (heads, shared), (queries, keys), (depth, width), attributes in [
        ((2, 2), (67, 67), (64, 64), {"is_causal": 1}),
        ((4, 2), (3, 130), (20, 12), {"softcap": 2.0}),
        ((1, 1), (17, 33), (128, 128), {}),
        ((1, 1), (5, 40), (160, 132), {}),
    ]:
        shapes = (1, heads, queries, depth), (1, shared, keys, depth), (1, shared, keys, width)
        operands = [graph.op("Neg", graph.input(*shape, dtype=dtype)) for shape in shapes]
        result = graph.op("Attention", *operands, **attributes)
        graph.check(result, shapes, relative=ROUNDING if dtype == "float16" else 2e-5)
    expected = onnx.reference.ReferenceEvaluator(graph.model()).run(None, graph.feed)
    assert graph.verify(tmp_path, expected=dict(zip(graph.cases, expected, strict=True)))[1] == []
    names = [name for name in kernels_in(binaries[0]) if not name.startswith("pointwise")]
    assert [name.partition("_")[0] for name in names] == ["attention"] * 4
    assert len(on_tensor_cores(binaries[0])) == (3 if dtype == "float16" else 0)


def test_a_kernel_that_spills_is_named():
    body = "float v[200]; for (int i = 0; i < 200; i++) v[i] = x[i]; __syncthreads();"
    body += "for (int i = 0; i < 200; i++) x[199 - i] = v[i];"
    source = f'extern "C" __global__ void __launch_bounds__(1024) heavy(volatile float *x) {{ {body} }}'
    source += 'extern "C" __global__ void light(float *x) { *x = 0; }'
    assert nvrtc.compile_source(source.replace("for (", '_Pragma("unroll") for ('), "sm_80").spilled == [
        "heavy"
    ]
