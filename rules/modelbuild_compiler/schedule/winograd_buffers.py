"""The tensors that hold Winograd's transforms of tiles and of weights, along both axes."""

from collections.abc import Sequence
from math import prod

from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.ir.winograd import Matrix, planes


def in_rows(view: View) -> View:
    """With one axis for all the tiles."""
    merged = view.reshape((*view.shape[:2], prod(view.shape[2:-1]), view.shape[-1]))
    assert merged
    return merged


def allocate_planes(program: Program, shape: Sequence[int], dtype: str) -> View:
    return planes(program.allocate(shape, dtype, static=False).buffer.number, shape, dtype)


def transformed_weights(program: Program, weights: View, matrix: Matrix) -> View:
    weights = program.dense(weights)
    for axis in (0, 1):
        taps = [weights.slice(axis, n, 1).splice(axis, axis + 1) for n in range(3)]
        weights = program.weighed_sums(matrix, taps).move(0, axis)
    return weights
