"""Kernels in which each thread computes whole results: formulas, copies, pools and resampling."""

from collections.abc import Sequence

from modelbuild_compiler.gpu.kernels.arithmetic import apply, finish
from modelbuild_compiler.gpu.kernels.writer import ENOUGH_BLOCKS, THREADS, WARP, Writer, literal, value_type
from modelbuild_compiler.gpu.merging import loops_of
from modelbuild_compiler.ir.formula import cost, neutral
from modelbuild_compiler.ir.kernel import Choice, Kernel, Stencil
from modelbuild_compiler.ir.view import View, coalesce
from modelbuild_compiler.sizes import Extent, typical

#: With enough work and a formula this cheap, a thread has several loads under way at once.
_EACH, _CHEAP = 4, 100
#: A launch has room for 4 KB of arguments, and each thread searches the pieces for its own.
_MOST_PIECES = 16


def write(writer: Writer, kernel: Kernel) -> None:
    views = _tiled(coalesce(kernel.outer_views()))
    kernel, size = kernel.with_outer_views(views), kernel.out.size
    is_large = typical(size) >= 4 * ENOUGH_BLOCKS * THREADS * _EACH and cost(kernel.formula) <= _CHEAP
    lines = finish(writer, kernel, writer.unravel("i", kernel.out.shape))
    writer.for_each(size, lines, _EACH if is_large else 1)


def _tiled(views: list[View]) -> list[View]:
    """In a transposition, neighbouring warps go along the axis that is read, and so share cache lines."""
    last = views[0].rank - 1
    axis = next((v.innermost for v in views if v.is_whole() and v.innermost not in (None, last)), None)
    if axis is None or views[0].shape[last] % WARP:
        return views
    return [view.split(last, view.shape[last] // WARP, WARP).move(axis, -2) for view in views]


def write_assembly(writer: Writer, kernel: Kernel) -> None:
    pieces = [(source, place, source.size) for source, place in loops_of(kernel)]
    for start in range(0, len(pieces), _MOST_PIECES):
        _copy(writer, pieces[start : start + _MOST_PIECES])


def write_choice(writer: Writer, kernel: Kernel) -> None:
    assert isinstance(kernel.core, Choice)
    sides = zip(kernel.inputs, (kernel.core.truth, 1 - kernel.core.truth), strict=True)
    for source, truth in sides:
        _copy(writer, [(source, View.dense(kernel.out.buffer, source.shape), source.size * truth)])


def _copy(writer: Writer, pieces: Sequence[tuple[View, View, Extent]]) -> None:
    """One launch copies this many elements of each source to its place."""
    lines = []
    for *views, count in pieces:
        source, place = coalesce(views)
        position = writer.unravel("i", source.shape)
        store = f"{writer.element(place, position)} = {writer.load(source, position)};"
        lines += [f"if (i < {writer.index(count)}) {{ {store} return; }}", f"i -= {writer.index(count)};"]
    writer.for_each(sum(count for _, _, count in pieces), lines[:-1])


def write_stencil(writer: Writer, kernel: Kernel) -> None:
    assert isinstance(kernel.core, Stencil)
    (data, *factors), windows, combine = kernel.inputs, kernel.core.windows, kernel.core.combine
    dtype = next(term.dtype for term in kernel.formula if term.op == "core")
    kind, (image, *space, channel) = value_type(dtype), writer.unravel("i", kernel.out.shape)
    lines = [f"{kind} total = {literal(neutral(combine, dtype), dtype)};"]
    for axis, (window, at) in enumerate(zip(windows, space, strict=True)):
        source = f"({at}) * {window.stride} + k{axis} * {window.dilation} - {writer.index(window.before)}"
        lines.append(f"for (int k{axis} = 0; k{axis} < {window.kernel}; k{axis}++) {{")
        lines.append(f"const I x{axis} = {source};")
        lines += [f"if (x{axis} < 0 || x{axis} >= {writer.index(window.size)}) continue;"] * window.padded
    taps, sources = ([f"{name}{axis}" for axis in range(len(windows))] for name in "kx")
    value = f"({kind}){writer.load(data, [image, *sources, channel])}"
    if factors[1:]:
        value = f"({value} - ({kind}){writer.load(factors[1], ['0'])})"
    if factors:
        value = f"{value} * ({kind}){writer.load(factors[0], [*taps, channel])}"
    lines += [f"total = {apply(combine, dtype, f'({value})', 'total')};", "}" * len(windows)]
    writer.for_each(kernel.out.size, [*lines, *finish(writer, kernel, [image, *space, channel], "total")])


def write_resampling(writer: Writer, kernel: Kernel) -> None:
    data, firsts, weights = kernel.inputs
    (outer, row, inner), size = writer.unravel("i", kernel.out.shape), writer.wide(data.shape[1])
    element = writer.load(data, [outer, "first + tap", inner])
    lines = [
        f"const I first = mb_smaller(mb_larger({writer.load(firsts, [row])}, 0), {size} - 1);",
        f"{value_type(weights.dtype)} total = 0;",
        f"for (I tap = 0; tap < mb_smaller({size} - first, {writer.wide(weights.shape[1])}); tap++)",
        f"  total += {element} * {writer.load(weights, [row, 'tap'])};",
    ]
    writer.for_each(kernel.out.size, [*lines, *finish(writer, kernel, [outer, row, inner], "total")])
