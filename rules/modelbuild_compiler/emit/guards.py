"""Finds the steps that only one side of a `Choice` needs, so that a run can skip the other side's."""

from collections.abc import Sequence

from modelbuild_compiler.ir.kernel import Choice, Kernel, Step, symbols_in
from modelbuild_compiler.ir.view import Buffer, SizeBuffer, size_buffer
from modelbuild_compiler.sizes import symbols_of

#: A step runs only if each of these flags is other than 0, or is 0, as it says.
Guard = frozenset[tuple[SizeBuffer, bool]]
_ALWAYS: Guard = frozenset()


def guards_of(steps: Sequence[Step], results: Sequence[Buffer]) -> list[Guard]:
    """Going backwards, a buffer is needed under the conditions that all its readers share."""
    known_at = {buffer: position for position, step in enumerate(steps) for buffer in step.writes}
    needed = dict.fromkeys(results, _ALWAYS)
    guards = []
    for position, step in reversed(list(enumerate(steps))):
        wanted = [needed[buffer] for buffer in step.writes if buffer in needed] or [_ALWAYS]
        guard = frozenset(test for test in frozenset.intersection(*wanted) if known_at[test[0]] < position)
        guards.append(guard)
        for buffer in step.reads:
            own = guard | _sides(step, buffer)
            needed[buffer] = needed.get(buffer, own) & own
    return guards[::-1]


def _sides(step: Step, buffer: Buffer) -> Guard:
    """A choice reads a side only if that side is chosen."""
    if not isinstance(step, Kernel) or not isinstance(step.core, Choice):
        return _ALWAYS
    (truth,) = symbols_of(step.core.truth)
    yes, no, result = (
        buffer in (view.buffer, *map(size_buffer, symbols_in([view]))) for view in (*step.inputs, step.out)
    )
    is_one_sided = yes != no and not result and buffer != size_buffer(truth)
    return frozenset({(size_buffer(truth), yes)}) if is_one_sided else _ALWAYS
