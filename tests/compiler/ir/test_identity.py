"""Users' tuning records are stored under kernels' ids and digests of their code, so neither may drift.

identities.json holds the values of version 0.1.0, larger_records.json records that beat the rule's second
revision, unfused_records.json those that beat its third, ranged_records.json its fourth, and
strided_records.json its fifth. A value that changes makes users' records of it obsolete.
"""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from compiler.graphs import Graph
from compiler.ranged import RangedGraph
from modelbuild_compiler.compile import compile_model
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.ir.identity import FORMS, from_json, to_json
from modelbuild_compiler.ir.kernel import Core
from modelbuild_compiler.schedule.context import Revision, by_rule
from modelbuild_compiler.schedule.contraction import FOR_FEW_TILES
from modelbuild_compiler.schedule.records import ADDED, TuningResult, applicable
from modelbuild_compiler.target.machine import Machine
from modelbuild_compiler.tunable import tunable_kernels

MACHINES = {
    "x86-64-v3": Machine("x86_64-linux-gnu", "x86-64-v3", cores=8),
    "cortex-a76": Machine("aarch64-linux-gnu", "cortex-a76", cores=4),
}
LARGER_MACHINES = MACHINES | {"x86-64-v4": Machine("x86_64-linux-gnu", "x86-64-v4", cores=2)}


def common_kernels():
    graph = Graph()
    op, check, given, weight = graph.op, graph.check, graph.input, graph.weight
    x = op("Relu", op("Conv", given(1, 32, 24, 24), weight(32, 32, 3, 3), weight(32), pads=[1] * 4))
    x = op("Clip", op("Conv", x, weight(32, 1, 3, 3), group=32), np.float32(0), np.float32(6))
    x = op("Flatten", op("GlobalAveragePool", op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])))
    check(op("Softmax", op("Gemm", x, weight(32, 3), weight(3))))
    x = op(
        "LayerNormalization", op("Gather", weight(50, 32), given(5, dtype="int64")), weight(32), weight(32)
    )
    check(op("Concat", op("Gelu", op("MatMul", x, weight(32, 16))), x, axis=1))
    check(op("GRU", given(3, 1, 4), weight(1, 24, 4), weight(1, 24, 8), hidden_size=8))
    check(op("TopK", given(2, 9), [3], outputs=2)[1])
    scale, zero = graph.parameter(np.float32(0.1)), graph.parameter(np.uint8(3))
    x = op("DequantizeLinear", given(1, 16, 6, 6, dtype="uint8"), scale, zero)
    x = op("Conv", x, op("DequantizeLinear", weight(16, 16, 3, 3, dtype="int8"), scale))
    check(op("QuantizeLinear", x, scale, zero))
    return graph


def identities(kernels, released):
    found = {}
    for kernel in kernels:
        recorded = ADDED | released[kernel.id]["decisions"]
        decisions = kernel.decide(lambda name, options, default, recorded=recorded: recorded[name])
        asked_then = (decisions.keys() - ADDED.keys()) | released[kernel.id]["decisions"].keys()
        first_rule = dataclasses.replace(kernel, revision=Revision.FIRST).decide(by_rule)
        found[kernel.id] = {
            "name": kernel.description,
            "rule": kernel.code(first_rule),
            "decisions": {name: answer for name, answer in decisions.items() if name in asked_then},
            "code": kernel.code(decisions),
        }
    return found


@pytest.mark.parametrize("name", MACHINES)
def test_ids_decisions_and_digests_are_the_released_ones(name):
    kernels = tunable_kernels(split_model(common_kernels().model()).graph, MACHINES[name], {})
    released = json.loads(Path(__file__).with_name("identities.json").read_text())[name]
    assert identities(kernels, released) == released
    assert [from_json(to_json(each.kernel)) for each in kernels] == [each.kernel for each in kernels]
    chosen, warnings = applicable(
        kernels, {key: [TuningResult(**record)] for key, record in released.items()}
    )
    assert {k.id: k.code(chosen[k.id]) for k in kernels} == {
        key: each["code"] for key, each in released.items()
    }
    assert ["predate" in warning for warning in warnings] == [True] * (name == "cortex-a76")


def larger_kernels():
    graph = Graph()
    for channels, side in [(256, 14), (512, 7), (64, 56)]:
        x, weights = graph.input(1, channels, side, side), graph.weight(channels, channels, 3, 3)
        graph.check(graph.op("Conv", x, weights, pads=[1] * 4))
    for rows, depth, columns in [(128, 3072, 768), (3136, 24, 144)]:
        graph.check(graph.op("MatMul", graph.input(rows, depth), graph.weight(depth, columns)))
    return graph


@pytest.mark.parametrize("name", LARGER_MACHINES)
def test_records_that_beat_an_earlier_rule_keep_their_code(name):
    kernels = tunable_kernels(split_model(larger_kernels().model()).graph, LARGER_MACHINES[name], {})
    released = json.loads(Path(__file__).with_name("larger_records.json").read_text())[name]
    chosen, (warning,) = applicable(kernels, {key: [TuningResult(**each)] for key, each in released.items()})
    assert chosen == {key: each["decisions"] for key, each in released.items()}
    assert "predate today's rule" in warning


def unfused_kernels():
    graph = Graph()
    graph.check(graph.op("Conv", graph.input(1, 3, 96, 96), graph.weight(64, 3, 7, 7), strides=[2, 2]))
    x = graph.op("Relu", graph.op("Conv", graph.input(1, 16, 72, 72), graph.weight(96, 16, 1, 1)))
    graph.check(graph.op("Conv", x, graph.weight(96, 1, 3, 3), group=96, strides=[2, 2]))
    graph.check(graph.op("MatMul", graph.input(64, 256), graph.weight(256, 256)))
    return graph


def test_records_keep_their_code_and_keep_their_kernels_out_of_chains():
    graph, machine = split_model(unfused_kernels().model()).graph, LARGER_MACHINES["x86-64-v4"]
    released = json.loads(Path(__file__).with_name("unfused_records.json").read_text())
    tuned = compile_model(graph, machine, {}, None, {key: [TuningResult(**r)] for key, r in released.items()})
    assert tuned.tuned_kernels == len(released) == compile_model(graph, machine, {}).kernels + 1
    (warning,) = tuned.warnings
    # The stem, the copy of its pixels, and the two of the chain.
    assert "for 4 of the kernels predate today's rule" in warning


def ranged_kernels():
    graph = RangedGraph(tokens=(1, 512, 32))
    graph.check(graph.op("MatMul", graph.input("tokens", 1536), graph.weight(1536, 384)))
    graph.check(graph.op("MatMul", graph.input(128, 384), graph.weight(384, 384)))
    graph.check(graph.op("Conv", graph.input(1, 512, 7, 7), graph.weight(512, 512, 3, 3), pads=[1] * 4))
    return tunable_kernels(split_model(graph.model()).graph, MACHINES["x86-64-v3"], graph.dims)


def test_records_keep_their_code_where_the_rule_now_slices_or_fetches_otherwise():
    released = json.loads(Path(__file__).with_name("ranged_records.json").read_text())
    chosen, (warning,) = applicable(
        ranged_kernels(), {key: [TuningResult(**r)] for key, r in released.items()}
    )
    assert chosen == {key: each["decisions"] for key, each in released.items()}
    assert "for 3 of the kernels predate today's rule" in warning


def test_short_inputs_fetch_every_line_and_earlier_records_keep_their_code():
    graph = RangedGraph(tokens=(1, 512, 32))
    graph.check(graph.op("MatMul", graph.input("tokens", 384), graph.weight(384, 384)))
    (kernel,) = tunable_kernels(split_model(graph.model()).graph, LARGER_MACHINES["x86-64-v4"], graph.dims)
    earlier = dataclasses.replace(kernel, revision=Revision.RANGED_SLICES)
    assert (kernel.decide(by_rule)["prefetch"], earlier.decide(by_rule)["prefetch"]) == (FOR_FEW_TILES, 1)
    assert earlier.rule_code().startswith("46df6297da76d878")
    assert kernel.rule_code() != earlier.rule_code()


def strided_kernels():
    graph = Graph()
    for data, weights in [((1, 64, 56, 56), (128, 64, 3, 3)), ((1, 3, 96, 96), (64, 3, 7, 7))]:
        graph.check(
            graph.op("Conv", graph.input(*data), graph.weight(*weights), strides=[2, 2], pads=[1] * 4)
        )
    graph.check(graph.op("Gelu", graph.op("MatMul", graph.input(65, 384), graph.weight(384, 400))))
    return tunable_kernels(split_model(graph.model()).graph, MACHINES["x86-64-v3"], {})


def test_records_keep_their_code_where_a_stride_now_takes_winograds_algorithm():
    released = json.loads(Path(__file__).with_name("strided_records.json").read_text())
    chosen, (warning,) = applicable(
        strided_kernels(), {key: [TuningResult(**r)] for key, r in released.items()}
    )
    assert chosen == {key: each["decisions"] for key, each in released.items()}
    assert "for 1 of the kernels predate today's rule" in warning


def test_all_that_tells_kernels_apart_is_in_their_ids():
    assert set(Core.__args__) <= FORMS.keys()
    for kind, (_, attributes) in FORMS.items():
        assert sorted(attributes) == sorted(field.name for field in dataclasses.fields(kind))
