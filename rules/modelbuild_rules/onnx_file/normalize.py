"""Reads a foreign ONNX file, normalizes it, and compares the result with the file as it was."""

import onnx

from modelbuild.api import ActionError, Context, suggest
from modelbuild_rules.onnx_file.draws import seed_draws
from modelbuild_rules.onnx_file.fixing import fix_inputs, fixed_values
from modelbuild_rules.onnx_file.reading import read_original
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
from modelbuild_rules.shared.graphs.files import MODEL, OnnxModel
from modelbuild_rules.shared.graphs.upgrade import fit_ir_version, modernize


def normalize(context: Context) -> None:
    args, original = ImportArguments.of(context), read_original(context)
    original_opset = walk.opset(original.proto)
    proto = modernize(original.proto)
    fix_inputs(proto.graph, args.fix or {})
    if args.seed is not None and not seed_draws(proto, args.seed):
        context.warn(f"`seed` does nothing: {args.path} draws no random numbers")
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
    args, original = ImportArguments.of(context), read_original(context)
    model, fixed = OnnxModel.read(context.input("model")), fixed_values(original.proto.graph, args.fix or {})
    if args.seed is not None:
        seed_draws(original.proto, args.seed)
    fit_ir_version(original.proto)
    samples = samples_for(context, signature_of(model.proto))
    runtime = Reference(model)
    try:
        actual = runtime.run(samples.feeds)
    except ActionError as error:
        advice = "\nIf seeded samples do not suit this model, set `dims` or check.data." * samples.seeded
        raise ActionError(f"{error}{advice}") from None
    try:
        expected = Reference(original).run([feed | fixed for feed in samples.feeds])
    except ActionError as error:
        context.warn(f"only the converted model runs, so it was not compared with the original. {error}")
        expected = actual
    tolerance = tolerance_for(model, samples, actual)
    comparison = Comparison((args.path, MODEL), samples, expected, actual, tolerance, rerun_of(model))
    fix_inputs(original.proto.graph, args.fix or {})
    judge(context, comparison, lambda feed: first_drift(original, model, feed, tolerance))
    judge_onnx_cost(context, model, samples)
