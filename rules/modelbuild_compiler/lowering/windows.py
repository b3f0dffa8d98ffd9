"""Convolutions and pools. Their results have channels innermost, and later operators keep that layout."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.formula import Value, neutral
from modelbuild_compiler.ir.kernel import Stencil, Window
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import View
from modelbuild_compiler.lowering.context import Call, Lowering, integers, lowers
from modelbuild_compiler.lowering.encoded import Encoded
from modelbuild_compiler.lowering.products import Product, slide, window_pads
from modelbuild_compiler.lowering.reductions import combine_trailing
from modelbuild_compiler.sizes import Extent, lower, upper, varies

#: A stencil unrolls its last window, and has separate code for each tile that touches the padding.
_WIDEST_STENCIL = 32
_WIDEST_PADDING = 16
_FEWEST_CHANNELS = 4
#: This many products of bytes add up exactly in a float32.
_EXACT_TAPS = 256


def _windows(call: Call, x: View, kernel: Sequence[int]) -> tuple[Window, ...]:
    attrs = call.attrs
    befores = integers(attrs.padding)[: len(kernel)]
    columns = (
        x.shape[2:],
        call.shape[2:],
        kernel,
        integers(attrs.strides),
        integers(attrs.dilation),
        befores,
    )
    return tuple(Window(*fields) for fields in zip(*columns, strict=True))


def _channels_last(lowering: Lowering, x: View) -> Encoded:
    return lowering.encoded(x).viewed(lambda view: view.move(1, -1))


def _live_taps(windows: Sequence[Window], weights: View) -> View:
    for axis, window in enumerate(windows, 2):
        weights = weights.slice(axis, window.live_taps().start, len(window.live_taps()))
    return weights


@lowers("nn.conv1d", "nn.conv2d", "nn.conv3d")
def _convolution(lowering: Lowering, call: Call, x: View, w: View) -> View:
    program, groups, windows = lowering.program, int(call.attrs.groups), _windows(call, x, w.shape[2:])
    source, pads = lowering.before_zero_padding.get(x, (x, []))
    if pads[:2] == [(0, 0)] * 2:
        x = source
        windows = tuple(
            replace(window, size=size, before=window.before + before)
            for window, size, (before, _) in zip(windows, x.shape[2:], pads[2:], strict=True)
        )
    data, weights = _channels_last(lowering, x), lowering.encoded(w).viewed(partial(_live_taps, windows))
    windows = tuple(window.trimmed() for window in windows)
    if w.shape[1] == 1 and groups > 1 and (x.dtype != "int32" or prod(w.shape[2:]) <= _EXACT_TAPS):
        weights = weights.viewed(lambda view: view.splice(1, 2).move(0, -1))
        return _depthwise(program, data, weights, windows).move(-1, 1)

    data = data.viewed(lambda view: view.split(x.rank - 1, groups, w.shape[1]).move(-2, 0))
    weights = weights.viewed(lambda view: view.move(1, -1).split(0, groups, w.shape[0] // groups).move(1, -1))
    if groups == 1:
        data, weights = (side.viewed(lambda view: view.splice(0, 1)) for side in (data, weights))
        return Product(lowering, 0, windows, range(x.rank)).of(data, weights).move(-1, 1)
    result = Product(lowering, 1, windows, [*range(1, x.rank), 0, x.rank]).of(data, weights)
    return program.reshape(result.move(0, 1).move(-1, 2), call.shape)


@lowers("nn.conv1d_transpose", "nn.conv2d_transpose", "nn.conv3d_transpose")
def _transposed_convolution(lowering: Lowering, call: Call, x: View, w: View) -> View:
    """With stride s, the results at each remainder modulo s are a plain convolution with every s-th tap."""
    program, groups, space = lowering.program, int(call.attrs.groups), x.rank - 2
    weights, windows, crops = lowering.encoded(w), [], [(0, 0), (0, 0)]
    if not weights.uniform(range(2, w.rank)):
        weights = Encoded.plain(program, w)
    strides = integers(call.attrs.strides)
    for position, given in enumerate(_windows(call, x, w.shape[2:])):
        axis, taps = 2 + 2 * position, ceil_div(given.span, given.stride)
        outer, inner = weights.shape[:axis], weights.shape[axis + 1 :]
        spaced = _extend(
            program, weights.reshape(program, (*outer, given.kernel, 1, *inner)), axis + 1, given.dilation
        )
        weights = spaced.reshape(program, (*outer, given.kernel * given.dilation, *inner))
        weights = _extend(program, weights, axis, taps * given.stride)
        weights = weights.reshape(program, (*outer, taps, given.stride, *inner))
        weights = weights.viewed(lambda view, axis=axis, taps=taps: view.slice(axis, taps - 1, taps, -1))  # type: ignore[misc]
        count = ceil_div(given.before + given.count, given.stride)
        windows.append(Window(given.size, count, taps, before=taps - 1))
        crops.append((-given.before, given.before + given.count - count * given.stride))

    # Weights [groups, remainders, taps, K, N], data [groups, remainders, images, space, K].
    arranged = [0, *range(4, 3 + 2 * space, 2), *range(3, 3 + 2 * space, 2), 1, 2]
    weights = weights.viewed(lambda view: view.split(0, groups, w.shape[0] // groups).permute(arranged))
    data = _channels_last(lowering, x).viewed(
        lambda view: view.split(x.rank - 1, groups, x.shape[1] // groups).move(-2, 0).splice(1, 1, strides)
    )
    images, channels = space + 1, 2 * space + 2
    interleaved = [axis for position in range(space) for axis in (images + 1 + position, 1 + position)]
    result = Product(lowering, space + 1, tuple(windows), [images, *interleaved, 0, channels]).of(
        data, weights
    )
    sizes = [window.count * stride for window, stride in zip(windows, strides, strict=True)]
    whole = program.reshape(result.permute([images, 0, channels, *interleaved]), (*call.shape[:2], *sizes))
    return program.pad(whole, crops, program.scalar(0, whole.dtype))


def _extend(program: Program, tensor: Encoded, axis: int, extent: int) -> Encoded:
    return tensor.pad(program, [(0, extent - n if a == axis else 0) for a, n in enumerate(tensor.shape)])


def _depthwise(program: Program, data: Encoded, weights: Encoded, windows: tuple[Window, ...]) -> View:
    """Narrow data and weights are widened to floats as they are loaded."""
    dtype, (*outer, channels), results = data.dtype, data.shape, weights.shape[-1]
    if not (data.is_8_bit and data.uniform(range(len(data.shape)))):
        data = data.decoded(program)
    if program.known(weights.zero) != 0 or not weights.uniform(range(len(windows))):
        weights = weights.decoded(program)
    if results > channels:
        repeated = data.viewed(lambda view: view.splice(view.rank, view.rank, [results // channels]))
        data = repeated.reshape(program, (*outer, results))
    inputs = [weights.values]
    if program.known(data.zero) != 0:
        inputs.append(data.zero.splice(0, data.zero.rank, [1]))
    fill = program.compute(lambda zero: zero.cast(data.values.dtype), data.zero.distinct())
    sums = _slide(program, "add", data.values, windows, fill, "float32" if data.is_8_bit else dtype, inputs)
    scale = program.compute(lambda x, w: x * w, data.scale.distinct(), weights.scale.distinct())
    return program.compute(lambda total, factor: total.cast(dtype) * factor, sums, scale)


def _slide(
    program: Program,
    combine: str,
    data: View,
    windows: tuple[Window, ...],
    fill: View,
    dtype: str,
    inputs: Sequence[View] = (),
) -> View:
    """A `Stencil` where that suits, and otherwise a reduction over a view of the padded data."""
    windows = windows if inputs else tuple(window.trimmed() for window in windows)
    shape = (data.shape[0], *(window.count for window in windows), data.shape[-1])
    pads, last = window_pads(windows, 1, data.rank), windows[-1]
    if not varies(shape[-1]) and shape[-1] >= _FEWEST_CHANNELS and last.kernel <= _WIDEST_STENCIL:
        if max(upper(last.before), upper(last.after)) > _WIDEST_PADDING:
            data = program.pad(data, pads, fill, range(data.rank))
            windows = tuple(window.unpadded() for window in windows)
        operands = [program.rows(view) for view in (data, *inputs)]
        return program.run(Stencil(combine, windows), operands, formula.core(dtype).formula(), shape)

    def body(x: Value, weight: Value | None = None, zero: Value | None = None) -> Value:
        x = x.cast(dtype) if zero is None else x.cast(dtype) - zero.cast(dtype)
        return x if weight is None else x * weight.cast(dtype)

    padded = program.pad(data, pads, fill)
    taps = slide(padded, windows, 1)
    operands = [taps, *(view.move(-1, 0).broadcast(taps.shape) for view in inputs)]
    order = [*padded.order, *range(data.rank, taps.rank)]
    result = combine_trailing(program, combine, body, [view.permute(order) for view in operands], data.rank)
    return result.unpermute(padded.order)


@lowers("nn.max_pool1d", "nn.max_pool2d", "nn.max_pool3d")
def _max_pool(lowering: Lowering, call: Call, x: View) -> View:
    program, data = lowering.program, _channels_last(lowering, x)
    if not (data.is_8_bit and data.uniform(range(x.rank)) and data.keeps_order(program)):
        data = Encoded.plain(program, x.move(1, -1))
    dtype, windows = data.values.dtype, _windows(call, x, integers(call.attrs.pool_size))
    peaks = _slide(
        program, "maximum", data.values, windows, program.scalar(neutral("maximum", dtype), dtype), dtype
    )
    return lowering.decode(data.with_values(peaks).viewed(lambda view: view.move(-1, 1)))


def _shares(program: Program, window: Window, low: Extent, high: Extent, dtype: str) -> View:
    """For each result, one over how many of its taps lie from `low` up to `high`."""
    if not varies(window.count, low, high):
        sources = window.source(np.arange(window.count)[:, None], np.arange(window.kernel))
        counts = np.maximum(((sources >= low) & (sources < high)).sum(axis=1), 1)
        return program.constant((1 / counts).astype(dtype))
    if (
        window.source(0, 0) == low == 0
        and lower(high - window.source(window.count - 1, window.kernel - 1)) > 0
    ):
        return program.scalar(1 / window.kernel, dtype).broadcast([window.count])

    def share(result: Value) -> Value:
        first, last = (result.like(end + window.before + window.dilation - 1) for end in (low, high))
        first, last = (
            ((end - result * window.stride) / window.dilation).clip(0, window.kernel) for end in (first, last)
        )
        return 1 / (last - first).apply("maximum", 1).cast(dtype)

    return program.compute(share, program.arange(window.count, "int64"))


@lowers("nn.avg_pool1d", "nn.avg_pool2d", "nn.avg_pool3d")
def _average_pool(lowering: Lowering, call: Call, x: View) -> View:
    program, windows = lowering.program, _windows(call, x, integers(call.attrs.pool_size))
    sums = _slide(program, "add", x.move(1, -1), windows, program.scalar(0, x.dtype), x.dtype)
    shares = []
    for position, (window, after) in enumerate(
        zip(windows, integers(call.attrs.padding)[len(windows) :], strict=True)
    ):
        low, high = (
            (-window.before, window.size + after) if call.attrs.count_include_pad else (0, window.size)
        )
        share = _shares(program, window, low, high, x.dtype)
        shares.append(share.splice(1, 1, [1] * (len(windows) - position)))
    return program.compute(lambda total, first, *rest: total * prod(rest, start=first), sums, *shares).move(
        -1, 1
    )
