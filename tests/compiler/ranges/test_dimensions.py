"""One library serves every size in its ranges."""

import numpy as np
import pytest
from onnx import numpy_helper

from compiler.graphs import platform
from compiler.ranged import RangedGraph
from modelbuild.api import ActionError
from modelbuild.runtime import ModelError, load
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.schedule.context import by_rule
from modelbuild_compiler.tunable import tunable_kernels
from modelbuild_rules.shared.devices.resolve import machine_for


def attention(graph, integer=False):
    op = graph.op
    ids = graph.input("batch", "sequence", draw=lambda shape: graph.random.integers(0, 50, shape))
    mask = graph.input("batch", "sequence", dtype="bool")
    places = op("Slice", graph.weight(80, 48), [0], graph.size(ids, 1), [0])
    x = op("LayerNormalization", op("Add", op("Gather", graph.weight(50, 48), ids), places), graph.weight(48))

    def heads(order):
        product = op("MatMul", x, graph.weight(48, 48, scale=0.1))
        return op("Transpose", op("Reshape", product, [0, 0, 3, 16]), perm=order)

    scores = op("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
    scores = op("Where", op("Unsqueeze", mask, [1, 2]), scores, np.float32(-1e4))
    mixed = op("MatMul", op("Softmax", op("Trilu", scores, upper=0)), heads([0, 2, 1, 3]))
    y = op("Gelu", op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, 48]))
    for result in (y, op("ReduceMean", y, [1]), op("ArgMax", y, axis=1), op("Gather", y, -1, axis=1)):
        graph.check(result)
    graph.check(op("CumSum", op("Cast", mask, to=7), 1))


def image_network(graph):
    op, x = graph.op, graph.input("batch", 3, "height", "width")
    stem = op("Relu", op("Conv", x, graph.weight(24, 3, 5, 5, scale=0.1), pads=[2] * 4, strides=[2, 2]))
    x = op("Add", stem, op("Conv", stem, graph.weight(24, 24, 3, 3, scale=0.1), pads=[1] * 4))
    low = op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    low = op(
        "Conv", op("Conv", low, graph.weight(24, 1, 3, 3), group=24, pads=[1] * 4), graph.weight(8, 24, 1, 1)
    )
    sizes = op("Concat", op("Shape", low, end=2), op("Shape", x, start=2), axis=0)
    graph.check(op("Concat", x, op("Resize", low, "", "", sizes, mode="linear"), axis=1))
    graph.check(op("Resize", low, "", np.float32([1, 1, 2, 2])))
    graph.check(op("ConvTranspose", low, graph.weight(8, 5, 4, 4), strides=[2, 2], pads=[1] * 4))
    graph.check(op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4))
    graph.check(op("Gemm", op("Flatten", op("GlobalAveragePool", x)), graph.weight(24, 10)))


def integer_network(graph):
    op, x = graph.op, graph.input("batch", 20, "height", "width", dtype="uint8")
    zero = graph.parameter(np.uint8(7))
    graph.check(op("ConvInteger", x, graph.weight(24, 20, 3, 3, dtype="int8"), zero, pads=[1] * 4))
    graph.check(op("ConvInteger", x, graph.weight(9, 20, 1, 1, dtype="int8"), zero, strides=[2, 2]))
    rows = graph.input("height", 30, dtype="uint8")
    # Without VNNI, ONNX Runtime's sums saturate unless one side has only 7 bits.
    graph.check(op("MatMulInteger", rows, graph.parameter(graph.values((30, 21), "int8") // 2), zero))
    columns = graph.input("height", "width", draw=lambda shape: graph.values(shape, "int8") // 2)
    graph.check(op("MatMulInteger", op("Transpose", rows), columns))
    half = op("MatMul", graph.input("width", 9, dtype="float16"), graph.weight(9, 20, dtype="float16"))
    graph.check(half, relative=2e-3)


IMAGES = {"batch": (1, 3, 1), "height": (1, 70, 48), "width": (1, 50, 40)}


@pytest.mark.parametrize(("device", "separate"), [("host", False), ("x86-64-v3", True), ("wasm", False)])
def test_attention(tmp_path, device, separate):
    graph = RangedGraph(batch=(1, 3, 1), sequence=(1, 80, 24))
    attention(graph)
    graph.verify(tmp_path, device, separate=separate)


@pytest.mark.parametrize(
    ("network", "device"),
    [
        (image_network, "host"),
        (image_network, "armv7-linux"),
        (integer_network, "x86-64-v3"),
        (integer_network, "raspberry-pi-5"),
    ],
)
def test_images(tmp_path, network, device):
    graph = RangedGraph(**IMAGES)
    network(graph)
    graph.verify(tmp_path, device, draws=6)


def test_audio_and_recurrent_layers(tmp_path):
    graph = RangedGraph(batch=(1, 7, 4), time=(12, 200, 80))
    op, x = graph.op, graph.input("batch", 1, "time")
    x = op("Conv", op("Pad", x, [0, 0, 3, 0, 0, 3], mode="reflect"), graph.weight(16, 1, 10), strides=[5])
    x = op(
        "InstanceNormalization", op("Conv", x, graph.weight(16, 16, 2)), graph.weight(16), graph.weight(16)
    )
    steps = op("Transpose", op("Tanh", x), perm=[2, 0, 1])
    for cell, gates in (("LSTM", 4), ("GRU", 3)):
        weights = (graph.weight(2, gates * 20, depth, scale=0.3) for depth in (16, 20))
        for result in op(cell, steps, *weights, hidden_size=20, direction="bidirectional", outputs=2):
            graph.check(result, absolute=2e-3)
    graph.verify(tmp_path)


def test_long_sums_are_cut_into_slices_at_any_height(tmp_path):
    graph, device = RangedGraph(batch=(1, 2, 1), length=(1, 300, 40)), "x86-64-v3"
    op, x = graph.op, graph.input("batch", "length", 2048)
    product = op("MatMul", x, graph.weight(2048, 1030, scale=0.02))
    graph.check(op("Add", op("Relu", product), op("Slice", x, [0], [1030], [2])))
    graph.check(op("Conv", graph.input("batch", 640, "length"), graph.weight(520, 640, 3), pads=[1, 1]))
    kernels = tunable_kernels(split_model(graph.model()).graph, machine_for(platform(device)), graph.dims)
    assert sum(bool(kernel.decide(by_rule).get("slices")) for kernel in kernels) == 2
    graph.verify(tmp_path, device, draws=8)


def test_an_axis_may_be_empty(tmp_path):
    graph = RangedGraph(past=(0, 40, 8), new=(1, 5, 1))
    op, past, new = graph.op, graph.input(2, "past", 8), graph.input(2, "new", 8)
    keys = op("Concat", past, new, axis=1)
    graph.check(op("MatMul", op("Softmax", op("MatMul", new, op("Transpose", keys, perm=[0, 2, 1]))), keys))
    graph.check(op("MatMul", past, graph.weight(8, 5)))
    graph.check(op("ReduceSum", past, [1]))
    graph.verify(tmp_path)


def _step(graph, x):
    """One drawn operator on [a, b, 12] that keeps that shape."""
    op, axis = graph.op, int(graph.random.integers(3))
    extent = graph.size(x, axis)
    match graph.pick(
        "soft", "centre", "product", "mix", "roll", "flip", "pad", "conv", "pool", "fold", "sort", "range"
    ):
        case "soft":
            return op(graph.pick("Softmax", "LogSoftmax"), x, axis=axis)
        case "centre":
            return op("Sub", x, op(graph.pick("ReduceMean", "ReduceMax", "ReduceL2"), x, [axis]))
        case "product":
            return op("MatMul", x, graph.weight(12, 12, scale=0.3))
        case "mix":
            return op("MatMul", op("Softmax", op("MatMul", x, op("Transpose", x, perm=[0, 2, 1]))), x)
        case "roll":
            return op(
                "Concat", op("Slice", x, [2], [99], [axis]), op("Slice", x, [0], [2], [axis]), axis=axis
            )
        case "flip":
            return op("Add", x, op("Slice", x, [-1], [-99], [axis], [-1]))
        case "pad":
            padded = op("Pad", x, [3, 1], "", [axis], mode=graph.pick("constant", "edge"))
            return op("Slice", padded, [0], extent, [axis])
        case "conv" | "pool" as kind:
            y, options = op("Transpose", x, perm=[0, 2, 1]), {"pads": [1, 1], "kernel_shape": [3]}
            groups = graph.pick(1, 3, 12)
            weights = graph.weight(12, 12 // groups, 3, scale=0.3)
            y = (
                op("Conv", y, weights, group=groups, **options)
                if kind == "conv"
                else op("MaxPool", y, **options)
            )
            return op("Transpose", y, perm=[0, 2, 1])
        case "fold":
            flat = op("Reshape", op("Transpose", x, perm=[1, 0, 2]), [-1, 4])
            return op("Reshape", op("Tanh", flat), op("Shape", x))
        case "sort":
            return op("TopK", x, extent, axis=axis, outputs=2)[0]
    counted = op("Cast", op("Range", 0, op("Squeeze", extent), 1), to=1)
    return op("Add", x, op("Sin", op("Reshape", counted, [-1, *[1] * (2 - axis)])))


@pytest.mark.parametrize("seed", range(4))
def test_drawn_graphs_at_drawn_sizes(tmp_path, seed):
    graph = RangedGraph(seed, a=(1, 9, 1 + seed), b=(1, 70, 5 + 15 * seed))
    for _ in range(3):
        x = graph.input("a", "b", 12)
        for _ in range(4):
            x = _step(graph, x)
        graph.check(x, relative=2e-4, absolute=1e-5)
    graph.verify(tmp_path, ["host", "x86-64-v3", "sse2"][seed % 3])


@pytest.fixture(scope="module")
def adder(tmp_path_factory):
    graph, folder = RangedGraph(n=(4, 32, 8, 4)), tmp_path_factory.mktemp("adder")
    graph.check(
        graph.op("MatMul", graph.op("Add", graph.input("n", 3), graph.input("n", 3)), graph.weight(3, 2))
    )
    graph.build(folder)
    return folder, numpy_helper.to_array(graph.stored[0])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(36, 3)] * 2, "n is 36 in the input 'input.0', but the library takes 4 to 32 in multiples of 4"),
        ([(6, 3)] * 2, "in multiples of 4"),
        ([(8, 3), (4, 3)], "n is 8 in the input 'input.0', but 4 in 'input.1'"),
        ([(8, 2)] * 2, r"built for \[n, 3\]"),
    ],
)
def test_a_wrong_size_is_named(adder, shapes, message):
    with pytest.raises(ModelError, match=message):
        load(adder[0])(*(np.ones(shape, "float32") for shape in shapes))


def test_stock_tvm_takes_every_size_and_refuses_others(adder):
    import tvm

    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(adder[0] / "model.so")), tvm.cpu())["main"]
    x = np.arange(36, dtype="float32").reshape(12, 3)
    np.testing.assert_allclose(main(*[tvm.runtime.tensor(x)] * 2).numpy(), 2 * x @ adder[1], rtol=1e-5)
    with pytest.raises(ValueError, match="disagrees"):
        main(tvm.runtime.tensor(x), tvm.runtime.tensor(x[:8]))


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "message"),
    [
        ("MaxPool", [], {"kernel_shape": [5]}, "give n a min of at least 5"),
        ("Reshape", [[1, 2, -1, 4]], {}, "multiple_of"),
        ("Add", [np.ones((1, 2, 8), "float32")], {}, "cannot have a range"),
    ],
)
def test_a_range_that_the_graph_cannot_serve_is_explained(tmp_path, operator, operands, attributes, message):
    graph = RangedGraph(n=(1, 20, 8))
    graph.check(graph.op(operator, graph.input(1, 2, "n"), *operands, **attributes))
    with pytest.raises(ActionError, match=message):
        graph.build(tmp_path)
