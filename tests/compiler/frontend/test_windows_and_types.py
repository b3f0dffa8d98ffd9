"""What ONNX's node tests leave out: sizes that vary, awkward windows, and weights of narrow types."""

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from compiler.graphs import Graph
from compiler.ranged import RangedGraph


def test_windows_at_sizes_that_vary(tmp_path):
    graph = RangedGraph(width=(5, 30, 12))
    # Few distinct values, so that peaks tie.
    x = graph.input(
        2, 2, 7, "width", draw=lambda shape: graph.random.integers(-3, 0, shape).astype("float32")
    )
    window = {"strides": [2, 3], "dilations": [2, 1], "pads": [1, 2, 2, 0]}
    graph.check(graph.op("MaxPool", x, kernel_shape=[3, 3], ceil_mode=1, outputs=2, **window)[1])
    columns = graph.op("Reshape", graph.input(2, 12, 2, "width"), [2, 12, -1])
    space = graph.op("Concat", [4], graph.op("Mul", graph.size(x, 3), [3]), axis=0)
    graph.check(graph.op("Col2Im", columns, space, [3, 2], **window | {"pads": [1, 1, 2, 0]}))
    offsets = graph.input(2, 8, 7, "width", scale=3)
    graph.check(
        graph.op(
            "DeformConv", x, graph.weight(4, 1, 2, 1), offsets, group=2, offset_group=2, pads=[1, 0, 0, 0]
        )
    )
    graph.verify(tmp_path, draws=4)


def test_determinants_that_need_pivots_or_are_zero(tmp_path):
    graph = Graph()
    matrices = graph.values((4, 5, 5))
    matrices[0], matrices[1, :, 2], matrices[2, 0, 0] = np.eye(5)[[1, 0, 3, 4, 2]], 0, 1e-20
    graph.check(graph.op("Det", graph.given(matrices)))
    graph.verify(tmp_path)


def test_narrow_types_round_as_ml_dtypes_does_and_hold_weights(tmp_path):
    graph, expected = Graph(opset=23), {}

    def expect(name, values):
        graph.check(name, relative=0)
        expected[name] = np.asarray(values).astype("float32")

    # Every sign, exponent and run of leading bits, exactly and just beyond: all ties of all types.
    leading = np.arange(1 << 17, dtype="uint32") << 15
    values = np.concatenate([leading, leading + 1]).view("float32")
    x = graph.given(values)
    for name in ("BFLOAT16", "FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"):
        kind = getattr(TensorProto, name)
        with np.errstate(all="ignore"):
            rounded = values.astype(helper.tensor_dtype_to_np_dtype(kind))
        expect(graph.op("Cast", graph.op("Cast", x, to=kind, saturate=0), to=TensorProto.FLOAT), rounded)

    stored, scales = np.float32([[-8, 7, 1], [3, 0, -2]]), np.float32([0.5, 2, 4])
    for kind in (ml_dtypes.int4, ml_dtypes.float8_e4m3fn):
        weights = graph.op("DequantizeLinear", graph.parameter(stored.astype(kind)), graph.parameter(scales))
        expect(graph.op("MatMul", graph.given(np.float32([[1, 2]])), weights), [[1, 2]] @ (stored * scales))
    graph.verify(tmp_path, expected=expected, separate=True)
