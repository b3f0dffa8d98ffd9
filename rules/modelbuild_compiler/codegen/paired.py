"""A paired product: the scaling of its data, and the steps of its tiles. `schedule.paired` explains it."""

from collections.abc import Callable, Sequence
from math import prod

from tvm import tirx

from modelbuild_compiler.codegen.arithmetic import identity
from modelbuild_compiler.codegen.reduction import halves
from modelbuild_compiler.codegen.writer import (
    Expr,
    Variable,
    Writer,
    flat_offset,
    lanes_of,
    least,
    number,
    spread,
    vector,
)
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Kernel
from modelbuild_compiler.ir.paired import (
    EXPONENT_BITS,
    GREATEST_SCALE_BITS,
    LEAST_SCALE_BITS,
    PAIRS_AT,
    SCALE_AT,
    TERMS,
)
from modelbuild_compiler.ir.view import Buffer
from modelbuild_compiler.target.processor import Processor

_MAGNITUDE_BITS = 0x7FFFFFFF
#: LLVM would always take `vbroadcastss`, which on Zen 4 passes through an adder and costs most of the gain.
_BROADCAST = """
define linkonce_odr hidden <{lanes} x float> @{name}(ptr %at) alwaysinline {{
  %all = call <{lanes} x float> asm "vpbroadcastd $1, $0", "=v,*m"(ptr elementtype(float) %at) #0
  ret <{lanes} x float> %all
}}
attributes #0 = {{ nounwind willreturn memory(argmem: read) }}
"""


def write_input(writer: Writer, kernel: Kernel, processor: Processor, parallel: int) -> None:
    (data, factors, firsts), out, lanes = kernel.inputs, kernel.out, processor.lanes
    depth, width = data.shape[-1], firsts.size
    with writer.tasks([prod(data.shape[:-1])], parallel) as (row,):
        start = writer.let(data.offset + flat_offset(data, 0, data.rank - 1, row))
        origin = writer.let(row * out.shape[-1])

        def term(step: Expr) -> tuple[Expr, Expr]:
            k = writer.let(least(step * lanes, depth - lanes)) if depth % lanes else step * lanes
            value = writer.load(data.buffer, start + k * data.strides[-1], lanes, data.strides[-1])
            return k, writer.let(value * writer.load(factors.buffer, k, lanes))

        # As integers, magnitudes keep their order, and NaN is the greatest.
        peak, total = (writer.variable(identity("add", dtype, lanes)) for dtype in ("int32", "float32"))
        with writer.loop(ceil_div(depth, lanes)) as step:
            bits = tirx.reinterpret(vector("int32", lanes), term(step)[1])
            bits = writer.let(bits & number(_MAGNITUDE_BITS, bits))
            peak.set(tirx.Max(peak.value, bits))
            total.set(total.value + tirx.reinterpret(vector("float32", lanes), bits))
        greatest = _combined(writer, tirx.Max, peak.value)
        scale = _scale(writer, greatest, _combined(writer, tirx.Add, total.value) * (1 / depth))
        inverse = writer.let(spread(1 / scale, lanes))

        for k in range(depth // lanes * lanes, width + lanes, lanes):
            writer.store(out.buffer, origin + k, identity("add", "float32", lanes), lanes)
        with writer.loop(ceil_div(depth, lanes)) as step:
            k, value = term(step)
            writer.store(out.buffer, origin + k, value * inverse, lanes)

        total.set(identity("add", "float32", lanes))
        with writer.loop(width // lanes) as step:
            first, second = (writer.load(out.buffer, origin + step * lanes + n, lanes) for n in range(2))
            total.set(first * writer.load(firsts.buffer, step * lanes, lanes) * second + total.value)
        writer.store(out.buffer, origin + width + PAIRS_AT, _combined(writer, tirx.Add, total.value) * -1.0)
        # A row of zeros would else give the rounding errors of the weights' pairs.
        writer.store(
            out.buffer, origin + width + SCALE_AT, tirx.Select(greatest > 0, scale, number(0, scale))
        )


def _combined(writer: Writer, combine: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
    while lanes_of(value) > 1:
        value = writer.variable(combine(*halves(value))).value
    return value


def _scale(writer: Writer, greatest: Expr, mean: Expr) -> Expr:
    """A power of two between two magnitudes. It is near the root mean square, but squares could overflow."""
    middle = (greatest >> 1) + ((tirx.reinterpret("int32", mean) & _MAGNITUDE_BITS) >> 1) - LEAST_SCALE_BITS
    bits = tirx.Min(tirx.Max(middle, LEAST_SCALE_BITS), GREATEST_SCALE_BITS) & EXPONENT_BITS
    return writer.variable(tirx.reinterpret("float32", bits)).value


def is_finite(value: Expr) -> Expr:
    return (tirx.reinterpret("int32", value) & EXPONENT_BITS) < EXPONENT_BITS


def add_step(
    writer: Writer,
    totals: Sequence[Sequence[Variable]],
    rows: Sequence[tuple[Buffer, Expr]],
    weights: Sequence[Sequence[Expr]],
) -> None:
    """Each row's three terms start at its offset. `weights` has three for each vector of the tile."""
    lanes, name = lanes_of(totals[0][0].value), "modelbuild_broadcast"
    with writer.importing(_BROADCAST.format(lanes=lanes, name=name)):
        for (data, offset), sums in zip(rows, totals, strict=True):
            places = (writer.place(data, offset + n) for n in range(TERMS))
            a, b, c = (writer.let(tirx.call_pure_extern(vector("float32", lanes), name, at)) for at in places)
            for total, (x, y, z) in zip(sums, weights, strict=True):
                total.set(c * z + total.value)
                total.set(writer.let(a + y) * writer.let(b + x) + total.value)
