"""Winograd's transform of a filter, for products that do it as they go.

A transformed weight is the filter's polynomial at a pair of points. For one point of the rows, three of its
coefficients stay in registers, and give those of all the points of the columns in turn. The factors that
belong to each point are left to the end.
"""

from collections.abc import Callable, Iterator, Sequence

from tvm import tirx

from modelbuild_compiler.codegen.writer import Expr, Writer, element, index, number, scalar
from modelbuild_compiler.ir.winograd import matrices, points_of


def runs_of_points(count: int) -> tuple[tuple[int, int, int | None], ...]:
    """Each run's first point, its length, and for 0 and infinity the one row of the filter that they read."""
    return (0, 1, 0), (1, count - 2, None), (count - 1, 1, 2)


def factors_of(count: int) -> list[float]:
    *finite, last = matrices(count - 2)[1]
    return [*(row[0] for row in finite), last[2]]


def _exactly(value: float, dtype: str) -> float:
    return value if dtype == "float32" else round(value)


def chosen(writer: Writer, position: Expr, options: Sequence[float], dtype: str = "float32") -> Expr:
    value, *others = (scalar(_exactly(option, dtype), dtype) for option in options)
    for n, option in enumerate(others, 1):
        value = tirx.Select(tirx.EQ(index(position), index(n)), option, value)
    return writer.let(value)


def across_columns(
    writer: Writer, tap: Callable[[int, int], Expr], count: int, alone: int | None, point: Expr
) -> Iterator[Expr]:
    """The weights for each point of the columns, at `point` of the rows, or from the row that is `alone`."""
    low, middle, high = (
        writer.let((tap(2, n) * point + tap(1, n)) * point + tap(0, n) if alone is None else tap(alone, n))
        for n in range(3)
    )
    evens: dict[float, Expr] = {}
    for at in points_of(count - 2):
        if not at:
            yield low
            continue
        if abs(at) not in evens:
            evens[abs(at)] = writer.let(high * number(_exactly(at * at, element(high)), high) + low)
        term = middle * number(_exactly(abs(at), element(middle)), middle)
        yield writer.let(term + evens[at] if at > 0 else evens[-at] - term)
    yield high
