"""LSTM, GRU and RNN: one matrix product for the inputs of all steps, then a loop that Relax lacks."""

import json

from tvm import relax

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.node import Expr, Node, converts, dtype, filled, numbered, shape
from modelbuild_compiler.sizes import varies
from modelbuild_compiler.validity import require

#: The external function that stands for the loop. See `lowering.recurrent`.
RECURRENCE = "modelbuild.recurrence"
_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}


@converts(*_ACTIVATIONS)
def _recurrent(node: Node) -> list[Expr]:
    direction, batch_first = node.get("direction", "forward"), bool(node.get("layout"))
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    runs = [_run(node, number, backward) for number, backward in enumerate(backwards)]
    sequence = relax.op.concat([relax.op.expand_dims(outputs, 1) for outputs, _ in runs], 1)
    states = node.emit(relax.op.concat([relax.op.expand_dims(last, 1) for _, last in runs], 1))
    finals = [_at(states, slot) for slot in range(shape(states)[0])]
    if batch_first:
        sequence = relax.op.permute_dims(sequence, [2, 0, 1, 3])
        finals = [relax.op.permute_dims(final, [1, 0, 2]) for final in finals]
    return [sequence, *finals]


def _run(node: Node, number: int, backward: bool) -> tuple[Expr, Expr]:
    """One direction: its outputs [steps, batch, H], and its last states [states, batch, H]."""
    kind, swap = node.proto.op_type, [1, 0, 2] if node.get("layout") else [0, 1, 2]
    x, width = node.emit(relax.op.permute_dims(node[0], swap)), shape(node[2])[1]
    (steps, batch, _), hidden = shape(x), shape(node[2])[2]

    if varies(steps):
        require(steps - 1, "it is given no steps")

    def optional(position: int, *sizes: int) -> Expr:
        if not node.has(position):
            return filled(sizes, 0, dtype(x))
        return _at(relax.op.permute_dims(node[position], swap) if len(sizes) > 1 else node[position], number)

    initial = [relax.op.expand_dims(optional(n, batch, hidden), 0) for n in (5, 6)[: 1 + (kind == "LSTM")]]
    active = filled((steps, batch, 1), 1, "bool")
    if node.has(4):
        times = numbered([steps, 1, 1], "int32")
        active = relax.op.less(times, relax.op.reshape(node[4], [batch, 1]))
    cell = {"kind": kind, "backward": backward, "activations": _activations(node, number)}
    cell |= {name: node.get(name) for name in ("clip", "input_forget", "linear_before_reset")}
    arguments = [
        relax.op.matmul(x, relax.op.permute_dims(_at(node[1], number))),
        _at(node[2], number),
        optional(3, 2 * width),
        optional(7, 3 * hidden),
        relax.op.concat(initial),
        active,
    ]
    result = relax.TensorType((steps, len(initial), batch, hidden), dtype(x))
    call = relax.call_dps_packed(f"{RECURRENCE} {json.dumps(cell)}", list(map(node.emit, arguments)), result)
    history = node.emit(call)
    outputs = relax.op.where(active, _at(history, 0, axis=1), relax.const(0, dtype(x)))
    return outputs, _at(history, 0 if backward else -1)


def _activations(node: Node, number: int) -> list[tuple[str, float, float]]:
    """Each with its alpha and beta."""
    defaults = _ACTIVATIONS[node.proto.op_type]
    names = [name.decode().lower() for name in node.get("activations", [])] or [
        n.lower() for n in defaults * 2
    ]
    if others := set(names) - {"sigmoid", "tanh", "relu", "hardsigmoid"}:
        raise CompileError(f"its activation {min(others)} is not supported")
    alphas, betas = iter(node.get("activation_alpha", [])), iter(node.get("activation_beta", []))
    found = [(n, next(alphas, 0.2), next(betas, 0.5)) if n == "hardsigmoid" else (n, 0, 0) for n in names]
    return found[number * len(defaults) : (number + 1) * len(defaults)]


def _at(x: Expr, position: int, axis: int = 0) -> Expr:
    return relax.op.take(x, relax.const(position, "int64"), axis)
