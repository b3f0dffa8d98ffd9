"""Each recipe adds one random use of an operator to a `RandomGraph`.

What jumps, such as `Floor` or a comparison, is given only exact values, since rounding may cross the jump.
"""

import numpy as np
from onnx import helper

from compiler.differential.generator import ABSOLUTE, EXACT, RELATIVE, Discard

INTEGERS = ["int64", "int64", "int32", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64"]
RECIPES = []


def recipe(weight=1):
    def register(function):
        RECIPES.extend([function] * weight)
        return function

    return register


def numeric(g):
    return [g.float] if g.chance(0.7) else INTEGERS


def anything(g):
    return [g.float] if g.chance(0.7) else [*INTEGERS, "bool", "bool"]


def axes_of(g, x, fewest=1):
    chosen = g.random.permutation(x.rank)[: g.between(min(fewest, x.rank), x.rank)]
    return [int(axis) - g.pick(0, x.rank) for axis in chosen]


def indices(g, shape, extent):
    if not extent:
        raise Discard
    return g.leaf(g.random.integers(-extent, extent, shape))


def image(g, ranks=(3, 4, 4, 5), finite=False):
    x = g.tensor(ranks=ranks, finite=finite)
    if 0 in x.shape[1:]:
        raise Discard
    return x


@recipe(4)
def function(g):
    names = "Exp Log Sqrt Reciprocal Tanh Erf Tan Sinh Cosh Asin Acos Atan Asinh Acosh Atanh Softsign"
    g.op(g.pick(*names.split()), g.tensor(), rounds=RELATIVE)


@recipe(4)
def activation(g):
    alpha = {"alpha": g.pick(0.1, 1.0, 2.0, -0.5)}
    operator, attributes = g.pick(
        *((name, {}) for name in ("Sigmoid", "Softplus", "Mish", "HardSwish", "Gelu", "Selu", "Sin", "Cos")),
        *((name, alpha) for name in ("Elu", "Celu", "LeakyRelu", "HardSigmoid", "Selu")),
        ("Gelu", {"approximate": "tanh"}),
    )
    # ONNX Runtime's HardSwish has 1/6 as a float32, whatever the type.
    x = g.tensor(["float32"] if operator == "HardSwish" else None)
    g.op(operator, x, rounds=ABSOLUTE, **attributes)


@recipe(3)
def sign(g):
    g.op(g.pick("Abs", "Neg", "Relu", "Identity"), g.tensor(numeric(g)))


@recipe(2)
def jump(g):
    operator, attributes = g.pick(
        *((name, {}) for name in ("Floor", "Ceil", "Round", "Sign", "IsNaN", "IsInf")),
        ("IsInf", {g.pick("detect_negative", "detect_positive"): 0}),
        ("ThresholdedRelu", {"alpha": g.pick(1.0, -0.5)}),
        ("Shrink", {"lambd": g.pick(0.5, 2.0), "bias": g.pick(0.0, 1.0)}),
    )
    x = g.tensor(numeric(g) if operator == "Sign" else None, exact=True)
    g.op(operator, x, rounds=RELATIVE if operator == "Shrink" else EXACT, **attributes)


@recipe(8)
def arithmetic(g):
    x = g.tensor(numeric(g))
    operator = g.pick("Add", "Add", "Sub", "Mul", "Mul", *["Div"] * ("float" in x.dtype))
    g.op(operator, *g.pick(list, reversed)([x, g.partner(x)]), rounds=RELATIVE)


@recipe(2)
def fold(g):
    x, operator = g.tensor(numeric(g)), g.pick("Max", "Min", "Max", "Min", "Sum", "Mean")
    operands = g.pick(list, reversed)([x, *(g.partner(x) for _ in range(g.pick(0, 1, 1, 2)))])
    g.op(operator, *operands, rounds=EXACT if operator in ("Max", "Min") else ABSOLUTE)


@recipe(3)
def division(g):
    """ONNX Runtime traps where the processor does, and takes `fmod` of integers through float64."""
    x = g.tensor(g.pick(INTEGERS, INTEGERS, [g.float]), exact=True)
    divisor = g.numbers(g.broadcasting(x.shape), x.dtype, finite=g.chance(0.5))
    if "float" in x.dtype:
        g.op("Mod", x, g.leaf(divisor), fmod=1)
        return
    divisor = np.where((divisor == 0) | (divisor == -1), 7, divisor).astype(x.dtype)
    small = max(abs(a.astype("d")).max(initial=0) for a in (x.array, divisor)) < 2**53
    operator, attributes = g.pick(("Div", {}), ("Mod", {}), ("Mod", {"fmod": int(small)}))
    g.op(operator, x, g.leaf(divisor), **attributes)


@recipe(2)
def power(g):
    if g.chance(0.3):
        x = g.fresh([g.extent(), g.extent()], g.pick("int32", "int64"), finite=True)
        exponent = g.random.integers(0, 8, g.broadcasting(x.shape)).astype(
            g.pick("int32", "int64", "float32")
        )
    else:
        x = g.tensor()
        choices = g.pick([2], [3], [-1], [0], [1], [-2], [1.5], [0, 1, 2, 3, -3, 0.25])
        exponent = np.asarray(g.random.choice(choices, g.pick((), g.broadcasting(x.shape))))
        exponent = exponent.astype(g.pick(x.dtype, x.dtype, "int64"))
    g.op("Pow", x, g.leaf(exponent), rounds=RELATIVE)


@recipe()
def clip(g):
    x = g.tensor(numeric(g))
    bounds = [g.leaf(g.numbers((), x.dtype, finite=True)) if g.chance(0.8) else None for _ in range(2)]
    g.op("Clip", x, *bounds)


@recipe()
def prelu(g):
    x = g.tensor()
    g.op("PRelu", x, g.fresh(g.broadcasting(x.shape), finite=True), rounds=RELATIVE)


@recipe(2)
def comparison(g):
    x = g.tensor(anything(g), exact=True)
    operator = g.pick("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
    g.op(operator, *g.pick(list, reversed)([x, g.partner(x, exact=True)]))


@recipe(2)
def bits(g):
    x = g.tensor(g.pick(["bool"], INTEGERS))
    operator = ("" if x.dtype == "bool" else "Bitwise") + g.pick("And", "Or", "Xor", "Not")
    if x.dtype.startswith("u") and g.chance(0.5):
        amounts = g.random.integers(0, 8 * x.array.itemsize, g.broadcasting(x.shape)).astype(x.dtype)
        g.op("BitShift", x, g.leaf(amounts), direction=g.pick("LEFT", "RIGHT"))
    else:
        g.op(operator, x, *([] if operator.endswith("Not") else [g.partner(x)]))


@recipe(2)
def where(g):
    x = g.tensor(anything(g))
    g.op("Where", g.partner(x, "bool"), *g.pick(list, reversed)([x, g.partner(x)]))


@recipe(3)
def cast(g):
    """ONNX leaves a float that its integer type cannot hold undefined."""
    x = g.tensor(g.pick([g.float], [*INTEGERS, "bool"]), exact=True)
    to = np.dtype(g.pick(*INTEGERS, "bool", "float16", "float32", "float32", "float64"))
    if "float" in x.dtype and to.kind in "iu":
        limits = np.iinfo(to)
        if not ((x.array > limits.min - 1.0) & (x.array < limits.max)).all():
            raise Discard
    result = g.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(to))
    if to.kind == "f" and to != g.float:
        g.op("CastLike", result, g.leaf(np.zeros((), g.float)))


@recipe(6)
def reduction(g):
    operator = "Reduce" + g.pick(
        "Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare"
    )
    extreme = operator in ("ReduceMax", "ReduceMin")
    if operator in ("ReduceSum", "ReduceL1", "ReduceMean", "ReduceSumSquare", "ReduceL2") and g.chance(0.2):
        # ONNX Runtime sums integers in float64, and saturates.
        x = g.fresh([g.extent(), g.extent()], g.pick("int32", "int64"), finite=True)
    else:
        x = g.tensor(anything(g) if extreme else None)
    axes, attributes = axes_of(g, x, g.pick(0, 1, 1)), {"keepdims": g.pick(0, 1)}
    if operator == "ReduceMean" and not x.array.size:
        raise Discard
    if operator == "ReduceProd" and x.array.size > 20:
        # A long product overflows, or not, by the order of its factors.
        x = g.fresh([g.pick(1, 2, 3) for _ in x.shape])
    if g.opset < 18 and operator != "ReduceSum":
        operands, attributes = [x], attributes | ({"axes": axes} if axes else {})
    else:
        operands = [x, axes] if axes or g.chance(0.5) else [x]
        attributes["noop_with_empty_axes"] = g.pick(0, 1)
    g.op(operator, *operands, rounds=EXACT if extreme else ABSOLUTE, **attributes)


@recipe(2)
def ranking(g):
    """ONNX does not say where NaN ranks."""
    x = g.tensor(numeric(g), range(1, 5), exact=True)
    axis = g.axis(x)
    if np.isnan(x.array).any() or not x.shape[axis]:
        raise Discard
    match g.pick("ArgMax", "ArgMin", "Hardmax", "TopK"):
        case "Hardmax":
            g.op("Hardmax", x, axis=axis)
        case "TopK":
            g.op("TopK", x, [g.between(0, x.shape[axis])], axis=axis, largest=g.pick(0, 1), outputs=2)
        case operator:
            g.op(operator, x, axis=axis, keepdims=g.pick(0, 1), select_last_index=g.pick(0, 1))


@recipe(2)
def softmax(g):
    x = g.tensor(ranks=range(1, 5))
    if x.dtype == "float64" and np.isposinf(x.array).any():
        raise Discard  # ONNX's definition gives NaN for the whole row, and ONNX Runtime's float64 does not.
    g.op(g.pick("Softmax", "LogSoftmax"), x, axis=g.axis(x), rounds=ABSOLUTE)


@recipe()
def running_sum(g):
    x = g.tensor(numeric(g), range(1, 5))
    g.op("CumSum", x, g.axis(x), exclusive=g.pick(0, 1), reverse=g.pick(0, 1), rounds=ABSOLUTE)


@recipe(3)
def norm(g):
    """On new data, since ONNX Runtime loses the variance of numbers that are nearly equal."""
    x = g.fresh([g.pick(1, 2), *(g.pick(4, 6, 16, 18) for _ in range(g.between(2, 3)))])
    axis, channels = g.axis(x), x.shape[1:2]
    vectors = [g.fresh(channels, finite=True) for _ in range(3)]
    options = {"rounds": ABSOLUTE, "epsilon": g.pick(0.1, 0.01)}
    match g.pick("Layer", "RMS", "Instance", "Group", "Batch", "Lp", "LRN"):
        case "Layer" | "RMS" as kind:
            count = 1 if kind == "RMS" else g.between(1, 2)
            factors = [g.fresh(x.shape[axis:], finite=True) for _ in range(count)]
            g.op(f"{kind}Normalization", x, *factors, axis=axis, **options)
        case "Instance":
            g.op("InstanceNormalization", x, *vectors[:2], **options)
        case "Group":
            g.op("GroupNormalization", x, *vectors[:2], num_groups=2, **options)
        case "Batch":
            g.op("BatchNormalization", x, *vectors, g.op("Abs", g.fresh(channels, finite=True)), **options)
        case "Lp":
            g.op("LpNormalization", x, axis=axis, p=g.pick(1, 2), rounds=ABSOLUTE)
        case "LRN":
            # ONNX Runtime's running sum carries an infinity on as NaN.
            g.op(
                "LRN",
                g.fresh(x.shape, finite=True),
                size=g.pick(1, 3, 5),
                alpha=0.5,
                beta=g.pick(0.75, 0.5),
                rounds=ABSOLUTE,
            )


@recipe(6)
def product(g):
    x = g.tensor(g.pick(*[[g.float]] * 5, ["int32", "int64"]), range(1, 5))
    batch, other = g.pick([], g.broadcasting(x.shape[:-2], grow=True)), g.pick(g.extent(), 70)
    if g.chance(0.7):
        operands = x, g.fresh([x.shape[-1]] if g.chance(0.1) else [*batch, x.shape[-1], other], x.dtype)
    else:
        operands = g.fresh([*batch, other, x.shape[max(0, x.rank - 2)]], x.dtype), x
    g.op("MatMul", *operands, rounds=ABSOLUTE)


@recipe(2)
def gemm(g):
    x, first, second, columns = g.tensor(ranks=[2]), g.pick(0, 1), g.pick(0, 1), g.extent()
    weights = g.fresh([x.shape[1 - first], columns][:: 1 - 2 * second])
    bias = [g.fresh(g.broadcasting((x.shape[first], columns)))] if g.chance(0.7) else []
    factors = {"alpha": g.pick(1.0, -0.5), "beta": g.pick(1.0, 2.0)}
    g.op("Gemm", x, weights, *bias, transA=first, transB=second, rounds=ABSOLUTE, **factors)


@recipe()
def einsum(g):
    equation = g.pick(
        "ij,jk->ik", "bij,bkj->bki", "ij->ji", "ii->i", "ij->", "i,j->ij", "ij,ij->i", "ij,jk", "ij,k->i"
    )
    sizes = {letter: g.extent() for letter in "bijk"}
    operands = [[sizes[n] for n in each] for each in equation.partition("->")[0].split(",")]
    g.op("Einsum", *(g.fresh(shape, finite=True) for shape in operands), equation=equation, rounds=ABSOLUTE)


@recipe(2)
def integer_product(g):
    def stored(*shape):
        return g.leaf(g.random.integers(0, 256, shape).astype("uint8"))

    depth, zeros = g.extent(), [stored() if g.chance(0.7) else None for _ in range(2)]
    if g.chance(0.5):
        g.op("MatMulInteger", stored(g.extent(), depth), stored(depth, g.extent()), *zeros)
    elif depth:
        data, weights = stored(1, depth, 5, 6), stored(g.pick(1, 5, 18), depth, 3, g.pick(1, 2))
        g.op("ConvInteger", data, weights, *zeros, pads=[g.pick(0, 1) for _ in range(4)])


@recipe(2)
def quantization(g):
    """A scale that is a power of two leaves no doubt about a tie. ONNX does not quantize NaN."""
    x = g.tensor(["float32"], exact=True)
    if np.isnan(x.array).any():
        raise Discard
    scale = g.leaf(np.float32(g.pick(0.25, 0.03125, 1, -0.5)))
    zero = g.leaf(g.random.integers(0, 256, ()).astype(g.pick("int8", "uint8")))
    stored = g.op("QuantizeLinear", x, scale, zero)
    g.op("DequantizeLinear", stored, scale, zero)


def windows(g, x, dilate=True):
    kernel = [g.between(1, min(3, n + 1)) for n in x.shape[2:]]
    attributes = {"kernel_shape": kernel, "strides": [g.pick(1, 1, 2, 3) for _ in kernel]}
    attributes["pads"] = [g.between(0, k - 1) for k in kernel * 2]
    if dilate:
        attributes["dilations"] = [g.pick(1, 1, 2) for _ in kernel]
    for n, size in enumerate(x.shape[2:]):
        reach = (kernel[n] - 1) * attributes.get("dilations", [1] * 3)[n] + 1
        if reach > size + (attributes["pads"][n] + attributes["pads"][n + len(kernel)]) * (
            reach == kernel[n]
        ):
            raise Discard
    return attributes


@recipe(5)
def convolution(g):
    """Padding times an infinite weight has no agreed value, nor has a transposed one's gap times one."""
    transposed = g.chance(0.25)
    x = image(g, finite=transposed)
    groups, attributes = g.pick(1, 1, x.shape[1], np.gcd(x.shape[1], 2).item()), windows(g, x)
    width = g.pick(1, 2) if groups > 2 else g.pick(1, 3, 8, 20, 70)
    filters = (x.shape[1], width) if transposed else (groups * width, x.shape[1] // groups)
    weights = g.fresh([*filters, *attributes["kernel_shape"]], finite=True)
    bias = [g.fresh([groups * width])] if g.chance(0.5) else []
    g.op(
        "ConvTranspose" if transposed else "Conv",
        x,
        weights,
        *bias,
        group=groups,
        rounds=ABSOLUTE,
        **attributes,
    )


@recipe(3)
def pool(g):
    """ONNX does not say whether a maximum over a window passes NaN on."""
    x, operator = (
        image(g),
        g.pick("MaxPool", "AveragePool", "LpPool", "GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"),
    )
    attributes = {"p": g.pick(1, 2, 3)} if "Lp" in operator else {}
    if "Global" not in operator:
        attributes |= windows(g, x, g.opset >= 19) | {"ceil_mode": g.pick(0, 1)}
    if operator == "AveragePool":
        is_ambiguous = attributes["ceil_mode"] and max(attributes.get("dilations", [1])) > 1
        attributes["count_include_pad"] = g.pick(0, 1) * (not is_ambiguous)
    if "Max" in operator and not all((each > -np.inf).all() for each in (x.array, *x.shadows)):
        raise Discard
    g.op(operator, x, rounds=EXACT if "Max" in operator else ABSOLUTE, **attributes)


@recipe()
def recurrent(g):
    operator, direction = g.pick("LSTM", "GRU", "RNN"), g.pick("forward", "reverse", "bidirectional")
    gates, ways = {"LSTM": 4, "GRU": 3, "RNN": 1}[operator], 1 + (direction == "bidirectional")
    steps, batch, depth, hidden = g.pick(1, 3), g.pick(1, 2), g.pick(1, 5), g.pick(1, 4, 19)

    def weights(columns):
        shape = ways, gates * hidden, columns
        if g.float == "float32" and g.chance(0.4):
            scale = g.random.uniform(0.001, 0.003, g.pick((), shape[1:2])).astype("float32")
            stored = g.leaf(g.random.integers(-127, 128, shape, "int8"))
            return g.op("DequantizeLinear", stored, g.leaf(scale), axis=1, rounds=RELATIVE)
        return g.leaf(g.random.uniform(-0.3, 0.3, shape).astype(g.float))

    optional = [
        g.fresh([ways, 2 * gates * hidden], finite=True),
        None,
        g.fresh([ways, batch, hidden], finite=True),
    ]
    inputs = [
        g.fresh([steps, batch, depth], finite=True),
        weights(depth),
        weights(hidden),
        *optional[: g.pick(0, 1, 3)],
    ]
    attributes = {"linear_before_reset": g.pick(0, 1)} if operator == "GRU" else {}
    g.op(operator, *inputs, hidden_size=hidden, direction=direction, outputs=2, rounds=ABSOLUTE, **attributes)


@recipe(2)
def resize(g):
    """Interpolation multiplies neighbours by 0, so it is given no infinities."""
    mode = g.pick("nearest", "linear", "cubic")
    x = image(g, [4], finite=mode != "nearest")
    if x.dtype == "float64" or not x.array.size:
        raise Discard
    coordinates = g.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    scales = np.float32([1, 1, g.pick(2, 1, 0.5, 4), g.pick(2, 0.5, 4)])
    rounds = EXACT if mode == "nearest" else ABSOLUTE
    g.op("Resize", x, None, scales, mode=mode, coordinate_transformation_mode=coordinates, rounds=rounds)


@recipe()
def grid_sample(g):
    x = image(g, [4], finite=True)
    grid = (g.random.integers(-96, 97, (x.shape[0], 2, 3, 2)) / 64 + 1 / 256).astype(x.dtype)
    modes = ("linear", "nearest", "cubic") if g.opset >= 20 else ("bilinear", "nearest", "bicubic")
    attributes = {"padding_mode": g.pick("zeros", "border", "reflection"), "align_corners": g.pick(0, 1)}
    g.op("GridSample", x, g.leaf(grid), mode=g.pick(*modes), rounds=ABSOLUTE, **attributes)


@recipe(6)
def reshape(g):
    x = g.tensor(anything(g))
    match g.pick("Transpose", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile"):
        case "Transpose":
            g.op("Transpose", x, **({"perm": g.random.permutation(x.rank).tolist()} if x.rank else {}))
        case "Reshape":
            shape = g.random.permutation(x.shape).astype(int).tolist()
            g.op(
                "Reshape",
                x,
                shape if 0 in shape else g.pick(shape, [*shape[:1], -1], [0, -1]),
                allowzero=int(0 in shape),
            )
        case "Flatten":
            g.op("Flatten", x, axis=g.between(-x.rank, x.rank))
        case "Squeeze":
            ones = [axis - g.pick(0, x.rank) for axis, n in enumerate(x.shape) if n == 1]
            g.op("Squeeze", x, *([ones[:1]] if ones and g.chance(0.6) else []))
        case "Unsqueeze":
            g.op("Unsqueeze", x, [g.between(-x.rank - 1, x.rank)])
        case "Expand":
            g.op("Expand", x, [*g.pick([], [2]), *(g.extent() if n == 1 else g.pick(n, 1) for n in x.shape)])
        case "Tile":
            g.op("Tile", x, [g.pick(1, 1, 2, 3, 1 - g.empty) for _ in x.shape])


@recipe(3)
def cut(g):
    x = g.tensor(anything(g), range(1, 5))
    axes = axes_of(g, x)[:2]
    starts, stops = (
        [g.pick(g.between(-n - 2, n + 2), 0, -1, 2**63 - 2, -(2**63) + 1) for n in (x.shape[a] for a in axes)]
        for _ in "ab"
    )
    steps = [g.pick(1, 1, 2, -1, -3) for _ in axes]
    if not g.empty and any(
        not range(x.shape[a])[s:e:t] for a, s, e, t in zip(axes, starts, stops, steps, strict=True)
    ):
        starts, stops = stops, starts
    g.op("Slice", x, starts, stops, axes, steps)


@recipe(3)
def join(g):
    x = g.tensor(anything(g), range(1, 5))
    axis = g.axis(x)
    if g.chance(0.6):
        other = g.fresh([g.extent() if a == axis % x.rank else n for a, n in enumerate(x.shape)], x.dtype)
        g.op("Concat", *g.pick([x, other], [other, x], [x, other, x], [x]), axis=axis)
    elif g.opset >= 18 and g.chance(0.5):
        g.op("Split", x, axis=axis, num_outputs=3, outputs=3)
    else:
        first = g.between(0, x.shape[axis])
        g.op("Split", x, [first, x.shape[axis] - first], axis=axis, outputs=2)


@recipe()
def sequence(g):
    """Each ends in a tensor that plain operators give too."""
    x = g.tensor(anything(g), range(1, 4))
    axis = g.axis(x)
    if not x.array.size:
        raise Discard
    if g.chance(0.5):
        size = g.between(1, x.shape[axis])
        starts = range(0, x.shape[axis], size)
        position = g.between(-len(starts), len(starts) - 1)
        wanted = g.op("Slice", x, [starts[position]], [starts[position] + size], [axis])
        parts = g.sequence("SplitToSequence", x, g.leaf(np.int64(size), known=True), axis=axis)
        g.copy_of(wanted, g.sequence("SequenceAt", parts, g.leaf(np.int64(position), known=True)))
        return
    first, second, third = x, g.fresh(x.shape, x.dtype), g.fresh(x.shape, x.dtype)
    items, inserted, erased = [first, second], g.between(-2, 2), g.between(-3, 2)
    items.insert(inserted, third)
    del items[erased]
    wanted = g.op("Concat", *items, axis=axis)
    parts = g.sequence("SequenceConstruct", first, second)
    parts = g.sequence("SequenceInsert", parts, third, g.leaf(np.int64(inserted), known=True))
    parts = g.sequence("SequenceErase", parts, g.leaf(np.int64(erased), known=True))
    g.copy_of(wanted, g.sequence("ConcatFromSequence", parts, axis=axis))


@recipe(2)
def pad(g):
    x, mode = g.tensor(numeric(g), range(1, 5)), g.pick("constant", "constant", "edge", "reflect", "wrap")
    if mode == "constant":
        amounts = [g.between(-(n // 2), 2) if g.chance(0.5) else 0 for n in x.shape * 2]
        g.op("Pad", x, amounts, *([g.numbers((), x.dtype)] if g.chance(0.6) else []))
    elif x.array.size and (mode != "wrap" or g.opset >= 19):
        g.op("Pad", x, [g.between(0, min(2, n - 1)) for n in x.shape * 2], mode=mode)


@recipe(3)
def gather(g):
    x = g.tensor(anything(g), range(1, 4))
    axis = g.axis(x)
    match g.pick("Gather", "Gather", "GatherElements", "GatherND"):
        case "Gather":
            shape = [g.extent() for _ in range(g.between(0, 2))]
            g.op("Gather", x, indices(g, shape, x.shape[axis]), axis=axis)
        case "GatherElements":
            shape = [
                g.extent() if a == axis % x.rank else g.between(min(n, 1), n) for a, n in enumerate(x.shape)
            ]
            g.op("GatherElements", x, indices(g, shape, x.shape[axis]), axis=axis)
        case "GatherND":
            depth = g.between(1, x.rank)
            g.op("GatherND", x, indices(g, [g.extent(), depth], min(x.shape[:depth])))


@recipe(2)
def scatter(g):
    """Only a reduction may meet one place twice."""
    x, reduction = g.tensor(numeric(g), range(1, 4)), g.pick("none", "none", "add", "mul", "max", "min")
    axis = g.pick(0, g.axis(x))
    size, count = x.shape[axis], min(x.shape[axis], g.extent())
    if reduction in ("max", "min") and (g.opset < 18 or np.isnan(x.array).any()):
        raise Discard
    places = g.random.choice(size, count, replace=reduction != "none") - g.pick(0, size)
    options = {"reduction": reduction, "rounds": ABSOLUTE if reduction in ("add", "mul") else EXACT}
    rows = axis == 0 and g.chance(0.6)
    others = [n if rows else g.pick(n, g.between(min(n, 1), n)) for n in x.shape]
    shape = [count if a == axis % x.rank else n for a, n in enumerate(others)]
    updates = g.fresh(shape, x.dtype, finite=reduction in ("max", "min"))
    if rows:
        g.op("ScatterND", x, g.leaf(places[:, None]), updates, **options)
    else:
        places = np.broadcast_to(places.reshape(count, *[1] * (x.rank - 1 - axis % x.rank)), shape)
        g.op("ScatterElements", x, g.leaf(places.copy()), updates, axis=axis, **options)


@recipe(2)
def pattern(g):
    x = g.tensor(anything(g), range(2, 5))
    match g.pick("Trilu", "OneHot", "EyeLike", "Blocks", "ReverseSequence", "Shape", "Dropout"):
        case "Trilu":
            g.op("Trilu", x, g.between(-4, 4), upper=g.pick(0, 1))
        case "OneHot":
            classes = indices(g, x.shape[:2], 6)
            g.op("OneHot", classes, 4, g.leaf(g.numbers([2], "float32", True)), axis=g.between(-3, 2))
        case "EyeLike":
            g.op("EyeLike", x, k=g.between(-2, 2), **g.pick({}, {"dtype": 1}))
        case "Blocks":
            x = g.op("SpaceToDepth", g.fresh([1, g.pick(1, 3), 4, 6]), blocksize=2)
            g.op("DepthToSpace", x, blocksize=2, mode=g.pick("DCR", "CRD"))
        case "ReverseSequence":
            time = g.pick(0, 1)
            lengths = g.random.integers(min(1, x.shape[time]), x.shape[time] + 1, x.shape[1 - time])
            g.op("ReverseSequence", x, g.leaf(lengths), time_axis=time, batch_axis=1 - time)
        case "Shape":
            g.op("Shape", x, start=g.between(-5, 2))
        case "Dropout":
            g.op("Dropout", x, outputs=g.pick(1, 2))


@recipe()
def attention(g):
    if g.opset < 23 or g.float != "float32":
        raise Discard
    heads, queries, keys = g.pick(1, 2), g.pick(1, 3), g.pick(3, 5)
    operands = [g.fresh([2, heads, n, 4], finite=True) for n in (queries, keys, keys)]
    allowed = g.random.random((2, 1, queries, keys)) < g.pick(0.2, 0.8)
    mask = g.pick(allowed, np.where(allowed, 0, -np.inf).astype("float32"))
    g.op("Attention", *operands, g.leaf(mask), is_causal=g.pick(0, 1), rounds=ABSOLUTE)
