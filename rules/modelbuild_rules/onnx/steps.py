"""What the steps of `onnx` take and report."""

from dataclasses import dataclass
from typing import Any

from modelbuild_rules.shared.contracts import Arguments, Results

#: The input that is a TorchScript or `.pt2` file.
STORED = "stored"


@dataclass(frozen=True, kw_only=True)
class DeclaredInput:
    name: str
    shape: tuple[int | str, ...]
    dtype: str
    range: tuple[float, float] | None = None


@dataclass(frozen=True, kw_only=True)
class ExportArguments(Arguments):
    """For `export`, and for every step that constructs the model as it does."""

    model: str
    args: dict[str, Any]
    inputs: list[DeclaredInput]
    outputs: list[str] | None = None
    dims: dict[str, int]
    opset: int


@dataclass(frozen=True, kw_only=True)
class LoadingResults(Results):
    """What had to be reconciled to load the weights."""

    prefix_added: str | None
    prefix_removed: str | None
    tied_restored: list[str] | None
    keys_ignored: list[str] | None
    weights_folded: list[str] | None


@dataclass(frozen=True, kw_only=True)
class ExportResults(Results):
    opset: int


@dataclass(frozen=True, kw_only=True)
class QuantizedResults(Results):
    """For a model from quantization-aware training."""

    int8_layers: int
    float_layers: list[str]


@dataclass(frozen=True, kw_only=True)
class HalfArguments(Arguments):
    keep_fp32: list[str]
