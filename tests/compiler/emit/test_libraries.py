"""What holds for whole libraries: their bytes, their parameters, their precision and their refusals."""

import os
import subprocess
import sys

import numpy as np
import pytest
from onnx import numpy_helper

from compiler import cases
from compiler.graphs import Graph
from harness import REPOSITORY
from modelbuild.runtime import load


def network(seed=0):
    """Winograd's transform, a folded batch norm, a depthwise convolution and an int8 product."""
    graph = Graph(seed)
    op = graph.op
    x = op("Conv", graph.input(1, 48, 24, 24), graph.weight(48, 48, 3, 3, scale=0.1), pads=[1] * 4)
    x = op("BatchNormalization", x, *(graph.weight(48) for _ in range(3)), op("Abs", graph.weight(48)))
    x = op("Flatten", op("GlobalAveragePool", op("Conv", op("Relu", x), graph.weight(48, 1, 3, 3), group=48)))
    scale = graph.parameter(graph.random.uniform(0.01, 0.02, 10).astype("float32"))
    graph.check(op("MatMul", x, op("DequantizeLinear", graph.weight(48, 10, dtype="int8"), scale)))
    return graph


def test_the_bytes_do_not_depend_on_the_hash_seed_or_the_folder(tmp_path):
    script = (
        "import pathlib, sys; from compiler.emit.test_libraries import network; "
        "network().build(pathlib.Path(sys.argv[1]), 'raspberry-pi-5')"
    )
    path = os.pathsep.join([str(REPOSITORY / "tests"), *sys.path])
    environment = {**os.environ, "PYTHONHASHSEED": "12345", "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", script, tmp_path / "there"], env=environment, check=True)
    network().build(tmp_path / "here", "raspberry-pi-5")
    assert (tmp_path / "here/model.so").read_bytes() == (tmp_path / "there/model.so").read_bytes()


def test_separate_parameters_are_folded_and_packed_like_embedded_ones(tmp_path):
    first, second = network(0), network(1)
    first.verify(tmp_path / "separate", separate=True)
    second.build(tmp_path / "embedded")
    model = load(tmp_path / "separate")
    assert sorted(model.param_names) == sorted(tensor.name for tensor in first.stored)
    model.set_params({tensor.name: numpy_helper.to_array(tensor) for tensor in second.stored})
    second.compare(model(**second.feed))
    second.compare(model(**second.feed), load(tmp_path / "embedded")(**second.feed))


@pytest.mark.parametrize(
    ("device", "dtype"), [("x86-64-v3", "int8"), ("raspberry-pi-4", "int8"), ("host", "float16")]
)
def test_narrow_weights_stay_narrow_in_the_file(tmp_path, device, dtype):
    graph = Graph()
    shapes = (128, 128, 3, 3), (128, 1024), (2048, 128)
    filters, matrix, table = (graph.weight(*shape, dtype=dtype) for shape in shapes)
    image, rows = graph.input(1, 128, 16, 16, dtype="float16"), graph.input(3, 128, dtype="float16")
    if dtype == "int8":
        filters, matrix, table = (
            graph.op("DequantizeLinear", w, np.float32(0.1)) for w in (filters, matrix, table)
        )
        image, rows = cases.dequantized_input(graph, (1, 128, 16, 16), graph.input), graph.input(3, 128)
    graph.check(graph.op("Conv", image, filters))
    graph.check(graph.op("MatMul", rows, matrix))
    graph.check(graph.op("Gather", table, graph.given([3, 1])))
    manifest, _ = graph.build(tmp_path, device)
    assert manifest.library_bytes < sum(len(tensor.raw_data) for tensor in graph.stored) + 100_000


def test_float16_is_summed_in_float32(tmp_path):
    """Each of these sums is far beyond float16's largest number, 65,504."""
    graph = Graph()
    data = (graph.random.random((1, 1, 96, 96, 96)) + 1).astype("float16")
    x, exact = graph.given(data), data.astype("float64")
    one, zero = graph.parameter(np.float16([1])), graph.parameter(np.float16([0]))
    product = graph.op("MatMul", graph.op("Reshape", x, [2, -1]), graph.op("Reshape", x, [-1, 2]))
    expected = {
        graph.op("ReduceMean", x): exact.mean(keepdims=True),
        graph.op("InstanceNormalization", x, one, zero): (exact - exact.mean()) / exact.std(),
        graph.op("Div", product, np.float16(1024)): exact.reshape(2, -1) @ exact.reshape(-1, 2) / 1024,
    }
    for name in expected:
        graph.check(name, relative=1e-3)
    manifest, _ = graph.verify(tmp_path, expected={name: a.astype("float16") for name, a in expected.items()})
    assert len(manifest.inputs) == 1


def test_a_large_operator_without_a_rule_is_reported(tmp_path):
    graph = Graph()
    graph.check(graph.op("ReduceProd", graph.input(500, 500), [0]))
    _, (warning,) = graph.build(tmp_path)
    assert "prod has no optimized schedule" in warning


@pytest.mark.parametrize(
    ("dtype", "transposed", "separate"),
    [("float32", True, False), ("float32", False, False), ("int8", True, False), ("float32", True, True)],
)
def test_a_table_that_a_product_shares_is_stored_once(tmp_path, dtype, transposed, separate):
    graph = Graph()
    table = graph.weight(3001, 256, dtype=dtype)
    if dtype == "int8":
        table = graph.op("DequantizeLinear", table, np.float32(0.1))
    rows = graph.op("Gather", table, graph.given([[5, 3000, -1], [0, -3001, 1234]]))
    graph.check(rows, relative=0)
    data = cases.dequantized_input(graph, (3, 256), graph.input) if dtype == "int8" else rows
    if transposed:
        graph.check(graph.op("MatMul", data, graph.op("Transpose", table)))
    else:
        graph.check(graph.op("MatMul", graph.input(2, 3001), table))
    manifest, _ = graph.verify(tmp_path, separate=separate)
    assert manifest.library_bytes < len(graph.stored[0].raw_data) * (not separate) + 150_000
