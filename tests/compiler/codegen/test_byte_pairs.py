"""AVX2 adds two products of bytes in 16 bits. Libraries use that where it suits, and never saturate."""

import re

import numpy as np
import pytest

from compiler.graphs import Graph, platform
from compiler.schedule.records import record_for
from modelbuild_compiler.compile import compile_model
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.tunable import tunable_kernels
from modelbuild_rules.shared.devices.resolve import machine_for
from modelbuild_rules.shared.libraries.parts import write_parameters

DEVICE = "x86-64-v3"
#: The data's shape, the weights', and a convolution's attributes.
PRODUCTS = [
    ((7, 301), (301, 21), None),
    ((1, 64), (64, 100), None),
    ((30, 8192), (8192, 272), None),
    ((1, 3, 20, 21), (24, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
    ((2, 18, 9, 9), (20, 18, 3, 3), {"strides": [2, 2], "pads": [1] * 4}),
    ((1, 40, 17), (32, 20, 5), {"group": 2, "pads": [2, 0]}),
]


def products(low, high):
    """The largest data meets columns of `low` and of `high`."""
    graph = Graph()
    for data_shape, shape, attributes in PRODUCTS:
        data, weights = graph.values(data_shape, "uint8"), graph.values(shape, "int8").clip(low, high)
        by_column = weights if attributes else weights.T
        data[..., ::3, :], by_column[0], by_column[-1] = 255, low, high
        operands = graph.given(data), graph.parameter(weights), graph.parameter(np.uint8(7))
        operator = "ConvInteger" if attributes else "MatMulInteger"
        graph.check(graph.op(operator, *operands, **attributes or {}))
    return graph


def exact(graph):
    """ONNX Runtime's own sums saturate on some processors, so it is given each weight in two halves."""
    stored, sums = [tensor.SerializeToString() for tensor in graph.stored], []
    for half in (lambda w: w // 2, lambda w: w - w // 2):
        for tensor in graph.stored:
            if tensor.dims:
                tensor.raw_data = half(np.frombuffer(tensor.raw_data, "int8")).tobytes()
        sums.append(graph.expected())
        for tensor, original in zip(graph.stored, stored, strict=True):
            tensor.ParseFromString(original)
    return {name: sums[0][name] + sums[1][name] for name in graph.cases}


@pytest.mark.parametrize(("high", "is_used"), [(64, True), (65, False)])
def test_the_instruction_is_used_only_where_all_pairs_are_bounded(high, is_used):
    graph = Graph()
    for value in (64, high):
        weights = graph.parameter(np.full((32, 16), value, "int8"))
        graph.check(graph.op("MatMulInteger", graph.input(5, 32, dtype="uint8"), weights))
    assert bool(re.search("vpmaddubsw", graph.assembly(DEVICE))) == is_used


def test_sums_are_exact_at_the_bound_and_for_parameters_beyond_it(tmp_path):
    bounded = products(-64, 64)
    kernels = tunable_kernels(split_model(bounded.model()).graph, machine_for(platform(DEVICE)), {})
    assert sum(kernel.description.startswith("contraction uint8") for kernel in kernels) == len(PRODUCTS)
    bounded.verify(tmp_path, DEVICE, exact(bounded), separate=True)
    for graph in (products(-65, 64), products(-64, 65), products(-128, 127)):
        write_parameters(split_model(graph.model()).values, tmp_path)
        graph.compare(graph.run(tmp_path, DEVICE), exact(graph))


def test_records_of_widened_products_are_kept_until_the_model_is_tuned_again():
    graph, machine = Graph(), machine_for(platform(DEVICE))
    weights = graph.parameter(graph.values((64, 48), "int8") // 2)
    graph.check(graph.op("MatMulInteger", graph.input(20, 64, dtype="uint8"), weights))
    today, before = (split_model(graph.model()).graph for _ in range(2))
    del before.graph.metadata_props[:]

    def records(split):
        kernels = [k for k in tunable_kernels(split, machine, {}) if k.description.startswith("contraction")]
        return {k.id: [record_for(k, lambda name, options, default: options[0])] for k in kernels}

    def types(compiled):
        return {k.inputs[0].dtype for k in compiled.code.plan.program.kernels if len(k.inputs) > 1} - {"int8"}

    kept = compile_model(today, machine, {}, None, records(before))
    assert (kept.tuned_kernels, types(kept)) == (1, {"int16"})
    assert ["predate today's rule" in warning for warning in kept.warnings] == [True]
    anew = compile_model(today, machine, {}, None, records(before) | records(today))
    assert (anew.tuned_kernels, types(anew)) == (1, {"uint8"})
