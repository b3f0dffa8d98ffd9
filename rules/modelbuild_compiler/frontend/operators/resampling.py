"""Resizing and padding as look-ups in small tables of indices, which work in any layout and rank."""

from collections.abc import Callable

import numpy as np
from tvm import relax

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.node import Expr, Node, converts, dtype, shape

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _take(x: Expr, indices: np.ndarray, axis: int) -> Expr:
    return relax.op.take(x, relax.const(indices.astype("int32")), axis)


@converts("Pad")
def _pad(node: Node) -> Expr:
    x, mode = node[0], node.get("mode", "constant")
    amounts = node.known(1, node.get("pads"))
    widths = [0] * 2 * len(shape(x))
    for position, axis in enumerate(node.known(3, range(len(shape(x))))):
        widths[2 * axis], widths[2 * axis + 1] = amounts[position :: len(amounts) // 2]
    if mode == "constant":
        value = node.scalar(2, node.get("value", 0))
        if isinstance(value, int) and float(value) != value:
            # The attribute is a float, which has too few digits.
            inside = relax.op.nn.pad(relax.op.broadcast_to(relax.const(1, "int8"), shape(x)), widths)
            return relax.op.where(
                relax.op.astype(inside, "bool"), relax.op.nn.pad(x, widths), node.number(value)
            )
        return relax.op.nn.pad(x, widths, pad_value=float(value))
    for axis, (size, before, after) in enumerate(zip(shape(x), widths[::2], widths[1::2], strict=True)):
        if before or after:
            kept = np.arange(max(0, -before), size + min(0, after))
            x = _take(x, np.pad(kept, (max(0, before), max(0, after)), mode), axis)
    return x


@converts("Resize", "Upsample")
def _resize(node: Node) -> Expr:
    x, sizes = node[0], shape(node[0])
    axes = [axis % len(sizes) for axis in node.get("axes", range(len(sizes)))]
    counts, scales = node.known(3), node.known(2 if node.opset > 10 else 1, node.get("scales"))
    if counts and (fit := {"not_larger": min, "not_smaller": max}.get(node.get("keep_aspect_ratio_policy"))):
        scales = [fit(count / sizes[axis] for axis, count in zip(axes, counts, strict=True))] * len(axes)
        counts = [int(scales[0] * sizes[axis] + 0.5) for axis in axes]
    counts = counts or [
        int(np.float32(scale) * np.float32(sizes[axis])) for axis, scale in zip(axes, scales, strict=True)
    ]
    scales = scales or [count / sizes[axis] for axis, count in zip(axes, counts, strict=True)]
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return _crop_and_resize(node, axes, counts, scales)
    for axis, count, scale in reversed(list(zip(axes, counts, scales, strict=True))):
        if count != sizes[axis] or scale != 1:
            x = resize_axis(node, x, axis, sizes, count, scale)
    return x


def _crop_and_resize(node: Node, axes: list[int], counts: list[int], scales: list[float]) -> Expr:
    x, sizes, region, inside = node[0], shape(node[0]), node.known(1), np.array(True)
    for position, (axis, count, scale) in enumerate(zip(axes, counts, scales, strict=True)):
        (start, end), last = region[position :: len(axes)], sizes[axis] - 1
        if (start, end, count) != (0, 1, sizes[axis]):
            centres = (
                np.linspace(start, end, count) * last if count > 1 else np.array([(start + end) * last / 2])
            )
            x = _sampled(node, x, axis, sizes, centres, scale)
            inside = inside & ((centres >= 0) & (centres <= last)).reshape(-1, *[1] * (len(sizes) - 1 - axis))
    return relax.op.where(relax.const(inside), x, node.number(node.get("extrapolation_value", 0)))


def _centres(node: Node, size: int, count: int, factor: float) -> np.ndarray:
    """Where each result lies in the input. `nearest` rounds this, so it is in ONNX Runtime's float32."""
    mode = node.get("coordinate_transformation_mode", "half_pixel" if node.opset > 10 else "asymmetric")
    precise = dtype(node[0]) == "float64" and node.get("mode", "nearest") != "nearest"
    results = np.arange(count, dtype="float64" if precise else "float32")
    scale = results.dtype.type(factor)
    if mode == "asymmetric":
        return results / scale
    if mode == "align_corners":
        return results * (size - 1) / max(count - 1, 1)
    if mode == "tf_half_pixel_for_nn":
        return (results + 0.5) / scale
    if mode == "pytorch_half_pixel" and count == 1:
        return results
    shift = size / 2 * (1 - count / (scale * size)) if mode == "half_pixel_symmetric" else 0
    return (results + 0.5) / scale - 0.5 + shift


def resize_axis(node: Node, x: Expr, axis: int, sizes: tuple[int, ...], count: int, scale: float) -> Expr:
    return _sampled(node, x, axis, sizes, _centres(node, sizes[axis], count, scale), scale)


def _sampled(
    node: Node, x: Expr, axis: int, sizes: tuple[int, ...], centres: np.ndarray, scale: float
) -> Expr:
    mode, last = node.get("mode", "nearest"), sizes[axis] - 1
    if mode == "nearest":
        rounding = _ROUNDINGS[node.get("nearest_mode", "round_prefer_floor" if node.opset > 10 else "floor")]
        return _take(x, np.clip(rounding(centres), 0, last), axis)
    if "float" not in dtype(node[0]):
        raise CompileError(f"{mode} interpolation needs floats")
    stretch = max(1, 1 / scale) if node.get("antialias") else 1
    reach = int(np.ceil((1 if mode == "linear" else 2) * stretch))
    sources = np.floor(centres)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(sources - centres[:, None]) / stretch
    weights = np.maximum(1 - distance, 0)
    if mode == "cubic":
        a = node.get("cubic_coeff_a", -0.75)
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        weights = np.where(distance < 1, near, a * (distance - 1) * np.minimum(distance - 2, 0) ** 2)
    if node.get("exclude_outside"):
        weights = weights * ((sources >= 0) & (sources <= last))
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype(dtype(node[0]))
    x, total = node.emit(x), None
    for indices, factors in zip(np.clip(sources, 0, last).T, weights.T, strict=True):
        term = relax.op.multiply(
            _take(x, indices, axis),
            relax.const(factors.reshape(-1, *[1] * (len(sizes) - 1 - axis)).copy(), dtype(node[0])),
        )
        total = term if total is None else relax.op.add(total, term)
    return total
