"""The tests of libraries for a CPU, on a GPU: NVRTC compiles each, and the stand-in runs it."""

from functools import partial

import numpy as np
import pytest

from compiler import cases
from compiler.graphs import Graph, platform
from compiler.lowering import test_attention, test_edge_values, test_grouped, test_operators, test_products
from compiler.ranged import RangedGraph
from compiler.ranges import test_counts, test_dimensions
from modelbuild.api import ActionError
from modelbuild_compiler.feedback import Feedback, Generation
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_rules.tvm_library.compiling import Recipe

TESTS = [
    test_operators.test_elementwise,
    test_operators.test_reductions_and_norms,
    test_operators.test_movement,
    test_operators.test_operators_without_a_rule_and_branches,
    test_operators.test_an_index_out_of_range_reads_the_nearest_row,
    test_edge_values.test_infinities_and_nan,
    test_edge_values.test_a_row_that_attends_to_nothing_is_zero,
    test_edge_values.test_integers_are_exact_across_their_range,
    test_products.test_integer_operators,
    test_attention.test_masks_biases_and_sizes,
    test_edge_values.test_no_axes_and_empty_axes,
    test_edge_values.test_float64_keeps_its_digits,
    test_dimensions.test_an_axis_may_be_empty,
    test_counts.test_only_one_branch_runs_and_the_two_may_differ_in_shape,
    test_dimensions.test_audio_and_recurrent_layers,
    test_counts.test_unique,
    test_counts.test_a_loop_swaps_states_stacks_rows_and_may_stop_early_or_not_start,
    test_counts.test_a_count_that_nothing_bounds_needs_a_max_and_is_never_cut_short,
    partial(test_counts.test_suppression, centred=0),
]


@pytest.mark.parametrize("test", TESTS, ids=lambda test: getattr(test, "func", test).__name__[5:])
def test_as_on_a_cpu(tmp_path, binaries, test):
    test(tmp_path)
    assert binaries
    assert not any(binary.spilled for binary in binaries)


def test_weights_in_groups(tmp_path, binaries):
    test_grouped.some_forms()[0].verify(tmp_path, separate=True, draws=0)


def test_products_and_rows_on_a_grid_of_any_size(tmp_path, binaries, monkeypatch):
    monkeypatch.setenv("GPU_MOST_BLOCKS", "2")
    graph = Graph(cases.SEED)
    for add in [cases.convolution, cases.matmul, cases.pool, cases.quantized_convolution] * 2:
        add(graph)
    x = graph.input(5, 300)
    power = graph.op("ReduceMean", graph.op("Pow", x, graph.given(np.float32(2))), [1])
    graph.check(graph.op("Div", x, graph.op("Sqrt", power)), "a power of a negative base")
    graph.check(graph.op("ReduceSum", graph.input(3, 20_000), [1]), "in parts")
    graph.verify(tmp_path)


def test_positions_have_64_bits_where_a_range_needs_them(tmp_path, binaries):
    graph = RangedGraph(length=(1, 1 << 32, 8))
    graph.check(graph.op("Not", graph.input("length", dtype="bool")))
    graph.build(tmp_path)
    assert "using I = long long" in (tmp_path / "kernels.cu").read_text()


def test_a_generator_is_refused(tmp_path):
    graph = Graph()
    graph.check(result := graph.op("Neg", tokens := graph.input(1, 2, dtype="int64")))
    model = split_model(graph.model()).graph
    Feedback({tokens: result}, Generation(tokens=tokens, vocabulary=2)).store(model)
    with pytest.raises(ActionError, match="a CUDA library cannot generate"):
        Recipe(platform("cuda-sm80"), {}).build(model, {}, tmp_path)
