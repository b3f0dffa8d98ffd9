"""Translations for `torch.linalg`, which ONNX lacks. Each step of an elimination is nodes of its own.

A graph cannot raise, so where PyTorch would refuse a singular matrix, these give infinities or NaN.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from onnxscript import ir
from onnxscript import opset18 as op
from onnxscript.onnx_types import TensorType
from torch._higher_order_ops import effects

from modelbuild.api import ActionError

aten = torch.ops.aten

_LARGEST = 64
_END = 2**63 - 1


@contextmanager
def without_checks() -> Iterator[None]:
    """PyTorch keeps its check for singular matrices in a trace, as an effect that it cannot then export."""
    check = "aten::_linalg_check_errors"
    effect = effects._get_effect(check)
    effects._register_effectful_op(check, None)
    try:
        yield
    finally:
        effects._register_effectful_op(check, effect)


def _size(matrices: Any) -> int:
    size = matrices.shape[-1]
    if not isinstance(size, int) or size > _LARGEST:
        raise ActionError(
            f"torch.linalg exports for matrices of one fixed size, up to {_LARGEST} by {_LARGEST}, and these "
            f"have {size if isinstance(size, int) else 'a dynamic number of'} rows. If they do not depend on "
            "the inputs, compute the result in __init__ and keep it as a buffer."
        )
    return size


def _constant(value: Any, dtype: ir.DataType = ir.DataType.INT64) -> Any:
    return op.Constant(value=ir.tensor(value, dtype=dtype))


def _swapped(x: Any, rank: int) -> Any:
    return op.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _identity(size: int, dtype: ir.DataType) -> Any:
    return _constant([[int(row == column) for column in range(size)] for row in range(size)], dtype)


def _eliminated(table: Any, size: int) -> tuple[Any, list[Any]]:
    """Gauss-Jordan with partial pivoting, of [A B]. Gives A⁻¹B, and factors [..., 1, 1] of det A."""
    rows, factors = _constant([[row] for row in range(size)]), []
    for step in range(size):
        candidates = op.Abs(op.Slice(table, [step, 0], [size, 1], [-2, -1]))
        best = op.Add(op.ArgMax(candidates, axis=-2), step)
        chosen = op.GatherElements(table, op.Expand(best, op.Shape(table, start=-1)), axis=-2)
        table = op.Where(op.Equal(rows, best), op.Slice(table, [step], [step + 1], [-2]), table)
        (pivot, row), (column, rest) = (
            (op.Slice(x, [0], [1], [-1]), op.Slice(x, [1], [_END], [-1])) for x in (chosen, table)
        )
        row = op.Div(row, pivot)
        table = op.Where(op.Equal(rows, step), row, op.Sub(rest, op.Mul(column, row)))
        factors.append(op.Where(op.Equal(best, step), pivot, op.Neg(pivot)))
    return table, factors


def _solved(left: Any, right: Any, size: int) -> Any:
    left, right = (
        op.Expand(own, op.Concat(op.Shape(other, end=-2), _constant([1, 1]), axis=0))
        for own, other in ((left, right), (right, left))
    )
    return _eliminated(op.Concat(left, right, axis=-1), size)[0]


def _no_errors(matrices: Any) -> Any:
    return op.Expand(_constant(0, ir.DataType.INT32), op.Shape(matrices, end=-2))


def _unread(matrices: Any) -> tuple[Any, Any]:
    """In place of the LU factors and their pivots, which PyTorch keeps only for gradients."""
    return op.Identity(matrices), _no_errors(matrices)


def _inverse(A: TensorType, check_errors: bool = False) -> tuple[TensorType, TensorType]:
    return _solved(A, _identity(_size(A), A.dtype), _size(A)), _no_errors(A)


def _solve(A: TensorType, B: TensorType, left: bool = True, check_errors: bool = False) -> tuple[Any, ...]:
    rank = len(B.shape)
    if rank == 1 or list(map(str, B.shape)) == list(map(str, A.shape[:-1])):
        result = op.Squeeze(_solved(A, op.Unsqueeze(B, [-1]), _size(A)), [-1])
    else:
        result = _from_either_side(A, B, A, left)
    return result, *_unread(A), _no_errors(A)


def _from_either_side(matrices: Any, given: Any, like: Any, left: bool) -> Any:
    if left:
        return _solved(matrices, given, _size(like))
    ranks = len(like.shape), len(given.shape)
    return _swapped(_solved(_swapped(matrices, ranks[0]), _swapped(given, ranks[1]), _size(like)), max(ranks))


def _solve_triangular(
    self: TensorType, B: TensorType, upper: bool, left: bool = True, unitriangular: bool = False
) -> TensorType:
    triangle = op.Trilu(self, unitriangular * (1 if upper else -1), upper=int(upper))
    triangle = op.Add(triangle, _identity(_size(self), self.dtype)) if unitriangular else triangle
    return _from_either_side(triangle, B, self, left)


def _log_determinant(A: TensorType) -> tuple[Any, ...]:
    padded = op.Concat(A, op.Slice(A, [0], [1], [-1]), axis=-1)
    factors, is_singular = [], _constant(False, ir.DataType.BOOL)
    for factor in _eliminated(padded, _size(A))[1]:
        # All that follows a pivot of 0 is NaN.
        is_singular = op.Or(is_singular, op.Equal(factor, _constant(0, A.dtype)))
        factors.append(op.Where(is_singular, _constant(0, A.dtype), factor))
    sign = functools.reduce(op.Mul, map(op.Sign, factors))
    logarithm = functools.reduce(op.Add, (op.Log(op.Abs(factor)) for factor in factors))
    return op.Squeeze(sign, [-2, -1]), op.Squeeze(logarithm, [-2, -1]), *_unread(A)


def _cholesky(
    self: TensorType, upper: bool = False, check_errors: bool = False
) -> tuple[TensorType, TensorType]:
    size, rank, columns = _size(self), len(self.shape), []
    rest = _swapped(self, rank) if upper else self
    for step in range(size):
        column = op.Slice(rest, [step], [step + 1], [-1])
        column = op.Div(column, op.Sqrt(op.Slice(column, [step], [step + 1], [-2])))
        rest = op.Sub(rest, op.Mul(column, _swapped(column, rank)))
        columns.append(column)
    lower = op.Trilu(op.Concat(*columns, axis=-1), upper=0)
    return _swapped(lower, rank) if upper else lower, _no_errors(self)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.linalg_inv_ex.default: _inverse,
    aten._linalg_solve_ex.default: _solve,
    aten.linalg_solve_triangular.default: _solve_triangular,
    aten._linalg_slogdet.default: _log_determinant,
    aten.linalg_cholesky_ex.default: _cholesky,
}
