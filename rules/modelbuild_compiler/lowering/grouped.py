"""Weights of 4 or 8 bits with a scale for each group along the sum: products with them, and look-ups in them.

Both read one packed copy. A product rounds its data to 8 bits, in groups too, and so sums integers.
"""

from math import gcd, prod

import numpy as np

from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.formula import Value
from modelbuild_compiler.ir.kernel import GroupedProduct
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import Shape, View
from modelbuild_compiler.lowering.context import Call, Lowering, lowers
from modelbuild_compiler.lowering.encoded import GroupedWeights
from modelbuild_compiler.lowering.reductions import reduce
from modelbuild_compiler.target.dot import GROUPED_DATA, grouped_dot

#: A panel is this many vectors of columns wide.
_VECTORS = 2
#: A byte's two halves serve two steps of the widest instruction.
_SMALLEST_GROUP = 8


@lowers("own.grouped")
def _grouped(lowering: Lowering, call: Call, codes: View, scales: View, *zeros: View) -> View:
    """Of unsigned codes [groups, group, N], and scales and zero points [groups, N]."""
    program, bits, group = lowering.program, call.attrs["bits"], codes.shape[1]
    middle = 1 << bits - 1
    offsets = zeros[0].splice(1, 1, [1]) if zeros else program.scalar(middle, "float32")
    decoded = program.compute(
        lambda code, zero, scale: (code.cast("float32") - zero.cast("float32")) * scale,
        *(codes, offsets, scales.splice(1, 1, [1])),
    )
    decoded = program.reshape(decoded, call.shape)
    lowering.program.expanded.add(decoded.buffer)
    if group % _SMALLEST_GROUP or not decoded.buffer.static:
        return decoded

    step = grouped_dot(lowering.processor, bits)
    width, shift = _VECTORS * step.lanes, middle * (bits == 8 and not step.unsigned_weights)

    def in_panels(view: View) -> View:
        padded = program.pad_end(view, -1, width)
        return padded.split(padded.rank - 1, padded.shape[-1] // width, width).move(-2, 0)

    steps = in_panels(program.reshape(codes, call.shape)).split(
        1, call.shape[0] * bits // 8 // step.group, 8 // bits, step.group
    )
    low, *high = (steps.slice(2, n, 1).splice(2, 3).move(2, 3) for n in range(8 // bits))
    value = (
        program.read(low) + program.read(high[0]) * 16 if high else program.read(low).cast("int16") - shift
    )
    packed = program.evaluate(value.cast("uint8" if step.unsigned_weights else "int8"), low.shape, range(4))
    narrow = lowering.encoded(scales).values
    is_half = narrow.dtype == "float16" and lowering.processor.converts_halves
    lowering.grouped[decoded.buffer] = GroupedWeights(
        decoded,
        bits,
        packed,
        program.dense(in_panels(narrow if is_half else scales)),
        program.dense(in_panels(_shifted(program, zeros[0], shift))) if zeros else None,
        middle - shift,
    )
    return decoded


def _shifted(program: Program, zeros: View, shift: int) -> View:
    if "float" in zeros.dtype or not shift:
        return program.compute(lambda zero: zero - shift, zeros)
    return program.compute(lambda zero: (zero.cast("int16") - shift).cast("int8"), zeros)


def product(lowering: Lowering, data: View, matrix: View, shape: Shape) -> View | None:
    """Of data [..., K] and a matrix, if that is grouped weights."""
    program, weights = lowering.program, lowering.grouped.get(matrix.buffer)
    if not weights or not weights.is_matrix(matrix) or data.buffer.static:
        return None
    depth, height = weights.decoded.shape[0], prod(data.shape[:-1])
    group = gcd(depth // weights.scales.shape[1], GROUPED_DATA)
    data = program.pad(
        data, [(0, 0)] * (data.rank - 1) + [(0, depth - data.shape[-1])], program.scalar(0, data.dtype)
    )
    groups = program.reshape(program.dense(data), (height, depth // group, group))
    peaks = reduce(program, "strict_maximum", [2], groups, body=lambda x: x.apply("abs"))
    scales = program.compute(lambda peak: peak * (1 / 127), peaks)
    inverse = program.compute(lambda s: (s < np.finfo("float32").tiny).select(s.like(0), 1 / s), scales)
    dtype = grouped_dot(lowering.processor, weights.bits).data
    codes = program.compute(lambda x, factor: (x * factor).apply("round").cast(dtype), groups, inverse)
    factor = -1 if weights.zeros else -weights.zero
    sums = reduce(program, "add", [2], codes, body=lambda code: code.cast("int32")) if factor else scales
    sums = program.compute(lambda total: total.cast("int32") * factor, sums) if factor else sums
    inputs = [
        program.dense(program.reshape(view, (height, view.shape[1] * view.shape[2])))
        for view in (codes, scales, sums)
    ]
    inputs += [weights.codes, weights.scales, *filter(None, [weights.zeros])]
    core = GroupedProduct(weights.bits, 0 if weights.zeros else weights.zero)
    return program.run(core, inputs, formula.core("float32").formula(), shape)


def look_up(lowering: Lowering, table: View, axis: int, indices: View) -> View | None:
    """The entries [indices..., K] of a table, if that is grouped weights and they are its columns."""
    program, weights = lowering.program, lowering.grouped.get(table.buffer)
    if not weights or axis or not weights.is_matrix(table.move(0, -1)):
        return None
    (columns, depth), width = table.shape, weights.codes.shape[2]
    chosen = program.reshape(indices, [indices.size])

    def entries(view: View) -> View:
        """Of [panels, A, width, ...], gives [indices, A, ...]."""

        def offset(given: Value) -> Value:
            given = given.cast("int64")
            column = (given < 0).select(given + columns, given).clip(0, columns - 1)
            return column / width * (view.strides[0] - width * view.strides[2]) + column * view.strides[2]

        rest = view.splice(2, 3).splice(0, 1, chosen.shape)
        offsets = program.compute(offset, chosen).splice(1, 1, rest.shape[1:])
        value = formula.take(rest, program.read(offsets), 1, view.buffer.size)
        return program.evaluate(value, rest.shape, range(rest.rank))

    def code(pair: Value, is_high: Value) -> Value:
        pair = pair.cast("int32").apply("bitwise_and", 255)
        return is_high.select(pair / 16, pair.apply("bitwise_and", 15))

    codes = entries(weights.codes)
    if weights.bits == 4:
        codes = program.compute(code, codes.splice(2, 2, [1]), program.constant(np.array([[False], [True]])))
    scales, groups = entries(weights.scales), weights.scales.shape[1]
    zeros = (
        entries(weights.zeros).splice(2, 2, [1]) if weights.zeros else program.scalar(weights.zero, "int32")
    )
    values = program.compute(
        lambda code, zero, scale: (code.cast("float32") - zero.cast("float32")) * scale.cast("float32"),
        program.reshape(codes, (indices.size, groups, weights.decoded.shape[0] // groups)),
        *(zeros, scales.splice(2, 2, [1])),
    )
    return program.reshape(values, (*indices.shape, weights.decoded.shape[0])).slice(indices.rank, 0, depth)
