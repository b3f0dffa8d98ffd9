"""Paired products are about as accurate as plain ones, and are plain ones where more than that may matter."""

from dataclasses import replace

import numpy as np
import pytest

from compiler.graphs import Graph, platform
from compiler.ranged import RangedGraph
from compiler.schedule.records import record_for
from modelbuild_compiler.compile import compile_model
from modelbuild_compiler.emit.functions import generate
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.profiling.layers import demand_of, layers_of
from modelbuild_compiler.schedule.context import Revision, by_rule
from modelbuild_compiler.schedule.records import applicable
from modelbuild_compiler.target import processor
from modelbuild_compiler.target.machine import Machine
from modelbuild_compiler.tunable import tunable_kernels
from modelbuild_rules.shared.devices.resolve import machine_for

ZEN_4 = Machine("x86_64-linux-gnu", "znver4", cores=2)


@pytest.fixture
def pairing(monkeypatch):
    """Any x86 with AVX2 can run the same code, and QEMU has no AVX-512."""
    monkeypatch.setattr(processor, "_adds_beside", lambda features: "avx2" in features)
    processor.processor_of.cache_clear()
    yield "host" if processor.processor_of(machine_for(platform("host"))).adds_beside else "x86-64-v3"
    processor.processor_of.cache_clear()


def kernels(graph, machine):
    return tunable_kernels(split_model(graph.model()).graph, machine, getattr(graph, "dims", {}))


def product(folder, device, x, weights):
    graph = Graph()
    graph.check(name := graph.op("MatMul", graph.given(x), graph.parameter(weights)))
    assert [k.decide(by_rule)["paired"] for k in kernels(graph, machine_for(platform(device)))] == [1]
    graph.build(folder, device)
    return graph.run(folder, device)[name]


def is_as_close_as_a_plain_sum(found, x, weights):
    x, weights = np.float64(x), np.float64(weights)
    return (np.abs(found - x @ weights) <= 1e-6 * (np.abs(x) @ np.abs(weights))).all()


@pytest.mark.parametrize(("seed", "separate"), [(0, False), (1, True), (2, False)])
def test_any_shape_and_schedule_give_the_same_results(tmp_path, pairing, seed, separate):
    graph = Graph(seed)
    x = graph.input(3, 17, 192)
    y = graph.op("Add", graph.op("MatMul", x, graph.weight(192, 192, scale=0.1)), graph.weight(192))
    graph.check(graph.op("Add", graph.op("Gelu", y), x))
    graph.check(graph.op("Gemm", graph.input(50, 1025 + seed), graph.weight(200, 1025 + seed), transB=1))
    graph.check(graph.op("Gemm", graph.input(70, 19), graph.weight(70, 65), transA=1))
    graph.check(graph.op("Conv", graph.input(1, 80, 15, 17), graph.weight(72, 80, 1, 1), strides=[2, 2]))

    def chooser(name, options, default):
        fixed = {"paired": 1, "strassen": 0, "slices": options[-1] * (seed < 2)}
        return fixed[name] if name in fixed else graph.pick(*options)

    chosen = [k for k in kernels(graph, machine_for(platform(pairing))) if "paired" in k.decide(by_rule)]
    records = {k.id: [record_for(k, chooser)] for k in chosen}
    manifest, _ = graph.verify(tmp_path, pairing, separate=separate, schedules=records)
    assert manifest.kernels_tuned == 4


def test_the_rows_may_vary(tmp_path, pairing):
    graph = RangedGraph(batch=(1, 3, 1), tokens=(1, 70, 32))
    x = graph.op("Relu", graph.op("MatMul", graph.input("batch", "tokens", 100), graph.weight(100, 2048)))
    graph.check(graph.op("MatMul", x, graph.weight(2048, 260)))
    assert [k.decide(by_rule)["paired"] for k in kernels(graph, machine_for(platform(pairing)))] == [1, 1]
    graph.verify(tmp_path, pairing)


def test_rows_channels_and_columns_of_any_magnitude_keep_their_precision(tmp_path, pairing):
    random = np.random.default_rng(0)
    by_row, by_depth, by_column = (
        10 ** random.uniform(-n, n, size) for n, size in [(22, 64), (6, 500), (6, 160)]
    )
    x = np.float32(random.random((64, 500)) * by_row[:, None] * by_depth)
    weights = np.float32(random.standard_normal((500, 160)) / by_depth[:, None] * by_column)
    x[0], weights[:, 7], weights[9], x[1:, 9] = 0, 0, 0, 1e6 * x[1:].max(1)
    assert is_as_close_as_a_plain_sum(product(tmp_path, pairing, x, weights), x, weights)


def test_a_filter_bank_keeps_its_quiet_bands(tmp_path, pairing):
    spectrum = np.float32(np.random.default_rng(0).uniform(1, 2, (32, 400)) * np.logspace(6, -9, 400))
    distances = np.abs(np.arange(400)[:, None] - np.linspace(0, 399, 128))
    bank = np.float32(np.maximum(1 - distances / 7.3, 0))
    assert is_as_close_as_a_plain_sum(product(tmp_path, pairing, spectrum, bank), spectrum, bank)


def test_whole_weights_are_picked_out_exactly(tmp_path, pairing):
    table = np.float32(np.random.default_rng(0).integers(10**6, 10**7, (96, 128)))
    np.testing.assert_array_equal(product(tmp_path, pairing, np.eye(96, dtype="float32"), table), table)


def test_infinities_and_nans_reach_only_what_they_would(tmp_path, pairing):
    random = np.random.default_rng(0)
    x, weights = (np.float32(random.standard_normal(shape)) for shape in [(40, 96), (96, 256)])
    x[2, 5], x[20, 0], x[39, 95], weights[3, 3], weights[4, 250] = np.nan, -np.inf, np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = (x[:, :, None] * weights).sum(1)
    np.testing.assert_allclose(product(tmp_path, pairing, x, weights), expected, atol=1e-4)


def linear(tied=False):
    graph = Graph()
    table = graph.weight(300, 128)
    x = graph.op("Gather", table, graph.given(np.arange(64))) if tied else graph.input(64, 128)
    graph.check(graph.op("Gemm", x, table, transB=1))
    return graph


def plan_for(graph, machine):
    return compile_model(split_model(graph.model()).graph, machine, {}).code.plan


@pytest.mark.parametrize(("cpu", "pairs"), [("znver4", True), ("znver3", False), ("sapphirerapids", False)])
def test_only_idle_adders_are_given_pairs_and_no_broadcast_takes_them(cpu, pairs):
    plan = plan_for(linear(), replace(ZEN_4, cpu=cpu))
    assembly = generate(plan.routines.functions, plan.target).inspect_source("asm")
    assert (assembly.count("vpbroadcastd") >= 12) == pairs
    assert "modelbuild_broadcast" not in assembly


def test_a_profile_counts_two_multiplications_for_three_terms():
    (layer,) = layers_of(plan_for(linear(), ZEN_4))
    assert sum(demand_of(part).multiply_adds for part in layer.parts.values()) == 64 * 300 * 86


def test_weights_that_are_also_a_table_are_still_stored_once():
    parts = split_model(linear(tied=True).model())
    plan = compile_model(parts.graph, ZEN_4, {}, parts.values).code.plan
    assert plan.image_bytes < 1.2 * 300 * 128 * 4


def test_records_from_before_pairing_keep_their_code():
    (kernel,) = kernels(linear(), ZEN_4)
    earlier = replace(kernel, revision=Revision.RANGED_SLICES)
    record = record_for(earlier, lambda name, options, default: 2 if name == "unroll" else default)
    decisions = {name: answer for name, answer in record.decisions.items() if name != "paired"}
    chosen, (warning,) = applicable([kernel], {kernel.id: [replace(record, decisions=decisions)]})
    assert chosen == {kernel.id: decisions}
    assert "predate today's rule" in warning
