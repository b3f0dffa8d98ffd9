"""Products and convolutions as one implicit matrix product. Each tap's channels fill whole chunks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from modelbuild_compiler.gpu.kernels.arithmetic import finish
from modelbuild_compiler.gpu.kernels.writer import ENOUGH_BLOCKS, Writer, value_type
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Contraction, Kernel, symbols_in
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.sizes import Extent, typical


@dataclass(frozen=True)
class _Method:
    """A template of `products.cuh`. Tiles are rows, columns and chunks, from the largest to the smallest."""

    width: int
    threads: int
    tiles: tuple[tuple[int, int, int], ...]


_TENSOR = _Method(8, 128, ((128, 64, 4), (128, 32, 4), (64, 64, 8), (32, 64, 8), (32, 32, 8)))
_PLAIN = _Method(4, 256, ((64, 64, 4), (32, 32, 8)))
#: A part of a sum takes at least this many turns of its loop.
_FEWEST_TURNS = 4
_MOST_PARTS = 16


def _method(kernel: Kernel) -> _Method:
    return _TENSOR if all(view.dtype == "float16" for view in kernel.inputs[:2]) else _PLAIN


def _is_aligned(view: View, width: int) -> bool:
    """Whether each chunk of its last axis is one load."""
    return view.strides[-1] == 1 and not any(
        n % width for n in (view.shape[-1], view.offset, *view.strides[:-1])
    )


def with_packed_weights(program: Program, kernel: Kernel) -> Kernel:
    """Appends the kernel that lays out constant weights as [batch, N, taps, K], if they need one."""
    assert isinstance(kernel.core, Contraction)
    (data, weights, *rest), batch, width = kernel.inputs, kernel.core.batch, _method(kernel).width
    lines = weights.move(-1, batch)
    if (
        not weights.buffer.static
        or symbols_in([weights])
        or not lines.strides[-1]
        or _is_aligned(lines, width)
    ):
        return kernel
    pads = [(0, 0)] * (lines.rank - 1) + [(0, -lines.shape[-1] % width)]
    padded = program.pad(lines.distinct(), pads, program.scalar(0, lines.dtype), range(lines.rank))
    packed = program.dense(padded).broadcast((*lines.shape[:-1], padded.shape[-1]))
    return replace(kernel, inputs=(data, packed.move(batch, -1), *rest))


def write(writer: Writer, kernel: Kernel) -> None:
    assert isinstance(kernel.core, Contraction)
    core, shape, method = kernel.core, kernel.out.shape, _method(kernel)
    (data, weights, *padding), windows = kernel.inputs, core.windows
    dtype = next(term.dtype for term in kernel.formula if term.op == "core")
    batches, rows, columns = prod(shape[: core.batch]), prod(shape[core.batch : -1]), shape[-1]
    summed = [*(window.kernel for window in windows), ceil_div(core.depth, method.width)]
    extents = batches, rows, columns, prod(summed)
    tile, parts = _tiling(method, *map(typical, extents))

    batch, row = writer.unravel("batch", shape[: core.batch]), writer.unravel("row", shape[core.batch : -1])
    *taps, run = writer.unravel("chunk", summed)
    first, space, inside = f"const I k = ({run}) * {method.width};", len(row) - len(windows), ["true"]
    left = [first]
    for axis, (window, at, tap) in enumerate(zip(windows, row[space:], taps, strict=True)):
        source = f"({at}) * {window.stride} + ({tap}) * {window.dilation} - {writer.index(window.before)}"
        left.append(f"const I x{axis} = {source};")
        inside += [f"x{axis} >= 0 && x{axis} < {writer.index(window.size)}"] * window.padded
    pixel = [*batch, *row[:space], *(f"x{axis}" for axis in range(len(windows)))]
    # Past the last channel the weights are 0, so the padding's value does no harm there.
    fill = writer.load(padding[0], ["0"]) if padding and "float" not in dtype else "0"
    left.append(_chunk(writer, method, dtype, data, pixel, " && ".join(inside), fill))
    right = _chunk(
        writer, method, dtype, weights.move(-1, core.batch), [*batch, "column", *taps], "true", "0"
    )

    kind, size = value_type(dtype), kernel.out.size
    partial = writer.scratch(dtype, parts * size) if parts > 1 else None
    flat = (
        f"((part * {writer.index(batches)} + batch) * {writer.index(rows)} + row) * {writer.index(columns)}"
    )
    last = finish(writer, kernel, [*batch, *row, "column"], "total")
    sizes = ", ".join(map(str, tile))
    template = f"tensor_product<{sizes}>" if method is _TENSOR else f"plain_product<{sizes}, {kind}>"
    lines = [
        f"{template}({writer.indices(*extents, parts)},",
        *("[&](I batch, I row, I chunk) {", *left, "},"),
        *("[&](I batch, I column, I chunk) {", first, right, "},"),
        f"[&](I part, I batch, I row, I column, {kind} total) {{",
        *([f"{partial}[{flat} + column] = total;"] if partial else last),
        "});",
    ]
    tiles = f"{writer.groups(rows, tile[0])} * {writer.groups(columns, tile[1])}"
    writer.launch(lines, f"{tiles} * {writer.wide(batches * parts)}", method.threads)
    if partial:
        loop = (
            f"for (I part = 0; part < {parts}; part++) total += {partial}[part * {writer.index(size)} + i];"
        )
        last = finish(writer, kernel, writer.unravel("i", shape), "total")
        writer.for_each(size, [f"{kind} total = 0;", loop, *last])


def _tiling(
    method: _Method, batches: int, rows: int, columns: int, chunks: int
) -> tuple[tuple[int, int, int], int]:
    """The largest tile that fills the GPU and is itself over half full, and the parts to cut the sum into."""
    for tile in method.tiles:
        blocks = batches * ceil_div(rows, tile[0]) * ceil_div(columns, tile[1])
        is_used = all(2 * n > side or side == 32 for n, side in zip((rows, columns), tile, strict=False))
        if blocks >= ENOUGH_BLOCKS and is_used:
            break
    turns = ceil_div(chunks, tile[2])
    parts = min(_MOST_PARTS, 2 * ENOUGH_BLOCKS // max(1, blocks), turns // _FEWEST_TURNS)
    # Adding up the parts is another launch, which two of them do not pay for.
    return tile, parts if parts > 2 else 1


def halves_of(writer: Writer, view: View, line: Sequence[str]) -> str:
    """Returns the eight halves from `k` along the view's last axis, or zeros beyond its end."""
    return _chunk(writer, _TENSOR, "float32", view, line, f"k < {writer.index(view.shape[-1])}", "0")


def _chunk(
    writer: Writer, method: _Method, dtype: str, view: View, line: Sequence[str], inside: str, fill: str
) -> str:
    """Returns the chunk that starts at `k` along the view's last axis."""
    depth: Extent = view.shape[-1]
    arguments = f"{writer.pointer(view.buffer)}, (I)({writer.offset(view, [*line, 'k'])})"
    if _is_aligned(view, method.width):
        function, arguments = "fetch", f"{arguments}, {inside}"
    else:
        count = f"{inside} ? {writer.index(depth)} - k : (I)0"
        function, arguments = "gather", f"{arguments}, {writer.index(view.strides[-1])}, {count}"
    if method is _TENSOR:
        return f"return {function}_halves({arguments});"
    return f"return {function}<{value_type(dtype)}, {method.width}>({arguments}, {fill});"
