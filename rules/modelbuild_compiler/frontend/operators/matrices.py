"""`Gemm` and `Det`."""

from tvm import relax

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.node import Expr, Node, converts, dtype, filled, numbered, shape, tensor
from modelbuild_compiler.frontend.operators.ranged import part
from modelbuild_compiler.sizes import varies

#: Each step of an elimination is kernels of its own.
_LARGEST = 64


def transposed(x: Expr, wanted: object = True) -> Expr:
    """With its last two axes swapped, if it has two."""
    rank = len(shape(x))
    return relax.op.permute_dims(x, [*range(rank - 2), rank - 1, rank - 2]) if wanted and rank > 1 else x


@converts("Gemm")
def _general_product(node: Node) -> Expr:
    alpha, beta, kind = node.get("alpha", 1), node.get("beta", 1), dtype(node[0])
    if "float" not in kind and (alpha % 1 or beta % 1):
        raise CompileError("it scales integers by a fraction")

    def scaled(x: Expr, factor: float) -> Expr:
        return x if factor == 1 else node.emit(x * node.number(factor))

    left = transposed(scaled(node[0], alpha), node.get("transA"))
    product = relax.op.matmul(left, transposed(node[1], node.get("transB")))
    return product + scaled(node[2], beta) if node.has(2) and beta else product


@converts("Det")
def _determinant(node: Node) -> Expr:
    """Gaussian elimination with partial pivoting. Each step leaves a matrix that is smaller by one."""
    x, (*batch, _, size), zero = node[0], shape(node[0]), node.number(0)
    if varies(size) or size > _LARGEST:
        raise CompileError(f"its matrices have {size} rows, and need a fixed number of at most {_LARGEST}")
    result, rows, columns = filled([*batch, 1, 1], 1, dtype(x)), len(batch), len(batch) + 1
    for left in reversed(range(size)):
        best = node.emit(relax.op.argmax(relax.op.abs(part(x, columns, 0, 1)), rows, keepdims=True))
        row = node.emit(relax.op.gather_elements(x, relax.op.broadcast_to(best, [*batch, 1, left + 1]), rows))
        pivot = node.emit(part(row, columns, 0, 1))
        result = node.emit(result * relax.op.where(best > tensor(0), relax.op.negative(pivot), pivot))
        if left:
            is_best = relax.op.equal(numbered([left, 1]) + tensor(1), best)
            rest = node.emit(relax.op.where(is_best, part(x, rows, 0, 1), part(x, rows, 1, left)))
            factors = relax.op.where(relax.op.equal(pivot, zero), zero, part(rest, columns, 0, 1) / pivot)
            x = node.emit(part(rest, columns, 1, left) - factors * part(row, columns, 1, left))
    return relax.op.reshape(result, batch)
