"""The `onnx` rule: exports a PyTorch model with its weights, and compares the graph with PyTorch."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, JsonValue, Tag, field_validator

from modelbuild.api import (
    Attributes,
    BadAttribute,
    Dep,
    Input,
    Needs,
    Output,
    Planning,
    PythonName,
    PythonRule,
    Source,
    SourcePath,
    Step,
    suggest,
)
from modelbuild_rules.onnx.steps import STORED, DeclaredInput, ExportArguments, HalfArguments
from modelbuild_rules.shared.checks.attributes import ONNX_PRELOAD, ONNX_TOOLS, Check
from modelbuild_rules.shared.checks.views import CHECK_VIEWS
from modelbuild_rules.shared.contracts import from_json

_MODEL_FILES = ("model.onnx", "model.onnx.data")
#: The first that has `Attention`.
_GENERATORS_OPSET = 23

Name = Annotated[str, Field(min_length=1)]


def _form_of_model(value: object) -> str:
    return "<file>" if isinstance(value, str) and ":" not in value and not value.endswith(".py") else "<code>"


Model = Annotated[
    Annotated[PythonName, Tag("<code>")] | Annotated[SourcePath, Tag("<file>")], Discriminator(_form_of_model)
]


class ModelInput(Attributes):
    name: Name
    """Kept exactly. It binds to the parameter of `forward` with this name, or else by position."""
    shape: list[Any]
    """Sizes, and names for the dimensions that are dynamic."""
    dtype: Literal["float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"] = (
        "float32"
    )
    range: (
        Annotated[list[Annotated[float, Field(allow_inf_nan=False)]], Field(min_length=2, max_length=2)]
        | None
    ) = None
    """The least and the greatest value of seeded samples."""

    @field_validator("shape")
    @classmethod
    def _sizes_or_names(cls, shape: list[Any]) -> list[Any]:
        for dim in shape:
            if not ((type(dim) is int and dim > 0) or (isinstance(dim, str) and dim.isidentifier())):
                raise ValueError(f'expected a positive size, or a name such as "batch", but found {dim!r}')
        return shape

    @field_validator("range")
    @classmethod
    def _ascending(cls, bounds: list[float]) -> list[float]:
        if bounds[0] > bounds[1]:
            raise ValueError(f"expected [least, greatest], but found {bounds}")
        return bounds


class Onnx(PythonRule):
    """Exports a PyTorch model to ONNX."""

    rule: ClassVar[str] = "onnx"
    provides: ClassVar[str] = "onnx"
    metric_views = CHECK_VIEWS

    model: Model
    """`file.py:callable` or `module:callable` that returns the module; or a TorchScript or `.pt2` file."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for `model`."""
    config: Annotated[Dep | Source, Needs("checkpoint", "files", or_path=True)] | None = None
    """For `transformers` models: a `config.json`, or a folder or target that holds one."""
    weights: Annotated[Dep, Needs("weights")] | None = None
    """A `weights` target. A TorchScript or `.pt2` file holds its own."""
    task: Literal["generate"] | None = None
    """`generate` exports one step of a `transformers` model with its caches, and needs no `inputs`."""
    inputs: Annotated[list[ModelInput], Field(min_length=1)] | None = None
    outputs: Annotated[list[Name], Field(min_length=1)] | None = None
    """Names for the outputs in order, or a choice among those that the model names itself."""
    dims: dict[str, Annotated[int, Field(ge=1)]] = Field(default_factory=dict)
    """A size at which the model runs, for dynamic dimensions. They stay dynamic."""
    opset: Annotated[int, Field(ge=7)] = 20
    """A generator has at least 23."""
    precision: Literal["fp32", "fp16"] = "fp32"
    """`fp16` halves the weights. Inputs and outputs keep their declared types."""
    keep_fp32: list[Name] = Field(default_factory=list)
    """In an fp16 model, the modules, nodes or operators that stay float32, or globs of those."""
    check: Check = Field(default_factory=Check)

    def steps(self, planning: Planning) -> list[Step]:
        self._check_task()
        self._check_names()
        if self.keep_fp32 and self.precision != "fp16":
            raise BadAttribute("keep_fp32", '`keep_fp32` is for precision = "fp16"')
        steps, sources = [], self._sources()
        links, reference = list(sources), "" if isinstance(self.model, Source) else self.model.text
        if self.config:
            # Picked out by itself, so that the export does not depend on the rest of a checkpoint.
            function = "modelbuild_rules.onnx.config:extract"
            steps.append(
                Step("config", function, inputs={"config": self.config}, links=["config"], publish=False)
            )
            sources["config"] = Output("config")
        transformers = ["transformers"] if self.config or reference.startswith("transformers:") else []
        args = ExportArguments(
            model=reference,
            args=self.args,
            inputs=[from_json(DeclaredInput, spec.model_dump()) for spec in self.inputs or ()],
            outputs=self.outputs,
            dims=self.dims,
            opset=max(self.opset, _GENERATORS_OPSET) if self.task else self.opset,
        )
        export = Step(
            "export",
            "modelbuild_rules.onnx.export:export",
            args=args.json(),
            inputs=sources,
            tools=[*ONNX_TOOLS, "onnx-ir", "onnxscript", "safetensors", "torch", *transformers],
            env=self.env,
            user_code=self.user_code(planning),
            links=links,
            preload=["modelbuild_rules.onnx.warm"],
            publish=False,
        )
        if self.task:
            return [*steps, *self._of_generator(export, planning)]
        steps.append(export)
        graphs: dict[str, Input] = {"model": Output("export", _MODEL_FILES)}
        if self.precision == "fp16":
            function = "modelbuild_rules.onnx.half:convert"
            steps.append(
                Step(
                    "fp16",
                    function,
                    HalfArguments(keep_fp32=self.keep_fp32).json(),
                    inputs=graphs,
                    tools=ONNX_TOOLS,
                    preload=ONNX_PRELOAD,
                    publish=False,
                )
            )
            graphs = {"model": Output("fp16"), "float": graphs["model"]}
        check = replace(
            export,
            name="check",
            function="modelbuild_rules.onnx.verify:verify",
            inputs={**sources, **graphs, "expected": Output("export", ("expected.npz",))},
            forward=["model"],
            # The export leaves PyTorch's results for the seeded samples, so only a dataset needs torch again.
            preload=export.preload if self.check.data else ONNX_PRELOAD,
        )
        return [*steps, self.check.attach(check, self, planning)]

    def _of_generator(self, export: Step, planning: Planning) -> list[Step]:
        assert self.config
        package = "modelbuild_rules.onnx.generation"
        given = {"config": self.config}
        companions = Step(
            "companions", f"{package}.settings:extract", inputs=given, links=["config"], publish=False
        )
        check = replace(
            export,
            name="check",
            function=f"{package}.verify:verify",
            inputs={**export.inputs, "model": Output("export")},
            forward=["model"],
        )
        inputs = {**export.inputs, "companions": Output("companions")}
        export = replace(export, function=f"{package}.export:export", inputs=inputs)
        return [companions, export, self.check.attach(check, self, planning)]

    def _check_task(self) -> None:
        if not self.task:
            if not self.inputs:
                raise BadAttribute("inputs", '`inputs` is missing. Only task = "generate" does without.')
            return
        if not self.config:
            raise BadAttribute("task", 'generation is for `transformers` models: add config = ":checkpoint"')
        for name in ("inputs", "outputs", "dims", "keep_fp32"):
            if getattr(self, name):
                raise BadAttribute(name, f'task = "generate" takes no `{name}`')
        if self.precision != "fp32":
            raise BadAttribute(
                "precision", 'a generator is made smaller by `quantize`, with mode = "weights"'
            )
        if self.check.max_latency_ms is not None:
            raise BadAttribute("check.max_latency_ms", "for a generator, set this on its library")

    def _sources(self) -> dict[str, Input]:
        if not isinstance(self.model, Source):
            if not self.weights:
                raise BadAttribute("weights", 'a model that is code needs `weights`, such as ":weights"')
            return {"weights": self.weights}
        for attribute in ("weights", "args", "config"):
            if getattr(self, attribute):
                raise BadAttribute(
                    "model",
                    f"`{attribute}` is for a model that is 'file.py:name' or 'module:name'. "
                    "A TorchScript or .pt2 file is complete in itself.",
                )
        return {STORED: self.model}

    def _check_names(self) -> None:
        names = [spec.name for spec in self.inputs or ()]
        for attribute, listed in ("inputs", names), ("outputs", names + (self.outputs or [])):
            if repeated := [name for name in listed if listed.count(name) > 1]:
                raise BadAttribute(attribute, f"'{repeated[0]}' names two of the inputs and outputs")
        dynamic = {dim for spec in self.inputs or () for dim in spec.shape if isinstance(dim, str)}
        for dim in self.dims:
            if dim not in dynamic:
                raise BadAttribute("dims", f"no input has the dimension '{dim}'. {suggest(dim, dynamic)}")
