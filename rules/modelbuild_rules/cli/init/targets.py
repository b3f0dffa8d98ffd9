"""Turns what the user gave `init` into targets: the model, and one library for each device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from modelbuild.api import Step, UsageError, UserCode, suggest
from modelbuild_rules.cli.init import sources
from modelbuild_rules.cli.init.steps import GraphArguments, ModuleArguments, ModuleResults, SizeResults
from modelbuild_rules.cli.init.toml import Targets
from modelbuild_rules.cli.inspect.kinds import classify
from modelbuild_rules.onnx.rule import ModelInput
from modelbuild_rules.shared.contracts import Arguments, from_json
from modelbuild_rules.shared.devices.table import BUILT_IN, HOST

#: Runs a step in a worker, and returns its metrics.
Perform = Callable[[Step], Mapping[str, Any]]


@dataclass(frozen=True)
class Request:
    source: str
    model: str | None
    select: str | None
    args: dict[str, Any]
    inputs: list[dict[str, Any]]
    dims: dict[str, int]
    devices: list[str]


@dataclass(frozen=True)
class Draft:
    targets: Targets
    #: The size or the range of each dynamic dimension in the libraries.
    dims: dict[str, Any]
    #: What was assumed, for the user to check.
    notes: list[str]


def draft(request: Request, perform: Perform) -> Draft:
    _validate(request)
    if found := sources.hub_id(request.source):
        result = _from_checkpoint(sources.from_hub(*found), request, perform)
    else:
        kind, path = classify(Path(request.source))
        if kind == "library":
            raise UsageError(
                f"{request.source} is a compiled library. Start from its checkpoint or ONNX file."
            )
        if kind == "onnx":
            result = _from_onnx(path, request, perform)
        else:
            result = _from_checkpoint(sources.from_disk(path, request.select), request, perform)
    for device in request.devices or [HOST]:
        library = {"rule": "tvm_library", "model": "//model:onnx", "device": device, "dims": result.dims}
        result.targets["deploy", device] = library
    return result


def _validate(request: Request) -> None:
    for device in request.devices:
        if device not in BUILT_IN:
            raise UsageError(f"--device: unknown device '{device}'. {suggest(device, BUILT_IN)}")
    names = [spec["name"] for spec in request.inputs]
    for spec in request.inputs:
        if names.count(spec["name"]) > 1:
            raise UsageError(f"--input: '{spec['name']}' is given twice")
        try:
            ModelInput.model_validate(spec)
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ")
            raise UsageError(f"--input {spec['name']}, {problem['loc'][0]}: {reason}") from None


def _from_onnx(path: Path, request: Request, perform: Perform) -> Draft:
    if request.model or request.select or request.args or request.inputs:
        raise UsageError("an ONNX file declares its own model and inputs; it takes only --dim and --device")
    text = sources.path_text(path)
    found = from_json(SizeResults, perform(_probe("graph", GraphArguments(path=text, dims=request.dims))))
    targets: Targets = {("model", "onnx"): {"rule": "onnx_file", "path": text, "dims": found.sample_dims}}
    return Draft(targets, found.dims, found.notes)


def _from_checkpoint(saved: sources.Saved, request: Request, perform: Perform) -> Draft:
    reference = _reference(request.model) if request.model else _architecture(saved, request.source)
    args = ModuleArguments(
        model=reference,
        args=request.args,
        inputs=request.inputs,
        dims=request.dims,
        config=saved.config,
        preprocessor=saved.preprocessor,
        shapes=saved.shapes,
    )
    found = from_json(ModuleResults, perform(_probe("module", args)))
    targets: Targets = {
        ("model", "checkpoint"): {"rule": "checkpoint", **saved.checkpoint},
        ("model", "weights"): {
            "rule": "weights",
            "checkpoint": ":checkpoint",
            "select": request.select,
            "drop": found.drop,
        },
        ("model", "onnx"): {
            "rule": "onnx",
            "model": reference,
            "args": found.args,
            "config": saved.config_source if found.takes_config else None,
            "weights": ":weights",
            "inputs": [
                {key: spec[key] for key in ModelInput.model_fields if key in spec} for spec in found.inputs
            ],
            "dims": found.sample_dims,
        },
    }
    return Draft(targets, found.dims, found.notes)


def _probe(module: str, args: Arguments) -> Step:
    return Step("trial", f"{__package__}.{module}:probe", args=args.json(), user_code=UserCode(""))


def _reference(model: str) -> str:
    where, _, name = model.rpartition(":")
    is_file = where.endswith(".py")
    if not all(part.isidentifier() for part in name.split(".") + ([] if is_file else where.split("."))):
        raise UsageError(f"--model: expected FILE.py:NAME or MODULE:NAME, such as net.py:Net, not {model!r}")
    if is_file and not Path(where).is_file():
        raise UsageError(f"--model: there is no file {where}")
    return f"{sources.path_text(Path(where))}:{name}" if is_file else model


def _architecture(saved: sources.Saved, source: str) -> str:
    """A checkpoint may name one class of `transformers`, and nothing else to import or call."""
    if not saved.config:
        raise UsageError(
            f"{source} holds weights, but not the model's code. "
            "Add --model FILE.py:NAME, the class or function that constructs the model."
        )
    match saved.config.get("architectures"):
        case [str(name), *_] if name.isidentifier():
            return f"transformers:{name}"
    return "transformers:AutoModel"
