"""Any schedule that tuning may choose gives the right results, and a record applies only to its own code."""

import json
from dataclasses import replace

import pytest

from compiler import cases
from compiler.graphs import Graph, platform
from compiler.schedule.records import record_for
from modelbuild_compiler.compile import compile_model
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.schedule.records import ALGORITHMS, TuningResult, applicable
from modelbuild_compiler.tunable import TunableKernel, tunable_kernels
from modelbuild_rules.shared.devices.resolve import machine_for


def kernels_in(graph):
    return tunable_kernels(split_model(graph.model()).graph, machine_for(platform("host")), {})


@pytest.mark.parametrize("seed", [0, 1])
def test_random_schedules(tmp_path, seed):
    graph = Graph(2 * cases.SEED + seed)
    for add in [cases.convolution] * 3 + [cases.quantized_convolution, cases.pool, cases.matmul]:
        add(graph)
    cases.recurrent(graph, "GRU")
    x = graph.op("Conv", graph.input(2, 20, 15, 18), graph.weight(70, 20, 3, 3, scale=0.1), pads=[1] * 4)
    graph.check(graph.op("Softmax", x, axis=1))
    records = {
        kernel.id: [record_for(kernel, lambda name, options, default: graph.pick(*options))]
        for kernel in kernels_in(graph)
    }
    manifest, warnings = graph.verify(tmp_path, schedules=records)
    assert (manifest.kernels_tuned, warnings) == (manifest.kernels, [])


def test_deep_products_in_slices(tmp_path):
    graph = Graph()
    graph.check(
        graph.op("Gelu", graph.op("MatMul", graph.input(29, 3072), graph.weight(3072, 139, scale=0.02)))
    )
    x, weights = graph.input(2, 512, 7, 9), graph.weight(140, 512, 3, 3, scale=0.02)
    graph.check(graph.op("Conv", x, weights, graph.weight(140), pads=[1] * 4, strides=[2, 2]))
    x, weights = graph.input(17, 4096, dtype="int8"), graph.weight(4096, 133, dtype="int8")
    graph.check(graph.op("MatMulInteger", x, weights))

    def sliced(name, options, default):
        if name in ("slices", "lookahead"):
            return graph.pick(*options[1:])
        return 0 if name in ALGORITHMS else 2 if name == "vectors" else graph.pick(*options)

    records = {kernel.id: [record_for(kernel, sliced)] for kernel in kernels_in(graph)}
    assert sum(bool(record.decisions.get("slices")) for (record,) in records.values()) == 3
    manifest, warnings = graph.verify(tmp_path, schedules=records)
    assert (manifest.kernels_tuned, warnings) == (manifest.kernels, [])


@pytest.mark.parametrize("device", ["host", "raspberry-pi-5"])
def test_planes_are_interleaved_into_pixels(tmp_path, device):
    graph = Graph()
    for planes, width, dtype in [(2, 5, "float32"), (3, 37, "uint8"), (4, 16, "int64"), (3, 21, "float32")]:
        x = graph.op("Transpose", graph.input(2, planes, 3, width, dtype=dtype), perm=[0, 2, 3, 1])
        graph.check(graph.op("Add", x, graph.weight(planes)) if dtype == "float32" else x)
    graph.check(graph.op("Conv", graph.input(1, 3, 9, 19), graph.weight(32, 3, 3, 3), pads=[1] * 4))
    graph.verify(tmp_path, device)
    plan = compile_model(split_model(graph.model()).graph, machine_for(platform(device)), {}).code.plan
    assert sum(("interleave", 1) in call.kernel.schedule for call in plan.run.calls) == 5


def test_a_kernel_is_known_by_its_structure_and_travels_as_json():
    def kernel(seed, columns):
        graph = Graph(seed)
        graph.check(graph.op("LeakyRelu", graph.op("MatMul", graph.input(8, 8), graph.weight(8, columns))))
        return kernels_in(graph)[0]

    first = kernel(0, 32)
    assert first.id == kernel(1, 32).id != kernel(0, 48).id
    assert TunableKernel.from_json(json.loads(json.dumps(first.to_json())), first.machine) == first


@pytest.fixture(scope="module")
def recorded():
    graph = Graph()
    graph.check(graph.op("MatMul", graph.input(8, 8), graph.weight(8, 32)))
    (kernel,) = kernels_in(graph)
    return kernel, record_for(kernel, lambda name, options, default: options[0])


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ({"rule": "0"}, "generates other code for the kernel"),
        ({"code": "0"}, "no longer generates the schedule"),
        ({"decisions": {"rows": 10**6}}, "no longer generates the schedule"),
    ],
)
def test_a_record_that_does_not_fit_is_reported_and_not_used(recorded, damage, reason):
    kernel, record = recorded
    chosen, (warning,) = applicable([kernel], {kernel.id: [replace(record, **damage)]})
    assert chosen == {}
    assert warning.startswith("1 tuning record no longer applies") and reason in warning


def test_records_of_kernels_that_no_longer_occur_are_counted(recorded):
    kernel, record = recorded
    gone = {f"id{n}": [replace(record, name=f"kernel {n}")] for n in range(7)}
    chosen, (warning,) = applicable([kernel], {kernel.id: [record], **gone})
    assert chosen == {kernel.id: record.decisions}
    assert warning.startswith("7 tuning records no longer apply:\n  7 because there is no such kernel")
    assert warning.endswith("kernel 4\n    and 2 more")


def test_an_old_record_gives_way_to_a_later_search(recorded):
    kernel, record = recorded
    old, rule_won = replace(record, rule="0"), TuningResult(record.name, record.rule)
    for results in ([old, record], [record, old]):
        assert applicable([kernel], {kernel.id: results}) == ({kernel.id: record.decisions}, [])
    assert applicable([kernel], {kernel.id: [old, rule_won]}) == ({}, [])
