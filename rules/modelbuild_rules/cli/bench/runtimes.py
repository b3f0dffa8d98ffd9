"""The step that sets a library, ONNX Runtime, OpenVINO and PyTorch against each other.

Each runtime is imported only in its own process, so the imports here are inside the functions.
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from modelbuild.api import Context, MachineError, UsageError
from modelbuild.runtime.api import processor, read_manifest
from modelbuild_rules.cli.bench.steps import BenchArguments, BenchResults, RuntimeFigures
from modelbuild_rules.cli.bench.turns import Loader, Timing, take_turns
from modelbuild_rules.tvm_tune.isolation import Failure, isolated

Feed = dict[str, np.ndarray]


def compare(context: Context) -> None:
    """With the input `weights`, the step also has the arguments of the model's export."""
    options = BenchArguments.of(context).bench
    manifest = read_manifest(context.input("library")) if context.has_input("library") else None
    if manifest and (obstacle := manifest.device.obstacle()):
        raise MachineError(
            f"cannot time a library for '{manifest.device.name}' here: {obstacle}. Emulated timings say "
            'nothing about a device, so run this on one, or bench a target with device = "host".'
        )
    threads = options.threads or min(processor.cores(), manifest.device.cores if manifest else 4096)
    (prepared,) = isolated([partial(_prepare, context)], 3600)
    if isinstance(prepared, Failure):
        raise UsageError(prepared.reason)
    feeds, dims, ranged, onnx_bytes, generates = prepared

    loaders: dict[str, Loader] = {}
    sizes = {"onnxruntime": onnx_bytes, "openvino": onnx_bytes}
    if manifest:
        loaders["modelbuild"] = partial(_library, context.input("library"), feeds, threads)
        weighed = manifest.weighed_files
        sizes["modelbuild"] = sum((context.input("library") / name).stat().st_size for name in weighed)
    loaders["onnxruntime"] = partial(_onnx_runtime, context.input("model"), feeds, dims, threads, generates)
    if options.openvino and not generates and find_spec("openvino"):
        loaders["openvino"] = partial(_openvino, context.input("model"), feeds, threads, ranged)
    if context.has_input("weights"):
        loaders["pytorch"] = partial(_pytorch, context, feeds, threads)
        sizes["pytorch"] = (context.input("weights") / "weights.safetensors").stat().st_size

    timings = take_turns(loaders, options.seconds, optional=["openvino"])
    baseline = timings["onnxruntime"]
    runtimes = {name: _figures(t, baseline, sizes[name], len(feeds)) for name, t in timings.items()}
    median = sorted(feeds, key=lambda feed: sum(array.size for array in feed.values()))[len(feeds) // 2]
    BenchResults(
        threads=threads,
        inputs={name: list(array.shape) for name, array in median.items()},
        inferences=len(feeds) if context.has_input("data") or generates else None,
        runtimes=runtimes,
    ).report(context)


def _figures(timing: Timing, baseline: Timing, size: int, inferences: int) -> RuntimeFigures:
    times = [seconds / inferences for turn in timing.rounds for seconds in turn]
    pairs = zip(timing.rounds, baseline.rounds, strict=True)
    return RuntimeFigures(
        latency_ms=round(statistics.median(times) * 1000, 5),
        p90_ms=round(float(np.percentile(times, 90)) * 1000, 5),
        # Round by round, which cancels whatever slowed the whole machine for a while.
        ratio=round(statistics.median(statistics.median(a) / statistics.median(b) for a, b in pairs), 3),
        runs=len(times) * inferences,
        size_bytes=size,
        peak_memory_bytes=timing.peak_bytes,
    )


def _prepare(context: Context) -> tuple[list[Feed], dict[str, int], set[tuple[str, int]], int, bool]:
    """Feeds, dimensions of one size, inputs' axes of several, the model's bytes, and whether it generates."""
    from modelbuild_compiler.feedback import Feedback
    from modelbuild_rules.cli.bench.feeds import feeds_to_time
    from modelbuild_rules.shared.checks.signature import signature_of
    from modelbuild_rules.shared.graphs.files import OnnxModel, size_on_disk

    proto, (feeds, dims) = OnnxModel.read(context.input("model")).proto, feeds_to_time(context)
    shapes = {spec.name: spec.shape for spec in signature_of(proto).bind(dims).inputs}
    ranged = {(name, axis) for name in shapes for axis, n in enumerate(shapes[name]) if isinstance(n, str)}
    return feeds, dims, ranged, size_on_disk(context.input("model")), bool(Feedback.of(proto).generation)


def _in_turn(calls: list[Callable[[], object]]) -> Callable[[], object]:
    def run_all() -> None:
        for call in calls:
            call()

    return calls[0] if len(calls) == 1 else run_all


def _library(folder: Path, feeds: list[Feed], threads: int) -> Callable[[], object]:
    from modelbuild_rules.shared.libraries.loading import load_here

    model = load_here(folder, threads)
    calls: list[Callable[[], object]] = [model.reset] * bool(read_manifest(folder).context)
    return _in_turn(calls + [partial(model, *(feed[name] for name in model.input_names)) for feed in feeds])


def _onnx_runtime(
    folder: Path, feeds: list[Feed], dims: dict[str, int], threads: int, generates: bool
) -> Callable[[], object]:
    """With all its optimizations, and the same knowledge of shapes as a library has."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    for name, size in dims.items():
        options.add_free_dimension_override_by_name(name, size)
    if generates:
        return _generating(folder, feeds, options)
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    return _in_turn([partial(session.run, None, feed) for feed in feeds])


def _generating(folder: Path, feeds: list[Feed], options: Any) -> Callable[[], object]:
    from modelbuild_compiler.feedback import Feedback
    from modelbuild_rules.shared.checks.stateful import StatefulReference, opener_with
    from modelbuild_rules.shared.graphs.files import OnnxModel

    model = OnnxModel.read(folder, unedited=True)
    return partial(StatefulReference(model, Feedback.of(model.proto), opener=opener_with(options)).run, feeds)


def _openvino(
    folder: Path, feeds: list[Feed], threads: int, ranged: set[tuple[str, int]]
) -> Callable[[], object]:
    """Left to itself it would compute in bfloat16 where the processor can, and report its use."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    model = core.read_model(folder / "model.onnx")
    model.reshape(
        {
            name: openvino.PartialShape(
                [-1 if (name, axis) in ranged else n for axis, n in enumerate(array.shape)]
            )
            for name, array in feeds[0].items()
        }
    )
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return _in_turn([partial(request.infer, feed, share_inputs=True, share_outputs=True) for feed in feeds])


def _pytorch(context: Context, feeds: list[Feed], threads: int) -> Callable[[], object]:
    import torch

    from modelbuild_rules.onnx.construct import construct

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.compiler.set_stance("force_eager")
    model, _ = construct(context)
    return _in_turn([partial(model.forward, *model.tensors(feed)) for feed in feeds])
