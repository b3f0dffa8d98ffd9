"""Results whose sizes depend on values, branches and loops."""

import numpy as np
import onnx.parser
import pytest

from compiler.graphs import platform
from compiler.ranged import RangedGraph
from modelbuild.api import ActionError
from modelbuild.runtime import ModelError, load
from modelbuild_compiler.dims import SizeRange
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_rules.tvm_library.compiling import Recipe
from rules.support import infer


def sparse(graph):
    """Draws masks with none, few, many or all of their elements true."""
    return lambda shape: graph.random.random(shape) < graph.pick(0, 0.1, 0.6, 1)


@pytest.mark.parametrize("device", ["host", "wasm"])
def test_later_operators_work_on_the_count(tmp_path, device):
    graph = RangedGraph(n=(1, 40, 10))
    op, check, x = graph.op, graph.check, graph.input("n", 6)
    rows, mask = graph.input("n", draw=sparse(graph)), graph.input("n", 6, draw=sparse(graph))
    chosen, places = op("Compress", x, rows, axis=0), op("Transpose", op("NonZero", mask))
    check(chosen), check(places), check(op("Shape", chosen))
    check(op("Softmax", op("MatMul", chosen, graph.weight(6, 20))))
    check(op("ReduceSum", op("Mul", chosen, op("Compress", op("Neg", x), rows, axis=0)), [0]))
    check(op("ScatterND", x, places, op("Exp", op("GatherND", x, places))))
    count = op("ReduceSum", op("Cast", rows, to=7))
    for result in op("TopK", x, count, axis=0, outputs=2):
        check(result)
    check(op("Slice", x, op("Neg", count), [99], [0]))
    graph.verify(tmp_path, device, draws=20)


def test_unique(tmp_path):
    graph = RangedGraph(n=(1, 50, 10))
    x = graph.input("n", 2, draw=lambda shape: graph.random.integers(-2, 3, shape))
    for options in ({}, {"sorted": 0}, {"axis": 0}, {"axis": 0, "sorted": 0}):
        for result in graph.op("Unique", x, outputs=4, **options):
            graph.check(result, str(options))
    graph.verify(tmp_path)


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression(tmp_path, centred):
    graph = RangedGraph(centred, boxes=(1, 300, 100))
    boxes = graph.input(2, "boxes", 4, draw=lambda shape: graph.random.random(shape, "float32"))
    scores = graph.input(2, 3, "boxes", draw=lambda s: graph.random.random(s, "float32") * graph.pick(0.1, 1))
    for limits in ([[5], np.float32([0.5]), np.float32([0.3])], [[2**63 - 1], np.float32([0.1])]):
        graph.check(kept := graph.op("NonMaxSuppression", boxes, scores, *limits, center_point_box=centred))
    graph.check(graph.op("GatherND", boxes, graph.op("Gather", kept, [0, 2], axis=1)))
    graph.verify(tmp_path)


def built(folder, text, **dims):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g {text}')
    onnx.save(model, folder / "model.onnx")
    parts = split_model(model)
    Recipe(platform("host"), dims).build(parts.graph, parts.values, folder)
    return load(folder)


def assert_agrees(folder, model, **feed):
    feed = {name: np.asarray(value) for name, value in feed.items()}
    found = model(**feed)
    for name, wanted in infer(folder / "model.onnx", feed).items():
        assert found[name].shape == wanted.shape or not (wanted.size or found[name].size), name
        np.testing.assert_allclose(found[name].ravel(), wanted.ravel(), 1e-5, 1e-6, err_msg=name)


RANGE = "(int64 a, int64 b, int64 d) => (int64[steps] y) { r = Range(a, b, d) y = Neg(r) }"


def test_a_count_that_nothing_bounds_needs_a_max_and_is_never_cut_short(tmp_path):
    with pytest.raises(ActionError, match=r'dims = { "steps" = { max'):
        built(tmp_path, RANGE)
    model = built(tmp_path, RANGE, steps=SizeRange(1, 10, 3))
    for a, b, d in [(0, 10, 1), (3, 3, 1), (5, -6, -3), (0, 7, 2), (4, 0, 1)]:
        assert_agrees(tmp_path, model, a=a, b=b, d=d)
    with pytest.raises(ModelError, match="more elements than the max"):
        model(*np.array([0, 11, 1]))


def test_only_one_branch_runs_and_the_two_may_differ_in_shape(tmp_path):
    """The range of the second would fail the run if it were computed."""
    text = """(bool c, int64 n, int64[3] x) => (int64[?] y) { y = If(c) <
        then_branch = yes () => (int64[3] a) { a = Neg(x) },
        else_branch = no () => (int64[?] b) <int64 zero = {0}, int64 one = {1}>
            { b = Range(zero, n, one) }> }"""
    model, x = built(tmp_path, text, b=5), np.arange(3)
    for c, n in [(True, 100), (False, 5), (False, 0), (True, 2)]:
        assert_agrees(tmp_path, model, c=c, n=n, x=x)
    with pytest.raises(ModelError, match="more elements"):
        model(False, 100, x)


def test_a_loop_swaps_states_stacks_rows_and_may_stop_early_or_not_start(tmp_path):
    text = """(int64 m, bool c, float[n] p, float[n] q, float limit)
        => (float[n] a, float[n] b, float[t,n] rows, float[n] z) {
        w = Sin(q)
        a, b, rows = Loop(m, c, p, q) <body = step (int64 i, bool go, float[n] u, float[n] v)
            => (bool again, float[n] v2, float[n] u2, float[n] row) {
            f = Cast<to = 1>(i)  k = Cos(q)  s = Add(u, v)  sw = Mul(s, w)  row = Add(sw, f)
            u2 = Add(u, k)  v2 = Identity(v)
            again = Less(f, limit) }>
        k2 = Cos(q)  z = Add(a, k2) }"""
    model = built(tmp_path, text, n=SizeRange(1, 40, 8), t=SizeRange(1, 9, 4))
    random = np.random.default_rng(0)
    for m, c, limit, n in [(9, True, 99, 40), (0, True, 9, 3), (5, False, 9, 17), (1000, True, 3, 1)]:
        p, q = random.standard_normal((2, n), "float32")
        assert_agrees(tmp_path, model, m=m, c=c, p=p, q=q, limit=np.float32(limit))
    with pytest.raises(ModelError, match="more elements"):
        model(10, True, p, q, np.float32(99))


def test_a_scan_with_a_branch_and_a_loop_inside(tmp_path):
    text = """(float[4] s, float[4,t] x) => (float[4] last, float[4,t] ys) {
        last, ys = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [1],
            body = step (float[4] h, float[4] row) => (float[4] next, float[4] y)
            <float zero = {0}, int64 two = {2}> {
            total = ReduceSum<keepdims = 0>(row)  c = Less(total, zero)
            next = If(c) <then_branch = yes () => (float[4] a) { a = Add(h, row) },
                else_branch = no () => (float[4] b) {
                b = Loop(two, , h) <body = inner (int64 i, bool go, float[4] g)
                    => (bool on, float[4] g2) { on = Identity(go)  m = Mul(g, row)  g2 = Tanh(m) }> }>
            y = Neg(next) }> }"""
    model, random = built(tmp_path, text, t=SizeRange(1, 30, 8)), np.random.default_rng(0)
    for steps in (30, 1, 7):
        x = random.standard_normal((4, steps), "float32")
        assert_agrees(tmp_path, model, s=np.ones(4, "float32"), x=x)


def test_too_few_elements_for_a_window_are_an_error(tmp_path):
    text = """(float[1,2,9] x, bool[9] kept) => (float[1,2,?] y) {
        some = Compress<axis = 2>(x, kept)  y = MaxPool<kernel_shape = [4]>(some) }"""
    model, x = built(tmp_path, text), np.random.default_rng(0).standard_normal((1, 2, 9), "float32")
    assert_agrees(tmp_path, model, x=x, kept=np.arange(9) % 2 == 0)
    with pytest.raises(ModelError, match="too few"):
        model(x, np.arange(9) < 2)
