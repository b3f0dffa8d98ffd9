"""One level of Strassen's algorithm: seven products of halves in the place of eight. Only tuning asks for it.

It adds rows to rows and columns to columns, so a large one would drown a small one. Therefore the weights'
columns, then their rows, and in each call the data's rows are first scaled to a greatest magnitude of 1. A
row that is not finite is left out, and gives NaN.
"""

from math import prod

from modelbuild_compiler.ir import formula, strassen
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.formula import Value
from modelbuild_compiler.ir.kernel import (
    Contraction,
    Kernel,
    Reduction,
    StrassenInput,
    StrassenProduct,
    Window,
)
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.ir.winograd import plain
from modelbuild_compiler.schedule import parted
from modelbuild_compiler.schedule.context import Scheduling, scheduled

#: With fewer, the additions and the larger weights cost more than a product saves.
_FEWEST_ROWS, _FEWEST_CHANNELS = 48, 192
#: In instructions, such as GELU's.
_LONG_FORMULA = 20


def is_chosen(kernel: Kernel, scheduling: Scheduling) -> bool:
    return bool(scheduling.choose("strassen", (0, int(_suits(kernel, scheduling.processor.lanes))), 0))


def schedule(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    program, lanes = scheduling.program, scheduling.processor.lanes
    data, weights = kernel.inputs
    count, half = len(strassen.DATA), weights.shape[0] // 2
    summed, by_depth, by_column = _summed(program, weights)
    pairs = program.allocate(
        (ceil_div(prod(data.shape[:-1]), 2), count * half + lanes), "float32", static=False
    )

    product = Contraction(0, (Window(count, 1, count),), half)
    # A thread does best to multiply the sums that it made itself.
    by_rows = scheduling.preferring(slices=0, blocks=scheduling.processor.cores)
    inputs, decisions = parted.schedule(product, (pairs.split(1, count, half), summed), by_rows)
    if scheduling.choose("staged", (0, 1), int(formula.cost(kernel.formula) >= _LONG_FORMULA)):
        decisions["staged"] = 1
    forth = Kernel(StrassenInput(), (data, by_depth), plain("float32"), pairs)
    program.kernels.append(scheduled(forth, parallel=decisions["parallel"]))
    scale = formula.load(by_column.broadcast(kernel.out.shape))
    restored = formula.rewritten(kernel.formula, lambda v: v * scale if v.term.op == "core" else v)
    inputs = (*inputs, pairs.slice(1, count * half, 2))
    return scheduled(Kernel(StrassenProduct(product), inputs, restored, kernel.out), **decisions)


def _suits(kernel: Kernel, lanes: int) -> bool:
    assert isinstance(kernel.core, Contraction)
    data, weights, *_ = kernel.inputs
    if kernel.core.batch or kernel.core.windows or kernel.symbols or kernel.out.buffer.static:
        return False
    if not weights.buffer.static or {data.dtype, weights.dtype} != {"float32"} or 0 in weights.strides:
        return False
    is_even = all(n >= _FEWEST_CHANNELS and n % (2 * lanes) == 0 for n in weights.shape)
    return is_even and prod(data.shape[:-1]) >= _FEWEST_ROWS


def _summed(program: Program, weights: View) -> tuple[View, View, View]:
    """The seven sums [7, K / 2, N / 2] of the scaled weights, and the scales along K and along N."""
    depth, columns = weights.shape
    weights, by_column = _scaled(program, weights.move(0, 1))
    weights, by_depth = _scaled(program, weights.move(0, 1))
    blocks = [
        weights.slice(0, k, depth // 2).slice(1, n, columns // 2)
        for k in (0, depth // 2)
        for n in (0, columns // 2)
    ]
    return program.weighed_sums(strassen.WEIGHTS, blocks), by_depth, by_column


def _scaled(program: Program, matrix: View) -> tuple[View, View]:
    """Each row over its greatest magnitude, and those."""
    greatest = Reduction("maximum", formula.core("float32").apply("abs").formula())
    scales = program.run(greatest, [matrix], plain("float32"), matrix.shape[:1])

    def divided(x: Value, scale: Value) -> Value:
        return x / scale.apply("maximum", strassen.TINY)

    return program.compute(divided, matrix, scales.splice(1, 1, [1])), scales
