"""Operators that TVM's importer would hide in loops of their own, or wrap in needless work."""

from math import prod

from tvm import ir, relax, topi

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.node import Expr, Node, converts, dtype, filled, shape


@converts("Tile")
def _tile(node: Node) -> Expr:
    pairs = list(zip(node.known(1), shape(node[0]), strict=True))
    spaced = relax.op.reshape(node[0], [n for _, size in pairs for n in (1, size)])
    return relax.op.reshape(
        relax.op.broadcast_to(spaced, [n for pair in pairs for n in pair]), list(map(prod, pairs))
    )


@converts("LayerNormalization")
def _layer_norm(node: Node) -> Expr:
    x, sizes = node[0], shape(node[0])
    axis = node.get("axis", -1) % len(sizes)
    beta = node[2] if node.has(2) else relax.const(0, dtype(x))
    gamma, beta = (relax.op.broadcast_to(value, sizes[axis:]) for value in (node[1], beta))
    axes, epsilon = list(range(axis, len(sizes))), node.get("epsilon", 1e-5)
    results = [relax.op.nn.layer_norm(x, gamma, beta, axes, epsilon)]
    if any(node.proto.output[1:]):
        spread = relax.op.sqrt(relax.op.variance(x, axes, keepdims=True) + node.number(epsilon))
        results += [relax.op.mean(x, axes, keepdims=True), node.number(1) / spread]
    return results


@converts("RMSNormalization")
def _rms_norm(node: Node) -> Expr:
    """TVM would take float64 through float32."""
    rank = len(shape(node[0]))
    axes = list(range(node.get("axis", -1) % rank, rank))
    gamma = relax.op.broadcast_to(relax.op.astype(node[1], dtype(node[0])), shape(node[0])[axes[0] :])
    return relax.op.nn.rms_norm(node[0], gamma, axes, node.get("epsilon", 1e-5))


@converts("GroupNormalization")
def _group_norm(node: Node) -> Expr:
    """Of float64, which TVM would take through float32."""
    return _norm_of_groups(node, node[0], node.get("num_groups")) if dtype(node[0]) == "float64" else None


@converts("BatchNormalization")
def _batch_norm(node: Node) -> None:
    if node.get("training_mode"):
        raise CompileError("it is in training mode. Export the model in eval mode.")


@converts("InstanceNormalization")
def _instance_norm(node: Node) -> Expr:
    """PyTorch exports a group norm as this, on a reshaped tensor. Undoing the reshape keeps its layout."""
    x, sizes = node[0], shape(node[0])
    made = node.builder.lookup_binding(x) if isinstance(x, ir.Var) else None
    if isinstance(made, ir.Call) and made.op == ir.Op.get("relax.reshape"):
        before = shape(made.args[0])
        if len(before) > 2 and before[0] == sizes[0] and before[1] % sizes[1] == 0:
            x = made.args[0]
    return relax.op.reshape(_norm_of_groups(node, x, sizes[1]), sizes)


def _norm_of_groups(node: Node, x: Expr, groups: int) -> Expr:
    """The node's scale and bias have an element for each group, or for each channel."""
    channels, given = shape(x)[1], shape(node[1])[0]
    gamma, beta = (
        relax.op.reshape(
            relax.op.broadcast_to(relax.op.reshape(node[n], [given, 1]), [given, channels // given]),
            [channels],
        )
        for n in (1, 2)
    )
    axes = list(range(2, len(shape(x))))
    return relax.op.nn.group_norm(x, gamma, beta, groups, 1, axes, node.get("epsilon", 1e-5))


@converts("Einsum")
def _einsum(node: Node) -> Expr:
    """Two operands that only multiply and contract are a batched matrix product."""
    operands, arrow, result = node.get("equation").replace(" ", "").partition("->")
    if any(0 in shape(value) for value in node.inputs):
        # TVM's loops leave a sum of nothing unwritten.
        whole = relax.op.einsum([node[n] for n in range(len(node.inputs))], operands + arrow + result)
        return filled(shape(node.builder.normalize(whole)), 0, dtype(node[0]))
    if len(node.inputs) != 2 or not arrow or "." in operands:
        return None
    left, right = operands.split(",")
    if (
        len(set(left)) < len(left)
        or len(set(right)) < len(right)
        or not set(left) ^ set(right) <= set(result)
    ):
        return None
    sizes = dict(zip(left + right, shape(node[0]) + shape(node[1]), strict=True))
    if tuple(sizes[letter] for letter in left) != shape(node[0]):
        return None
    batch = [letter for letter in result if letter in left and letter in right]
    rows, columns = ([letter for letter in result if letter not in side] for side in (right, left))
    summed = [letter for letter in left if letter not in result]

    def matrices(x: Expr, letters: str, *runs: list[str]) -> Expr:
        arranged = relax.op.permute_dims(
            x, [letters.index(letter) for run in (batch, *runs) for letter in run]
        )
        return relax.op.reshape(
            arranged, [sizes[n] for n in batch] + [prod(sizes[n] for n in run) for run in runs]
        )

    product = relax.op.matmul(
        matrices(node[0], left, rows, summed), matrices(node[1], right, summed, columns)
    )
    letters = batch + rows + columns
    whole = relax.op.reshape(product, [sizes[letter] for letter in letters])
    return relax.op.permute_dims(whole, [letters.index(letter) for letter in result])


@converts("CumSum", "CumProd")
def _cumulative(node: Node) -> Expr:
    running = topi.cumsum if node.proto.op_type == "CumSum" else topi.cumprod
    axis = int(node.scalar(1)) % len(shape(node[0]))

    def directed(x: Expr) -> Expr:
        return node.emit(relax.op.flip(x, axis) if node.get("reverse") else x)

    totals = node.builder.emit_te(running, directed(node[0]), axis, exclusive=bool(node.get("exclusive")))
    return directed(totals)


@converts("LpNormalization")
def _unit_length(node: Node) -> Expr:
    x, axes = node[0], [node.get("axis", -1)]
    if node.get("p", 2) == 1:
        length = relax.op.sum(relax.op.abs(x), axes, keepdims=True)
    else:
        length = relax.op.sqrt(relax.op.sum(x * x, axes, keepdims=True))
    return relax.op.where(relax.op.equal(length, node.number(0)), node.number(0), x / length)


@converts("MeanVarianceNormalization")
def _standardized(node: Node) -> Expr:
    axes = node.get("axes", [0, 2, 3])
    spread = relax.op.sqrt(relax.op.variance(node[0], axes, keepdims=True))
    centred = node[0] - relax.op.mean(node[0], axes, keepdims=True)
    return centred / (spread + node.number(node.get("epsilon", 1e-9)))


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> Expr:
    (images, channels, height, width), size = shape(node[0]), node.get("blocksize")
    blocks = relax.op.reshape(node[0], [images, channels, height // size, size, width // size, size])
    order = [0, 1, 3, 5, 2, 4] if node.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    return relax.op.reshape(
        relax.op.permute_dims(blocks, order), [images, channels * size**2, height // size, width // size]
    )


@converts("RoiAlign")
def _roi_align(node: Node) -> None:
    if node.get("mode", "avg") != "avg":
        raise CompileError("only its mode 'avg' is supported")
