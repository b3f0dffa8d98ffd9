"""Writes the C that knows a library's sizes: the ranges of its dimensions, and the shapes that follow."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from modelbuild_compiler.emit.plan import Plan
from modelbuild_compiler.sizes import Extent, Factor, Size, Symbol, symbols_of, upper, varies


def shapes_source(plan: Plan) -> Iterator[str]:
    """`mb_ranges`, and `mb_shapes`, which gives the extents of all inputs and outputs one after another."""
    views = [*plan.program.inputs, *plan.program.outputs] if plan.symbols else []
    rows = [f"{{{s.min}, {s.max}, {s.multiple_of}}}" for s in plan.symbols]
    yield f"static const mb_range mb_ranges[] = {{{', '.join([*rows, '{0}'])}}};"
    extents = [extent for view in views for extent in view.shape]
    dims = [_dimension(extent, plan.symbols) for view in plan.program.inputs for extent in view.shape]
    yield f"static const int mb_input_dims[] = {{{', '.join(map(str, [*dims, -1]))}}};"
    yield "static void mb_shapes(const int64_t *sizes, int counted, int64_t *extents) {"
    yield "  (void)sizes, (void)counted, (void)extents;"
    for position, extent in enumerate(extents):
        text = expression(extent, lambda symbol: f"sizes[{plan.symbols.index(symbol)}]")
        if not all(symbol.declared for symbol in symbols_of(extent)):
            text = f"counted ? {text} : {upper(extent)}"
        yield f"  extents[{position}] = {text};"
    yield "}"


def _dimension(extent: Extent, symbols: Sequence[Symbol]) -> int:
    return symbols.index(symbols_of(extent)[0]) if varies(extent) else -1


def expression(extent: Extent | Factor, size_of: Callable[[Symbol], str]) -> str:
    """In 64 bits, as C and CUDA both read it."""
    if isinstance(extent, Symbol):
        return f"({size_of(extent)} / {extent.multiple_of})"
    if isinstance(extent, Size):
        terms = ([f"{n}LL", *(expression(f, size_of) for f in fs)] for fs, n in extent.terms)
        return f"({' + '.join(' * '.join(term) for term in terms)})"
    if isinstance(extent, int | np.integer):
        return f"{extent}LL"
    function = {"//": "mb_quotient", "min": "mb_smaller", "max": "mb_larger"}[extent.op]
    return f"{function}({expression(extent.left, size_of)}, {expression(extent.right, size_of)})"
