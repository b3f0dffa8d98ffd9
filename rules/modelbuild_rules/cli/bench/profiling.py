"""The step that times each layer of a library, and sets it against what this machine could do at best."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from modelbuild.api import Context, UsageError
from modelbuild.runtime.api import PARAMETERS_FILE, Manifest, read_manifest, without_torch
from modelbuild_compiler.feedback import Feedback
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_rules.cli.bench.feeds import feeds_to_time
from modelbuild_rules.cli.bench.steps import (
    BenchArguments,
    LayerFigures,
    PeakFigures,
    Profile,
    ProfileResults,
)
from modelbuild_rules.shared.graphs.files import MODEL
from modelbuild_rules.shared.libraries.parts import compiler_errors
from modelbuild_rules.shared.libraries.timed import TimedLibrary, Timings
from modelbuild_rules.shared.schedules.entries import rounded
from modelbuild_rules.shared.schedules.schedules_file import records_for
from modelbuild_rules.shared.toolchain.linking import link_library
from modelbuild_rules.tvm_library.steps import CompileArguments

with without_torch():
    from modelbuild_compiler.compile import compile_model
    from modelbuild_compiler.ir.kernel import FallbackKernel, Kernel
    from modelbuild_compiler.profiling.layers import Layer, demand_of, layers_of, nodes_of
    from modelbuild_compiler.profiling.peaks import Gauge, Peaks
    from modelbuild_compiler.profiling.timed import TimedCode
    from modelbuild_compiler.sizes import Extent, Symbol, evaluate
    from modelbuild_compiler.tunable import describe
    from modelbuild_rules.shared.devices.resolve import machine_for

_FEWEST_TURNS = 3
#: Of one turn.
_TURN_SECONDS, _MOST_PASSES = 0.03, 50
#: By then the library's threads have gone to sleep.
_SPIN_SECONDS = 0.001


@dataclass
class _Work:
    """What a layer does in one inference."""

    multiply_adds: float = 0
    is_integer: bool = False
    weight_bytes: float = 0
    activation_bytes: float = 0


def profile(context: Context) -> None:
    """The step also has the arguments and the inputs with which the library was compiled."""
    options, manifest = BenchArguments.of(context).bench, read_manifest(context.input("library"))
    if manifest.device.cuda:
        raise UsageError("--profile times the layers of a library for a CPU. For a GPU, use Nsight Systems.")
    assert options.threads
    code = _twin(context, manifest)
    feeds = [
        [np.require(feed[spec.name], spec.dtype, ["C", "A"]) for spec in code.declared.inputs]
        for feed in feeds_to_time(context)[0]
    ]
    library = TimedLibrary(
        context.scratch / manifest.device.target.library,
        code,
        len(code.plan.run.steps),
        options.threads,
        context.input("library") / PARAMETERS_FILE if manifest.params == "separate" else None,
    )
    peaks = Peaks(machine_for(manifest.device), options.threads)
    planned = layers_of(code.plan)
    kinds = {False, *(demand_of(part).is_integer for layer in planned for part in layer.parts.values())}
    gauges = [peaks.multiplier(is_integer) for is_integer in kinds]
    seconds, runs, readings = _time_steps(library, feeds, gauges, options.seconds / 2)
    rates = dict(zip(kinds, readings, strict=True))

    layers = [layer for layer in planned if any(seconds[step] for step in layer.parts)]
    works = [_work(layer, code.plan.symbols, runs) for layer in layers]
    # A weight was last read one inference ago, and all the others have been since.
    weight_rate = peaks.bandwidth(round(sum(work.weight_bytes for work in works)))
    total, figures = float(seconds.sum()), []
    for layer, work in zip(layers, works, strict=True):
        taken, nodes = float(seconds[list(layer.parts)].sum()), nodes_of(layer, code.plan.program)
        activation_rate = peaks.bandwidth(round(work.activation_bytes / len(layer.parts)))
        moving = work.weight_bytes / weight_rate + work.activation_bytes / activation_rate
        multiplying = work.multiply_adds / rates[work.is_integer]
        figures.append(
            LayerFigures(
                name=_module(nodes[0]) if nodes else "(output)",
                nodes=nodes,
                kernel=describe(layer.kernel),
                calls=[_call(part) for part in layer.parts.values()],
                ms=rounded(taken * 1000),
                share_of_time=round(taken / total, 4),
                operations=round(2 * work.multiply_adds),
                bytes=round(work.weight_bytes + work.activation_bytes),
                bound="memory" if moving >= multiplying else "int8" if work.is_integer else "fp32",
                share_of_peak=round(max(moving, multiplying) / taken, 3),
            )
        )
    machine = PeakFigures(
        fp32_gops=rounded(2 * rates[False] / 1e9),
        int8_gops=rounded(2 * rates[True] / 1e9) if True in rates else None,
        gb_per_second={str(size): rounded(rate / 1e9) for size, rate in sorted(peaks.bandwidths.items())},
    )
    share = round(sum(layer.share_of_peak * layer.share_of_time for layer in figures), 3)
    found = Profile(ms=rounded(total * 1000), share_of_peak=share, peak=machine, layers=figures)
    ProfileResults(profile=found).report(context)


def _twin(context: Context, manifest: Manifest) -> TimedCode:
    """Compiles it into the step's scratch folder."""
    args, device = CompileArguments.of(context), manifest.device
    print("note: compiling the model again, with a clock around each kernel", flush=True)
    records = records_for(context.input("schedules"), device)[0] if context.has_input("schedules") else None
    with compiler_errors():
        parts = split_model(context.input("model") / MODEL)
        Feedback.of(parts.graph).with_state(args.state or {}).store(parts.graph)
        embedded = parts.values if manifest.params == "embedded" else None
        compiled = compile_model(parts.graph, machine_for(device), args.dims, embedded, records, args.symbol)
    code = TimedCode.of(compiled.code)
    link_library(code, device, context.scratch, static=False)
    return code


def _time_steps(
    library: TimedLibrary, feeds: Sequence[Sequence[np.ndarray]], gauges: Sequence[Gauge], seconds: float
) -> tuple[np.ndarray, list[Timings], list[float]]:
    """Each step's median of its mean over the feeds, one pass's runs, and the gauges' medians.

    A shared machine's speed changes from second to second, so the library and the gauges take turns.
    """

    def one_pass() -> list[Timings]:
        library.reset()
        return [library.run(feed) for feed in feeds]

    passes, readings, deadline = list[np.ndarray](), list[list[float]](), time.monotonic() + seconds
    while len(readings) < _FEWEST_TURNS or time.monotonic() < deadline:
        runs, end = one_pass(), time.monotonic() + _TURN_SECONDS  # The gauges left the caches cold.
        for _ in range(_MOST_PASSES):
            passes.append(np.mean([run.seconds for run in one_pass()], 0))
            if time.monotonic() > end:
                break
        time.sleep(_SPIN_SECONDS)
        readings.append([gauge() for gauge in gauges])
    return np.median(passes, 0), runs, np.median(readings, 0).tolist()


def _work(layer: Layer, symbols: Sequence[Symbol], runs: Sequence[Timings]) -> _Work:
    sizes = dict(zip(symbols, np.transpose([run.sizes for run in runs]), strict=True))

    def mean(extent: Extent, step: int) -> float:
        return float(np.mean(evaluate(extent, sizes) * np.array([run.calls[step] for run in runs], float)))

    work = _Work()
    for step, part in layer.parts.items():
        demand = demand_of(part)
        work.multiply_adds += mean(demand.multiply_adds, step)
        work.is_integer |= demand.is_integer
        work.weight_bytes += mean(demand.weight_bytes, step)
        work.activation_bytes += mean(demand.activation_bytes, step)
    return work


def _module(node: str) -> str:
    """Exporters name a node after its module and its operator, as in `layer1.0.conv1/Conv`."""
    return node.rpartition("/")[0].strip("/") or node.strip("/")


def _call(part: Kernel | FallbackKernel) -> str:
    decisions = part.schedule if isinstance(part, Kernel) else ()
    return " ".join([describe(part).partition(" ")[0], *(f"{name}={value}" for name, value in decisions)])
