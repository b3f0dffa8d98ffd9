"""Convolutions and pools, with every way to ask for padding resolved to amounts."""

from collections.abc import Sequence
from math import inf, prod

import numpy as np
from tvm import relax

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.node import Expr, Node, converts, dtype, filled, shape
from modelbuild_compiler.frontend.operators.folds import peak_positions
from modelbuild_compiler.sizes import Extent, larger, varies


def _geometry(node: Node, kernel: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """Strides, dilations, and how far the kernel reaches."""
    if len(kernel) > 3:
        raise CompileError("it has more than three spatial axes")
    strides, dilations = (node.get(name) or [1] * len(kernel) for name in ("strides", "dilations"))
    return strides, dilations, [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]


def _halved(totals: Sequence[int], more_after: bool) -> list[int]:
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if more_after else more + less


def _pads(node: Node, sizes: Sequence[int], strides: Sequence[int], spans: Sequence[int]) -> list[int]:
    mode = node.get("auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        totals = [
            larger(0, (n - 1) // s * s + span - n) for n, s, span in zip(sizes, strides, spans, strict=True)
        ]
        return _halved(totals, mode == "SAME_UPPER")
    return (mode != "VALID" and node.get("pads")) or [0] * 2 * len(sizes)


def _padded(node: Node, x: Expr, pads: Sequence[Extent], fill: float) -> Expr:
    """Relax's attributes take only numbers, so padding that varies is stored."""
    for axis, amounts in enumerate(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True), 2):
        before, after = (
            filled([*shape(x)[:axis], n, *shape(x)[axis + 1 :]], fill, dtype(x)) for n in amounts
        )
        x = node.emit(relax.op.concat([before, x, after], axis))
    return x


def convolve(node: Node, x: Expr, w: Expr) -> Expr:
    strides, dilations, spans = _geometry(node, shape(w)[2:])
    pads = _pads(node, shape(x)[2:], strides, spans)
    if varies(*pads):
        x, pads = _padded(node, x, pads, 0), [0] * len(pads)
    return node.emit(
        getattr(relax.op.nn, f"conv{len(spans)}d")(x, w, strides, pads, dilations, node.get("group", 1))
    )


def by_channel(vector: Expr, like: Expr) -> Expr:
    return relax.op.reshape(vector, [-1] + [1] * (len(shape(like)) - 2))


@converts("Conv")
def _convolution(node: Node) -> Expr:
    result = convolve(node, node[0], node[1])
    return relax.op.add(result, by_channel(node[2], result)) if node.has(2) else result


@converts("ConvTranspose")
def _transposed_convolution(node: Node) -> Expr:
    sizes, mode = shape(node[0])[2:], node.get("auto_pad", "NOTSET")
    strides, dilations, spans = _geometry(node, shape(node[1])[2:])
    extra = node.get("output_padding") or [0] * len(sizes)
    pads = (mode != "VALID" and node.get("pads")) or [0] * 2 * len(sizes)
    wanted = node.get("output_shape") or (
        mode.startswith("SAME") and [n * s for n, s in zip(sizes, strides, strict=True)]
    )
    if wanted:
        columns = zip(sizes, strides, spans, extra, wanted[-len(sizes) :], strict=True)
        totals = [(n - 1) * s + span + more - size for n, s, span, more, size in columns]
        pads = _halved([max(0, total) for total in totals], mode == "SAME_UPPER")
        extra = (
            [more - min(0, total) for more, total in zip(extra, totals, strict=True)]
            if node.get("output_shape")
            else extra
        )
    operator = getattr(relax.op.nn, f"conv{len(sizes)}d_transpose")
    result = node.emit(operator(node[0], node[1], strides, pads, extra, dilations, node.get("group", 1)))
    return relax.op.add(result, by_channel(node[2], result)) if node.has(2) else result


@converts("MaxPool")
def _max_pool(node: Node) -> list[Expr]:
    peaks = node.emit(_pool(node))
    if not any(node.proto.output[1:]):
        return [peaks]
    strides, dilations, spans = _geometry(node, node.get("kernel_shape"))
    pads = _pads(node, shape(node[0])[2:], strides, spans)
    return [peaks, peak_positions(node, shape(peaks)[2:], strides, dilations, pads)]


@converts("AveragePool")
def _pool(node: Node) -> Expr:
    kernel = node.get("kernel_shape")
    strides, dilations, spans = _geometry(node, kernel)
    pads = _pads(node, shape(node[0])[2:], strides, spans)
    operator = getattr(
        relax.op.nn, f"{'max' if node.proto.op_type == 'MaxPool' else 'avg'}_pool{len(kernel)}d"
    )
    x = node[0]
    if varies(*pads):
        lowest = -inf if "float" in dtype(x) else np.iinfo(dtype(x)).min
        x = _padded(node, x, pads, lowest if node.proto.op_type == "MaxPool" else 0)
        if node.proto.op_type == "MaxPool" or node.get("count_include_pad"):
            return operator(x, kernel, strides, 0, dilations)
        inside = _padded(node, node.emit(filled([1, 1, *shape(node[0])[2:]], 1, dtype(x))), pads, 0)
        return operator(x, kernel, strides, 0, dilations) / operator(inside, kernel, strides, 0, dilations)
    rounds_up, counts_pads = bool(node.get("ceil_mode")), bool(node.get("count_include_pad"))
    result = node.emit(operator(x, kernel, strides, pads, dilations, rounds_up, counts_pads))
    if rounds_up and counts_pads and max(dilations) > 1:
        # Without dilation it is PyTorch's operator, which leaves such taps out as ONNX Runtime does.
        inside = node.emit(operator(x, kernel, strides, pads, dilations))
        if shape(inside) != shape(result):
            raise CompileError(
                "its last dilated window reaches past the padding, and runtimes disagree on whether "
                "count_include_pad counts those taps. Pad the input, and leave ceil_mode off."
            )
    return result


@converts("LpPool")
def _norm_pool(node: Node) -> Expr:
    """A sum over each window is a mean, once the padding reaches as far as the last window does."""
    kernel, p, sizes = node.get("kernel_shape"), node.get("p", 2), shape(node[0])[2:]
    strides, dilations, spans = _geometry(node, kernel)
    pads, mean = _pads(node, sizes, strides, spans), getattr(relax.op.nn, f"avg_pool{len(kernel)}d")
    powers = node.emit(relax.op.power(relax.op.abs(node[0]), node.number(p)))
    counts = shape(node.emit(mean(powers, kernel, strides, pads, dilations, bool(node.get("ceil_mode")))))[2:]
    columns = zip(sizes, counts, strides, spans, pads, strict=False)
    after = [max(0, (count - 1) * stride + span - before - n) for n, count, stride, span, before in columns]
    means = mean(powers, kernel, strides, pads[: len(kernel)] + after, dilations, False, True)
    return relax.op.power(means * node.number(prod(kernel)), node.number(1 / p))


@converts("LRN")
def _local_response(node: Node) -> Expr:
    x, size, others = node[0], node.get("size"), len(shape(node[0])) - 2
    pads = [(size - 1) // 2, *[0] * others, size // 2, *[0] * others]
    pool = getattr(relax.op.nn, f"avg_pool{others + 1}d")
    means = pool(relax.op.expand_dims(x * x, 1), [size, *[1] * others], 1, pads, count_include_pad=True)
    base = relax.op.squeeze(means, 1) * node.number(node.get("alpha", 1e-4)) + node.number(
        node.get("bias", 1)
    )
    return x / relax.op.power(base, node.number(node.get("beta", 0.75)))
