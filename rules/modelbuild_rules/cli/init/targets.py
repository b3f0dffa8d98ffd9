"""Turns what the user gave `init` into targets: the model, and one library for each device."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from modelbuild.api import Step, UsageError, UserCode, suggest
from modelbuild_rules.cli.init import remarks, sentences, sources
from modelbuild_rules.cli.init.steps import (
    NEEDS_MODEL,
    GraphArguments,
    GraphResults,
    ModuleArguments,
    ModuleResults,
)
from modelbuild_rules.cli.init.toml import Targets
from modelbuild_rules.cli.inspect.kinds import classify
from modelbuild_rules.onnx.rule import ModelInput
from modelbuild_rules.shared.checkpoints import layout
from modelbuild_rules.shared.checkpoints.adapters import ADAPTER_CONFIG
from modelbuild_rules.shared.checkpoints.reader import stored_model_kind
from modelbuild_rules.shared.contracts import Arguments, from_json
from modelbuild_rules.shared.devices.table import BUILT_IN, HOST

#: Runs a step in a worker, and returns its metrics.
Perform = Callable[[Step], Mapping[str, Any]]

_PHOTO_DIMS = {"height": {"max": 4096, "typical": 480}, "width": {"max": 4096, "typical": 640}}
#: How torchvision names the files that it publishes.
_TORCHVISION_FILE = re.compile(r".*-[0-9a-f]{8}\.pth")
_TRIALS = {"input_ids": '--text "..."', "input_features": "--audio FILE.wav"}
_RENAMED = {"T5WithLMHeadModel": "T5ForConditionalGeneration", "LLaMAForCausalLM": "LlamaForCausalLM"}


@dataclass(frozen=True)
class Request:
    source: str
    model: str | None
    select: str | None
    args: dict[str, Any]
    inputs: list[dict[str, Any]]
    dims: dict[str, int]
    devices: list[str]
    file: str | None = None
    task: str | None = None
    bits: int | None = None


@dataclass(frozen=True)
class Draft:
    targets: Targets
    #: The size or the range of each dynamic dimension in the libraries.
    dims: dict[str, Any]
    #: What was assumed, for the user to check.
    notes: list[str]
    #: The options of `modelbuild run` that try a library.
    trial: str | None = None


def draft(request: Request, perform: Perform) -> Draft:
    _validate(request)
    if found := sources.hub_id(request.source):
        result = _from_hub(sources.Repository(*found), request, perform)
    else:
        result = _from_disk(Path(request.source), request, perform)
    photo, model = result.targets.pop(("photo", "onnx"), None), "//model:onnx"
    if request.bits:
        rounded = {"rule": "quantize", "model": ":onnx", "mode": "weights", "bits": request.bits}
        result.targets["model", f"int{request.bits}"], model = rounded, f"//model:int{request.bits}"
    for device in request.devices or [HOST]:
        library = {"rule": "tvm_library", "model": model, "device": device, "dims": result.dims}
        result.targets["deploy", device] = library
    if photo:
        result.targets["photo", "onnx"] = {"rule": "preprocess", "model": model, **photo}
        for device in request.devices or [HOST]:
            library = {"rule": "tvm_library", "model": "//photo:onnx", "device": device, "dims": _PHOTO_DIMS}
            result.targets["photo", device] = library
        result.notes.append(
            "The libraries in //deploy take an image that is resized and normalized. Those in //photo do "
            "that themselves, with the model's own settings, and take a uint8 photo."
        )
    return result


def _validate(request: Request) -> None:
    for device in request.devices:
        if device not in BUILT_IN:
            raise UsageError(f"--device: unknown device '{device}'. {suggest(device, BUILT_IN)}")
    if request.task and request.inputs:
        raise UsageError("--task generate finds the model's inputs itself, and takes no --input")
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


def _refuse_task(request: Request, what: str) -> None:
    if request.task:
        raise UsageError(
            f"--task generate takes the folder or the hub id of a `transformers` model, with its "
            f"{layout.CONFIG}, and {what} is neither"
        )


def _from_hub(files: sources.Repository, request: Request, perform: Perform) -> Draft:
    names, file = files.snapshot.names, request.file
    graphs = sorted(name for name in names if name.endswith(".onnx"))
    if (
        not file
        and graphs
        and not any(layout.is_weights(name) or name == sentences.MODULES for name in names)
    ):
        if len(graphs) > 1:
            shown = ", ".join(graphs[:10]) + ", …" * (len(graphs) > 10)
            raise UsageError(
                f"{files.model} holds {len(graphs)} ONNX files. Give --file with one of: {shown}"
            )
        file = graphs[0]
    if not file:
        return _from_folder(files, request, perform)
    from modelbuild_rules.onnx_file.reading import hub_files

    file = Path(file).as_posix()
    path, *_ = map(files.path, hub_files(files.snapshot, files.model, file))
    return _from_onnx(files, file, path, {**files.checkpoint(), "file": file}, request, perform)


def _from_disk(source: Path, request: Request, perform: Perform) -> Draft:
    kind, path = classify(source / (request.file or ""))
    if kind == "library":
        raise UsageError(f"{request.source} is a compiled library. Start from its checkpoint or ONNX file.")
    if kind == "onnx":
        folder = source if request.file else path.parent
        file, place = request.file or path.name, {"path": sources.path_text(path)}
        return _from_onnx(sources.Folder(folder), file, path, place, request, perform)
    if request.file:
        raise UsageError(f"--file: {path} is not an ONNX file")
    if path.is_dir():
        return _from_folder(sources.Folder(path), request, perform)
    _refuse_task(request, path.name)
    if not request.model and stored_model_kind(path):
        return _from_stored(path, request, perform)
    saved = sources.from_file(path, request.select)
    is_transformers = saved.config and not request.model
    pipeline = sentences.read_pipeline(saved.files) if is_transformers else sentences.Pipeline()
    return _from_checkpoint(saved, pipeline, request, perform)


def _from_onnx(
    files: sources.Files, file: str, path: Path, place: dict[str, str], request: Request, perform: Perform
) -> Draft:
    _refuse_task(request, file)
    if request.model or request.select or request.args or request.inputs:
        raise UsageError(
            "an ONNX file declares its own model. It takes no --model, --select, --arg or --input"
        )
    config, voice = files.table(layout.CONFIG), files.table(f"{file}.json")
    config, preprocessor = config if "model_type" in config else {}, files.table(layout.PREPROCESSOR)
    settings = voice["inference"] if isinstance(voice.get("inference"), dict) else {}
    args = GraphArguments(
        path=str(path), dims=request.dims, config=config, preprocessor=preprocessor, voice=settings
    )
    found = from_json(GraphResults, perform(_probe("graph:probe", args)))
    target = {"rule": "onnx_file", **place, "fix": found.fix, "seed": found.seed, "dims": found.sample_dims}
    notes = remarks.on_graph(files, preprocessor, voice, found.inputs, found.outputs)
    return Draft({("model", "onnx"): target}, found.dims, [*found.notes, *notes])


def _from_stored(path: Path, request: Request, perform: Perform) -> Draft:
    if request.select or request.args:
        raise UsageError(
            f"{path} is a whole model. With --select or --arg, also name its class with --model."
        )
    text = sources.path_text(path)
    if ":" in text:
        raise UsageError(f"a `model` with a colon in it names code. Rename {path}.")
    args = ModuleArguments(model="", path=text, args={}, inputs=request.inputs, dims=request.dims)
    found = from_json(ModuleResults, perform(_probe("module:probe_stored", args)))
    target = {"rule": "onnx", "model": text, "inputs": _inputs(found), "dims": found.sample_dims}
    note = f"{path.name} is loaded as the model, which can run code that it holds."
    return Draft({("model", "onnx"): target}, found.dims, [*found.notes, note])


def _from_folder(files: sources.Files, request: Request, perform: Perform) -> Draft:
    if files.has(ADAPTER_CONFIG) and not files.has(layout.CONFIG):
        base = files.table(ADAPTER_CONFIG).get("base_model_name_or_path") or "its base model"
        raise UsageError(
            f"{request.source} is only an adapter. Run init on {base}. Then add a `checkpoint` target for "
            "the adapter, and name it as the `adapter` of //model:weights, which merges it."
        )
    pipeline = sentences.read_pipeline(files)
    saved = sources.from_folder(files, request.select, pipeline.folder)
    if not saved.config:
        _refuse_task(request, request.source)
    if request.model:
        note = f"The modules that {sentences.MODULES} lists are left to --model."
        pipeline = sentences.Pipeline(notes=[note] * files.has(sentences.MODULES))
    return _from_checkpoint(saved, pipeline, request, perform)


def _from_checkpoint(
    saved: sources.Saved, pipeline: sentences.Pipeline, request: Request, perform: Perform
) -> Draft:
    reference = _reference(request.model) if request.model else _architecture(saved, request.source)
    args = ModuleArguments(
        model=sentences.CONSTRUCTOR if pipeline.args else reference,
        args=pipeline.args | request.args,
        inputs=request.inputs,
        dims=request.dims,
        config=saved.config,
        preprocessor=saved.preprocessor,
        timm=saved.timm,
        shapes=saved.shapes,
        path=saved.checkpoint.get("path", ""),
        most_tokens=pipeline.most_tokens,
        generates=bool(request.task),
    )
    found = from_json(ModuleResults, perform(_probe("module:probe", args)))
    targets: Targets = {("model", "checkpoint"): {"rule": "checkpoint", **saved.checkpoint}}
    for name, folder in pipeline.parts.items():
        targets["model", name] = {"rule": "checkpoint", **saved.files.checkpoint(folder)}
    targets["model", "weights"] = {
        "rule": "weights",
        "checkpoint": ":checkpoint",
        "parts": {name: f":{name}" for name in pipeline.parts},
        "select": request.select,
        "drop": found.drop,
        "rename": found.rename,
    }
    targets["model", "onnx"] = {
        "rule": "onnx",
        "task": request.task,
        "model": found.model,
        "args": found.args,
        "config": saved.config_source if found.takes_config else None,
        "weights": ":weights",
        "inputs": _inputs(found),
        "dims": found.sample_dims,
    }
    if found.photo:
        targets["photo", "onnx"] = found.photo
    notes = [*found.notes, *pipeline.notes, *remarks.on_checkpoint(saved, [s["name"] for s in found.inputs])]
    if not request.task:
        return Draft(targets, found.dims, notes)
    trial = _TRIALS.get(found.main_input) if saved.files.has(remarks.TOKENIZER) else None
    return Draft(targets, found.dims, [*notes, *remarks.on_generator(saved.files)], trial)


def _inputs(found: ModuleResults) -> list[dict[str, Any]]:
    return [{key: spec[key] for key in ModelInput.model_fields if key in spec} for spec in found.inputs]


def _probe(function: str, args: Arguments) -> Step:
    return Step("trial", f"{__package__}.{function}", args=args.json(), user_code=UserCode(""))


def _reference(model: str) -> str:
    where, _, name = model.rpartition(":")
    is_file = where.endswith(".py")
    if not all(part.isidentifier() for part in name.split(".") + ([] if is_file else where.split("."))):
        raise UsageError(f"--model: expected FILE.py:NAME or MODULE:NAME, such as net.py:Net, not {model!r}")
    if is_file and not Path(where).is_file():
        raise UsageError(f"--model: there is no file {where}")
    return f"{sources.path_text(Path(where))}:{name}" if is_file else model


def _architecture(saved: sources.Saved, source: str) -> str:
    """A checkpoint may name one class of `transformers`, and nothing else to import or call.

    It is empty for timm's and torchvision's, whose own tables name them.
    """
    if not saved.config:
        if not saved.timm and not _TORCHVISION_FILE.fullmatch(source):
            raise UsageError(f"{source} {NEEDS_MODEL}")
        return ""
    match saved.config.get("architectures"):
        case [str(name), *_] if name.isidentifier():
            return f"transformers:{_RENAMED.get(name, name)}"
    return "transformers:AutoModel"
