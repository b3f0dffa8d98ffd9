"""Resizing an axis whose size varies. Its tables of sources and weights are computed as the library runs."""

import onnx
from onnx import inliner
from tvm import relax

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.node import (
    Expr,
    Node,
    converts,
    converts_ranged,
    dtype,
    positions,
    shape,
    tensor,
)
from modelbuild_compiler.frontend.operators.resampling import resize_axis
from modelbuild_compiler.frontend.primitives import primitive
from modelbuild_compiler.frontend.sizing import Ratio
from modelbuild_compiler.sizes import Extent, larger, smaller, varies


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """With the bodies of its functions in their places, except for the one that has a kernel."""
    return inliner.inline_selected_functions(model, [("modelbuild", "Resample")], exclude=True)


@converts("Resample")
def _weighted_rows(node: Node) -> Expr:
    """Row n of the result is the sum of `weights[n, t] * x[firsts[n] + t]`, over the rows that `x` has.

    `preprocess` writes this function into its graphs, with a body for other runtimes.
    """
    operands = [node[position] for position in range(3)]
    extents = [shape(operands[2])[0], *shape(operands[0])[1:]]
    return primitive(node.builder, "resample", operands, extents, dtype(operands[2]))


@converts_ranged("Resize", "Upsample")
def _resize(node: Node) -> Expr:
    x, sizes = node[0], shape(node[0])
    axes = [axis % len(sizes) for axis in node.get("axes", range(len(sizes)))]
    counts, scales = node.known(3), node.known(2 if node.opset > 10 else 1, node.get("scales"))
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize" or (
        counts and node.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    ):
        raise CompileError("it crops or keeps the aspect ratio, which needs fixed sizes")
    for position, axis in reversed(list(enumerate(axes))):
        size, scale = sizes[axis], None if counts else scales[position]
        if scale is None:
            count = counts[position]
        else:
            count = Ratio.of(size, "float32").combined("Mul", Ratio.of(scale, "float32")).whole("Floor")
        if count == size and scale in (None, 1):
            continue
        if varies(size, count) or isinstance(scale, Ratio):
            x = _resample(node, node.emit(x), axis, count, scale)
        else:
            x = resize_axis(node, x, axis, sizes, count, scale or count / size)
    return x


def _centres(node: Node, size: Extent, count: Extent, given: float | Ratio | None, kind: str) -> Expr:
    mode = node.get("coordinate_transformation_mode", "half_pixel" if node.opset > 10 else "asymmetric")
    results, half = positions(count, kind), tensor(0.5, kind)
    scale = node.emit(tensor(count, kind) / tensor(size, kind) if given is None else tensor(given, kind))
    if mode == "asymmetric":
        return results / scale
    if mode == "align_corners":
        return results * tensor(size - 1, kind) / tensor(larger(count - 1, 1), kind)
    if mode == "tf_half_pixel_for_nn":
        return (results + half) / scale
    centres = (results + half) / scale - half
    if mode == "pytorch_half_pixel":
        return centres * tensor(smaller(count - 1, 1), kind)
    if mode == "half_pixel_symmetric":
        return centres + (tensor(size, kind) - tensor(count, kind) / scale) * half
    return centres


def _resample(node: Node, x: Expr, axis: int, count: Extent, scale: float | Ratio | None) -> Expr:
    mode, size = node.get("mode", "nearest"), shape(x)[axis]
    kind = "float64" if dtype(x) == "float64" and mode != "nearest" else "float32"
    centres = node.emit(_centres(node, size, count, scale, kind))
    zero, half, one, last = (node.emit(tensor(value, kind)) for value in (0, 0.5, 1, size - 1))

    def taken(sources: Expr) -> Expr:
        inside = relax.op.minimum(relax.op.maximum(sources, zero), last)
        return relax.op.take(x, relax.op.astype(inside, "int32"), axis)

    if mode == "nearest":
        rounding = node.get("nearest_mode", "round_prefer_floor" if node.opset > 10 else "floor")
        shifted = {"round_prefer_floor": centres - half, "round_prefer_ceil": centres + half}
        rounded = relax.op.ceil if rounding in ("round_prefer_floor", "ceil") else relax.op.floor
        return taken(rounded(shifted.get(rounding, centres)))
    if "float" not in dtype(x):
        raise CompileError(f"{mode} interpolation needs floats")
    if node.get("antialias") and not (isinstance(scale, float) and scale >= 1):
        raise CompileError("antialiasing needs fixed sizes")
    reach, sources, weights = 1 if mode == "linear" else 2, [], []
    for offset in range(1 - reach, reach + 1):
        source = node.emit(relax.op.floor(centres) + tensor(offset, kind))
        distance = node.emit(relax.op.abs(source - centres))
        weight = one - distance if mode == "linear" else cubic_weight(node, distance, near=offset in (0, 1))
        if node.get("exclude_outside"):
            weight = relax.op.where(relax.op.logical_and(source >= zero, source <= last), weight, zero)
        sources.append(source)
        weights.append(node.emit(weight))
    if node.get("exclude_outside"):
        total = node.emit(sum(weights[1:], weights[0]))
        weights = [weight / total for weight in weights]
    along = [count, *[1] * (len(shape(x)) - 1 - axis)]
    first, *rest = (taken(s) * relax.op.reshape(w, along) for s, w in zip(sources, weights, strict=True))
    return sum(rest, first)


def cubic_weight(node: Node, distance: Expr, near: bool) -> Expr:
    a = node.get("cubic_coeff_a", -0.75)
    first, *rest = (
        tensor(c, dtype(distance)) for c in ([a + 2, -a - 3, 0, 1] if near else [a, -5 * a, 8 * a, -4 * a])
    )
    for coefficient in rest:
        first = first * distance + coefficient
    return first
