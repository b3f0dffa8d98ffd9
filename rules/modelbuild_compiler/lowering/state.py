"""Inputs that a library feeds from its own outputs: state of a fixed shape, and caches that grow in place."""

from collections.abc import Sequence

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.interface import Carried
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import Shape, View
from modelbuild_compiler.lowering.context import Lowering
from modelbuild_compiler.sizes import upper


def cache(lowering: Lowering, shape: Shape, dtype: str) -> View:
    """What earlier runs have put in a new cache. It has room for the greatest past and one more."""
    room = lowering.program.allocate([n if isinstance(n, int) else upper(n) + 1 for n in shape], dtype, False)
    lowering.program.caches.append(room.buffer)
    past = View(room.buffer, shape, room.strides)
    lowering.growing[past] = room
    return past


def appended(lowering: Lowering, parts: Sequence[View], axis: int) -> View | None:
    """A concatenation, if it adds to a cache."""
    past, *added = parts
    if len(added) != 1 or past not in lowering.growing or isinstance(past.shape[axis], int):
        return None
    room, before, count = lowering.growing.pop(past), past.shape[axis], added[0].shape[axis]
    lowering.program.overwrite(added[0], room.slice(axis, before, count))
    return room.slice(axis, 0, before + count)


def declare_results(
    program: Program, inputs: Sequence[View], results: Sequence[View], carried: Carried
) -> None:
    """Leaves as the program's inputs and outputs those that its caller sees."""
    if carried.generates:
        for before, after in ((inputs[n], results[m]) for n, m in carried.pairs.items()):
            if (after.buffer, after.strides, after.offset) != (
                before.buffer,
                before.strides,
                0,
            ) or after == before:
                raise CompileError("a generator's cache must be its past with the new entries concatenated")
        results = [view for position, view in enumerate(results) if position not in carried.pairs.values()]
    for view in results:
        program.output(view)
    if not carried.generates:
        program.state = [(inputs[n], program.outputs[m]) for n, m in carried.pairs.items()]
        program.inputs = [view for n, view in enumerate(program.inputs) if n not in carried.pairs]
        program.outputs = [view for m, view in enumerate(program.outputs) if m not in carried.pairs.values()]
