"""Names the first node at which two sides of a failed comparison part."""

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from modelbuild_rules.shared.checks.reference import intermediates
from modelbuild_rules.shared.checks.samples import Feed
from modelbuild_rules.shared.checks.tolerance import Difference, Tolerance
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel

#: Runs a graph on the other side and returns its outputs, in order.
Runner = Callable[[onnx.ModelProto, Feed], Sequence[np.ndarray]]


def first_divergence(model: OnnxModel, feed: Feed, run: Runner, tolerance: Tolerance) -> str | None:
    """Compares `model` on ONNX Runtime with the same graph on another runtime.

    One graph that returns every value is tried first. Exposing values keeps a compiler from fusing
    them and can hide its fault, so the fallback bisects over ever shorter graphs.
    """
    expected = intermediates(model, feed)
    names, graph = list(expected), model.proto.graph

    def probe(values: list[str]) -> Feed:
        return dict(zip(values, run(_returning(model, {n: expected[n] for n in values}), feed), strict=True))

    if not names:
        return None
    everything = probe(names)
    if found := _first_miss(graph, expected, everything, tolerance):
        return found

    order = {name: index for index, node in enumerate(graph.node) for name in node.output}
    last_read = {name: index for index, node in enumerate(graph.node) for name in walk.reads(node)}
    last_read |= {output.name: len(graph.node) for output in graph.output}
    misses: dict[int, str | None] = {}

    def parts_by(cut: int) -> bool:
        live = [name for name in names[:cut] if last_read.get(name, -1) > order[names[cut]]]
        misses[cut] = _first_miss(graph, expected, probe([*live, names[cut]]), tolerance)
        return misses[cut] is not None

    cut = bisect.bisect_left(range(len(names)), True, key=parts_by)
    return misses.get(cut) or _closest_miss(graph, expected, everything, tolerance)


def first_drift(
    before: OnnxModel,
    after: OnnxModel,
    feed: Feed,
    tolerance: Tolerance,
    aliases: Mapping[str, str] | None = None,
) -> str | None:
    """Compares a graph with a conversion of it. `aliases` gives the values that `after` renamed."""
    converted = intermediates(after, feed)
    actual = converted | {old: converted[new] for old, new in (aliases or {}).items() if new in converted}
    graph, expected = before.proto.graph, intermediates(before, feed)
    return _first_miss(graph, expected, actual, tolerance) or _closest_miss(
        graph, expected, actual, tolerance
    )


def parting(node: onnx.NodeProto, how: str) -> str:
    return f"They first part at node {walk.describe(node)}: {how}."


def _first_miss(graph: onnx.GraphProto, expected: Feed, actual: Feed, tolerance: Tolerance) -> str | None:
    for name, wanted in expected.items():
        if name in actual and (miss := _miss(wanted, np.asarray(actual[name]), tolerance)):
            return parting(walk.producers(graph)[name], miss)
    return None


def _miss(wanted: np.ndarray, found: np.ndarray, tolerance: Tolerance) -> str | None:
    if wanted.shape != found.shape:
        return f"its shape is {list(found.shape)}, not {list(wanted.shape)}"
    # A NaN that both sides have, and later discard, is no difference.
    shared = np.isnan(wanted) & np.isnan(found)
    wanted, found = wanted[~shared], found[~shared]
    if count := np.count_nonzero(~np.isfinite(found) & (found != wanted)):
        return (
            f"{count:,} of {found.size:,} values are NaN or infinite in {found.dtype}, "
            f"where the reference reaches {np.abs(wanted).max():.3g}"
        )
    return Difference(wanted, found).outside(tolerance)


def _closest_miss(graph: onnx.GraphProto, expected: Feed, actual: Feed, tolerance: Tolerance) -> str | None:
    """For a `check` that is tighter than the default: the first value with half of the largest error."""
    shared: Iterable[str] = (name for name in expected if name in actual)
    errors = [Difference(expected[name], np.asarray(actual[name])).relative for name in shared]
    largest = max((error for error in errors if np.isfinite(error)), default=0)
    return _first_miss(graph, expected, actual, replace(tolerance, relative=largest / 2)) if largest else None


def _returning(model: OnnxModel, values: Feed) -> onnx.ModelProto:
    """The part of the model that computes `values`, with all its inputs and its tensors loaded."""
    proto = model.copy().proto
    del proto.graph.output[:]
    for name, array in values.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        proto.graph.output.append(helper.make_tensor_value_info(name, kind, [None] * array.ndim))
    walk.prune(proto.graph)
    onnx.load_external_data_for_model(proto, str(model.folder))
    return proto
