"""The function by which `preprocess` resizes a photo. `frontend/operators/ranged_resize.py` describes it."""

from math import prod

from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.kernel import Resampling
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.lowering.context import Call, Lowering, lowers


@lowers("own.resample")
def _resample(lowering: Lowering, call: Call, x: View, firsts: View, weights: View) -> View:
    """The image is read as it lies in memory, wherever the resampled axis is."""
    program, order = lowering.program, list(x.order)
    stored, place = x.permute(order), order.index(0)
    outer, inner = prod(stored.shape[:place]), prod(stored.shape[place + 1 :])
    inputs = [program.reshape(stored, [outer, x.shape[0], inner]), firsts, weights]
    sums = program.run(
        Resampling(), inputs, formula.core(call.dtype).formula(), [outer, call.shape[0], inner]
    )
    return program.reshape(sums, [call.shape[axis] for axis in order]).unpermute(order)
