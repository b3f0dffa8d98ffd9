"""Operations whose sizes or whose repetition depend on values. `frontend/primitives.py` describes each."""

from math import prod

from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.kernel import Choice, Compaction, Control, Sorting, Suppression
from modelbuild_compiler.ir.view import SizeBuffer, View, size_buffer
from modelbuild_compiler.lowering.context import Call, Lowering, lowers
from modelbuild_compiler.sizes import Extent, symbols_of, upper

_POSITIONS = formula.core("int64").formula()


def _flag(size: Extent) -> SizeBuffer:
    (symbol,) = symbols_of(size)
    return size_buffer(symbol)


@lowers("own.count")
def _count(lowering: Lowering, call: Call, value: View) -> View:
    lowering.program.count(value, call.shape[0])
    return lowering.program.scalar(0, call.dtype).broadcast(call.shape)


@lowers("own.fail")
def _fail(lowering: Lowering, call: Call, exceeds: View, counted: View) -> View:
    subjects = tuple(size_buffer(symbol) for symbol in symbols_of(counted.size) if not symbol.declared)
    lowering.program.kernels.append(Control("fail", _flag(exceeds.size), subjects))
    return counted


@lowers("own.compact")
def _compact(lowering: Lowering, call: Call, mask: View) -> View:
    return lowering.program.run(Compaction(), [mask], _POSITIONS, call.shape)


@lowers("own.sort")
def _sort(lowering: Lowering, call: Call, keys: View) -> View:
    return lowering.program.run(Sorting(call.attrs["largest"]), [keys], _POSITIONS, call.shape)


@lowers("own.suppress")
def _suppress(lowering: Lowering, call: Call, *operands: View) -> View:
    return lowering.program.run(Suppression(), operands, _POSITIONS, call.shape)


@lowers("own.choose")
def _choose(lowering: Lowering, call: Call, truth: View, yes: View, no: View) -> View:
    plain = formula.core(call.dtype).formula()
    return lowering.program.run(Choice(truth.size), [yes, no], plain, call.shape)


@lowers("own.hold")
def _hold(lowering: Lowering, call: Call, *first: View) -> View:
    held = lowering.program.allocate(call.shape, call.dtype, static=False)
    for value in first:
        lowering.program.overwrite(value.broadcast(held.shape), held)
    return held


@lowers("own.enter")
def _enter(lowering: Lowering, call: Call, going: View, *held: View) -> View:
    lowering.program.kernels.append(Control("enter", _flag(going.size), tuple(v.buffer for v in held)))
    return going


@lowers("own.append")
def _append(lowering: Lowering, call: Call, rows: View, before: View, value: View) -> View:
    place = rows.slice(0, before.size, 1).splice(0, 1)
    assert upper(before.size) < upper(rows.shape[0]) or not prod(rows.shape)
    lowering.program.overwrite(value, place)
    return rows


@lowers("own.repeat")
def _repeat(lowering: Lowering, call: Call, going: View, again: View, *values: View) -> View:
    """`values` are what the loop holds, and then the next value of each state."""
    program, states = lowering.program, call.attrs["states"]
    held, updates = values[: len(values) - states], values[len(values) - states :]
    # A state's next value may be a view of another state, so all are copied before any is replaced.
    copies = [_hold(lowering, Call(None, view.shape, view.dtype), view) for view in (again, *updates)]
    for copy, state in zip(copies[1:], held, strict=False):
        program.overwrite(copy, state)
    program.count(copies[0], going.size)
    program.kernels.append(Control("repeat", _flag(going.size), tuple(view.buffer for view in held)))
    program.forget()
    return going
