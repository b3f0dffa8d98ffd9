"""The cells of recurrent layers, as formulas for a `Recurrence`."""

from collections.abc import Sequence
from dataclasses import dataclass

from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.formula import Value
from modelbuild_compiler.ir.kernel import Recurrence, Stage
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.lowering.context import Lowering
from modelbuild_compiler.lowering.encoded import Encoded

#: The gates whose products a stage takes, and the states that it leaves.
_Stages = list[tuple[tuple[int, ...], list[Value]]]


@dataclass(frozen=True)
class Cell:
    """The attributes of one direction of an ONNX LSTM, GRU or RNN."""

    kind: str
    backward: bool
    activations: Sequence[tuple[str, float, float]]
    clip: float | None
    input_forget: int | None
    linear_before_reset: int | None

    def activate(self, which: int, x: Value, clipped: bool = True) -> Value:
        name, alpha, beta = self.activations[which]
        x = x.clip(-self.clip, self.clip) if self.clip and clipped else x
        if name == "hardsigmoid":
            return (x * alpha + beta).clip(0, 1)
        return x.apply("maximum", 0) if name == "relu" else x.apply(name)


def recurrence(
    lowering: Lowering,
    cell: Cell,
    x: View,
    weights: View,
    biases: View,
    peepholes: View,
    initial: View,
    active: View,
) -> View:
    """The states [steps, states, batch, H] after each step. `x` holds the input's share of every gate."""
    (steps, batch, _), (kept, _, hidden), dtype = x.shape, initial.shape, x.dtype
    program, gates, stored = lowering.program, weights.shape[0] // hidden, lowering.encoded(weights)
    # int8 weights are widened as they are loaded, and their sums are scaled.
    if not (stored.is_symmetric(program) and stored.uniform([1])):
        stored = Encoded.plain(program, weights)
    # A GRU that resets its state before the product needs a stage for that, and room for its results.
    slots = 3 if cell.kind == "GRU" and not cell.linear_before_reset else kept
    sums = [formula.core(dtype, gate) for gate in range(gates)]
    states = [formula.core(dtype, gates + slot) for slot in range(slots)]
    operands: list[View] = []

    def operand(view: View) -> Value:
        if program.known(view) is not None:
            return program.read(view)
        view = view.broadcast((steps, batch, hidden))
        operands.append(view.slice(0, steps - 1, steps, -1) if cell.backward else view)
        return formula.core(view.dtype, gates + slots + len(operands) - 1)

    def parts(view: View) -> list[Value]:
        return [
            operand(view.slice(view.rank - 1, start, hidden)) for start in range(0, view.shape[-1], hidden)
        ]

    given = parts(program.compute(lambda a, b: a + b, x, biases.slice(0, 0, gates * hidden)))
    scales, shifts = parts(stored.scale.splice(1, 2)), parts(biases.slice(0, gates * hidden, gates * hidden))
    recalled = [total * scale + shift for total, scale, shift in zip(sums, scales, shifts, strict=True)]
    running = operand(active)
    if cell.kind == "LSTM":
        stages = _lstm(
            cell, [a + b for a, b in zip(given, recalled, strict=True)], parts(peepholes), states, running
        )
    elif cell.kind == "GRU":
        stages = _gru(cell, given, recalled, states, running)
    else:
        stages = [((0,), [running.select(cell.activate(0, given[0] + recalled[0]), states[0])])]

    core = Recurrence(tuple(Stage(used, tuple(v.formula() for v in values)) for used, values in stages))
    first = program.pad(initial, [(0, slots - kept), (0, 0), (0, 0)], program.scalar(0, dtype))
    inputs = [stored.values.split(0, gates, hidden).move(1, 2), first, *operands]
    shape = (1 + steps * len(stages), slots, batch, hidden)
    history = program.run(core, inputs, formula.core(dtype).formula(), shape).slice(1, 0, kept)
    start, step = (shape[0] - 1, -len(stages)) if cell.backward else (len(stages), len(stages))
    return history.slice(0, start, steps, step)


def _lstm(
    cell: Cell, gates: list[Value], peepholes: list[Value], states: list[Value], running: Value
) -> _Stages:
    def gate(number: int, memory: Value) -> Value:
        peephole = peepholes[number]
        return cell.activate(0, gates[number] if peephole.equals(0) else gates[number] + peephole * memory)

    output, memory = states
    admitted = gate(0, memory)
    retained = admitted.like(1) - admitted if cell.input_forget else gate(2, memory)
    updated = retained * memory + admitted * cell.activate(1, gates[3])
    result = gate(1, updated) * cell.activate(2, updated, clipped=False)
    return [((0, 1, 2, 3), [running.select(result, output), running.select(updated, memory)])]


def _gru(
    cell: Cell, given: list[Value], recalled: list[Value], states: list[Value], running: Value
) -> _Stages:
    def blended(update: Value, candidate: Value, old: Value) -> Value:
        new = cell.activate(1, candidate)
        return running.select((update.like(1) - update) * new + update * old, old)

    update, reset = (cell.activate(0, given[gate] + recalled[gate]) for gate in (0, 1))
    if cell.linear_before_reset:
        return [((0, 1, 2), [blended(update, given[2] + reset * recalled[2], states[0])])]
    second = blended(states[1], given[2] + recalled[2], states[2])
    return [((0, 1), [reset * states[0], update, states[0]]), ((2,), [second])]
