"""Infinities, NaN, empty axes, negative values and wide types give what ONNX specifies.

The right values are written out here, since ONNX Runtime departs from the specification on several.
"""

import itertools
import math

import numpy as np
import pytest
from numpy import inf, nan
from onnx import TensorProto, helper

from compiler.graphs import Graph


class Expecting(Graph):
    def __init__(self, opset=21):
        super().__init__(opset=opset)
        self.wanted = {}

    def expect(self, name, values, dtype="float32", relative=2e-6):
        self.wanted[name] = np.asarray(values, dtype)
        self.check(name, relative=relative)

    def floats(self, values):
        return self.given(np.float32(values))

    def model(self):
        model = super().model()
        for output in model.graph.output:
            array = self.wanted[output.name]
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            output.CopyFrom(helper.make_tensor_value_info(output.name, kind, array.shape))
        return model

    def holds(self, folder):
        self.verify(folder, expected=self.wanted)


def test_infinities_and_nan(tmp_path):
    graph = Expecting()
    op, expect, floats = graph.op, graph.expect, graph.floats
    rows = floats([[-inf] * 3, [0, -inf, 0], [inf, 1, -inf], [nan, 1, inf]])
    expect(op("ReduceLogSumExp", rows, [1], keepdims=0), [-inf, math.log(2), inf, nan])
    # A NaN in each lane and each tail of the loops, along the vectors and across them.
    square = np.where(np.eye(71, 70), nan, -1)
    for operator in ("ReduceMax", "ReduceMin"):
        expect(op(operator, floats(square), [1], keepdims=0), [nan] * 70 + [-1])
        expect(op(operator, floats(square.T), [0], keepdims=0), [nan] * 70 + [-1])
    x, y = floats([nan, 1, -inf, inf]), floats([2, nan, 3, 3])
    expect(op("Max", x, y), [nan, nan, 3, inf])
    expect(op("Min", np.float32(2), x), [nan, 1, -inf, 2])
    expect(op("ThresholdedRelu", x), [0, 0, 0, inf])
    expect(op("Asinh", floats([-inf, -1e30, -1e-9])), [-inf, -math.asinh(1e30), -1e-9])
    x, y = floats([inf, 1, 5, -5, 5, -5.5]), floats([2, 0, inf, inf, -3, 2])
    expect(op("Mod", x, y, fmod=1), [nan, nan, 5, -5, 2, -1.5])
    expect(op("Mod", x, y), [nan, nan, 5, inf, -1, 0.5])
    graph.holds(tmp_path)


def test_a_row_that_attends_to_nothing_is_zero(tmp_path):
    graph = Expecting(opset=23)
    allowed, values = np.array([[False, False], [False, True]]), [[[[1, 2], [3, 4]]]]
    for mask in (allowed, np.where(allowed, 0, -inf).astype("float32")):
        operands = graph.input(1, 1, 2, 2), graph.input(1, 1, 2, 2), graph.floats(values), graph.given(mask)
        graph.expect(graph.op("Attention", *operands), [[[[0, 0], [3, 4]]]])
    graph.holds(tmp_path)


def test_no_axes_and_empty_axes(tmp_path):
    graph = Expecting()
    op, expect = graph.op, graph.expect
    x, empty = graph.floats([-2, 3]), graph.input(2, 0)
    for name, alone, of_nothing in [
        ("Sum", [-2, 3], 0),
        ("SumSquare", [4, 9], 0),
        ("L1", [2, 3], 0),
        ("L2", [2, 3], 0),
        ("LogSum", [nan, math.log(3)], -inf),
        ("LogSumExp", [-2, 3], -inf),
        ("Max", [-2, 3], -inf),
        ("Min", [-2, 3], inf),
        ("Prod", [-2, 3], 1),
    ]:
        expect(op(f"Reduce{name}", x, noop_with_empty_axes=1), alone)
        expect(op(f"Reduce{name}", empty, [1], keepdims=0), [of_nothing] * 2)
    expect(op("Gemm", empty, graph.input(0, 2), x), [[-2, 3]] * 2)
    expect(op("TopK", x, [0], outputs=2)[0], [])
    expect(op("ScatterElements", x, graph.input(0, dtype="int64"), graph.input(0)), [-2, 3])
    graph.holds(tmp_path)


def test_negative_positions_and_scales(tmp_path):
    graph = Expecting()
    op, expect = graph.op, graph.expect
    x = graph.floats(range(7))
    expect(op("Slice", x, [-100], [-200], [0], [-1]), [0])
    parts = op("SplitToSequence", x, 5)
    expect(op("SequenceAt", parts, -1), [5, 6])
    parts = op("SequenceInsert", parts, graph.floats([9]), graph.parameter(np.int64(-1)))
    expect(op("ConcatFromSequence", parts, axis=0), [0, 1, 2, 3, 4, 9, 5, 6])
    scale, zero = graph.parameter(np.float32(-0.5)), graph.parameter(np.int8(1))
    stored = op("QuantizeLinear", graph.floats([[[1, -2, 3, 4]]]), scale, zero)
    expect(stored, [[[-1, 5, -5, -7]]], "int8")
    expect(op("MaxPool", op("DequantizeLinear", stored, scale, zero), kernel_shape=[2]), [[[1, 3, 4]]])
    places = graph.given([[[1, 10**12]]])
    expect(op("MaxUnpool", graph.floats([[[5, 6]]]), places, kernel_shape=[2], strides=[2]), [[[0, 5, 0, 6]]])
    graph.holds(tmp_path)


def test_integers_are_exact_across_their_range(tmp_path):
    graph = Expecting()
    op, expect, given = graph.op, graph.expect, graph.given
    pairs = [(a, b) for a in (2**63 - 1, -(2**62) - 3, 2**53 + 1, -7, 0) for b in (7, -7, 2**40 + 1, -1)]
    quotients = [abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) for a, b in pairs]
    for make in (given, graph.parameter, graph.constant):
        x, y = (make(np.int64(side)) for side in zip(*pairs, strict=True))
        expect(op("Div", x, y), quotients, "int64")
        expect(op("Mod", x, y), [a % b for a, b in pairs], "int64")
        expect(
            op("Mod", x, y, fmod=1), [a - q * b for (a, b), q in zip(pairs, quotients, strict=True)], "int64"
        )
    powers = op("Pow", given([3, -7, -1, 1, 2, -1, 0]), given([39, 21, 10**9 + 1, -4, -1, -3, 0]))
    expect(powers, [3**39, -(7**21), -1, 1, 0, -1, 1], "int64")
    expect(op("Pow", given([9, 16]), np.float32(0.5)), [3, 4], "int64")
    expect(op("ReduceMean", given(np.int32([2**31 - 1] * 3))), [2**31 - 1], "int32")
    x, amounts = given(np.uint32([5, 5, 2**31])), given(np.uint32([1, 32, 63]))
    expect(op("BitShift", x, amounts, direction="LEFT"), [10, 0, 0], "uint32")
    expect(op("BitShift", x, amounts, direction="RIGHT"), [2, 0, 0], "uint32")
    graph.holds(tmp_path)


def test_float64_keeps_its_digits(tmp_path):
    graph = Expecting(opset=23)
    op, array = graph.op, graph.random.uniform(-0.9, 0.9, (1, 2, 6))

    def expect(name, values):
        graph.expect(name, values, "float64", relative=1e-14)

    erf, ones = np.vectorize(math.erf), np.ones(6)
    centred = array - array.mean(2, keepdims=True)
    for make in (graph.given, graph.constant):
        x = make(array)
        for name in ("Tanh", "Erf", "Sinh", "Asin", "Atanh", "Tan"):
            expect(op(name, make(array * 1e-6)), np.vectorize(getattr(math, name.lower()))(array * 1e-6))
        expect(op("Gelu", x), array * (1 + erf(array / math.sqrt(2))) / 2)
        expect(op("Elu", x), np.where(array < 0, np.expm1(array), array))
        expect(op("Conv", x, make(array)), [[[(array * array).sum()]]])
        expect(
            op("RMSNormalization", x, ones, epsilon=0.0), array / np.sqrt((array**2).mean(2, keepdims=True))
        )
        normed = op("GroupNormalization", x, ones[:2], np.zeros(2), num_groups=2, epsilon=0.0)
        expect(normed, centred / array.std(2, keepdims=True))
        resized = op(
            "Resize", x, "", "", [1, 2, 4], mode="linear", coordinate_transformation_mode="align_corners"
        )
        expect(resized, [[np.interp(np.arange(4) * 5 / 3, range(6), row) for row in array[0]]])
        expect(op("Cast", make(np.int64([2**53 - 1])), to=TensorProto.DOUBLE), [2**53 - 1])
    graph.holds(tmp_path)


def test_what_random_graphs_found(tmp_path):
    graph = Graph()
    op, check = graph.op, graph.check
    check(op("Abs", graph.given(np.uint16([6, 1, 65535]))))
    check(op("Div", graph.input(3), np.float32([-0.0, 0, 0])))
    check(op("Einsum", graph.input(1, 5), np.zeros(0, "float32"), equation="ij,k->i"))
    places = graph.given(graph.random.integers(0, 2, (2, 3, 2)))
    check(op("ScatterElements", graph.input(2, 8, 4), places, graph.input(2, 3, 2), reduction="min"))
    image, filters = graph.values((1, 33, 5, 6), "uint8"), graph.input(18, 33, 3, 1, dtype="uint8")
    check(op("ConvInteger", graph.parameter(image), filters, graph.given(np.uint8(147)), pads=[1, 1, 0, 1]))
    column = op("Transpose", graph.input(2, 2, 5, 3, 1), perm=[3, 0, 1, 2, 4])
    check(op("Conv", column, graph.weight(3, 2, 2, 1, 1)))
    padded = op("Pad", graph.given([1, 2]), [1, 1], 2**62 + 1)
    check(op("Sub", padded, 2**62))
    check(op("Mul", op("ReduceSumSquare", np.int32([[1, 2]])), graph.given(np.int32(-3))))
    grid = graph.input(2, 3, 4, 2)
    for number, mode in enumerate(["linear", "nearest", "cubic"] * 3):
        padding = ["zeros", "border", "reflection"][number // 3]
        x = graph.input(2, 3, 1 + number % 2 * 4, 6)
        check(
            op("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=number // 2 % 2), padding
        )
    graph.verify(tmp_path)


@pytest.mark.parametrize("device", ["host", "sse2"])
def test_integers_wrap_around_in_fused_arithmetic(tmp_path, device):
    graph, wanted = Graph(), {}
    for dtype, count in itertools.product(("int32", "int64", "uint32", "uint64"), (1, 19)):
        limits, zero, one = np.iinfo(dtype), np.array(0, dtype), np.array(1, dtype)
        values = np.resize(np.array([limits.max, limits.min, limits.max // 3, 7], dtype), count)
        x = graph.given(values)
        wanted[graph.op("Sub", zero, x)] = zero - values
        wanted[graph.op("Sign", graph.op("Abs", x))] = np.sign(np.abs(values))
        wanted[graph.op("Less", x, graph.op("Add", x, one))] = values < values + one
        wanted[graph.op("Less", graph.op("Mul", x, x), x)] = values * values < values
    for name in wanted:
        graph.check(name)
    graph.build(tmp_path, device)
    for name, found in graph.run(tmp_path, device).items():
        assert found.tolist() == wanted[name].tolist(), name


def test_a_long_chain_of_functions_of_one_number_compiles(tmp_path):
    """TVM's analysis of it can take time that is exponential in its length."""
    graph = Graph()
    x = graph.given(np.float32(0.7))
    for operator in ["Exp", "Exp", "Exp", "Log", "Log", "Log", "Tanh", "Sigmoid", "Erf", "Softplus"] * 2:
        x = graph.op(operator, x)
    graph.check(x)
    graph.verify(tmp_path)
