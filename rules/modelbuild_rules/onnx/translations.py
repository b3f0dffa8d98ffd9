"""Translations for the operators whose stock export computes something else than PyTorch does."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from onnxscript import ir
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops import core, nn
from onnxscript.onnx_types import TensorType

from modelbuild_rules.onnx import matrices, packing, windows

aten = torch.ops.aten

# From this opset, attention is exported as ONNX's own operator, which gives zeros for a masked row.
_ATTENTION_OPSET = 23


@contextmanager
def traceable() -> Iterator[None]:
    """Encloses an export. It stands in for what PyTorch cannot trace, and so no translation can reach."""
    with packing.traceable_packing(), matrices.without_checks():
        yield


def translations(opset: int) -> dict[Any, Callable[..., Any]]:
    """For `torch.onnx.export`. The exporter reads each function's annotations."""
    table: dict[Any, Callable[..., Any]] = {
        operator.floordiv: _size_floor_divide,
        aten.floor_divide.default: _floor_divide,
        **dict.fromkeys((aten.div.Tensor_mode, aten.div.Scalar_mode), _rounded_divide),
        **dict.fromkeys((aten.remainder.Tensor, aten.remainder.Scalar), _remainder),
        **dict.fromkeys((aten.fmod.Tensor, aten.fmod.Scalar), _fmod),
        aten.scalar_tensor.default: _scalar_tensor,
        aten.full.default: _full,
        aten.full_like.default: _full_like,
        aten.masked_fill.Scalar: _masked_fill,
        **matrices.TRANSLATIONS,
        **windows.TRANSLATIONS,
    }
    if opset < _ATTENTION_OPSET:
        table[aten.scaled_dot_product_attention.default] = _attention
    return table


def _attention(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    attn_mask: TensorType | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> TensorType:
    """Where a row is wholly masked PyTorch gives zeros, and the stock export a mean or NaN."""
    result = nn.aten_scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )
    if attn_mask is None:
        return result
    allowed = (
        attn_mask
        if attn_mask.dtype == ir.DataType.BOOL
        else op.Greater(attn_mask, _like(-torch.inf, attn_mask))
    )
    any_allowed = op.ReduceMax(op.Cast(allowed, to=ir.DataType.INT32), [-1], keepdims=1)
    return op.Where(op.Cast(any_allowed, to=ir.DataType.BOOL), result, _like(0, query))


def _size_floor_divide(self: TensorType, other: TensorType) -> TensorType:
    """ONNX's Div truncates, which breaks `-(-n // 4)`."""
    return op.Div(op.Sub(self, op.Mod(self, other)), other)


def _rounded_divide(self: TensorType, other: TensorType, rounding_mode: str | None = None) -> TensorType:
    """The stock export passes integers through float32."""
    if rounding_mode == "floor":
        return _floor_divide(self, other)
    if rounding_mode == "trunc" and self.dtype.is_integer():
        return op.Div(self, _like(other, self))
    return core.aten_div_mode(self, other, rounding_mode)


def _floor_divide(self: TensorType, other: TensorType) -> TensorType:
    """Flooring a rounded quotient would make `1.0 // 0.1` 10, and it is 9."""
    other = _like(other, self)
    if self.dtype.is_integer():
        return core.aten_floor_divide(self, other)
    whole = op.Round(op.Div(op.Sub(self, _float_remainder(self, other)), other))
    # A divisor that is zero or infinite leaves no remainder to go by.
    return op.Where(op.IsNaN(whole), op.Floor(op.Div(self, other)), whole)


def _remainder(self: TensorType, other: TensorType) -> TensorType:
    other = _like(other, self)
    return op.Mod(self, other) if self.dtype.is_integer() else _float_remainder(self, other)


def _float_remainder(self: TensorType, other: TensorType) -> TensorType:
    """With the divisor's sign. `a - floor(a / b) * b` is a whole `b` off next to a multiple of it."""
    rest = op.Mod(self, other, fmod=1)
    is_opposite = op.Less(op.Mul(op.Sign(rest), op.Sign(other)), _like(0, self))
    return op.Where(is_opposite, op.Add(rest, other), rest)


def _fmod(self: TensorType, other: TensorType) -> TensorType:
    """ONNX Runtime passes the integers of a Mod with `fmod` through float64."""
    other = _like(other, self)
    return (
        op.Sub(self, op.Mul(op.Div(self, other), other))
        if self.dtype.is_integer()
        else op.Mod(self, other, fmod=1)
    )


def _scalar_tensor(
    s: TensorType, dtype: int = -1, layout: str = "", device: str = "", pin_memory: bool = False
) -> TensorType:
    return core.aten_scalar_tensor(_unrounded(s, dtype), dtype)


def _full(
    size: TensorType,
    fill_value: TensorType,
    dtype: int = -1,
    layout: str = "",
    device: str = "",
    pin_memory: bool = False,
) -> TensorType:
    return core.aten_full(size, _unrounded(fill_value, dtype), dtype)


def _full_like(
    self: TensorType,
    fill_value: TensorType,
    dtype: int = -1,
    layout: str = "",
    device: str = "",
    pin_memory: bool = False,
    memory_format: str = "",
) -> TensorType:
    return core.aten_full_like(self, _unrounded(fill_value, self.dtype if dtype == -1 else dtype), dtype)


def _masked_fill(self: TensorType, mask: TensorType, value: TensorType) -> TensorType:
    return core.aten_masked_fill(self, mask, _unrounded(value, self.dtype))


def _unrounded(number: Any, dtype: int) -> Any:
    """The stock export makes a Python float a float32 constant, even on its way to float64."""
    if isinstance(number, float) and dtype == ir.DataType.DOUBLE:
        return op.Constant(value=ir.tensor(number, dtype=ir.DataType.DOUBLE))
    return number


def _like(value: Any, tensor: Any) -> Any:
    if not isinstance(value, ir.Value):
        return op.Constant(value=ir.tensor(value, dtype=tensor.dtype))
    return value if value.dtype == tensor.dtype else op.Cast(value, to=tensor.dtype)
