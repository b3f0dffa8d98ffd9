"""Winograd's transforms of one tile, and the kernels made of them."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from math import prod

from tvm import tirx

from modelbuild_compiler.codegen import contraction
from modelbuild_compiler.codegen.arithmetic import finish, identity
from modelbuild_compiler.codegen.writer import (
    Expr,
    Writer,
    cast,
    coordinates,
    dot,
    element,
    every,
    index,
    last_start,
    least,
    number,
    within,
)
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Kernel, Window, WinogradBands, WinogradInput
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.ir.winograd import Matrix, band_product, grid_of, matrices, phased_matrices
from modelbuild_compiler.sizes import Extent, lower, varies
from modelbuild_compiler.target.processor import Processor


def transform(writer: Writer, matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    results = []
    for row in matrix:
        terms = sorted(((c, v) for c, v in zip(row, values, strict=True) if c), key=lambda term: term[0] != 1)
        (factor, total), *rest = terms
        exactly = float if element(total) == "float32" else round
        total = total * number(exactly(factor), total)
        for factor, value in rest:
            total = value * number(exactly(factor), value) + total
        results.append(writer.let(total))
    return results


def vector_start(writer: Writer, step: Expr, lanes: int, channels: int) -> Expr:
    """The last vector overlaps the one before."""
    return writer.let(least(step * lanes, channels - lanes) if channels % lanes else step * lanes)


def is_inside(position: Expr, number: int, tile: int, size: Extent) -> Expr:
    """Of the result at `position` along an axis, which has this `number` in its tile."""
    overhangs = number > 0 if varies(size % tile) else number >= size % tile > 0
    return within(position, size) if varies(size) and overhangs else not overhangs or position < size


def write_weights(writer: Writer, kernel: Kernel, processor: Processor, parallel: int) -> None:
    """Doubled, the matrix of F(2x2) is whole. So integer results come out 4 times too large."""
    (weights,), out = kernel.inputs, kernel.out
    factor, size = 1 if out.dtype == "float32" else 2, prod(out.shape[2:])
    matrix = [[factor * c for c in row] for row in matrices(out.shape[0] - 2)[1]]
    lanes = min(size, processor.vector_bytes // out.itemsize)
    with writer.tasks([ceil_div(size, lanes)], bool(parallel)) as (step,):
        start = vector_start(writer, step, lanes, size)

        def at(view: View, i: int, j: int) -> Expr:
            return view.offset + dot([i, j], view.strides[:2]) + start

        taps = [[writer.load(weights.buffer, at(weights, i, j), lanes) for j in range(3)] for i in range(3)]
        rows = [transform(writer, matrix, [writer.let(cast(tap, out.dtype)) for tap in row]) for row in taps]
        for j, column in enumerate(zip(*rows, strict=True)):
            for i, value in enumerate(transform(writer, matrix, column)):
                writer.store(out.buffer, at(out, i, j), value, lanes)


def write_input(writer: Writer, kernel: Kernel, processor: Processor, parallel: int) -> None:
    assert isinstance(kernel.core, WinogradInput)
    with writer.tasks(kernel.out.shape[2:-1], bool(parallel)) as place:
        _write_forth(writer, kernel.core.windows, kernel.inputs, place, kernel.out, place, processor)


def write_output(
    writer: Writer, kernel: Kernel, processor: Processor, parallel: int, unrolled: int = 0
) -> None:
    (products,) = kernel.inputs
    with writer.tasks(products.shape[2:-1], bool(parallel)) as place:
        back = matrices(products.shape[0] - 2)[2]
        write_back(writer, kernel, back, place, products, place, processor.lanes, unrolled=unrolled)


def write_bands(
    writer: Writer,
    kernel: Kernel,
    processor: Processor,
    band: int,
    parallel: int,
    unrolled: int = 0,
    **decisions: int,
) -> None:
    assert isinstance(kernel.core, WinogradBands)
    (weights, *sources), tile = kernel.inputs, kernel.core.tile
    grid, product = grid_of(kernel, tile), band_product(tile, band, sources[0], weights, kernel.out.shape[-1])
    with writer.tasks([ceil_div(prod(grid), band)], bool(parallel)) as (task,):
        first = writer.let(last_start(task * band, prod(grid), band))

        def place_of(n: Expr) -> list[Expr]:
            """With fewer tiles than a band has, the last is repeated."""
            tile = least(first + n, prod(grid) - 1) if lower(prod(grid)) < band else first + n
            return [writer.let(at) for at in coordinates(tile, grid)]

        writer.borrow(product.inputs[0].buffer)
        writer.borrow(product.out.buffer)
        with writer.loop(band) as n:
            place = place_of(n)
            _write_forth(writer, kernel.core.windows, sources, place, product.inputs[0], [n], processor)
        # Where sizes vary, LLVM would keep the transforms' constants in the registers that the sums need.
        with writer.apart() if kernel.symbols else nullcontext():
            contraction.write(writer, product, processor, parallel=0, region=None, **decisions)
        with writer.loop(band) as n:
            place = place_of(n)
            write_back(
                writer, kernel, matrices(tile)[2], place, product.out, [n], processor.lanes, 0, unrolled
            )


def _write_forth(
    writer: Writer,
    windows: Sequence[Window],
    sources: Sequence[View],
    place: list[Expr],
    out: View,
    slot: list[Expr],
    processor: Processor,
) -> None:
    """Transforms the tile at `place`, an image, row and column, into `slot` of each point's matrix."""
    (down, across), (image, row, column), points, channels = windows, place, out.shape[0], out.shape[-1]
    (data, *padding), pitch = sources, points - 3 + down.stride
    matrix, *_ = matrices(pitch) if down.stride == 1 else phased_matrices(pitch // 2)
    lanes = min(channels, processor.vector_bytes // data.itemsize)
    with writer.loop(ceil_div(channels, lanes)) as step:
        channel = vector_start(writer, step, lanes, channels)
        halfway = writer.scratch(data.dtype, points * points * lanes)
        zero = identity("add", data.dtype, lanes)
        if padding:
            zero = writer.let(writer.load(padding[0].buffer, padding[0].offset + channel, lanes))
        with writer.loop(points) as i:
            y, values = writer.let(row * pitch + i - down.before), []
            for j in range(points):
                x = writer.let(index(column * pitch + j - across.before))
                value = writer.load(
                    data.buffer, data.offset + dot([image, y, x, channel], data.strides), lanes
                )
                values.append(
                    writer.let(
                        tirx.if_then_else(every([within(y, down.size), within(x, across.size)]), value, zero)
                    )
                )
            for j, value in enumerate(transform(writer, matrix, values)):
                writer.store(halfway, (j * points + i) * lanes, value, lanes)
        with writer.loop(points) as j:
            values = [
                writer.let(writer.load(halfway, (j * points + i) * lanes, lanes)) for i in range(points)
            ]
            for i, value in enumerate(transform(writer, matrix, values)):
                writer.store(out.buffer, dot([i, j, *slot, channel], out.strides), value, lanes)


def _rows_inside(writer: Writer, row: Expr, tile: int, height: Extent, unrolled: int) -> Iterator[Expr]:
    """Writes the loop over a tile's. `unrolled`, each access keeps one stride, and so is prefetched."""
    if unrolled:
        for i in range(tile):
            with writer.when(is_inside(row * tile + i, i, tile, height)):
                yield i
        return
    with writer.loop(least(height - row * tile, tile) if height % tile else tile) as i:
        yield i


def write_back(
    writer: Writer,
    kernel: Kernel,
    matrix: Matrix,
    place: list[Expr],
    products: View,
    slot: list[Expr],
    lanes: int,
    first: Expr = 0,
    unrolled: int = 0,
) -> None:
    """Transforms `slot` of each point's matrix into the tile at `place`, from its channel `first` on."""
    (image, row, column), (points, *_, channels), (_, height, width, _) = (
        place,
        products.shape,
        kernel.out.shape,
    )
    tile = len(matrix)
    with writer.loop(ceil_div(channels, lanes)) as step:
        channel = vector_start(writer, step, lanes, channels)
        halfway = writer.scratch(products.dtype, tile * points * lanes)
        with writer.loop(points) as j:
            offsets = [dot([i, j, *slot, channel], products.strides) for i in range(points)]
            values = [writer.let(writer.load(products.buffer, offset, lanes)) for offset in offsets]
            for i, value in enumerate(transform(writer, matrix, values)):
                writer.store(halfway, (i * points + j) * lanes, value, lanes)
        for i in _rows_inside(writer, row, tile, height, unrolled):
            values = [
                writer.let(writer.load(halfway, (i * points + j) * lanes, lanes)) for j in range(points)
            ]
            for j, value in enumerate(transform(writer, matrix, values)):
                value = value if products.dtype == "float32" else tirx.shift_right(value, number(2, value))
                position = [image, row * tile + i, column * tile + j, first + channel]

                def locate(view: View, position: list[Expr] = position) -> tuple[Expr, int]:
                    return view.offset + dot(position, view.strides), view.strides[-1]

                with writer.when(is_inside(position[2], j, tile, width)):
                    finish(writer, kernel, locate, lanes, value)
