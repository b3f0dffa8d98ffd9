"""The multiply-accumulate step of a product, as TIR."""

from dataclasses import replace

from tvm import tirx

from modelbuild_compiler.codegen.writer import Expr, cast, element, number, spread, vector
from modelbuild_compiler.target.dot import Dot


def widen(step: Dot, weights: Expr) -> Expr:
    """Weights are widened here, in registers, so that they stay narrow in the file and the caches."""
    return weights if step.name in ("vnni", "pmaddubsw") else cast(weights, step.data)


def broadcast(step: Dot, group: Expr) -> Expr:
    if step.intrinsic is None:
        return spread(group, step.lanes)
    words = spread(tirx.reinterpret("int32", group), step.lanes)
    return tirx.reinterpret(vector(step.data, step.lanes * step.group), words)


def multiply_add(step: Dot, total: Expr, data: Expr, weights: Expr) -> Expr:
    if step.intrinsic is None:
        return cast(data, step.result) * cast(weights, step.result) + total
    dtype = vector(*step.partial)
    if step.accumulates:
        return tirx.call_llvm_pure_intrin(dtype, step.intrinsic, total, data, weights)
    products = tirx.call_llvm_pure_intrin(dtype, step.intrinsic, data, weights)
    return (products if element(products) == element(total) else in_32_bits(step, products)) + total


def in_32_bits(step: Dot, sums: Expr) -> Expr:
    """Adds neighbours among the sums of `pmaddubsw`."""
    intrinsic = replace(step, name="pmaddwd").intrinsic
    return tirx.call_llvm_pure_intrin(vector("int32", step.lanes), intrinsic, sums, number(1, sums))
