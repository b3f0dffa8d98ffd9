"""Random convolutions, pools and products. COMPILER_SEED gives other ones, for a longer search."""

import os

import numpy as np

SEED = int(os.environ.get("COMPILER_SEED", "0"))


def geometry(graph, rank, dilate=True):
    """Spatial sizes, and attributes under which at least one window fits."""
    sizes, kernel, strides, dilations, before, after = [], [], [], [], [], []
    for _ in range(rank):
        kernel.append(graph.pick(1, 2, 3, 3, 5) if rank < 3 else graph.pick(1, 2, 3))
        strides.append(graph.pick(1, 1, 2, 3))
        dilations.append(graph.pick(1, 1, 2) if dilate else 1)
        before.append(int(graph.random.integers(kernel[-1])))
        after.append(int(graph.random.integers(kernel[-1])))
        sizes.append((kernel[-1] - 1) * dilations[-1] + 1 + int(graph.random.integers((40, 14, 5)[rank - 1])))
    return sizes, {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": before + after}


def channels(graph):
    """Groups, and the channels of each group in and out: dense, grouped or depthwise."""
    dense = 1, graph.pick(1, 3, 5, 16, 19, 32), graph.pick(1, 2, 7, 16, 24, 50, 80)
    grouped = graph.pick(2, 3), graph.pick(2, 4, 17), graph.pick(1, 4, 18)
    depthwise = graph.pick(2, 6, 16, 37), 1, graph.pick(1, 1, 2)
    return graph.pick(dense, dense, grouped, depthwise)


def image(graph, *shape, dtype="float32"):
    """An input with channels first or last in memory, as a convolution before would leave them."""
    if graph.pick(True, False):
        return graph.input(*shape, dtype=dtype)
    last = len(shape) - 1
    return graph.op(
        "Transpose", graph.input(shape[0], *shape[2:], shape[1], dtype=dtype), perm=[0, last, *range(1, last)]
    )


def convolution(graph, transposed=False):
    (groups, depth, width), (sizes, attributes) = channels(graph), geometry(graph, graph.pick(1, 2, 2, 3))
    shape = (graph.pick(1, 1, 2), groups * depth, *sizes)
    filters = (groups * depth, width) if transposed else (groups * width, depth)
    if transposed:
        attributes["output_padding"] = [
            int(graph.random.integers(stride)) for stride in attributes["strides"]
        ]
    inputs = (
        image(graph, *shape),
        graph.weight(*filters, *attributes["kernel_shape"]),
        graph.weight(groups * width),
    )
    result = graph.op("ConvTranspose" if transposed else "Conv", *inputs, group=groups, **attributes)
    graph.check(graph.op(graph.pick("Relu", "Identity"), result), (shape, filters, attributes))


def pool(graph):
    operator = graph.pick("MaxPool", "AveragePool")
    sizes, attributes = geometry(graph, graph.pick(1, 2, 2, 3))
    attributes["ceil_mode"] = graph.pick(0, 1)
    if operator == "AveragePool":
        is_ambiguous = attributes["ceil_mode"] and max(attributes["dilations"]) > 1
        attributes["count_include_pad"] = graph.pick(0, 1) * (not is_ambiguous)
    shape = (graph.pick(1, 2), graph.pick(1, 3, 6, 16, 21), *sizes)
    graph.check(graph.op(operator, image(graph, *shape), **attributes), (shape, attributes))


def matrix_shapes(graph):
    rows, depth, columns = graph.pick(1, 5, 13, 37), graph.pick(1, 7, 32, 65), graph.pick(1, 3, 16, 41, 130)
    left, right = graph.pick(
        ((), ()), ((2,), ()), ((2, 3), (2, 3)), ((2, 1), (3,)), ((), (2,)), ((2, 3), (2, 1))
    )
    return (*left, rows, depth), (*right, depth, columns)


def matmul(graph):
    def operand(make, shape):
        if graph.pick(True, False):
            return make(*shape)
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        return graph.op("Transpose", make(*(shape[axis] for axis in order)), perm=order)

    left, right = matrix_shapes(graph)
    product = graph.op(
        "MatMul", operand(graph.input, left), operand(graph.pick(graph.input, graph.weight), right)
    )
    graph.check(graph.op("Add", product, graph.weight(right[-1])), (left, right))


def dequantized_weight(graph, shape, axis):
    """Mostly symmetric int8, with a scale for each channel or for all."""
    dtype, symmetric = graph.pick(("int8", True), ("int8", True), ("int8", False), ("uint8", False))
    each = graph.pick((), (shape[axis],))
    scale = graph.random.uniform(0.001, 0.002, each).astype("float32")
    zero = np.zeros(each, dtype) if symmetric else graph.values(each, dtype)
    inputs = graph.weight(*shape, dtype=dtype), graph.parameter(scale), graph.parameter(zero)
    return graph.op("DequantizeLinear", *inputs, axis=axis)


def dequantized_input(graph, shape, make):
    dtype = graph.pick("uint8", "int8")
    return graph.op(
        "DequantizeLinear",
        make(*shape, dtype=dtype),
        graph.parameter(np.float32(0.02)),
        graph.weight(dtype=dtype),
    )


def quantized_convolution(graph, transposed=False):
    (groups, depth, width), (sizes, attributes) = channels(graph), geometry(graph, graph.pick(1, 2, 2))
    shape = (graph.pick(1, 2), groups * depth, *sizes)
    filters = (groups * depth, width) if transposed else (groups * width, depth)
    data = dequantized_input(graph, shape, lambda *sizes, dtype: image(graph, *sizes, dtype=dtype))
    weights = dequantized_weight(graph, (*filters, *attributes["kernel_shape"]), int(transposed))
    result = graph.op("ConvTranspose" if transposed else "Conv", data, weights, group=groups, **attributes)
    if graph.pick(True, False):
        graph.check(result, (shape, filters, attributes))
    else:
        coding = graph.parameter(np.float32(0.1)), graph.weight(dtype=graph.pick("uint8", "int8"))
        graph.check(graph.op("QuantizeLinear", result, *coding), (shape, filters, attributes), absolute=1)


def quantized_matmul(graph):
    left, right = matrix_shapes(graph)
    weights = graph.pick(dequantized_weight, None)
    weights = (
        weights(graph, right, len(right) - 1) if weights else dequantized_input(graph, right, graph.input)
    )
    graph.check(graph.op("MatMul", dequantized_input(graph, left, graph.input), weights), (left, right))


def recurrent(graph, operator):
    gates, direction = (
        {"LSTM": 4, "GRU": 3, "RNN": 1}[operator],
        graph.pick("forward", "reverse", "bidirectional"),
    )
    steps, batch, depth, hidden = (
        graph.pick(1, 4, 9),
        graph.pick(1, 3, 7),
        graph.pick(1, 10),
        graph.pick(1, 5, 16, 37),
    )
    ways, attributes = 1 + (direction == "bidirectional"), graph.pick({}, {"clip": 0.8})
    lengths = graph.random.integers(1, steps, batch, "int32", endpoint=True)
    optional = [lambda: graph.weight(ways, 2 * gates * hidden), lambda: graph.given(lengths)]
    optional += [lambda: graph.input(ways, batch, hidden)] * (1 + (operator == "LSTM"))
    if operator == "LSTM":
        optional.append(lambda: graph.weight(ways, 3 * hidden))
        attributes |= graph.pick(
            {}, {"activations": ["HardSigmoid", "Tanh", "Relu"] * ways}, {"input_forget": 1}
        )
    if operator == "GRU":
        attributes["linear_before_reset"] = graph.pick(0, 1)
    inputs = [
        graph.input(steps, batch, depth),
        *(graph.weight(ways, gates * hidden, n, scale=0.2) for n in (depth, hidden)),
    ]
    inputs += [make() if graph.pick(True, False) else "" for make in optional]
    attributes |= {"hidden_size": hidden, "direction": direction}
    for result in graph.op(operator, *inputs, outputs=2 + (operator == "LSTM"), **attributes):
        graph.check(result, (steps, batch, inputs, attributes), absolute=1e-6)
