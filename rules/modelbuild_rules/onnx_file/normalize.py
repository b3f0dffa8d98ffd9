"""Reads a foreign ONNX file, normalizes it, and compares the result with the file as it was."""

import shutil
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError

from modelbuild.api import ActionError, Context, suggest
from modelbuild_rules.onnx_file.steps import ImportArguments, ImportResults
from modelbuild_rules.shared.checks.divergence import first_drift
from modelbuild_rules.shared.checks.judge import judge, judge_onnx_cost
from modelbuild_rules.shared.checks.noise import rerun_of
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.samples import samples_for
from modelbuild_rules.shared.checks.signature import Signature, leave_hints, signature_of
from modelbuild_rules.shared.checks.tolerance import tolerance_for
from modelbuild_rules.shared.checks.verdict import Comparison
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import MODEL, OnnxModel, tensors
from modelbuild_rules.shared.graphs.upgrade import fit_ir_version, modernize


def normalize(context: Context) -> None:
    args, original = ImportArguments.of(context), _read(context)
    original_opset = walk.opset(original.proto)
    proto = modernize(original.proto)
    signature = signature_of(proto)
    for value, spec in zip(proto.graph.input, signature.inputs, strict=True):
        for dim, size in zip(value.type.tensor_type.shape.dim, spec.shape, strict=True):
            if isinstance(size, str):
                dim.dim_param = size
    inputs = {spec.name: str(spec) for spec in signature.inputs}
    ImportResults(original_opset=original_opset, opset=walk.opset(proto), inputs=inputs).report(context)
    if dims := args.dims:
        if unknown := dims.keys() - signature.sizes.keys():
            name = min(unknown)
            raise ActionError(f"dims: no input has the dimension '{name}'. {suggest(name, signature.sizes)}")
        sizes = {**signature.sizes, **{name: (size,) for name, size in dims.items()}}
        leave_hints(proto, Signature(signature.inputs, sizes))
    OnnxModel(proto, original.folder).write(context.out)
    try:
        onnx.checker.check_model(context.out / MODEL)
    except onnx.checker.ValidationError as error:
        # ONNX Runtime accepts more than the checker does, and the check step asks it.
        context.warn(f"{args.path} breaks the ONNX specification: {str(error).splitlines()[0]}")


def verify(context: Context) -> None:
    original, model = _read(context), OnnxModel.read(context.input("model"))
    fit_ir_version(original.proto)
    samples = samples_for(context, signature_of(model.proto))
    runtime = Reference(model)
    try:
        actual = runtime.run(samples.feeds)
    except ActionError as error:
        advice = "\nIf seeded samples do not suit this model, set `dims` or check.data." * samples.seeded
        raise ActionError(f"{error}{advice}") from None
    try:
        expected = Reference(original).run(samples.feeds)
    except ActionError as error:
        context.warn(f"only the converted model runs, so it was not compared with the original. {error}")
        expected = actual
    tolerance = tolerance_for(model, samples, actual)
    comparison = Comparison(
        (ImportArguments.of(context).path, MODEL), samples, expected, actual, tolerance, rerun_of(model)
    )
    judge(context, comparison, lambda feed: first_drift(original, model, feed, tolerance))
    judge_onnx_cost(context, model, samples)


def _read(context: Context) -> OnnxModel:
    """The file as it is, with private copies of its external data."""
    shown = Path(ImportArguments.of(context).path)
    if context.input("path").is_dir():
        raise ActionError(f"{shown} is a folder; `path` names the .onnx file in it")
    content = context.input("path").read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise ActionError(f"{shown} is a git-LFS pointer, not the model. Run `git lfs pull`.")
    try:
        proto = onnx.ModelProto.FromString(content)
    except DecodeError:
        raise ActionError(f"{shown} is not an ONNX model, or is cut short") from None
    if not proto.graph.output or not proto.opset_import:
        raise ActionError(f"{shown} is not an ONNX model, or is cut short: it lacks outputs or an opset")
    for tensor in tensors(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _fetch({entry.key: entry.value for entry in tensor.external_data}, shown, context.scratch)
    return OnnxModel(proto, context.scratch)


def _fetch(place: dict[str, str], model: Path, folder: Path) -> None:
    location = PurePosixPath(place.get("location", ""))
    if location.is_absolute() or ".." in location.parts:
        raise ActionError(f"{model} keeps tensors in '{location}', which is outside its folder")
    source, copy = model.parent / location, folder / location
    if not copy.is_file():
        if not source.is_file():
            raise ActionError(f"{model} keeps tensors in {source}, which is missing")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    if (size := copy.stat().st_size) < (end := int(place.get("offset", 0)) + int(place.get("length", 0))):
        raise ActionError(f"{source} is cut short: it has {size:,} bytes, and {model} needs {end:,}")
