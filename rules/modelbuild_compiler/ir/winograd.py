"""The matrices of Winograd's transforms, and the layout of the tiles that its kernels exchange."""

from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from math import prod

import numpy as np

from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Contraction, Kernel, Window
from modelbuild_compiler.ir.view import Buffer, View
from modelbuild_compiler.sizes import Extent, lower
from modelbuild_compiler.target.processor import CACHE_LINE

#: Where the polynomials are evaluated, beside infinity. These lose fewer digits than 0, ±1, ±2.
POINTS = {2: ("0", "1", "-1"), 3: ("1/2", "-1/2", "3/2", "-3/2"), 4: ("0", "3/4", "-3/4", "3/2", "-3/2")}
#: Those of a transform along one axis, with infinity.
AXIS_POINTS = 6
#: The tiles of a stride of 2, with their points.
PHASED_TILES = {3: POINTS[2], 4: ("1", "-1", "1/2", "-1/2"), 5: POINTS[4]}
#: The type of the products, by that of the data.
SUMS = {"float32": "float32", "int16": "int32"}
#: With fewer channels, the transforms cost more than the products save.
_FEWEST_CHANNELS = 16

Matrix = list[list[float]]


def has_tiles(windows: Sequence[Window], weights: View) -> bool:
    """Whether a convolution can be transformed along both axes."""
    is_square = [(w.kernel, w.stride, w.dilation) for w in windows] == [(3, 1, 1)] * 2
    return is_square and min(map(lower, weights.shape[-2:])) >= _FEWEST_CHANNELS


def points_of(tile: int) -> list[float]:
    return [float(Fraction(point)) for point in POINTS[tile]]


@cache
def matrices(tile: int, taps: int = 3) -> tuple[Matrix, Matrix, Matrix]:
    """The transforms of the data, of the weights, and back."""
    return _toom_cook(points_of(tile + taps - 3), tile, taps)


@cache
def phased_matrices(tile: int) -> tuple[Matrix, Matrix, Matrix]:
    """The same for three taps at a stride of 2. First come the data's even positions, and the middle tap.

    The odd positions are given as the values at the finite points that are transformed back to them.
    """
    data, weights, back = _toom_cook([float(Fraction(point)) for point in PHASED_TILES[tile]], tile, 2)
    both = np.zeros((2 * tile + 1,) * 2)
    both[: tile + 1, ::2], both[tile + 1 :, 1::2] = data, np.linalg.inv(np.array(back)[:, :tile]).round(12)
    return both.tolist(), [[0.0, 1.0, 0.0], *([first, 0.0, last] for first, last in weights)], back


def _toom_cook(points: Sequence[float], tile: int, taps: int) -> tuple[Matrix, Matrix, Matrix]:
    others = [[q for q in points if q != p] for p in points]
    data = [[*np.poly(roots)[::-1].tolist(), 0.0] for roots in others] + [np.poly(points)[::-1].tolist()]
    weights = [
        [p**n / prod(p - q for q in roots) for n in range(taps)]
        for p, roots in zip(points, others, strict=True)
    ]
    back = [[*(p**n for p in points), float(n == tile - 1)] for n in range(tile)]
    return data, [*weights, [float(n == taps - 1) for n in range(taps)]], back


def group_taps(tile: int) -> int:
    """Of a transform along one axis."""
    return AXIS_POINTS + 1 - tile


def groups_of(window: Window, tile: int) -> int:
    """A group's taps lie a stride apart, so a run of taps has a group for each remainder of the stride."""
    return ceil_div(window.kernel, group_taps(tile) * window.stride) * window.stride


def grid_of(kernel: Kernel, tile: int) -> tuple[Extent, Extent, Extent]:
    """The images of a convolution's result, and the tiles down and across each."""
    images, height, width, _ = kernel.out.shape
    return images, ceil_div(height, tile), ceil_div(width, tile)


def is_needed(tile: int, is_last_down: bool, is_last_across: bool, low: int, narrow: int) -> bool:
    """Whether a tile needs its product at a point. The last point along an axis serves only the last result.

    `low` and `narrow` have a bit for each tile whose last row, or column, lies outside the image.
    """
    return not (low * is_last_down | narrow * is_last_across) >> tile & 1


def plain(dtype: str) -> formula.Formula:
    return formula.core(dtype).formula()


def planes(number: int, shape: Sequence[int], dtype: str) -> View:
    """A matrix for each point, an odd number of cache lines apart so that they fall in different sets."""
    line, size = CACHE_LINE // np.dtype(dtype).itemsize, prod(shape[2:])
    spaced = (*shape[:2], (ceil_div(size, line) // 2 * 2 + 1) * line)
    return (
        View.dense(Buffer(number, prod(spaced), dtype, False), spaced).slice(2, 0, size).split(2, *shape[2:])
    )


def band_product(tile: int, band: int, data: View, weights: View, columns: int) -> Kernel:
    tiles = planes(-1, (tile + 2, tile + 2, band, data.shape[-1]), data.dtype)
    products = planes(-2, (tile + 2, tile + 2, band, columns), SUMS[data.dtype])
    return Kernel(Contraction(2, (), data.shape[-1]), (tiles, weights), plain(products.dtype), products)
