"""Users' tuning records are stored under kernels' ids and digests of their code, so neither may drift.

identities.json holds the values of version 0.1.0. One that changes makes users' records of it obsolete.
"""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from compiler.graphs import Graph
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.ir.identity import FORMS, from_json, to_json
from modelbuild_compiler.ir.kernel import Core
from modelbuild_compiler.schedule.records import BY_ELEMENT, TuningResult, applicable
from modelbuild_compiler.target.machine import Machine
from modelbuild_compiler.tunable import tunable_kernels

MACHINES = {
    "x86-64-v3": Machine("x86_64-linux-gnu", "x86-64-v3", cores=8),
    "cortex-a76": Machine("aarch64-linux-gnu", "cortex-a76", cores=4),
}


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
        recorded = released[kernel.id]["decisions"] | {BY_ELEMENT: 0}
        decisions = kernel.decide(lambda name, options, default, recorded=recorded: recorded[name])
        by_rule = kernel.decide(lambda name, options, default: 0 if name == BY_ELEMENT else default)
        found[kernel.id] = {
            "name": kernel.description,
            "rule": kernel.code(by_rule),
            "decisions": {name: answer for name, answer in decisions.items() if name != BY_ELEMENT},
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


def test_all_that_tells_kernels_apart_is_in_their_ids():
    assert set(Core.__args__) <= FORMS.keys()
    for kind, (_, attributes) in FORMS.items():
        assert sorted(attributes) == sorted(field.name for field in dataclasses.fields(kind))
