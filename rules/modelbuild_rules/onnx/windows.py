"""Translations for operators over windows that the stock export lacks, or fixes at the traced size."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import ir
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops import common, nn
from onnxscript.onnx_types import TensorType

aten = torch.ops.aten


def _adaptive_taps(x: Any, axis: int, count: int) -> tuple[Any, Any, Any]:
    """For each of `count` windows along an axis: positions [count, taps], its last position, and its first.

    Windows differ in length, so some have positions beyond their last.
    """
    size = op.Gather(op.Shape(x), op.Constant(value_int=axis))
    numbers = op.Constant(value=ir.tensor([[n] for n in range(count)], dtype=ir.DataType.INT64))
    first = op.Div(op.Mul(numbers, size), count)
    last = op.Div(op.Sub(op.Mul(op.Add(numbers, 1), size), 1), count)
    longest = op.Add(op.Div(op.Add(size, count - 2), count), 1)
    return op.Add(first, op.Range(0, longest, 1)), last, first


def _even_windows(x: Any, counts: Sequence[int]) -> list[int] | None:
    """The kernel of the plain pool that does the same, if there is one."""
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    is_even = all(isinstance(size, int) and size % count == 0 for size, count in pairs)
    return [size // count for size, count in pairs] if is_even else None


def _adaptive_max(self: TensorType, output_size: Sequence[int]) -> tuple[TensorType, TensorType]:
    """One axis at a time, from the last, so that the position is that of the first peak."""
    peaks, rank, places, pitch = self, len(self.shape), None, op.Constant(value_int=1)
    for axis, count in reversed(list(enumerate(output_size, rank - len(output_size)))):
        taps, last, first = _adaptive_taps(self, axis, count)
        windows = op.Gather(peaks, op.Min(taps, last), axis=axis)
        peaks = op.ReduceMax(windows, [axis + 1], keepdims=0)
        starts = op.Reshape(first, [count, *[1] * (rank - 1 - axis)])
        best = op.Add(op.ArgMax(windows, axis=axis + 1, keepdims=0), starts)
        places = (
            best
            if places is None
            else op.Add(op.Mul(best, pitch), op.GatherElements(places, best, axis=axis))
        )
        pitch = op.Mul(pitch, op.Gather(op.Shape(self), op.Constant(value_int=axis)))
    if kernel := _even_windows(self, output_size):
        peaks = (nn.aten_max_pool2d if len(kernel) == 2 else nn.aten_max_pool3d)(self, kernel, kernel)
    return peaks, places


def _adaptive_mean(self: TensorType, output_size: Sequence[int]) -> TensorType:
    if kernel := _even_windows(self, output_size):
        return (nn.aten_avg_pool2d if len(kernel) == 2 else nn.aten_avg_pool3d)(self, kernel, kernel)
    means, rank, zero = self, len(self.shape), op.Constant(value=ir.tensor(0, dtype=self.dtype))
    for axis, count in enumerate(output_size, rank - len(output_size)):
        (taps, last, first), after = _adaptive_taps(self, axis, count), [1] * (rank - 1 - axis)
        inside = op.Reshape(op.LessOrEqual(taps, last), [count, -1, *after])
        windows = op.Where(inside, op.Gather(means, op.Min(taps, last), axis=axis), zero)
        lengths = op.Cast(op.Reshape(op.Add(op.Sub(last, first), 1), [count, *after]), to=self.dtype)
        means = op.Div(op.ReduceSum(windows, [axis + 1], keepdims=0), lengths)
    return means


def _overlap_add(
    grad_in: TensorType, input_sizes: Sequence[TensorType], dim: int, size: int, step: int
) -> TensorType:
    """What `istft` comes down to. The stock export scatters, by indices of a type that ONNX forbids."""
    rank = len(input_sizes)
    order = [*(axis for axis in range(rank) if axis != dim % rank), dim % rank]
    frames, length = op.Transpose(grad_in, perm=[*order[:-1], rank, order[-1]]), input_sizes[dim]
    rows = op.Reshape(frames, op.Concat(op.Constant(value_ints=[-1]), op.Shape(frames, start=-2), axis=0))
    sums = op.Col2Im(rows, common.merge_dims([1, length]), [1, size], strides=[1, step])
    sums = op.Reshape(sums, op.Concat(op.Shape(frames, end=-2), common.merge_dims([length]), axis=0))
    sums = op.Transpose(sums, perm=[order.index(axis) for axis in range(rank)])
    return op.Expand(sums, common.merge_dims(input_sizes))


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.adaptive_max_pool2d.default: _adaptive_max,
    aten.adaptive_max_pool3d.default: _adaptive_max,
    aten._adaptive_avg_pool2d.default: _adaptive_mean,
    aten._adaptive_avg_pool3d.default: _adaptive_mean,
    aten.unfold_backward.default: _overlap_add,
}
