"""What a graph needs of its sizes. It has to hold over their whole ranges, so no library checks it."""

from collections.abc import Callable, Sequence

import numpy as np

from modelbuild_compiler.errors import DimensionError
from modelbuild_compiler.sizes import Extent, evaluate, lower, many_sizes, symbols_of, typical, upper, varies


class TooSmall(DimensionError):
    """One dimension's range begins too low. From `least` on, this requirement holds."""

    def __init__(self, message: str, name: str, least: int) -> None:
        super().__init__(message)
        self.name, self.least = name, least


def require(margin: Extent, problem: str) -> None:
    """Refuses ranges in which `margin` can be negative. What rests on a count is up to the values."""
    if lower(margin) < 0 and all(symbol.declared for symbol in symbols_of(margin)):
        _refuse([margin], lambda value: value < 0, lambda _: problem)


def require_within(part: Extent, whole: Extent) -> None:
    """Unlike `require`, this holds of counts too."""
    if lower(whole - part) < 0:
        _refuse([part, whole], np.greater, lambda a, b: f"it indexes {a} elements of an axis of {b}")


def require_equal(left: Extent, right: Extent) -> None:
    def problem(a: int, b: int) -> str:
        return f"{left} and {right} have to be equal, but are {a} and {b}"

    if left != right:
        _refuse([left, right], np.not_equal, problem)


def agreed_shape(*shapes: Sequence[Extent]) -> tuple[Extent, ...]:
    """The shape that these broadcast to."""
    rank, result = max(map(len, shapes), default=0), []
    for column in zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True):
        first, *others = [extent for extent in column if extent != 1] or [1]
        for other in others:
            require_equal(first, other)
        result.append(first)
    return tuple(result)


class KnownSizes:
    """Gives one formula for all that are equal at every size in range: the first that it met."""

    def __init__(self) -> None:
        self._alike: dict[tuple[int, int], list[Extent]] = {}
        self._chosen: dict[Extent, Extent] = {}

    def __call__(self, extent: Extent) -> Extent:
        if not varies(extent) or lower(extent) == upper(extent):
            return upper(extent)
        if extent not in self._chosen:
            greatest = int(evaluate(extent, {symbol: symbol.max for symbol in symbols_of(extent)}))
            alike = self._alike.setdefault((typical(extent), greatest), [])
            equal = (o for o in alike if not np.any(evaluate(o - extent, many_sizes(symbols_of(o - extent)))))
            self._chosen[extent] = next(equal, extent)
            alike += [extent] * (self._chosen[extent] == extent)
        return self._chosen[extent]


def _refuse(extents: Sequence[Extent], fails: Callable[..., np.ndarray], problem: Callable[..., str]) -> None:
    symbols = symbols_of(*extents)
    sizes = many_sizes(symbols)
    failing = np.asarray(fails(*(evaluate(extent, sizes) for extent in extents)))
    if not failing.any():
        return
    first = np.unravel_index(failing.argmax(), failing.shape)
    at = {symbol: int(sizes[symbol].flat[place]) for symbol, place in zip(symbols, first, strict=True)}
    message = problem(*(int(evaluate(extent, at)) for extent in extents))
    if not symbols:
        raise DimensionError(message)
    message += " when " + " and ".join(f"{symbol.name} = {size}" for symbol, size in at.items())
    if len(symbols) > 1:
        raise DimensionError(f"{message}. Dimensions that are always equal need one name.")
    count, (symbol,) = int(failing.sum()), symbols
    if count < failing.size - 1 and failing[:count].all():
        raise TooSmall(f"{message}.", symbol.name, int(sizes[symbol][count]))
    working = sizes[symbol][~failing].tolist()
    if len(working) < 2:
        raise DimensionError(f"{message}. The model fixes this dimension, so it cannot have a range.")
    if failing[-count:].all():
        raise DimensionError(f"{message}. In `dims`, its max can be at most {working[-1]}.")
    listed = ", ".join(map(str, working[:4]))
    raise DimensionError(f"{message}. It holds at {listed} and so on: set multiple_of in `dims`.")
