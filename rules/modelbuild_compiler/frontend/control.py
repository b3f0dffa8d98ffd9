"""`If`, `Loop` and `Scan`, for conditions and trip counts that are known only while a library runs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.node import Expr, Node, dtype, shape, tensor
from modelbuild_compiler.frontend.operators.ranged import part
from modelbuild_compiler.frontend.primitives import length, primitive
from modelbuild_compiler.sizes import Extent, larger, select, upper

#: Imports a graph that is nested in the node, with these inputs, and gives its outputs.
Run = Callable[[onnx.GraphProto, Sequence[Any]], list[Any]]
#: From the iteration's number and the states: whether to go on, the next states, and the rows to stack.
Body = Callable[[Expr, list[Expr]], tuple[Expr, list[Expr], list[Expr]]]


def branch(node: Node, run: Run) -> list[Any]:
    """Both sides are compiled. A plan then skips the kernels of the side that is not taken."""
    graphs = node.get("then_branch"), node.get("else_branch")
    if isinstance(node.inputs[0], np.ndarray):
        return run(graphs[not node.inputs[0].item()], [])
    truth = node.counts.marker(node[0], 1)
    results = []
    for pair in zip(*(run(graph, []) for graph in graphs), strict=True):
        yes, no = map(node.value, pair)
        if len(shape(yes)) != len(shape(no)):
            raise CompileError("its branches give different numbers of axes")
        extents = [_chosen(node, truth, a, b) for a, b in zip(shape(yes), shape(no), strict=True)]
        results.append(primitive(node.builder, "choose", [truth, yes, no], extents, dtype(yes)))
    return results


def _chosen(node: Node, truth: Expr, yes: Extent, no: Extent) -> Extent:
    if yes == no or node.counts.is_settled([yes, no], truth):
        # A condition on sizes gives shapes that later operators can match with others.
        return select(node.scalar(0) if node.is_known(0) else length(truth), yes, no)
    # A formula of both sides' counts would need both sides to run.
    size = primitive(node.builder, "choose", [truth, tensor(yes), tensor(no)], [], "int64")
    return node.counts.of(size, max(upper(yes), upper(no)), node.result)


def loop(node: Node, run: Run) -> list[Expr]:
    graph, states = node.get("body"), [node[n] for n in range(2, len(node.inputs))]
    trips = node.emit(relax.op.reshape(node[0], [])) if node.has(0) else None
    limit = larger(0, node.scalar(0)) if node.has(0) and node.is_known(0) else None

    def body(number: Expr, values: list[Expr]) -> tuple[Expr, list[Expr], list[Expr]]:
        again, *results = map(node.value, run(graph, [number, np.array(True), *values]))
        return again if node.has(1) else tensor(True, "bool"), results[: len(values)], results[len(values) :]

    first = node[1] if node.has(1) else tensor(True, "bool")
    goes_on = graph.output[0].name == graph.input[1].name or any(
        (inner.op_type, [*inner.input], [*inner.output])
        == ("Identity", [graph.input[1].name], [graph.output[0].name])
        for inner in graph.node
    )
    whole = not node.has(1) or (goes_on and isinstance(node.inputs[1], np.ndarray) and node.inputs[1].item())
    stacks = len(graph.output) > 1 + len(states)
    return _repeated(node, first, trips, states, body, limit if stacks else 0, whole)


def scan(node: Node, run: Run) -> list[Expr]:
    if node.opset < 9:
        raise CompileError("it needs opset 9 or later")
    graph, count = node.get("body"), len(node.inputs) - node.get("num_scan_inputs")
    scanned, stacks = [node[n] for n in range(count, len(node.inputs))], len(graph.output) - count
    axes = node.get("scan_input_axes", [0] * len(scanned))
    backwards = node.get("scan_input_directions", [0] * len(scanned))
    steps = shape(scanned[0])[axes[0]]

    def body(number: Expr, values: list[Expr]) -> tuple[Expr, list[Expr], list[Expr]]:
        rows = [
            node.emit(relax.op.take(x, tensor(steps - 1) - number if backward else number, axis))
            for x, axis, backward in zip(scanned, axes, backwards, strict=True)
        ]
        results = list(map(node.value, run(graph, [*values, *rows])))
        return tensor(True, "bool"), results[:count], results[count:]

    states = [node[n] for n in range(count)]
    results = _repeated(node, tensor(True, "bool"), node.emit(tensor(steps)), states, body, steps, True)
    places = node.get("scan_output_axes", [0] * stacks), node.get("scan_output_directions", [0] * stacks)
    for position, (axis, backward) in enumerate(zip(*places, strict=True), count):
        order = list(range(1, len(shape(results[position]))))
        order.insert(axis % (len(order) + 1), 0)
        rows = relax.op.flip(results[position], 0) if backward else results[position]
        results[position] = relax.op.permute_dims(rows, order)
    return results


def _repeated(
    node: Node,
    first: Expr,
    trips: Expr | None,
    initial: list[Expr],
    body: Body,
    limit: Extent | None,
    whole: bool,
) -> list[Expr]:
    """The last states, and then the stacked rows. There are at most `limit`, and that many if `whole`."""
    builder, counts = node.builder, node.counts
    most = None if limit is None else max(1, upper(limit))

    def hold(value: Expr) -> Expr:
        return primitive(builder, "hold", [value], shape(node.emit(value)), dtype(node.emit(value)))

    def allowed(condition: Expr, number: Expr) -> Expr:
        condition = relax.op.reshape(condition, [])
        return condition if trips is None else relax.op.logical_and(condition, relax.op.less(number, trips))

    number, *states = [hold(value) for value in (tensor(0), *initial)]
    going = counts.marker(allowed(first, number), 1)
    primitive(builder, "enter", [going, number, *states], [], "int8")
    remembered = dict(counts.remembered)
    again, updates, rows = body(number, states)
    for state, update in zip(states, updates, strict=True):
        if shape(state) != shape(update):
            shown = " to ".join(str(list(shape(value))) for value in (state, update))
            raise CompileError(f"a value that it carries changes its shape, from {shown}")
    following, stacks, room = node.emit(number + tensor(1)), [], 0
    if rows:
        origin = node.proto.output[len(states)]
        room = max(2, upper(counts.of(following, most, origin)))
        before = counts.marker(number, room - 1)
    for row in rows:
        if not counts.is_settled(shape(row), going):
            raise CompileError("the shape of a value that it stacks depends on the iteration")
        stacks.append(primitive(builder, "hold", [], [room, *shape(row)], dtype(row)))
        primitive(builder, "append", [stacks[-1], before, row], [], "int8")
    operands = [going, allowed(again, following), number, *states, *stacks, following, *updates]
    primitive(builder, "repeat", operands, [], "int8", states=1 + len(states))
    counts.remembered = remembered
    done, *finals = [hold(value) for value in (number, *states)]
    count = limit if (whole and limit is not None) or not rows else counts.of(done, most, origin)
    return [*finals, *(node.emit(part(stack, 0, 0, count)) for stack in stacks)]
