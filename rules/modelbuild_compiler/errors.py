"""What a model or its settings can get wrong. Anything else raised by this package is a bug."""

from dataclasses import dataclass


class CompileError(Exception):
    """The model cannot be compiled as given. The message is written for its author."""


class DimensionError(CompileError):
    """`dims` leaves a dynamic dimension unbound, or names one that the model does not have."""


@dataclass(frozen=True)
class UnsupportedNode:
    operator: str
    name: str


class UnsupportedOperators(CompileError):
    """The model uses operators that cannot be compiled."""

    def __init__(self, nodes: list[UnsupportedNode]) -> None:
        super().__init__(nodes)
        self.nodes = nodes

    def __str__(self) -> str:
        names: dict[str, list[str]] = {}
        for node in self.nodes:
            names.setdefault(node.operator, []).append(node.name)
        lines = [f"  {operator}: {', '.join(nodes)}" for operator, nodes in sorted(names.items())]
        return "\n".join(["TVM cannot compile these operators (operator: nodes):", *lines])
