"""Strassen's sums, which tuning may choose, leave each row and column as accurate as it is alone."""

import numpy as np
import pytest

from compiler.graphs import Graph, platform
from compiler.schedule.records import record_for
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.schedule.context import by_rule
from modelbuild_compiler.tunable import tunable_kernels
from modelbuild_rules.shared.devices.resolve import machine_for


def records_for(graph, device="host"):
    def chooser(name, options, default):
        return 1 if name == "strassen" else graph.pick(*options)

    kernels = tunable_kernels(split_model(graph.model()).graph, machine_for(platform(device)), {})
    return {k.id: [record_for(k, chooser)] for k in kernels if k.decide(by_rule).get("strassen") == 0}


@pytest.mark.parametrize(("device", "separate"), [("host", False), ("raspberry-pi-5", True)])
def test_products_of_any_shape_give_the_same_results(tmp_path, device, separate):
    graph = Graph()
    x = graph.input(3, 17, 192)
    product = graph.op("Add", graph.op("MatMul", x, graph.weight(192, 192, scale=0.1)), graph.weight(192))
    graph.check(graph.op("Add", graph.op("Gelu", product), x))
    graph.check(graph.op("Gemm", graph.input(50, 1024), graph.weight(224, 1024), transB=1))
    graph.check(graph.op("Conv", graph.input(1, 192, 15, 17), graph.weight(256, 192, 1, 1), strides=[2, 2]))
    manifest, _ = graph.verify(tmp_path, device, separate=separate, schedules=records_for(graph, device))
    assert manifest.kernels_tuned == 3


def test_nothing_large_or_undefined_spills_into_its_partner(tmp_path):
    graph = Graph()
    by_row, by_depth, by_column = (10 ** graph.random.uniform(-6, 6, n) for n in (64, 192, 192))
    x = np.float32(graph.values((64, 192)) * by_row[:, None] * by_depth)
    weights = np.float32(graph.values((192, 192)) / by_depth[:, None] * by_column)
    x[0], x[2, 5], x[5, 100], weights[:, 7], weights[9] = 0, np.nan, -np.inf, 0, 0
    graph.check(name := graph.op("MatMul", graph.given(x), graph.parameter(weights)))
    manifest, _ = graph.build(tmp_path, schedules=records_for(graph))
    assert manifest.kernels_tuned == 1

    found, finite = graph.run(tmp_path)[name], np.isfinite(x).all(1)
    assert np.isnan(found[~finite]).all()
    x, weights = np.float64(x[finite]), np.float64(weights)
    assert (np.abs(found[finite] - x @ weights) <= 2e-6 * (np.abs(x) @ np.abs(weights))).all()
