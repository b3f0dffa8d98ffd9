"""Weights that are quantized in groups, in ONNX's form and in ONNX Runtime's, as one operation."""

from collections.abc import Sequence
from math import prod

from tvm import relax

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.grouped import OPERATOR
from modelbuild_compiler.frontend.node import Expr, Node, converts, dtype, filled, shape
from modelbuild_compiler.frontend.primitives import primitive


@converts(OPERATOR)
def _blocked(node: Node) -> Expr:
    bits, order = node.get("bits"), [node.get("axis"), 1 - node.get("axis")]

    def unsigned(position: int, sizes: Sequence[int]) -> Expr:
        values = _halves(node, node[position], [prod(sizes)]) if bits == 4 else node[position]
        values = node.emit(relax.op.astype(relax.op.reshape(values, sizes), "uint8"))
        if node.get("signed"):
            values = relax.op.bitwise_xor(values, relax.const(1 << bits - 1, "uint8"))
        return node.emit(relax.op.permute_dims(values, order))

    scales = node.emit(relax.op.permute_dims(node[1], order))
    zeros = unsigned(2, shape(node[1])) if node.has(2) else None
    if zeros is None and not node.get("signed"):
        zeros = filled(shape(scales), 0, "uint8")
    matrix = _matrix(node, unsigned(0, node.get("shape")), scales, zeros, node.get("group"))
    return relax.op.permute_dims(matrix, order)


@converts("MatMulNBits")
def _product(node: Node) -> Expr:
    bits, depth, columns, group = node.get("bits", 4), node.get("K"), node.get("N"), node.get("block_size")
    if bits not in (4, 8):
        raise CompileError(f"its weights have {bits} bits, and only 4 and 8 are supported")
    if node.has(4) or node.get("weight_prepacked"):
        raise CompileError("its weights are reordered or prepacked. Quantize the model without that.")
    groups = -(-depth // group)

    def by_column(position: int, count: int) -> Expr:
        rows = node.emit(relax.op.reshape(node[position], [columns, prod(shape(node[position])) // columns]))
        is_packed = bits == 4 and dtype(rows) == "uint8"
        return node.emit(relax.op.permute_dims(_halves(node, rows, [columns, count]) if is_packed else rows))

    zeros = by_column(3, groups) if node.has(3) else None
    matrix = _matrix(node, by_column(1, groups * group), by_column(2, groups), zeros, group)
    result = relax.op.matmul(node[0], node.emit(relax.op.strided_slice(matrix, [0], [0], [depth])))
    return relax.op.add(node.emit(result), node[5]) if node.has(5) else result


def _halves(node: Node, packed: Expr, sizes: Sequence[int]) -> Expr:
    """The first values of each row of bytes. The low half of a byte comes first."""
    count = prod(shape(packed)) // prod(sizes[:-1])
    pairs = node.emit(relax.op.reshape(packed, [*sizes[:-1], count, 1]))
    halves = [
        relax.op.bitwise_and(pairs, relax.const(15, "uint8")),
        relax.op.divide(pairs, relax.const(16, "uint8")),
    ]
    rows = relax.op.reshape(relax.op.concat(halves, len(sizes)), [*sizes[:-1], 2 * count])
    return node.emit(relax.op.strided_slice(node.emit(rows), [len(sizes) - 1], [0], [sizes[-1]]))


def _matrix(node: Node, codes: Expr, scales: Expr, zeros: Expr | None, group: int) -> Expr:
    """Of codes [K, N], and scales and zero points [groups, N]. By default, zero is the middle code."""
    (depth, columns), groups = shape(codes), shape(scales)[0]
    if shape(scales) != (-(-depth // group), columns) or (
        zeros is not None and shape(zeros) != shape(scales)
    ):
        raise CompileError(f"its scales or zero points are not one for each {group} of its weights")
    if missing := groups * group - depth:
        codes = relax.op.concat([codes, filled([missing, columns], 0, "uint8")], 0)
    operands = [
        relax.op.reshape(codes, [groups, group, columns]),
        scales,
        *([] if zeros is None else [zeros]),
    ]
    sizes = (groups * group, columns)
    whole = primitive(node.builder, "grouped", operands, sizes, "float32", bits=node.get("bits", 4))
    return node.emit(relax.op.strided_slice(whole, [0], [0], [depth]))
