"""What a converter is given. These converters go before TVM's, where those are missing, wrong or opaque."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx
from tvm import relax

from modelbuild_compiler.errors import CompileError

#: A Relax expression.
Expr = Any


@dataclass(frozen=True)
class Node:
    builder: relax.BlockBuilder
    opset: int
    proto: onnx.NodeProto
    inputs: list[Any]
    attributes: dict[str, Any]

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def __getitem__(self, position: int) -> Expr:
        value = self.inputs[position]
        return relax.const(value, value.dtype.name) if isinstance(value, np.ndarray) else value

    def known(self, position: int, default: Any = None) -> Any:
        """The values of an input that decides a shape, as Python numbers."""
        if not self.has(position):
            return default
        if not isinstance(self.inputs[position], np.ndarray):
            raise CompileError(
                f"its input {self.proto.input[position]} must not depend on the model's inputs"
            )
        return self.inputs[position].tolist()

    def scalar(self, position: int, default: Any = None) -> Any:
        """As `known`, for one number, which some exporters wrap in a list."""
        return np.ravel(self.known(position, default))[0].item()

    def number(self, value: float) -> Expr:
        """A constant of the first input's type."""
        return relax.const(value, dtype(self.inputs[0]))

    def get(self, name: str, default: Any = None) -> Any:
        value = self.attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def emit(self, value: Expr) -> Expr:
        return self.builder.emit(value)


#: Gives an expression, a list of them, or None to leave the node to TVM.
Converter = Callable[[Node], Any]
CONVERTERS: dict[str, Converter] = {}
_Converter = TypeVar("_Converter", bound=Converter)


def converts(*operators: str) -> Callable[[_Converter], _Converter]:
    def register(converter: _Converter) -> _Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register


def shape(value: Any) -> tuple[int, ...]:
    return value.shape if isinstance(value, np.ndarray) else tuple(map(int, value.ty.shape.values))


def dtype(value: Any) -> str:
    return value.dtype.name if isinstance(value, np.ndarray) else str(value.ty.dtype)
