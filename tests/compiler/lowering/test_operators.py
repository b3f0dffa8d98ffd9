"""Elementwise work, reductions, norms and movement agree with ONNX Runtime, in any layout."""

import math

import numpy as np
import pytest
from onnx import TensorProto, helper

from compiler import cases
from compiler.graphs import Graph
from modelbuild.runtime import load

ACTIVATIONS = """Abs Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Reciprocal
    Relu Round Selu Sigmoid Sign Sin Softplus Softsign Tanh"""


def test_elementwise(tmp_path):
    graph = Graph()
    op, check = graph.op, graph.check
    x, y = graph.input(3, 37, scale=3), graph.input(37)
    for operator in ACTIVATIONS.split():
        check(op(operator, x), relative=1e-6)
    check(op("Gelu", x, approximate="tanh"), relative=1e-6)
    check(op("Pow", op("Abs", x), y))
    check(op("Sum", op("Pow", x, np.float32(3)), y, op("Max", x, y, np.float32(0.5))))
    check(op("Clip", op("PRelu", x, y), np.float32(-1), graph.parameter(np.float32(2))))
    mask = op("And", op("Greater", x, y), op("Not", graph.input(3, 1, dtype="bool")))
    check(mask)
    check(op("Where", mask, x, y))
    whole = op("Cast", x, to=TensorProto.INT64)
    check(op("Div", op("Mul", whole, graph.input(37, dtype="int64")), 7))
    check(op("Cast", op("Cast", whole, to=TensorProto.BOOL), to=TensorProto.FLOAT))
    check(op("Equal", mask, graph.input(37, dtype="bool")))
    check(op("Xor", mask, op("Less", x, y)))
    check(op("IsInf", graph.given(np.float32([np.inf, -np.inf, np.nan, 1])), detect_negative=0))
    for fmod in (0, 1):
        check(
            op("Mod", graph.input(3, 37, dtype="int32"), graph.given(np.int32([[7], [-5], [-1]])), fmod=fmod)
        )
    check(op("Tanh", op("Cast", x, to=TensorProto.DOUBLE)))
    check(op("Add", graph.input(), graph.weight()))
    graph.verify(tmp_path)


def test_approximations_are_accurate_over_the_whole_range(tmp_path):
    magnitudes = np.concatenate(
        [np.geomspace(1e-44, 3e38, 3000), np.linspace(0, 100, 30_000), [np.inf, np.nan]]
    )
    x = np.concatenate([magnitudes, -magnitudes]).astype("float32")
    exact = {"Exp": np.exp, "Log": np.log, "Tanh": np.tanh, "Erf": np.vectorize(math.erf)}
    exact |= {"Sigmoid": lambda v: 1 / (1 + np.exp(-v)), "Relu": lambda v: np.maximum(v, 0)}
    graph = Graph()
    data = graph.given(x)
    for operator in exact:
        graph.check(graph.op(operator, data))
    graph.build(tmp_path)
    for (operator, function), found in zip(exact.items(), load(tmp_path)(x).values(), strict=True):
        with np.errstate(all="ignore"):
            wanted = function(x.astype("float64")).astype("float32")
        np.testing.assert_allclose(found, wanted, rtol=5e-7, atol=3e-38, err_msg=operator)


def test_reductions_and_norms(tmp_path):
    graph = Graph(cases.SEED)
    op, check = graph.op, graph.check
    for _ in range(12):
        shape = [graph.pick(1, 2, 5, 19, 70) for _ in range(3)]
        axes = sorted({int(axis) for axis in graph.random.integers(3, size=2)})
        operator = graph.pick("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2")
        check(
            op(operator, cases.image(graph, *shape), axes, keepdims=graph.pick(0, 1)),
            (shape, axes),
            absolute=1e-5,
        )
    x = cases.image(graph, 2, 12, 5, 23)
    check(op("Softmax", x, axis=1))
    check(op("Softmax", op("Where", graph.input(23, dtype="bool"), x, np.float32(-np.inf))))
    check(op("LogSoftmax", x))
    check(op("LayerNormalization", x, graph.weight(5, 23), axis=2))
    # A mean far from zero, at which a variance taken as a difference of squares has no digits left.
    far = op("Add", x, np.float32(300))
    grouped = op("InstanceNormalization", op("Reshape", far, [0, 3, -1]), graph.weight(3), graph.weight(3))
    check(op("Reshape", grouped, op("Shape", x)), relative=1e-3)
    statistics = [graph.weight(12) for _ in range(3)]
    check(op("BatchNormalization", x, *statistics, op("Abs", graph.weight(12))))
    check(op("GlobalAveragePool", cases.image(graph, 1, 8, 96, 64)))
    check(op("LpNormalization", x, axis=1))
    check(op("MeanVarianceNormalization", x))
    check(op("ReduceMax", graph.input(70_000), keepdims=0))
    check(op("ReduceSum", graph.input(4, 9, dtype="int64"), [1]))
    graph.verify(tmp_path)


def test_random_chains_of_views_and_arithmetic(tmp_path):
    """Fusion has to keep every element in its place, through any mix of layouts."""
    graph = Graph(cases.SEED)
    for _ in range(10):
        shape = [4, 6, 20]
        x = graph.op("MatMul", graph.input(4, 6, 5), graph.weight(5, 20))
        for _ in range(7):
            axis = int(graph.random.integers(len(shape)))
            match graph.pick("transpose", "reshape", "slice", "add", "add", "diamond", "concat"):
                case "transpose":
                    order = graph.random.permutation(len(shape)).tolist()
                    x, shape = graph.op("Transpose", x, perm=order), [shape[a] for a in order]
                case "reshape":
                    size = math.prod(shape)
                    first = graph.pick(*(n for n in range(1, size + 1) if size % n == 0))
                    shape = [first, math.gcd(size // first, 4), size // first // math.gcd(size // first, 4)]
                    x = graph.op("Reshape", x, shape)
                case "slice":
                    step = graph.pick(2, -1)
                    x = graph.op("Slice", x, [0 if step > 0 else -1], [step * 10**6], [axis], [step])
                    shape[axis] = len(range(shape[axis])[::step])
                case "add":
                    x = graph.op("Add", x, graph.input(*(graph.pick(n, 1) for n in shape)))
                case "diamond":
                    x = graph.op("Mul", graph.op("Abs", x), x)
                case "concat":
                    x, shape[axis] = graph.op("Concat", x, graph.input(*shape), axis=axis), 2 * shape[axis]
        graph.check(x)
    graph.verify(tmp_path)


def test_movement(tmp_path):
    graph = Graph()
    op, check = graph.op, graph.check
    x = cases.image(graph, 2, 8, 5, 6)
    check(op("Gather", x, graph.given([[1, -1], [0, 4]]), axis=2))
    check(op("Gather", x, graph.given([5, 0, -2]), axis=3))
    check(op("Gather", x, -1, axis=1))
    check(op("GatherElements", x, graph.given(graph.random.integers(-5, 5, (2, 7, 3, 6))), axis=2))
    check(op("GatherND", x, graph.given(graph.random.integers(-5, 5, (2, 3, 2))), batch_dims=1))
    for part in op("Split", x, outputs=3, num_outputs=3, axis=1):
        check(part)
    check(op("SequenceAt", op("SplitToSequence", x, [2, 4], axis=3), 1))
    check(op("Concat", x, op("Slice", x, [3], [3], [1]), x, axis=1))
    check(op("Tile", x, [1, 2, 1, 3]))
    check(op("Expand", graph.weight(3, 1), [2, 1, 4]))
    check(op("DepthToSpace", x, blocksize=2, mode="CRD"))
    check(op("Pad", x, [0, 1, -1, 2, 0, 0, 2, -3], np.float32(1.5)))
    for mode in ("reflect", "edge", "wrap"):
        check(op("Pad", x, [2, 1, 3, 0], "", [-1, 2], mode=mode), mode)
    for mode, coordinates, sizes, extra in [
        ("nearest", "asymmetric", [10, 12], {"nearest_mode": "floor"}),
        ("nearest", "half_pixel", [7, 4], {}),
        ("linear", "align_corners", [9, 4], {}),
        ("linear", "pytorch_half_pixel", [1, 13], {}),
        ("linear", "half_pixel", [3, 2], {"antialias": 1}),
        ("cubic", "half_pixel", [8, 9], {}),
    ]:
        attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, **extra}
        check(op("Resize", graph.input(1, 3, 5, 6), "", "", [1, 3, *sizes], **attributes), attributes)
    check(op("Resize", graph.input(1, 3, 7), "", np.float32([1, 1, 1.7]), mode="linear"))
    check(
        op(
            "Resize",
            graph.input(1, 2, 4, 6),
            "",
            "",
            [7, 7],
            axes=[2, 3],
            keep_aspect_ratio_policy="not_larger",
        )
    )
    check(op("SpaceToDepth", graph.input(1, 3, 4, 6), blocksize=2))
    check(op("OneHot", graph.given([[0, -1], [9, 2]]), 4, np.float32([-1, 2]), axis=1))
    check(op("ReverseSequence", x, graph.given([3, 8]), batch_axis=0, time_axis=1))
    check(op("Concat", graph.input(2, 0, 5, 6), x, axis=1))
    check(op("Slice", x, [9], [9], [1]))
    check(op("Identity", graph.input(3)))
    check(op("Shape", x))
    graph.verify(tmp_path)


def test_operators_without_a_rule_and_branches(tmp_path):
    graph = Graph()
    op, check = graph.op, graph.check
    x = graph.input(3, 70, 50)
    for operator, last in (("ArgMax", 0), ("ArgMin", 0), ("ArgMax", 1)):
        check(op(operator, op("Round", x), axis=graph.pick(1, -1), select_last_index=last))
    check(op("CumSum", x, 1))
    check(op("CumSum", graph.input(2, 9, dtype="int64"), -1, reverse=1, exclusive=1))
    check(op("Trilu", x))
    check(op("ReduceProd", graph.input(4, 5), [0]))
    check(op("ScatterND", graph.input(4, 5), graph.given([[-1], [1]]), graph.input(2, 5)))
    check(op("ScatterElements", graph.input(4, 2), graph.given([[3, 0]]), graph.input(1, 2), reduction="add"))
    check(op("GridSample", graph.input(1, 2, 5, 5), graph.input(1, 3, 3, 2)))
    check(op("LRN", graph.input(1, 6, 3, 3), size=3))
    for largest in (0, 1):
        for result in op(
            "TopK", graph.input(3, 40, 2, dtype="int64"), [5], axis=1, largest=largest, outputs=2
        ):
            check(result)

    def branch(operator):
        result = helper.make_tensor_value_info(operator, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(operator, [x], [operator])], operator, [], [result])

    for condition in (graph.given(True), graph.given(False), op("Equal", op("Size", x), 1)):
        check(op("If", condition, then_branch=branch("Neg"), else_branch=branch("Abs")))
    graph.verify(tmp_path)


@pytest.mark.parametrize("causal", [0, 1])
def test_attention_and_newer_norms(tmp_path, causal):
    graph = Graph(opset=23)
    query, (key, value) = graph.input(1, 4, 9, 8), (graph.input(1, 2, 9, 8) for _ in range(2))
    mask = [] if causal else [graph.input(9, 9)]
    graph.check(graph.op("Attention", query, key, value, *mask, is_causal=causal))
    graph.check(graph.op("RMSNormalization", query, graph.weight(8)))
    graph.check(graph.op("GroupNormalization", query, graph.weight(4), graph.weight(4), num_groups=2))
    graph.verify(tmp_path)


def test_an_index_out_of_range_reads_the_nearest_row(tmp_path):
    graph = Graph()
    table = graph.values((5, 20))
    graph.check(graph.op("Gather", graph.parameter(table), graph.given([10**15, -(10**15)])))
    graph.build(tmp_path)
    (found,) = load(tmp_path)(**graph.feed).values()
    np.testing.assert_array_equal(found, table[[4, 0]])


def test_an_integer_division_cannot_trap(tmp_path):
    graph, least = Graph(), np.iinfo("int64").min
    graph.check(graph.op("Div", graph.given([7, least, -9]), graph.given([0, -1, 2])))
    graph.build(tmp_path)
    (found,) = load(tmp_path)(**graph.feed).values()
    assert found.tolist() == [7, least, -4]
