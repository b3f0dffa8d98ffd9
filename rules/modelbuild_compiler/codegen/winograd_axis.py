"""Winograd's transforms along one axis: of whole rows of the data, and of the sums as they are stored."""

from tvm import tirx

from modelbuild_compiler.codegen.arithmetic import finish, identity
from modelbuild_compiler.codegen.parted import parted_sums
from modelbuild_compiler.codegen.winograd import is_inside, transform, vector_start
from modelbuild_compiler.codegen.writer import Expr, Writer, coordinates, dot, index, within
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Kernel, WinogradAxis, WinogradRows
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.ir.winograd import group_taps, matrices
from modelbuild_compiler.target.processor import Processor


def write_rows(writer: Writer, kernel: Kernel, processor: Processor, parallel: int) -> None:
    assert isinstance(kernel.core, WinogradRows)
    (data,), out, tile, window = kernel.inputs, kernel.out, kernel.core.tile, kernel.core.window
    (images, tiles, points, groups, _), length, lanes = out.shape, data.shape[-1], processor.lanes
    taps, stride, zero = group_taps(tile), window.stride, identity("add", "float32", lanes)
    with writer.tasks([images, tiles, groups // stride, stride], parallel) as (image, number, run, phase):
        first = window.source(number * tile, run * taps * stride + phase)
        rows = [writer.let(index(first + n * stride)) for n in range(points)]
        with writer.loop(ceil_div(length, lanes)) as step:
            start, values = vector_start(writer, step, lanes, length), []
            for row in rows:
                value = writer.load(data.buffer, data.offset + dot([image, row, start], data.strides), lanes)
                values.append(writer.let(tirx.if_then_else(within(row, window.size), value, zero)))
            for point, value in enumerate(transform(writer, matrices(tile, taps)[0], values)):
                position = [image, number, point, run * stride + phase, start]
                writer.store(out.buffer, dot(position, out.strides), value, lanes)


def write_product(writer: Writer, kernel: Kernel, processor: Processor, **decisions: int) -> None:
    assert isinstance(kernel.core, WinogradAxis)
    tile, (images, height, *across, width) = kernel.core.tile, kernel.out.shape
    matrix, grid = matrices(tile, group_taps(tile))[2], [images, ceil_div(height, tile), *across]
    blocks = parted_sums(writer, kernel, kernel.core.product, width, processor, **decisions)
    for cell, parts in ((cell, block.parts(cell)) for block in blocks for cell in block.cells()):
        image, number, *place = map(writer.let, coordinates(cell.row, grid))
        for n, value in enumerate(transform(writer, matrix, parts)):
            position = [image, number * tile + n, *place, cell.column]

            def locate(view: View, position: list[Expr] = position) -> tuple[Expr, int]:
                return view.offset + dot(position, view.strides), view.strides[-1]

            with writer.when(is_inside(position[1], n, tile, height)):
                finish(writer, kernel, locate, cell.lanes, value)
