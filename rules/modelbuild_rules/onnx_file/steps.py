"""What the steps of `onnx_file` take and report."""

from dataclasses import dataclass

from modelbuild_rules.shared.contracts import Arguments, Results


@dataclass(frozen=True, kw_only=True)
class ImportArguments(Arguments):
    #: From the build file's folder, where the step runs.
    path: str
    dims: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class ImportResults(Results):
    original_opset: int
    opset: int
    #: Each input's type and shape, by name.
    inputs: dict[str, str]
