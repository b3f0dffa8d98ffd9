"""Reductions. No kernel uses atomics, so a run gives the same bits every time."""

from collections.abc import Sequence
from math import prod

from modelbuild_compiler.gpu.kernels.arithmetic import apply, evaluate, finish
from modelbuild_compiler.gpu.kernels.writer import ENOUGH_BLOCKS, THREADS, WARP, Writer, literal, value_type
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.formula import neutral
from modelbuild_compiler.ir.kernel import Kernel, Reduction
from modelbuild_compiler.sizes import Extent, typical, upper

#: A thread combines at least this many elements, and this many before the work is cut into parts.
_FEWEST_STEPS, _STEPS_OF_A_PART = 4, 32
_MOST_PARTS = 64


def write(writer: Writer, kernel: Kernel) -> None:
    assert isinstance(kernel.core, Reduction)
    core, rank = kernel.core, kernel.out.rank
    summed = kernel.inputs[0].shape[rank:]
    leader = max(kernel.inputs, key=lambda view: upper(view.distinct().size))
    across = leader.innermost is not None and leader.innermost < rank
    position = [*writer.unravel("i", kernel.out.shape), *writer.unravel("step", summed)]
    element = element_of(writer, kernel, position)
    write_sums(writer, kernel, core.combine, core.body[-1].dtype, prod(summed), element, across)


def element_of(writer: Writer, kernel: Kernel, position: Sequence[str]) -> list[str]:
    """The lines that return what a reduction combines."""
    assert isinstance(kernel.core, Reduction)
    lines, result = evaluate(writer, kernel.core.body, (), [writer.load(v, position) for v in kernel.inputs])
    return [*lines, f"return {result};"]


def combining(combine: str, dtype: str) -> tuple[str, str]:
    """The value to start from, and a function of a total and an element."""
    kind = value_type(dtype)
    function = f"[]({kind} total, {kind} x) -> {kind} {{ return {apply(combine, dtype, 'x', 'total')}; }}"
    return literal(neutral(combine, dtype), dtype), function


def write_sums(
    writer: Writer,
    kernel: Kernel,
    combine: str,
    dtype: str,
    steps: Extent,
    element: Sequence[str],
    across: bool,
) -> None:
    """The lines of `element` return one `step` of the result `i`. If `across`, results read adjacent ones."""
    kind, results = value_type(dtype), kernel.out.size
    adjacent = min(WARP, power_of_two(typical(kernel.out.shape[-1]))) if across else 1
    slices = min(THREADS // adjacent, power_of_two(typical(steps) // _FEWEST_STEPS))
    if across:
        slices = min(slices, power_of_two(4 * ENOUGH_BLOCKS * THREADS // max(1, typical(results))))
    blocks = max(1, ceil_div(typical(results), THREADS // slices))
    parts = min(_MOST_PARTS, 8 * ENOUGH_BLOCKS // blocks, typical(steps) // slices // _STEPS_OF_A_PART) or 1

    start, function = combining(combine, dtype)
    last = finish(writer, kernel, writer.unravel("i", kernel.out.shape), "total")
    partial = writer.scratch(dtype, parts * results) if parts > 1 else None
    place = f"{partial}[part * {writer.index(results)} + i]"
    template = f"reduce<{THREADS // slices}, {slices}, {int(across)}>"
    lines = [
        f"{template}({writer.indices(results, steps, parts)}, {start}, [&](I i, I step) -> {kind} {{",
        *element,
        f"}}, {function}, [&](I part, I i, {kind} total) {{",
        *([f"{place} = total;"] if partial else last),
        "});",
    ]
    writer.launch(lines, f"{writer.groups(results, THREADS // slices)} * {parts}")
    if partial:
        loop = f"for (I part = 0; part < {parts}; part++) total = {function}(total, {place});"
        writer.for_each(results, [f"{kind} total = {start};", loop, *last])


def power_of_two(count: int) -> int:
    """The least that is no less."""
    return 1 << max(0, count - 1).bit_length()
