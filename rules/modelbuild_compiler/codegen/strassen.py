"""Strassen's sums of the data's blocks, and of the products. Row 2n is paired with row 2n + 1."""

from math import prod

from tvm import tirx

from modelbuild_compiler.codegen.arithmetic import finish, identity
from modelbuild_compiler.codegen.parted import Cell, parted_sums
from modelbuild_compiler.codegen.reduction import halves
from modelbuild_compiler.codegen.winograd import transform
from modelbuild_compiler.codegen.writer import (
    Expr,
    Writer,
    coordinates,
    flat_offset,
    lanes_of,
    least,
    number,
    spread,
)
from modelbuild_compiler.ir import strassen
from modelbuild_compiler.ir.kernel import Kernel, StrassenProduct
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.target.processor import Processor

#: Of a float32.
_MAGNITUDE_BITS = 0x7FFFFFFF


def write_input(writer: Writer, kernel: Kernel, processor: Processor, parallel: int) -> None:
    (data, factors), out, lanes = kernel.inputs, kernel.out, processor.lanes
    height, half = prod(data.shape[:-1]), data.shape[-1] // 2
    with writer.tasks(out.shape[:1], parallel) as (pair,):
        # An odd last row is paired with itself.
        rows = [writer.let(least(2 * pair + n, height - 1)) for n in range(2)]
        starts = [writer.let(data.offset + flat_offset(data, 0, data.rank - 1, row)) for row in rows]

        def blocks(k: Expr) -> list[Expr]:
            scales = [writer.let(writer.load(factors.buffer, k + n, lanes)) for n in (0, half)]
            return [
                writer.let(writer.load(data.buffer, start + k + n * half, lanes) * scale)
                for start in starts
                for n, scale in enumerate(scales)
            ]

        # As integers, magnitudes keep their order, and NaN is the greatest.
        peaks = [writer.variable(identity("add", "int32", lanes)) for _ in rows]
        with writer.loop(half // lanes) as step:
            for n, value in enumerate(blocks(step * lanes)):
                bits = tirx.reinterpret(f"int32x{lanes}", value)
                peaks[n // 2].set(tirx.Max(peaks[n // 2].value, bits & number(_MAGNITUDE_BITS, bits)))

        origin, inverses = writer.let(pair * out.strides[0]), []
        for n, peak in enumerate(peaks):
            scale = _scale(writer, peak.value)
            writer.store(out.buffer, origin + len(strassen.DATA) * half + n, scale)
            inverses.append(writer.let(spread(1 / tirx.Max(number(strassen.TINY, scale), scale), lanes)))
        with writer.loop(half // lanes) as step:
            scaled = [writer.let(x * inverses[n // 2]) for n, x in enumerate(blocks(step * lanes))]
            finite = [writer.let(tirx.Select(tirx.EQ(x, x), x, number(0, x))) for x in scaled]
            for n, value in enumerate(transform(writer, strassen.DATA, finite)):
                writer.store(out.buffer, origin + n * half + step * lanes, value, lanes)


def _scale(writer: Writer, bits: Expr) -> Expr:
    """The greatest of some magnitudes, or NaN if that is not finite."""
    while lanes_of(bits) > 1:
        bits = writer.let(tirx.Max(*halves(bits)))
    peak = writer.variable(tirx.reinterpret("float32", bits)).value
    is_finite = peak < number(float("inf"), peak)
    return writer.variable(tirx.Select(is_finite, peak, number(float("nan"), peak))).value


def write_product(
    writer: Writer, kernel: Kernel, processor: Processor, staged: int = 0, **decisions: int
) -> None:
    """If `staged`, the formula has a loop of its own. A long one would else wait for the sums before it."""
    assert isinstance(kernel.core, StrassenProduct)
    half = kernel.out.shape[-1] // 2
    for block in parted_sums(writer, kernel, kernel.core.product, half, processor, **decisions):
        for cell in block.cells():
            for quarter, value in enumerate(transform(writer, strassen.BACK, block.parts(cell))):
                if staged:
                    block.replace(cell, quarter, value)
                else:
                    _store(writer, kernel, cell, quarter, value)
        if staged:
            with writer.loop(len(strassen.BACK)) as quarter:
                for cell in block.cells(unrolled=True):
                    _store(writer, kernel, cell, quarter, block.part(cell, quarter))


def _store(writer: Writer, kernel: Kernel, cell: Cell, quarter: Expr, value: Expr) -> None:
    scales, height, half = kernel.inputs[2], prod(kernel.out.shape[:-1]), kernel.out.shape[-1] // 2
    lower, right = coordinates(quarter, [2, 2])
    row, column = writer.let(2 * cell.row + lower), cell.column + right * half
    scale = writer.load(scales.buffer, scales.offset + cell.row * scales.strides[0] + lower)

    def locate(view: View) -> tuple[Expr, int]:
        offset = view.offset + flat_offset(view, 0, view.rank - 1, row)
        return offset + column * view.strides[-1], view.strides[-1]

    is_upper = isinstance(lower, int) and not lower
    with writer.when(is_upper or not height % 2 or row < height):
        finish(writer, kernel, locate, cell.lanes, value * spread(scale, cell.lanes))
