"""The steps that load a library back from disk and hold it to its `check`."""

import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx

from modelbuild.api import ActionError, Context, MachineError
from modelbuild.runtime.api import HOST, Device, Manifest, read_manifest
from modelbuild_compiler.feedback import Feedback
from modelbuild_compiler.frontend.parameters import SplitModel, split_model
from modelbuild_rules.shared.checks.divergence import first_divergence
from modelbuild_rules.shared.checks.edge_cases import Answered, answered, edge_cases, is_answer
from modelbuild_rules.shared.checks.grouped import grouped_products
from modelbuild_rules.shared.checks.judge import judge, judge_edge_case, judge_latency, judge_size
from modelbuild_rules.shared.checks.noise import rerun_of, with_disturbed_sums
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.samples import Feed, Samples, as_seeded, samples_for, seeded_samples
from modelbuild_rules.shared.checks.signature import Signature, signature_of
from modelbuild_rules.shared.checks.sizes import size_cases
from modelbuild_rules.shared.checks.tolerance import TO_INT8, Tolerance, tolerance_for
from modelbuild_rules.shared.checks.verdict import Comparison, assess
from modelbuild_rules.shared.devices import probes
from modelbuild_rules.shared.graphs.files import MODEL, OnnxModel
from modelbuild_rules.shared.libraries import golden
from modelbuild_rules.shared.libraries.parts import compiler_errors, write_parameters
from modelbuild_rules.tvm_library import speed
from modelbuild_rules.tvm_library.execution import (
    NATIVE,
    ON_GLIBC,
    Runner,
    runner_for,
    sibling_of,
    unrunnable,
)
from modelbuild_rules.tvm_library.sequences import calls_for, check_greedy_tokens
from modelbuild_rules.tvm_library.steps import RunArguments, RunResults

#: How far a self-test's outputs may be from the golden ones. A device's own libm moves the last bits.
_SELF_TEST_ERROR = {"fp64": 1e-9, "fp32": 1e-3, "fp16": 2e-2, "int8": 5e-2}


def check(context: Context) -> None:
    args, library = RunArguments.of(context), _assembled(context)
    manifest = read_manifest(library)
    judge_size(context, sum((library / name).stat().st_size for name in manifest.weighed_files))

    model = OnnxModel.read(context.input("model"), unedited=True)
    if manifest.stateful:
        model = model.spilled(context.scratch / "model")
        return _check_sequence(context, library, manifest, model)
    signature = signature_of(model.proto).bind(args.dims)
    samples = samples_for(context, signature)
    reference = Reference(model, folded=bool(grouped_products(model.proto.graph)))
    sized = list(_at_other_sizes(context, reference, signature, samples))
    expected = reference.run(samples.feeds)
    golden_feed, golden_reference = _golden_sample(reference, signature, samples, expected)
    edges = list(answered(edge_cases(model.proto.graph, signature), reference)) if samples.seeded else []
    del reference
    tolerance = tolerance_for(model, samples, expected)
    edges = [(case, results) for case, results in edges if tolerance.is_exact or not case.is_huge]
    edges += sized

    runner, stand_in = _runner(context, manifest, args.board)
    is_stand_in = stand_in is not None
    if is_stand_in:
        with compiler_errors():
            library = _rebuilt(context, manifest, split_model(model.folder / MODEL), stand_in)
    further = [case.feed for case, _ in edges] + [golden_feed] * (not samples.seeded)
    results = runner.run(library, [*samples.feeds, *further])
    actual, rest = results[: len(samples.feeds)], results[len(samples.feeds) :]
    golden_outputs = actual[0] if samples.seeded else rest.pop()

    run_graph = partial(_run_graph, context, manifest, runner, stand_in)
    locate = partial(first_divergence, model, run=run_graph, tolerance=tolerance)
    comparison = Comparison(("ONNX Runtime", "TVM"), samples, expected, actual, tolerance, rerun_of(model))
    judge(context, comparison, locate)
    for answer, outputs in zip(edges, rest, strict=True):
        judge_edge_case(context, comparison, answer, outputs, locate)
    sizes = {dim: sorted({case.dims[dim] for case, _ in sized if case.dims}) for dim in signature.ranges}
    RunResults(verified="no" if is_stand_in else runner.name, sizes_checked=sizes or None).report(context)
    if runner is NATIVE and not is_stand_in and not manifest.device.cuda:
        speed.compare(context, library, model, golden_feed if signature.ranges else samples.feeds[0])

    # The library's own outputs are the same on every build machine; ONNX Runtime's are not.
    terms = _terms(tolerance, is_stand_in, seeded=samples.seeded or golden_feed is not samples.feeds[0])
    outputs = golden_reference if is_stand_in else golden_outputs
    golden.write_golden(context.out, manifest, golden_feed, outputs, terms)


def _check_sequence(context: Context, library: Path, manifest: Manifest, model: OnnxModel) -> None:
    """Each side keeps its own state from call to call, so an error in it shows in those that follow."""
    args = RunArguments.of(context)
    feedback = Feedback.of(model.proto).with_state(args.state or {})
    feedback.store(model.proto)
    runner, stand_in = _runner(context, manifest, args.board)
    calls = calls_for(context, model, feedback, manifest, args.dims, runner.name == NATIVE.name)
    expected, start = calls.run(model), len(calls.own)
    tolerance = tolerance_for(model, calls.samples, expected[start:], lambda graph: calls.run(graph)[start:])
    if stand_in:
        with compiler_errors():
            parts = split_model(model.folder / MODEL)
            feedback.store(parts.graph)
            library = _rebuilt(context, manifest, parts, stand_in)
    actual, noisy = runner.run(library, calls.feeds), cache(lambda: calls.run(with_disturbed_sums(model)))

    def compared(samples: Samples, part: slice) -> Comparison:
        sides = ("ONNX Runtime", "TVM")
        return Comparison(sides, samples, expected[part], actual[part], tolerance, lambda _: noisy()[part])

    judge(context, compared(calls.samples, slice(start, None)))
    if start and (
        problems := assess(compared(as_seeded(calls.own), slice(start)), args.check.bounds(), None).problems
    ):
        raise ActionError(
            "\n  ".join([f"TVM does not match ONNX Runtime in {start} seeded calls in a row:", *problems])
        )
    if feedback.generation and runner is NATIVE:
        check_greedy_tokens(library, manifest, feedback.generation, calls.feeds[0])
    verified = "no" if stand_in else runner.name
    RunResults(verified=verified, calls_checked=len(calls.feeds), tokens_checked=calls.tokens).report(context)
    if runner is NATIVE and not stand_in and not manifest.device.cuda:
        # A generator spends its time on single tokens.
        speed.compare(context, library, model, calls.feeds[int(bool(calls.tokens))], (feedback, calls.sizes))
    terms = _terms(tolerance, bool(stand_in), seeded=True)
    golden.write_golden(context.out, manifest, calls.feeds[0], (expected if stand_in else actual)[0], terms)


def time_library(context: Context) -> None:
    library = _assembled(context)
    manifest = read_manifest(library)
    device, board = manifest.device, RunArguments.of(context).board
    if not board:
        if obstacle := device.obstacle(manifest.as_source):
            raise MachineError(
                f"check.max_latency_ms cannot be measured for '{device.name}': {obstacle}. "
                "Emulated timings say nothing about a device, "
                f"so give [device.{device.name}] an `rpc` address, or remove the limit."
            )
        if not device.is_host:
            context.warn(
                f"check.max_latency_ms is measured on this machine, and '{device.name}' may be slower"
            )
    feed = golden.read_feed(context.input("golden"), manifest)
    judge_latency(context, lambda: speed.latency_ms(library, feed, board))


def _runner(context: Context, manifest: Manifest, board: str | None) -> tuple[Runner, Device | None]:
    """How the check runs the library, and the device that stands in if it cannot run that very file."""
    device, file = manifest.device, manifest.library_file
    if board or not (lack := unrunnable(device, manifest.as_source)):
        runner = runner_for(device, board)
        if runner is ON_GLIBC:
            context.warn(
                f"{file} was not run on Android. Its code was checked with Linux's C library instead."
            )
        return runner, None
    sibling = sibling_of(device)
    if device.cuda or unrunnable(sibling):
        context.warn(f"{file} was not run, and the same graph was checked on the host instead: {lack}")
        return NATIVE, Device(HOST)
    context.warn(f"{file} was not run, and the same kernels were checked under Linux instead: {lack}")
    return runner_for(sibling, None), sibling


def _assembled(context: Context) -> Path:
    """One folder with the files that the target publishes."""
    folder = context.scratch / "library"
    folder.mkdir()
    for name in filter(context.has_input, ("library", "parameters")):
        for path in context.input(name).iterdir():
            (folder / path.name).symlink_to(path.absolute())
    return folder


def _at_other_sizes(
    context: Context, reference: Reference, signature: Signature, samples: Samples
) -> Iterator[Answered]:
    """A library promises every size in its ranges, so it is checked at their ends whatever `data` holds."""
    for case in size_cases(signature):
        try:
            results = reference(case.feed)
        except ActionError as error:
            if samples.seeded:
                advice = "Narrow the range in `dims` with `min`, `max` or `multiple_of`."
                raise ActionError(f"the model does not take {case.description}. {advice}\n{error}") from None
            context.warn(f"the library is not checked at {case.description}: on a seeded sample, {error}")
            continue
        if is_answer(results):
            yield case, results
        else:
            context.warn(
                f"the library is not checked at {case.description}, where ONNX Runtime gives NaN or infinity"
            )


def _golden_sample(
    reference: Reference, signature: Signature, samples: Samples, expected: list[Feed]
) -> tuple[Feed, Feed]:
    """A seeded feed, so that no user's data is shipped, unless the model cannot take one."""
    if not samples.seeded:
        feed = seeded_samples(signature, limit=1).feeds[0]
        try:
            outputs = reference(feed)
        except ActionError:
            return samples.feeds[0], expected[0]
        if not any(np.isnan(array).any() for array in outputs.values()):
            return feed, outputs
    return samples.feeds[0], expected[0]


def _terms(tolerance: Tolerance, against_reference: bool, *, seeded: bool) -> golden.Terms:
    error = _SELF_TEST_ERROR[tolerance.precision]
    if against_reference and tolerance.precision == "int8":
        error = TO_INT8.relative or error
    return golden.Terms(error, tolerance.flips, seeded)


def _rebuilt(context: Context, like: Manifest, parts: SplitModel, stand_in: Device | None) -> Path:
    """Compiles a graph as the library was compiled, or else for the device that stands in."""
    # Loading the compiler takes seconds, and a check that can run the library and passes never needs it.
    from modelbuild_rules.tvm_library import compiling

    dims = RunArguments.of(context).dims
    if stand_in and stand_in.is_host:
        recipe = compiling.Recipe(compiling.resolve_device(stand_in, {"cpu": probes.host()}), dims)
    else:
        schedules, _ = compiling.given_schedules(context, like.device)
        recipe = compiling.Recipe(stand_in or like.device, dims, schedules, as_source=like.as_source)
    folder = Path(tempfile.mkdtemp(dir=context.scratch))
    recipe.build(parts.graph, None if like.separate else parts.values, folder)
    if like.separate:
        write_parameters(parts.values, folder)
    return folder


def _run_graph(
    context: Context,
    like: Manifest,
    runner: Runner,
    stand_in: Device | None,
    graph: onnx.ModelProto,
    feed: Feed,
) -> list[np.ndarray]:
    try:
        library = _rebuilt(context, like, split_model(graph), stand_in)
    except (
        Exception
    ) as error:  # A compiler that has just gone wrong may fail in any way on a part of the graph.
        raise ActionError(f"a part of the graph does not compile: {error}") from None
    return list(runner.run(library, [feed])[0].values())
