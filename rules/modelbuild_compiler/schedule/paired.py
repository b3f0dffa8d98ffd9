"""Winograd's inner product, for processors whose adders would idle beside their multipliers.

Two terms of a sum take one multiplication: a·x + b·y is (a + y)(b + x), less a·b and x·y. Those depend on
one side alone, and are summed once for each row and each column. Of every three terms two are so paired,
which keeps adders and multipliers equally busy.

It adds data to weights, so both are first brought near 1 by powers of two, which lose nothing. The error is
then like that of a plain product with dense weights. Where weights look designed rather than trained, a
small or a whole result may matter. Their tiles multiply plainly, as do those whose data is not finite.
"""

from dataclasses import replace
from math import inf, nan, prod

import numpy as np

from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.formula import Value
from modelbuild_compiler.ir.kernel import Contraction, Kernel, PairedInput, Reduction, symbols_in
from modelbuild_compiler.ir.paired import (
    EXPONENT_BITS,
    GREATEST_SCALE_BITS,
    LEAST_SCALE_BITS,
    PAIRS_AT,
    SCALE_AT,
    TERMS,
)
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.ir.winograd import plain
from modelbuild_compiler.schedule import contraction
from modelbuild_compiler.schedule.context import Revision, Scheduling, scheduled
from modelbuild_compiler.sizes import typical
from modelbuild_compiler.target.processor import Processor

#: With fewer, scaling the data costs more than pairing can save.
_FEWEST_ROWS, _FEWEST_CHANNELS = 16, 64
#: What the rule asks for, as the gain is small while another thread shares the core.
_USUAL_DEPTH, _USUAL_COLUMNS = 96, 128
#: A sum of this many terms is padded further, so that it can be cut into this many slices.
_LONG_SUM, _MOST_SLICES = 1024, 8
#: Beside weights of about 1. A column is paired unless one is huge, or this share are tiny or whole numbers.
_TINY, _HUGE, _MOST_ODD = 2.0**-7, 2.0**10, 1 / 8


def is_chosen(kernel: Kernel, scheduling: Scheduling) -> bool:
    if not _suits(kernel, scheduling.processor):
        return False
    depth, columns = kernel.inputs[1].shape
    # Most calls of a generator have one row.
    is_spared = scheduling.compact or (scheduling.program.generates and kernel.symbols)
    pays = depth >= _USUAL_DEPTH and columns >= _USUAL_COLUMNS and not is_spared
    return bool(scheduling.choose("paired", (0, 1), scheduling.revised(Revision.PHASES, int(pays), 0)))


def sharing_weights(program: Program, processor: Processor) -> set[Kernel]:
    """The kernels, anonymous, whose weights are also a table. Pairing would store those twice."""
    kernels = [kernel for kernel in program.kernels if isinstance(kernel, Kernel)]
    tables = {term.view.buffer for k in kernels for term in k.formula if term.view and term.op == "take"}
    return {k.anonymous() for k in kernels if _suits(k, processor) and k.inputs[1].buffer in tables}


def schedule(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    program, lanes = scheduling.program, scheduling.processor.lanes
    data, weights = kernel.inputs
    near_one, by_depth, by_column = _scaled(program, weights)
    padded = program.pad_end(near_one, 0, TERMS * (_MOST_SLICES if weights.shape[0] >= _LONG_SUM else 1))
    depth = padded.shape[0]
    firsts = program.constant((np.arange(ceil_div(depth, lanes) * lanes) % TERMS == 0).astype("float32"))
    rows = program.allocate((*data.shape[:-1], firsts.size + lanes), "float32", static=False)
    terms = rows.slice(rows.rank - 1, 0, depth)
    row_pairs, by_row = (rows.slice(rows.rank - 1, firsts.size + n, 1) for n in (PAIRS_AT, SCALE_AT))

    first, second = (formula.load(view.broadcast(kernel.out.shape)) for view in (by_column, by_row))
    restored = formula.rewritten(kernel.formula, lambda v: v * first * second if v.term.op == "core" else v)
    product = Kernel(Contraction(0, (), depth), (terms, padded), restored, kernel.out)
    product = contraction.schedule(product, scheduling.preferring(inline=0), paired=True)
    forth = Kernel(PairedInput(), (data, by_depth, firsts), plain("float32"), rows)
    program.kernels.append(scheduled(forth, parallel=dict(product.schedule)["parallel"]))

    panels, *_, span = product.inputs[1].shape
    sums = _pairs_of_columns(program, weights, padded)
    column_pairs = program.pad_end(sums, 0, span).split(0, panels, span)
    panel_pairs = program.run(Reduction("add", plain("float32")), [column_pairs], plain("float32"), [panels])
    return replace(product, inputs=(*product.inputs, row_pairs, column_pairs, panel_pairs))


def _scaled(program: Program, weights: View) -> tuple[View, View, View]:
    """The weights over the scales along K and along N, and those.

    Every other pair changes the sign of one term, or the products of positive data would pile up.
    """
    depth, columns = weights.shape
    magnitude = formula.core("float32").apply("abs")
    finite = (magnitude < inf).select(magnitude, 0)
    mean = Reduction("add", (finite * (1 / depth)).formula())
    by_column = program.run(mean, [weights.move(0, 1)], _scale().formula(), [columns])

    total = Reduction("add", (finite / formula.core("float32", 1)).formula())
    signs = program.constant(np.where(np.arange(depth) % (2 * TERMS), 1, -1).astype("float32"))
    signed = (_scale(1 / columns) * formula.load(signs)).formula()
    by_depth = program.run(total, [weights, by_column.broadcast(weights.shape)], signed, [depth])
    near_one = program.compute(lambda x, n, k: x / n / k, weights, by_column, by_depth.splice(1, 1, [1]))
    return near_one, by_depth, by_column


def _pairs_of_columns(program: Program, weights: View, padded: View) -> View:
    """Minus the sum of the products of each one's pairs, or NaN if it is not to be paired."""
    depth, columns = weights.shape
    first, second = (formula.core("float32", n) for n in range(2))
    is_odd = (second.apply("abs") < _TINY).apply("logical_or", first.apply("equal", first.apply("round")))
    odd = Reduction("add", (second.apply("abs") < _HUGE).select(is_odd.cast("float32"), depth).formula())
    sides = [view.move(0, 1) for view in (weights, padded.slice(0, 0, depth))]
    count = formula.load(program.run(odd, sides, plain("float32"), [columns]))

    pairs = [padded.slice(0, n, padded.shape[0] // TERMS, TERMS).move(0, 1) for n in range(2)]
    result = (count < depth * _MOST_ODD).select(first.apply("negative"), nan).formula()
    return program.run(Reduction("add", (first * second).formula()), pairs, result, [columns])


def _suits(kernel: Kernel, processor: Processor) -> bool:
    if not processor.adds_beside or not isinstance(kernel.core, Contraction):
        return False
    data, weights, *_ = kernel.inputs
    if kernel.core.batch or kernel.core.windows or kernel.out.buffer.static or symbols_in([weights]):
        return False
    if not weights.buffer.static or {data.dtype, weights.dtype} != {"float32"} or 0 in weights.strides:
        return False
    return min(weights.shape) >= _FEWEST_CHANNELS and typical(prod(data.shape[:-1])) >= _FEWEST_ROWS


def _scale(factor: float = 1) -> Value:
    """The power of two below a sum times `factor`. Both it and its inverse are normal numbers."""
    exponent = (formula.core("float32") * factor).reinterpret("int32").apply("bitwise_and", EXPONENT_BITS)
    return exponent.clip(LEAST_SCALE_BITS, GREATEST_SCALE_BITS).reinterpret("float32")
