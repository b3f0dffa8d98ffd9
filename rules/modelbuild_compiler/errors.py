"""What a model or its settings can get wrong. Anything else raised by this package is a bug."""

from dataclasses import dataclass

_REWRITE = "Write that part of the model with other operators, or end the model before it."
SOURCE_FORM = "a CUDA library in source form"
USE_A_CUBIN = 'Install the extra `cuda`, and set gpu_code = "cubin".'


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

    def __init__(self, nodes: list[UnsupportedNode], as_source: bool = False) -> None:
        """`as_source` says that only a CUDA library's source form lacks them."""
        super().__init__(nodes, as_source)
        self.nodes, self.as_source = nodes, as_source

    @property
    def advice(self) -> str:
        if self.as_source:
            return USE_A_CUBIN
        if any(node.operator.startswith(("Random", "Bernoulli")) for node in self.nodes):
            return "A library draws no random numbers. Take them as an input, or give an onnx_file a `seed`."
        return _REWRITE

    def __str__(self) -> str:
        names: dict[str, list[str]] = {}
        for node in self.nodes:
            names.setdefault(node.operator, []).append(node.name)
        lines = [f"  {operator}: {', '.join(nodes)}" for operator, nodes in sorted(names.items())]
        refusal = f"{SOURCE_FORM} cannot have" if self.as_source else "TVM cannot compile"
        return "\n".join([f"{refusal} these operators (operator: nodes):", *lines])
