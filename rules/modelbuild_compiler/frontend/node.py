"""What a converter is given. These converters go before TVM's, where those are missing, wrong or opaque."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import onnx
from tvm import ir, relax

from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.extents import extent_of, settled
from modelbuild_compiler.frontend.primitives import Counts
from modelbuild_compiler.sizes import Extent, varies

#: A Relax expression.
Expr = Any
_APPLIED_OPSET = 23


@dataclass(frozen=True, eq=False)
class Sizes:
    """A small tensor that is known as formulas: `values` are extents, or for floats `sizing.Ratio`s."""

    values: np.ndarray
    dtype: str


@dataclass(frozen=True)
class Node:
    builder: relax.BlockBuilder
    opset: int
    proto: onnx.NodeProto
    inputs: list[Any]
    attributes: dict[str, Any]
    counts: Counts
    #: Imports a graph of some opset with these inputs, and gives its outputs.
    inline: Callable[[onnx.GraphProto, int, Sequence[Any]], list[Any]]

    @property
    def result(self) -> str:
        return self.proto.output[0]

    def is_known(self, position: int) -> bool:
        """Whether `known` can answer."""
        return not self.has(position) or isinstance(self.inputs[position], np.ndarray | Sizes)

    def identity(self, position: int) -> object:
        """Equal for inputs that are the same value."""
        value = self.inputs[position]
        return value if isinstance(value, ir.Var) else None

    def value(self, value: Any) -> Expr:
        """Anything that the importer holds, as a variable."""
        return self.emit(expression(value))

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def optional(self, position: int) -> Any:
        return self.inputs[position] if self.has(position) else None

    def __getitem__(self, position: int) -> Expr:
        value = self.inputs[position]
        return self.emit(tensor(value)) if isinstance(value, Sizes) else expression(value)

    def known(self, position: int, default: Any = None) -> Any:
        """The values of an input that decides a shape, as Python numbers, or extents that vary."""
        if not self.has(position):
            return default
        if isinstance(self.inputs[position], Sizes):
            return self.inputs[position].values.tolist()
        if not isinstance(self.inputs[position], np.ndarray):
            raise CompileError(
                f"its input {self.proto.input[position]} must not depend on the model's inputs"
            )
        return self.inputs[position].tolist()

    def scalar(self, position: int, default: Any = None) -> Any:
        """As `known`, for one number, which some exporters wrap in a list."""
        return np.ravel(self.known(position, default)).tolist()[0]

    def number(self, value: float) -> Expr:
        """A constant of the first input's type."""
        return relax.const(value, dtype(self.inputs[0]))

    def get(self, name: str, default: Any = None) -> Any:
        value = self.attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def emit(self, value: Expr) -> Expr:
        return settled(self.builder, value)

    def apply(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """The result of another ONNX operator, or a list of several, as the importer holds them."""
        given = [f"{self.result} input {n}" for n in range(len(inputs))]
        results = [self.result, *(f"{self.result} {n}" for n in range(1, outputs))]
        names = [name * (value is not None) for name, value in zip(given, inputs, strict=True)]
        graph = onnx.GraphProto(
            node=[onnx.helper.make_node(operator, names, results, self.proto.name, **attributes)],
            input=[onnx.ValueInfoProto(name=name) for name in given],
            output=[onnx.ValueInfoProto(name=name) for name in results],
        )
        found = self.inline(graph, _APPLIED_OPSET, inputs)
        return found[0] if outputs == 1 else found


#: Gives an expression, a list of them, or None to leave the node to TVM.
Converter = Callable[[Node], Any]
CONVERTERS: dict[str, Converter] = {}
#: These go first if an input's shape varies, or its values are sizes that do.
RANGED_CONVERTERS: dict[str, Converter] = {}
_Converter = TypeVar("_Converter", bound=Converter)


def converts(*operators: str, table: dict[str, Converter] = CONVERTERS) -> Callable[[_Converter], _Converter]:
    def register(converter: _Converter) -> _Converter:
        table.update(dict.fromkeys(operators, converter))
        return converter

    return register


def converts_ranged(*operators: str) -> Callable[[_Converter], _Converter]:
    return converts(*operators, table=RANGED_CONVERTERS)


def shape(value: Any) -> tuple[Extent, ...]:
    if isinstance(value, np.ndarray | Sizes):
        return (value.values if isinstance(value, Sizes) else value).shape
    return tuple(map(extent_of, value.ty.shape.values))


def dtype(value: Any) -> str:
    return str(value.dtype if isinstance(value, np.ndarray | Sizes) else value.ty.dtype)


def is_ranged(value: Any) -> bool:
    """Whether a value's shape varies, or its elements are sizes that do."""
    if isinstance(value, ir.Tuple):
        return any(map(is_ranged, value.fields))
    shaped = isinstance(value, ir.Expr) and isinstance(value.ty, relax.TensorType)
    return isinstance(value, Sizes) or (shaped and varies(*shape(value)))


def expression(value: Any) -> Expr:
    return tensor(value) if isinstance(value, np.ndarray | Sizes) else value


def tensor(value: Any, kind: str = "int64") -> Expr:
    """Of an array or `Sizes`, which have a type of their own, or of numbers or extents."""
    if isinstance(value, np.ndarray):
        return relax.const(value, value.dtype.name)
    array, kind = (value.values, value.dtype) if isinstance(value, Sizes) else (np.array(value, object), kind)
    if array.size and hasattr(array.flat[0], "top"):
        parts = (np.frompyfunc(attrgetter(name), 1, 1)(array) for name in ("top", "bottom"))
        return relax.op.divide(*(tensor(Sizes(np.array(part, object), kind)) for part in parts))
    if not varies(*array.flat):
        return tensor(array.astype(kind))
    flat = relax.op.shape_to_tensor(relax.ShapeExpr(list(array.flat)))
    return relax.op.reshape(
        flat if kind == "int64" else relax.op.astype(flat, kind), relax.ShapeExpr(array.shape)
    )


def positions(count: Extent, kind: str = "int64") -> Expr:
    return numbered([count], kind)


def numbered(extents: Sequence[Extent], kind: str = "int64") -> Expr:
    """A tensor that holds 0, 1, 2 and so on."""
    if not varies(*extents):
        return tensor(np.arange(prod(extents), dtype=kind).reshape(extents))
    return relax.op.reshape(relax.op.astype(relax.op.arange(0, prod(extents), 1, "int64"), kind), extents)


def filled(extents: Sequence[Extent], value: float, kind: str) -> Expr:
    if not varies(*extents):
        return tensor(np.full(extents, value, kind))
    return relax.op.broadcast_to(tensor(value, kind), extents)
