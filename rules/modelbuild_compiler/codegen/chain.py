"""A chain in pieces. Its members keep their coordinates, and the buffer between them is moved under each."""

from dataclasses import replace

from tvm import tirx

from modelbuild_compiler.codegen import contraction, stencil
from modelbuild_compiler.codegen.region import Region
from modelbuild_compiler.codegen.writer import Writer, index, least
from modelbuild_compiler.ir import chains
from modelbuild_compiler.ir.kernel import Kernel, Stencil
from modelbuild_compiler.ir.view import Buffer, View
from modelbuild_compiler.schedule.context import decisions_for
from modelbuild_compiler.target.processor import Processor

#: The number of the buffer that holds one piece.
_PIECE = -11


def write(
    writer: Writer, kernel: Kernel, processor: Processor, bands: int, parts: int, parallel: int
) -> None:
    first, second = chains.members(kernel)
    lines, between, columns = chains.lines_of(second), first.out.buffer, first.out.shape[-1] // parts
    window, band, rows = lines.window, lines.band(bands), lines.band_rows(bands)
    narrow = replace(View.dense(between, (*first.out.shape[:-1], columns)), shape=first.out.shape)
    first, second = replace(first, out=narrow), replace(second, inputs=(narrow, *second.inputs[1:]))

    with writer.tasks([lines.images, bands, parts], parallel) as (image, number, part):
        line, column = writer.let(least(number * band, window.count - band)), writer.let(part * columns)
        source = tirx.Max(index(least(window.source(line, 0), window.size - rows // lines.rows)), index(0))
        row = writer.let((image * window.size + source) * lines.rows)
        writer.borrow(piece := Buffer(_PIECE, rows * columns, between.dtype, False))
        writer.move(between, writer.address(piece, 0 - row * columns - column))
        _write_member(writer, first, processor, Region(row, rows, column, columns))
        used = Region(writer.let(image * window.count + line), band, column, second.out.shape[-1] // parts)
        _write_member(writer, second, processor, used)


def _write_member(writer: Writer, kernel: Kernel, processor: Processor, region: Region) -> None:
    processor, decisions = decisions_for(kernel, processor)
    write = stencil.write if isinstance(kernel.core, Stencil) else contraction.write
    write(writer, kernel, processor, region=region, **decisions)
