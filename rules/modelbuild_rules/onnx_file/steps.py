"""What the steps of `onnx_file` take and report."""

from dataclasses import dataclass
from typing import Any

from modelbuild_rules.shared.contracts import Arguments, Results


@dataclass(frozen=True, kw_only=True)
class DownloadArguments(Arguments):
    hub: str
    file: str


@dataclass(frozen=True, kw_only=True)
class ImportArguments(Arguments):
    #: From the build file's folder, where the step runs, or from the top of the input `download`.
    path: str
    dims: dict[str, int]
    fix: dict[str, Any] | None = None
    seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class ImportResults(Results):
    original_opset: int
    opset: int
    #: Each input's type and shape, by name.
    inputs: dict[str, str]
