"""Sizes in TIR. Each is one variable, which its function computes first from the symbols' buffers."""

from collections.abc import Mapping
from math import prod

from tvm import ir, tirx

from modelbuild_compiler.sizes import Extent, Factor, Size, Symbol, lower, size_behind


def with_sizes(body: tirx.Stmt, symbols: Mapping[Symbol, tirx.Buffer]) -> tirx.Stmt:
    """`body`, after the definitions of the sizes that it uses."""
    if not symbols:
        return body
    statements: list[tirx.Stmt] = []
    factors: dict[Factor, ir.Var] = {}

    def factor(each: Factor) -> ir.Var:
        if each not in factors:
            if isinstance(each, Symbol):
                # The bounds hold anyway. Stated, they let LLVM drop signs and narrow divisions.
                size = tirx.Min(tirx.Max(symbols[each][0], _number(each.min)), _number(each.max))
                value = tirx.Div(size, _number(each.multiple_of))
            elif each.op == "//":
                divide = tirx.Div if lower(each.left) >= 0 else tirx.FloorDiv
                value = divide(extent(each.left), tirx.Max(extent(each.right), _number(1)))
            else:
                value = (tirx.Min if each.op == "min" else tirx.Max)(extent(each.left), extent(each.right))
            factors[each] = tirx.Var("f", "int64")
            statements.append(tirx.Bind(factors[each], value))
        return factors[each]

    def extent(size: Extent) -> ir.Expr:
        if not isinstance(size, Size):
            return _number(size)
        return sum(prod(map(factor, parts), start=_number(n)) for parts, n in size.terms)

    for variable in tirx.analysis.undefined_vars(body, []):
        if size := size_behind(variable):
            value = extent(size)
            statements.append(tirx.Bind(variable, value))
    return tirx.SeqStmt([*statements, body]) if statements else body


def _number(value: int) -> tirx.IntImm:
    return tirx.IntImm("int64", value)
