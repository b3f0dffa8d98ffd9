"""The tensors that hold Winograd's transforms of tiles and of weights, along both axes."""

from collections.abc import Sequence
from math import prod

import numpy as np

from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.ir.winograd import Matrix, planes
from modelbuild_compiler.target.processor import CACHE_LINE


def in_rows(view: View) -> View:
    """With one axis for all the tiles."""
    merged = view.reshape((*view.shape[:2], prod(view.shape[2:-1]), view.shape[-1]))
    assert merged
    return merged


def allocate_planes(program: Program, shape: Sequence[int], dtype: str) -> View:
    return planes(program.allocate(shape, dtype, static=False).buffer.number, shape, dtype)


def allocate_by_tile(program: Program, shape: Sequence[int], dtype: str) -> View:
    """The same axes, with each tile's points together. So no stride depends on the number of tiles."""
    down, across, *grid, channels = shape
    line = CACHE_LINE // np.dtype(dtype).itemsize
    pitch = (ceil_div(channels, line) | 1) * line
    rows = program.allocate((prod(grid), down * across * pitch + line), dtype, static=False)
    points = rows.splice(1, 2, (down, across, channels), (across * pitch, pitch, 1))
    return points.move(0, 2).split(2, *grid)


def transformed_weights(program: Program, weights: View, matrix: Matrix) -> View:
    weights = program.dense(weights)
    for axis in (0, 1):
        taps = [weights.slice(axis, n, 1).splice(axis, axis + 1) for n in range(3)]
        weights = program.weighed_sums(matrix, taps).move(0, axis)
    return weights
