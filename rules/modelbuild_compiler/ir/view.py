"""Tensors as strided views of flat buffers. A layout is just strides, so most changes of shape are free."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from modelbuild_compiler.sizes import Extent, Symbol, bounds, varies
from modelbuild_compiler.validity import require_equal

Shape = tuple[Extent, ...]


@dataclass(frozen=True)
class Buffer:
    """Storage that is written once. A `static` buffer depends on no input, and is filled beforehand."""

    number: int
    size: Extent
    dtype: str
    static: bool


@dataclass(frozen=True)
class SizeBuffer(Buffer):
    """The one integer that holds a symbol's size. A caller sets it, or else an earlier kernel."""

    symbol: Symbol


def size_buffer(symbol: Symbol) -> SizeBuffer:
    return SizeBuffer(-1, 1, "int64", False, symbol)


@dataclass(frozen=True)
class View:
    """Strides count elements. That of a broadcast axis is 0, and so is that of an axis of extent 1."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Extent = 0

    def __post_init__(self) -> None:
        strides = tuple(0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", strides)

    @staticmethod
    def dense(buffer: Buffer, shape: Sequence[int]) -> "View":
        """The row-major view."""
        return View(buffer, tuple(shape), tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Extent:
        return prod(self.shape)

    @property
    def order(self) -> Shape:
        """The axes from outermost in memory to innermost. Those with no stride keep their places."""
        reaches = [max(map(abs, bounds(stride))) for stride in self.strides]
        moving = iter(sorted((a for a in range(self.rank) if reaches[a]), key=lambda a: -reaches[a]))
        return tuple(next(moving) if stride else axis for axis, stride in enumerate(self.strides))

    @property
    def innermost(self) -> int | None:
        """The axis along which elements are adjacent."""
        return self.strides.index(1) if 1 in self.strides else None

    def is_dense(self) -> bool:
        """Whether this is the whole buffer, in row-major order."""
        return self.size == self.buffer.size and self == View.dense(self.buffer, self.shape)

    def is_whole(self) -> bool:
        """Whether this has every element of the buffer exactly once."""
        return self.permute(self.order).is_dense()

    def permute(self, axes: Sequence[int]) -> "View":
        return replace(
            self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes)
        )

    def unpermute(self, axes: Sequence[int]) -> "View":
        return self.permute([axes.index(axis) for axis in range(self.rank)])

    def move(self, source: int, target: int) -> "View":
        axes = list(range(self.rank))
        axes.insert(target % self.rank, axes.pop(source))
        return self.permute(axes)

    def broadcast(self, shape: Sequence[int]) -> "View":
        for own, wanted, stride in zip(self.shape[::-1], shape[::-1], self.strides[::-1], strict=False):
            if stride and own != wanted and varies(own, wanted):
                require_equal(own, wanted)
        return replace(self, shape=tuple(shape), strides=(0,) * (len(shape) - self.rank) + self.strides)

    def distinct(self) -> "View":
        """The view with each broadcast axis cut to extent 1."""
        return replace(
            self, shape=tuple(n if s else int(n != 0) for n, s in zip(self.shape, self.strides, strict=True))
        )

    def slice(self, axis: int, start: Extent, count: Extent, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return View(self.buffer, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def splice(self, start: int, stop: int, shape: Sequence[int] = (), strides: Sequence[int] = ()) -> "View":
        """Replaces a run of axes, each fixed at its first element, by others, which broadcast by default."""
        return replace(
            self,
            shape=(*self.shape[:start], *shape, *self.shape[stop:]),
            strides=(*self.strides[:start], *(strides or [0] * len(shape)), *self.strides[stop:]),
        )

    def split(self, axis: int, *extents: int) -> "View":
        strides = [self.strides[axis] * prod(extents[index + 1 :]) for index in range(len(extents))]
        return self.splice(axis, axis + 1, extents, strides)

    def reshape(self, shape: Sequence[int]) -> "View | None":
        """None if no strides can express the result."""
        if self.size == 0:
            return View.dense(self.buffer, shape)
        (merged,) = coalesce([self])
        runs = list(zip(merged.shape, merged.strides, strict=True))
        strides, left, stride = [], 1, 0
        for extent in reversed(shape):
            if left == 1 and extent != 1:
                if not runs:
                    return None
                left, stride = runs.pop()
            if left % extent:
                return None
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))


def coalesce(views: Sequence[View]) -> list[View]:
    """Views of one shape, with the fewest axes that visit their elements in the same order. At least one."""
    shape: list[int] = []
    columns: list[list[int]] = []
    for axis, extent in enumerate(views[0].shape):
        column = [view.strides[axis] for view in views]
        if shape and columns[-1] == [stride * extent for stride in column]:
            shape[-1], columns[-1] = shape[-1] * extent, column
        elif extent != 1:
            shape.append(extent)
            columns.append(column)
    return [
        replace(view, shape=tuple(shape) or (1,), strides=tuple(column[index] for column in columns) or (0,))
        for index, view in enumerate(views)
    ]
