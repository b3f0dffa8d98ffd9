"""What a model or its settings can get wrong. Anything else raised by this package is a bug."""

from dataclasses import dataclass

_REWRITE = "Write that part of the model with other operators, or end the model before it."


class CompileError(Exception):
    """The model cannot be compiled as given. The message is written for its author."""

    @property
    def advice(self) -> str | None:
        """What to do, unless the message says. One that has a cause is about a node that was refused."""
        return _REWRITE if self.__cause__ else None


class DimensionError(CompileError):
    """`dims` leaves a dynamic dimension unbound, or names one that the model does not have."""

    @property
    def advice(self) -> None:
        return None


@dataclass(frozen=True)
class UnsupportedNode:
    operator: str
    name: str


class UnsupportedOperators(CompileError):
    """The model uses operators that cannot be compiled."""

    def __init__(self, nodes: list[UnsupportedNode]) -> None:
        super().__init__(nodes)
        self.nodes = nodes

    @property
    def advice(self) -> str:
        if any(node.operator.startswith(("Random", "Bernoulli")) for node in self.nodes):
            return "A library draws no random numbers. Take them as an input, or give an onnx_file a `seed`."
        return _REWRITE

    def __str__(self) -> str:
        names: dict[str, list[str]] = {}
        for node in self.nodes:
            names.setdefault(node.operator, []).append(node.name)
        lines = [f"  {operator}: {', '.join(nodes)}" for operator, nodes in sorted(names.items())]
        return "\n".join(["TVM cannot compile these operators (operator: nodes):", *lines])
