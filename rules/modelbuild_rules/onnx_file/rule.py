"""The `onnx_file` rule: takes an existing ONNX model, and brings it to the form that later rules expect."""

import posixpath
from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field

from modelbuild.api import Output, Planning, PythonRule, SourcePath, Step
from modelbuild_rules.onnx_file.steps import ImportArguments
from modelbuild_rules.shared.checks.attributes import ONNX_PRELOAD, ONNX_TOOLS, Check
from modelbuild_rules.shared.checks.views import CHECK_VIEWS


class OnnxFile(PythonRule):
    """An ONNX model that was made elsewhere."""

    rule: ClassVar[str] = "onnx_file"
    provides: ClassVar[str] = "onnx"
    metric_views = CHECK_VIEWS

    path: SourcePath
    """The `.onnx` file. Its external data, if any, lies where the file says."""
    dims: dict[str, Annotated[int, Field(ge=1)]] = Field(default_factory=dict)
    """The size of seeded samples, for dynamic dimensions. They stay dynamic."""
    check: Check = Field(default_factory=Check)

    def steps(self, planning: Planning) -> list[Step]:
        path = self.path.path
        if not posixpath.isabs(path):
            path = posixpath.relpath(path, planning.folder or ".")
        read = Step(
            "import",
            "modelbuild_rules.onnx_file.normalize:normalize",
            args=ImportArguments(path=path, dims=self.dims).json(),
            inputs={"path": self.path},
            links=["path"],
            tools=ONNX_TOOLS,
            # Only the model names its external data, so those files are discovered as the step opens them.
            user_code=self.user_code(planning),
            preload=ONNX_PRELOAD,
        )
        check = replace(
            read,
            name="check",
            function="modelbuild_rules.onnx_file.normalize:verify",
            inputs={**read.inputs, "model": Output("import")},
            publish=False,
        )
        return [read, self.check.attach(check, self, planning)]
