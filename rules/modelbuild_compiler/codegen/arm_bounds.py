"""Clamps as one instruction on 64-bit ARM, where LLVM would otherwise compare and then select.

`fmax` and `fmin` pass on a NaN in the data, as TIR's Max and Min of a bound and the data do.
"""

import tvm_ffi
from tvm import ir, tirx

from modelbuild_compiler.codegen.writer import element

_INTRINSICS = {tirx.Max: "llvm.maximum", tirx.Min: "llvm.minimum"}


def with_arm_bounds(function: tirx.PrimFunc) -> tirx.PrimFunc:
    for kind in _INTRINSICS:
        function = tvm_ffi.structural_map(function, (kind, _bounded))
    return function


def _bounded(extreme: tirx.Max | tirx.Min) -> ir.Expr:
    """Only a bound is the same in every lane. Other first operands may count on their NaN being dropped."""
    if not isinstance(extreme.a, tirx.Broadcast) or element(extreme) != "float32":
        return extreme
    return tirx.call_llvm_pure_intrin(str(extreme.ty.dtype), _INTRINSICS[type(extreme)], extreme.a, extreme.b)
