"""Pillow's resizing of one axis, as nodes: the same weights in float64, and the same sums in integers.

ONNX's own Resize rounds otherwise, in each runtime differently, and would compute what a crop then drops.
"""

import math

import onnx
import onnx.parser

from modelbuild_rules.preprocess.nodes import Value

DOMAIN = "modelbuild"
#: How far each filter reaches, in pixels of the coarser image.
_REACH = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
#: The weight that stands for 1.
_ONE = 1 << 22

# The compiler has a kernel for a function of this name. Other runtimes follow its body.
_RESAMPLE = """
<domain: "modelbuild", opset_import: ["" : %d]>
Resample (x, firsts, weights) => (sums) {
    one = Constant <value = int64 {1}> ()
    zero = Constant <value = int64 {0}> ()
    nothing = Constant <value = int32 {0}> ()
    column = Constant <value = int64[3] {-1, 1, 1}> ()
    going = Constant <value = bool {1}> ()
    x_shape = Shape (x)
    size = Gather (x_shape, zero)
    last = Sub (size, one)
    weights_shape = Shape (weights)
    taps = Gather (weights_shape, one)
    first_rows = Gather (x, firsts)
    shape = Shape (first_rows)
    start = Expand (nothing, shape)
    sums = Loop (taps, going, start) <body = tap (int64 t, bool on, int32[?, ?, ?] before)
            => (bool still, int32[?, ?, ?] after) {
        still = Identity (on)
        wanted = Add (firsts, t)
        inside = Less (wanted, size)
        sources = Min (wanted, last)
        rows = Gather (x, sources)
        wide = Cast <to = 6> (rows)
        given = Gather <axis = 1> (weights, t)
        kept = Where (inside, given, nothing)
        factors = Reshape (kept, column)
        terms = Mul (wide, factors)
        after = Add (before, terms)
    }>
}
"""


def resample_function(opset: int) -> onnx.FunctionProto:
    return onnx.parser.parse_function(_RESAMPLE % opset)


def resampled(image: Value, size: Value, resized: Value, wanted: Value, interpolation: str) -> Value:
    """The `wanted` rows of a uint8 image of rank 3, as if its `size` rows had been made `resized` ones."""
    scale = size.cast("float64") / resized.cast("float64")
    if interpolation == "nearest":
        # Pillow adds up its steps, and their rounding decides ties.
        steps = resized.positions().below(1).choose(scale * 0.5, scale)
        centres = steps.apply("CumSum", image.nodes.constant(0)).apply("Gather", wanted)
        return image.apply("Gather", centres.cast("int64").at_most(size - 1))
    reach, stretch = _REACH[interpolation], scale.at_least(1)
    centres = (wanted.cast("float64") + 0.5) * scale
    firsts = (centres - stretch * reach + 0.5).cast("int64").at_least(0)
    ends = (centres + stretch * reach + 0.5).cast("int64").at_most(size)
    taps = ((size * (2 * reach) / resized).at_least(2 * reach) + 1).at_most(size)
    sources = firsts.along("Unsqueeze", 1) + taps.positions()
    distances = (sources.cast("float64") - centres.along("Unsqueeze", 1) + 0.5) * (scale.like(1) / stretch)
    weights = sources.below(ends.along("Unsqueeze", 1)).choose(_filter(interpolation, distances), 0)
    weights = weights / weights.along("ReduceSum", 1)
    whole = (weights * _ONE + weights.below(0).choose(weights.like(-0.5), 0.5)).cast("int32")
    sums = image.apply("Resample", firsts, whole, dtype="int32", domain=DOMAIN)
    return ((sums + _ONE // 2) / _ONE).at_least(0).at_most(255).cast("uint8")


def _filter(interpolation: str, distance: Value) -> Value:
    x = distance.apply("Abs")
    if interpolation == "bilinear":
        return (x.like(1) - x).at_least(0)
    if interpolation == "bicubic":
        near, far = (x * 1.5 - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
        return x.below(1).choose(near, x.below(2).choose(far, 0))
    # At so small an angle the quotient is exactly 1, as it has to be at 0.
    angles = (angle.at_least(1e-30) for angle in (x * math.pi, x / 3 * math.pi))
    narrow, wide = (angle.apply("Sin") / angle for angle in angles)
    return x.below(3).choose(narrow * wide, 0)
