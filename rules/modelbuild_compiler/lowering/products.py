"""What matrix products and convolutions share: the choice of integer or float arithmetic, and of kernel.

An integer product multiplies the stored bytes, and corrects for the zero points afterwards:
sum((x - a) * (w - b)) = sum(x * w) - a * sum(w) - b * (sum(x) - a * count).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.kernel import Contraction, Window, symbols_in
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.ir.winograd import has_tiles
from modelbuild_compiler.lowering import attention, grouped
from modelbuild_compiler.lowering.context import Call, Lowering, lowers
from modelbuild_compiler.lowering.encoded import Encoded
from modelbuild_compiler.lowering.reductions import combine_trailing, reduce
from modelbuild_compiler.sizes import broadcast_shapes, typical, upper, varies
from modelbuild_compiler.target.dot import dot_for, integer_dot
from modelbuild_compiler.validity import require_equal

#: With fewer input channels, finding each tap's pixel would cost more than multiplying by it.
_FEW_CHANNELS = 16


@lowers("matmul")
def _matmul(lowering: Lowering, call: Call, left: View, right: View) -> View:
    if not left.shape[-1]:
        return lowering.program.scalar(0, call.dtype).broadcast(call.shape)
    if packed := grouped.product(lowering, left, right, call.shape):
        return packed
    if attended := attention.spelled_out(lowering, left, right, call.shape):
        return attended
    data, weights = lowering.encoded(left), lowering.encoded(right)
    if left.rank == 1:
        data = data.viewed(lambda view: view.splice(0, 0, [1]))
    if right.rank == 1:
        weights = weights.viewed(lambda view: view.splice(1, 1, [1]))
    batch = broadcast_shapes(data.shape[:-2], weights.shape[:-2])
    data = data.viewed(lambda view: view.broadcast((*batch, *view.shape[-2:])))
    weights = weights.viewed(lambda view: view.broadcast((*batch, *view.shape[-2:])))
    # Matrices that share their weights are more rows of one product.
    parts = (weights.values, weights.zero, weights.scale)
    own = max((axis + 1 for axis in range(len(batch)) if any(v.strides[axis] for v in parts)), default=0)
    weights = weights.viewed(lambda view: view.splice(own, len(batch)))
    result = Product(lowering, own, (), range(len(batch) + 2)).of(data, weights)
    return lowering.program.reshape(result, call.shape)


@dataclass(frozen=True)
class Product:
    """Of data [batch, rows, K] and weights [batch, taps, K, N]. The result's axes are stored in `order`."""

    lowering: Lowering
    batch: int
    windows: tuple[Window, ...]
    order: Sequence[int]

    def of(self, data: Encoded, weights: Encoded) -> View:
        program, rank = self.lowering.program, len(data.shape)
        require_equal(data.shape[-1], weights.shape[-2])
        separable = weights.uniform(range(self.batch, len(weights.shape) - 1))
        uniform = data.uniform(range(0 if self.windows else rank - 1, rank))
        if data.is_8_bit and weights.is_8_bit and separable and uniform:
            return self._integer(data, weights)
        if not (separable and (weights.is_symmetric(program) or weights.values.dtype == "float16")):
            weights = weights.decoded(program)
        data = data.decoded(program)
        if self._in_halves(data.values, weights.values):
            data = Encoded.plain(program, program.compute(lambda x: x.cast("float16"), data.values))
        sums = self._sums(data, weights.values)
        return program.compute(lambda total, scale: total * scale, sums, self._by_column(weights.scale, rank))

    def _in_halves(self, data: View, weights: View) -> bool:
        """With less than a vector of columns it would be no faster."""
        is_wide = upper(weights.shape[-1]) >= 2 * self.lowering.processor.lanes
        is_fixed = not varies(*weights.shape) and not data.buffer.static
        return weights.buffer in self.lowering.half_weights and is_wide and is_fixed

    def _integer(self, data: Encoded, weights: Encoded) -> View:
        program, rank = self.lowering.program, len(data.shape)
        data = data.stored_as(program, self._integer_type(weights.values))
        weights = weights.stored_as(program, "int8")
        summed = range(self.batch, len(weights.shape) - 1)
        result, zero = self._sums(data, weights.values), data.zero.distinct()
        if program.known(zero) != 0:
            columns = reduce(program, "add", summed, weights.values, body=lambda w: w.cast("int32"))
            correction = program.compute(
                lambda w, a: w * a.cast("int32"), self._by_column(columns, rank), zero
            )
            result = program.compute(lambda total, excess: total - excess, result, correction)
        if program.known(weights.zero) != 0:
            count = prod(weights.shape[axis] for axis in summed)
            rows = self._sums(data, program.scalar(1, "int8").broadcast((*weights.shape[:-1], 1)))
            result = program.compute(
                lambda total, x, a, b: total - b.cast("int32") * (x - a.cast("int32") * count),
                *(result, rows, zero, self._by_column(weights.zero, rank)),
            )
        scale = program.compute(
            lambda x, w: x * w, data.scale.distinct(), self._by_column(weights.scale, rank)
        )
        return program.compute(lambda total, factor: total.cast(data.dtype) * factor, result, scale)

    def _integer_type(self, weights: View) -> str:
        """Of the data. Winograd's algorithm saves more than bytes do, and needs 16 bits."""
        lowering = self.lowering
        is_bounded = lowering.bounded_pairs and weights.buffer.static and weights.dtype == "int8"
        is_tiled = not self.batch and has_tiles(self.windows, weights)
        if is_bounded and lowering.processor.sums_byte_pairs and not (is_tiled or symbols_in([weights])):
            return "uint8"
        return integer_dot(lowering.processor).data

    def _by_column(self, view: View, rank: int) -> View:
        """What is uniform over the taps and K of the weights, shaped to broadcast against the result."""
        return view.splice(self.batch, view.rank - 1, [1] * (rank - self.batch - 1)).distinct()

    def _sums(self, data: Encoded, weights: View) -> View:
        """The products of the stored values. Padding stands for 0."""
        program, processor, windows = self.lowering.program, self.lowering.processor, self.windows
        step = dot_for(data.values.dtype, weights.dtype, processor)
        space, depth = len(data.shape) - 1 - len(windows), data.shape[-1]
        shape = (*Contraction(self.batch, windows, depth).rows_of(data.values), weights.shape[-1])
        if step.name == "fma" and upper(shape[-1]) * 4 <= step.lanes:
            vector = self._vector_axis(data.values, shape[-1], step.lanes)
            if vector is not None:
                return self._narrow(data, weights, vector)

        values, inputs = data.values, []
        if all(window.kernel == 1 and not window.padded for window in windows):
            for axis, window in enumerate(windows, space):
                values = values.slice(axis, 0, window.count, window.stride)
            weights, windows = weights.splice(self.batch, self.batch + len(windows)), ()
        elif not varies(depth) and depth < _FEW_CHANNELS and windows[-1].dilation == 1:
            values, weights, windows = self._merge_last_window(data, weights, step.group)
        if values.shape[-1] % step.group:
            values, weights = (
                program.pad_end(values, -1, step.group),
                program.pad_end(weights, -2, step.group),
            )
        depth = values.shape[-1]
        if any(window.padded for window in windows):
            zero = data.zero.splice(0, data.zero.rank, [depth])
            inputs.append(program.dense(program.compute(lambda value: value.cast(values.dtype), zero)))
        core = Contraction(self.batch, windows, depth)
        result = formula.core(step.result).formula()
        return program.run(core, [program.rows(values), weights, *inputs], result, shape, self.order)

    def _merge_last_window(
        self, data: Encoded, weights: View, group: int
    ) -> tuple[View, View, tuple[Window, ...]]:
        """Stores the padding, so that the pixels under the last window are one run of channels."""
        program, (*windows, last), depth = self.lowering.program, self.windows, data.shape[-1]
        weights = program.pad_end(weights, -3, group // np.gcd(group, depth).item())
        last = replace(last, kernel=weights.shape[-3])
        shared = data.viewed(lambda view: _first_of_broadcast(view, data.values, self.batch))
        values = pad_windows(
            program, shared, [*windows, last], len(data.shape) - 2 - len(windows), range(len(data.shape))
        )
        if values.strides[-2:] != (depth * (values.shape[-2] != 1), int(depth > 1)):
            values = program.copy(values)
        run = last.kernel * depth
        values = values.splice(values.rank - 2, values.rank, (last.count, run), (last.stride * depth, 1))
        weights = program.reshape(weights, (*weights.shape[:-3], 1, run, weights.shape[-1]))
        values = values.broadcast((*data.shape[: self.batch], *values.shape[self.batch :]))
        return values, weights, (*(window.unpadded() for window in windows), Window(last.count, last.count))

    def _vector_axis(self, data: View, columns: int, lanes: int) -> int | None:
        """For too few columns to fill a vector: the data's axis that fills one better than a tile would."""
        if self.windows and data.strides[-2] * self.windows[-1].stride == 1:
            return data.rank - 2
        if self.batch and data.strides[0] == 1 and data.shape[-1] == columns == 1:
            return 0
        single = columns == 1 and not self.windows
        return (
            data.rank - 1
            if typical(data.shape[-1]) >= lanes and (single or data.shape[-1] % (lanes // 2))
            else None
        )

    def _narrow(self, data: Encoded, weights: View, vector: int) -> View:
        """A reduction whose lanes go along that axis: the width, the groups, or K."""
        program, rank, batch = self.lowering.program, len(data.shape), self.batch
        space = rank - 1 - len(self.windows)
        shared = data.viewed(lambda view: _first_of_broadcast(view, data.values, batch))
        values = pad_windows(program, shared, self.windows, space)
        weights = weights.move(-1, batch)
        if vector == rank - 1:
            values, weights = program.rows(values), program.rows(weights)
        elif vector < batch:
            weights = program.rows(weights.move(vector, -1)).move(-1, vector)
        values = values.broadcast((*data.shape[:batch], *values.shape[batch:]))
        values = slide(values, self.windows, space).move(rank - 1, -1)
        values = values.splice(rank - 1, rank - 1, [weights.shape[batch]])
        weights = weights.splice(batch, batch, values.shape[batch : rank - 1])
        order = (
            [*range(batch), rank - 1, *range(batch, rank - 1)] if vector == rank - 2 >= space else self.order
        )
        operands = [view.permute([*order, *range(rank, view.rank)]) for view in (values, weights)]
        return combine_trailing(program, "add", lambda x, w: x * w.cast(x.dtype), operands, rank).unpermute(
            order
        )


def pad_windows(
    program: Program, data: Encoded, windows: Sequence[Window], first: int, order: Sequence[int] | None = None
) -> View:
    """The data with the padding of `windows`, which start at axis `first`, stored around it."""
    return data.pad(program, window_pads(windows, first, len(data.shape)), order).values


def window_pads(windows: Sequence[Window], first: int, rank: int) -> list[tuple[int, int]]:
    pads = [(0, 0)] * first + [(window.before, window.after) for window in windows]
    return pads + [(0, 0)] * (rank - len(pads))


def slide(padded: View, windows: Sequence[Window], first: int) -> View:
    """A view with an axis of results in place of each window's axis, and an axis of its taps at the end."""
    view = padded
    for axis, window in enumerate(windows, first):
        view = view.slice(axis, 0, window.count, window.stride)
        view = view.splice(view.rank, view.rank, [window.kernel], [padded.strides[axis] * window.dilation])
    return view


def _first_of_broadcast(view: View, like: View, axes: int) -> View:
    for axis in range(axes):
        view = view if like.strides[axis] else view.slice(axis, 0, 1)
    return view
