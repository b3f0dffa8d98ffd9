"""The `onnx_file` rule: takes an existing ONNX model, and brings it to the form that later rules expect."""

import posixpath
from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field, JsonValue

from modelbuild.api import BadAttribute, Input, Output, Planning, PythonRule, SourcePath, Step
from modelbuild_rules.onnx_file.steps import DownloadArguments, ImportArguments
from modelbuild_rules.shared.checkpoints.hub import resolve_step, valid_id, valid_path
from modelbuild_rules.shared.checks.attributes import ONNX_PRELOAD, ONNX_TOOLS, Check
from modelbuild_rules.shared.checks.views import CHECK_VIEWS


class OnnxFile(PythonRule):
    """An ONNX model that was made elsewhere."""

    rule: ClassVar[str] = "onnx_file"
    provides: ClassVar[str] = "onnx"
    metric_views = CHECK_VIEWS

    path: SourcePath | None = None
    """The `.onnx` file. Its external data, if any, lies where the file says."""
    hub: Annotated[str, AfterValidator(valid_id)] | None = None
    """A model's id on the Hugging Face hub, in place of `path`."""
    revision: Annotated[str, Field(min_length=1)] | None = None
    """The branch, tag or commit of `hub`. The default is `main`."""
    file: Annotated[str, AfterValidator(valid_path)] | None = None
    """The `.onnx` file in `hub`."""
    fix: dict[str, JsonValue] = Field(default_factory=dict)
    """Values for inputs, which become constants."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    """Makes the model's random draws the same in every run, and on every runtime."""
    dims: dict[str, Annotated[int, Field(ge=1)]] = Field(default_factory=dict)
    """The size of seeded samples, for dynamic dimensions. They stay dynamic."""
    check: Check = Field(default_factory=Check)

    def steps(self, planning: Planning) -> list[Step]:
        path, source, fetching = self._source(planning)
        read = Step(
            "import",
            "modelbuild_rules.onnx_file.normalize:normalize",
            args=ImportArguments(path=path, dims=self.dims, fix=self.fix or None, seed=self.seed).json(),
            inputs=source,
            links=list(source),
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
        return [*fetching, read, self.check.attach(check, self, planning)]

    def _source(self, planning: Planning) -> tuple[str, dict[str, Input], list[Step]]:
        """The file's path, the input that holds it, and the steps that fetch it."""
        if self.hub:
            if self.path:
                raise BadAttribute("hub", "an ONNX file has either `path` or `hub`, not both")
            if not self.file:
                raise BadAttribute("hub", '`hub` needs the file in it, such as file = "onnx/model.onnx"')
            download = Step(
                "download",
                "modelbuild_rules.onnx_file.reading:download",
                args=DownloadArguments(hub=self.hub, file=self.file).json(),
                inputs={"commit": Output("resolve")},
                publish=False,
            )
            steps = [resolve_step(self.hub, self.revision), download]
            return self.file, {"download": Output("download")}, steps
        if not self.path:
            raise BadAttribute("path", "an ONNX file needs `path`, or `hub` and `file`")
        for name in ("revision", "file"):
            if getattr(self, name):
                raise BadAttribute(name, f"`{name}` goes with `hub`")
        path = self.path.path
        path = path if posixpath.isabs(path) else posixpath.relpath(path, planning.folder or ".")
        return path, {"path": self.path}, []
