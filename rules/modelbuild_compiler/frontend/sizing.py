"""Arithmetic on shapes that vary. It is done on formulas, so that a result's shape is a formula too."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper

from modelbuild_compiler.frontend.extents import sliced
from modelbuild_compiler.frontend.folding import fold
from modelbuild_compiler.frontend.node import Sizes, dtype, is_ranged, shape
from modelbuild_compiler.sizes import (
    Extent,
    Symbol,
    Undecided,
    bounds,
    evaluate,
    is_less,
    is_same,
    larger,
    lower,
    many_sizes,
    select,
    smaller,
    symbols_of,
    truncated,
    varies,
)

#: Larger tensors are data, whatever they were computed from.
_LONGEST = 64
#: These only move the elements of their first input.
_MOVES = "Expand Flatten Gather GatherElements Identity Reshape Split Squeeze Tile Transpose Unsqueeze"
_ON_INTEGERS: dict[str, Callable[..., Extent]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": truncated,
    "Mod": operator.mod,
    "Neg": operator.neg,
    "Abs": abs,
    "Min": lambda *extents: reduce(smaller, extents),
    "Max": lambda *extents: reduce(larger, extents),
    "Equal": is_same,
    "Less": is_less,
    "Greater": lambda left, right: is_less(right, left),
    "LessOrEqual": lambda left, right: is_less(left, right + 1),
    "GreaterOrEqual": lambda left, right: is_less(right, left + 1),
    "Not": lambda truth: 1 - truth,
    "And": operator.mul,
    "Or": larger,
    "Where": select,
}
_REDUCTIONS = {
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
    "ReduceMin": smaller,
    "ReduceMax": larger,
}


@dataclass(frozen=True)
class Ratio:
    """A float that was computed from sizes: exactly `top / bottom`, and as the model rounds it."""

    top: Extent
    bottom: Extent
    rounded: Callable[[Mapping[Symbol, Any]], Any]

    def __post_init__(self) -> None:
        if lower(self.bottom) < 1 or max(map(abs, (*bounds(self.top), *bounds(self.bottom)))) >> 48:
            raise Undecided("it computes a size in floats that no fraction follows")

    @staticmethod
    def of(value: Any, kind: str) -> "Ratio":
        if isinstance(value, Ratio):
            return Ratio(value.top, value.bottom, lambda at: np.asarray(value.rounded(at), kind))
        if not isinstance(value, float):
            return Ratio(value, 1, lambda at: np.asarray(evaluate(value, at), kind))
        near = (Fraction(value).limit_denominator(limit) for limit in (1000, 1 << 24) if np.isfinite(value))
        exact = next(
            (each for each in near if np.asarray(float(each), kind) == np.asarray(value, kind)), None
        )
        if exact is None:
            raise Undecided(f"it computes a size from {value}")
        return Ratio(exact.numerator, exact.denominator, lambda _: np.asarray(value, kind))

    def combined(self, op: str, other: "Ratio") -> "Ratio":
        a, b, c, d = self.top, self.bottom, other.top, other.bottom
        function, top, bottom = {
            "Add": (np.add, a * d + c * b, b * d),
            "Sub": (np.subtract, a * d - c * b, b * d),
            "Mul": (np.multiply, a * c, b * d),
            "Div": (np.divide, a * d, b * c),
        }[op]
        return Ratio(top, bottom, lambda at: function(self.rounded(at), other.rounded(at)))

    def whole(self, op: str) -> Extent:
        """Rounded by Floor, by Ceil or by Cast. The formula has to give what the floats do."""
        function, divide = {
            "Floor": (np.floor, operator.floordiv),
            "Ceil": (np.ceil, lambda top, bottom: -(-top // bottom)),
            "Cast": (np.trunc, truncated),
        }[op]
        extent, sizes = divide(self.top, self.bottom), many_sizes(symbols_of(self.top, self.bottom))
        try:
            exact = bool(np.all(function(self.rounded(sizes)) == evaluate(extent, sizes)))
        except KeyError:
            # A symbol has cancelled out of the fraction, but not out of the floats.
            exact = False
        if not exact:
            raise Undecided(f"it computes a size in floats, whose rounding errors part it from {extent}")
        return extent


def fold_sizes(node: onnx.NodeProto, inputs: Sequence[Any], opset: int) -> list[Any] | None:
    """The node's results, if they follow from constants and from shapes, of which some vary."""
    attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
    if node.op_type in ("Shape", "Size") and is_ranged(inputs[0]):
        extents = shape(inputs[0])
        kept = extents[attributes.get("start", 0) : attributes.get("end")]
        return [_value(np.array(prod(extents) if node.op_type == "Size" else kept, object), "int64")]
    given = [value for value in inputs if value is not None]
    if node.domain or not any(isinstance(value, Sizes) for value in given):
        return None
    if not all(isinstance(value, Sizes | np.ndarray) and prod(shape(value)) <= _LONGEST for value in given):
        return None
    if node.op_type in ("Concat", "Slice", *_MOVES.split()):
        return _moved(node, inputs, attributes, opset)
    try:
        result = _computed(node.op_type, given, attributes)
    except Undecided:
        return None
    return None if result is None else [result]


def _moved(node: onnx.NodeProto, inputs: Sequence[Any], attributes: dict[str, Any], opset: int) -> Any:
    """The node is run on the positions of the elements."""
    count = len(inputs) if node.op_type == "Concat" else 1
    if any(isinstance(value, Sizes) for value in inputs[count:]):
        return None
    elements: list[Any] = []
    positions = []
    for array in map(_elements, inputs[:count]):
        positions.append(np.arange(len(elements), len(elements) + array.size).reshape(array.shape))
        elements.extend(array.flat)
    results = (
        [_slice(positions[0], inputs[1:], attributes)]
        if node.op_type == "Slice"
        else fold(node, [*positions, *inputs[count:]], opset)
    )
    if results is None or any(result.size > _LONGEST for result in results):
        return None
    return [
        _value(np.array(elements, object)[result.astype("int64")], dtype(inputs[0])) for result in results
    ]


def _slice(array: np.ndarray, inputs: Sequence[Any], attributes: dict[str, Any]) -> np.ndarray:
    names = ("starts", "ends", "axes", "steps")
    given = attributes | {n: v.tolist() for n, v in zip(names, inputs, strict=False) if v is not None}
    count = len(given["starts"])
    given = {"axes": range(count), "steps": [1] * count} | given
    for start, stop, axis, step in zip(*(given[name] for name in names), strict=True):
        first, length = sliced(array.shape[axis], max(start, -array.shape[axis]), stop, step)
        array = np.take(array, first + step * np.arange(length), axis)
    return array


def _computed(op: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
    def each(function: Callable[..., Any], kind: str, operands: Sequence[Any] = inputs) -> Any:
        return _value(np.frompyfunc(function, len(operands), 1)(*map(_elements, operands)), kind)

    kind = dtype(inputs[-1] if op == "Where" else inputs[0])
    if op in ("Cast", "CastLike"):
        to = dtype(inputs[1]) if op == "CastLike" else helper.tensor_dtype_to_np_dtype(attributes["to"]).name
        if to in ("float32", "float64"):
            return each(lambda value: Ratio.of(value, to), to, inputs[:1])
        if to in ("int32", "int64") and "float" in kind:
            return each(lambda value: Ratio.of(value, kind).whole("Cast"), to, inputs[:1])
        if to == "bool" and "float" not in kind:
            return each(lambda value: 1 - is_same(value, 0), to, inputs[:1])
        return each(lambda value: value, to, inputs[:1]) if to in ("int32", "int64") else None
    if "float" in kind:
        if op in ("Floor", "Ceil"):
            return each(lambda value: Ratio.of(Ratio.of(value, kind).whole(op), kind), kind)
        if op in ("Add", "Sub", "Mul", "Div"):
            return each(lambda left, right: Ratio.of(left, kind).combined(op, Ratio.of(right, kind)), kind)
        return None
    if op in _REDUCTIONS and len(shape(inputs[0])) == 1 and not attributes.get("noop_with_empty_axes"):
        total = reduce(_REDUCTIONS[op], inputs[0].values)
        return _value(np.array([total] if attributes.get("keepdims", 1) else total, object), kind)
    if op in _ON_INTEGERS and not attributes.get("fmod"):
        return each(_ON_INTEGERS[op], "bool" if op.startswith(("Equal", "Less", "Greater")) else kind)
    return None


def _elements(value: Any) -> np.ndarray:
    if isinstance(value, Sizes):
        return value.values
    return (value.astype("int64") if value.dtype == "bool" else value).astype(object)


def _value(elements: Any, kind: str) -> Any:
    """An ordinary array, if no element varies."""
    array = np.array(elements, object)
    for place, element in np.ndenumerate(array):
        if isinstance(element, Ratio) and not varies(element.top, element.bottom):
            array[place] = element.top / element.bottom
    fixed = not any(varies(element) or isinstance(element, Ratio) for element in array.flat)
    if fixed:
        return array.astype(kind)
    if "float" in kind:
        array = np.array(np.frompyfunc(lambda value: Ratio.of(value, kind), 1, 1)(array), object)
    return Sizes(array, kind)
