"""A product's weights in the order that its tiles read them."""

from functools import partial

from modelbuild_compiler.frontend.bounded import MOST_OF_A_PAIR
from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.kernel import Reduction
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.schedule.tying import in_panels
from modelbuild_compiler.target.dot import Dot


def pack(program: Program, weights: View, width: int, step: Dot, batch: int) -> View:
    """[batch, taps, K, N] becomes [batch, N / width, taps, K / group, width, group].

    A paired step has a vector for each term, so its last two axes change places.
    """
    shared, group = weights, step.group
    for axis in range(batch):
        shared = shared.slice(axis, 0, 1) if shared.strides[axis] == 0 else shared
    padded = program.pad_end(shared, -1, width)
    *_, depth, columns = padded.shape
    last = padded.rank - 1
    parts = padded.split(last, columns // width, width).split(last - 1, depth // group, group)
    if step.name == "paired_fma":
        return program.dense(parts.move(last + 1, batch))
    packed = program.dense(parts.move(last, -1).move(last, batch))
    if weights.rank == 2 and weights.buffer.static and packed.buffer != weights.buffer:
        program.copies[weights] = partial(in_panels, program, weights, packed)
    return packed.broadcast((*weights.shape[:batch], *packed.shape[batch:]))


def excess_of_pairs(program: Program, packed: View) -> View:
    """By how much the largest sum of two weights that one instruction adds is too large for it."""
    pairs = View.dense(packed.buffer, (packed.buffer.size // 2, 2))
    first, second = (formula.core("int8", n).cast("int32") for n in range(2))
    largest = Reduction("maximum", (first + second).apply("abs").formula())
    excess = (formula.core("int32") - MOST_OF_A_PAIR).formula()
    return program.run(largest, [pairs.slice(1, n, 1) for n in range(2)], excess, ())
