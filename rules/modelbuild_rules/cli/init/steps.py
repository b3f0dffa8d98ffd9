"""What the trial steps of `modelbuild init` take and report."""

from dataclasses import dataclass
from typing import Any

from modelbuild_rules.shared.contracts import Arguments, Results


@dataclass(frozen=True, kw_only=True)
class GraphArguments(Arguments):
    path: str
    dims: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class ModuleArguments(Arguments):
    model: str
    args: dict[str, Any]
    #: As the `inputs` of an `onnx` target are written. None are given when they are to be guessed.
    inputs: list[dict[str, Any]]
    dims: dict[str, int]
    #: What the checkpoint's config.json and preprocessor_config.json hold, and the shapes of its tensors.
    config: dict[str, Any]
    preprocessor: dict[str, Any]
    shapes: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class SizeResults(Results):
    #: For the libraries: a size, or the table of a range.
    dims: dict[str, Any]
    #: For the model's check.
    sample_dims: dict[str, int]
    #: What was assumed, for the user to check.
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class ModuleResults(SizeResults):
    args: dict[str, Any]
    drop: list[str]
    inputs: list[dict[str, Any]]
    takes_config: bool
