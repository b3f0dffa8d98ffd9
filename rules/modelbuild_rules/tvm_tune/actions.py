"""The steps of `tvm_tune` that measure: a survey of the kernels, a search for each, and the collection."""

import json
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import onnx

from modelbuild.api import Context, Inherited, Input, MachineError, Output
from modelbuild.runtime.api import processor, without_torch
from modelbuild_compiler.dims import Dims
from modelbuild_compiler.frontend.parameters import is_parameter
from modelbuild_compiler.schedule.records import obsolete_warnings, still_generates
from modelbuild_rules.shared.contracts import Count
from modelbuild_rules.shared.libraries.parts import GRAPH_FILE, compiler_errors, warn_of_unused_dims
from modelbuild_rules.shared.schedules import schedules_file
from modelbuild_rules.shared.schedules.entries import Effort, Entry, merged, rounded
from modelbuild_rules.tvm_tune.budget import Claim, share
from modelbuild_rules.tvm_tune.isolation import Failure
from modelbuild_rules.tvm_tune.obsolete import IN_THE_WAY, predecessors
from modelbuild_rules.tvm_tune.search import SCREENING_ROUNDS, KernelSearch
from modelbuild_rules.tvm_tune.space import Point
from modelbuild_rules.tvm_tune.steps import (
    CollectArguments,
    CollectResults,
    MeasuringArguments,
    SearchArguments,
    SearchResults,
    SurveyArguments,
    SurveyResults,
    measuring_step,
)
from modelbuild_rules.tvm_tune.stopwatch import Stopwatch, Workload
from modelbuild_rules.tvm_tune.store import NAMESPACE, REMOVALS, Store, record_key
from modelbuild_rules.tvm_tune.whole_model import best_records

with without_torch():
    from modelbuild_compiler.gpu.source.tunable import GpuKernel
    from modelbuild_compiler.tunable import TunableKernel, tunable_kernels
    from modelbuild_rules.shared.devices.resolve import machine_for, resolve_device

#: Weights beyond this come from main memory on any device, so timing with more would change nothing.
_LARGEST_FOOTPRINT = 64_000_000
#: The whole model's time over its untuned time, above which its records are set aside.
_SLOWER = 1.005


class _Tuner:
    """What every step needs."""

    def __init__(self, context: Context, args: MeasuringArguments) -> None:
        self.context, self.rpc = context, args.rpc
        self.device = resolve_device(args.device, context.machine)
        self.machine = machine_for(self.device)
        self.hardware = schedules_file.hardware_of(self.device)
        self.store = Store(context.records(NAMESPACE))

    @cached_property
    def stopwatch(self) -> Stopwatch:
        """Made on first use, since stored schedules need no device."""
        return Stopwatch(self.device, self.rpc, self.context.scratch)

    @cached_property
    def graph(self) -> onnx.ModelProto:
        return onnx.load(self.context.input("graph") / GRAPH_FILE, load_external_data=False)

    def latest(self, entries: Sequence[Entry]) -> list[Entry]:
        """The entries, with whatever the store has learnt about their kernels."""
        stored = (self.store.entry(self.hardware, identity) for identity in {e.identity for e in entries})
        return merged([*entries, *filter(None, stored)])

    def write(self, entries: list[Entry]) -> None:
        text = schedules_file.to_text({self.hardware: entries})
        (self.context.out / schedules_file.SCHEDULES_FILE).write_text(text, encoding="ascii")


def survey(context: Context) -> None:
    """Times the rule's schedule of each kernel that is new, and plans a search where the budget allows."""
    args = SurveyArguments.of(context)
    tuner = _Tuner(context, args)
    context.watch_records(NAMESPACE, REMOVALS)
    warn_of_unused_dims(context, tuner.graph, args.dims)
    with compiler_errors():
        kernels = tunable_kernels(tuner.graph, tuner.machine, args.dims)
    kernels = [kernel for kernel in kernels if _rule(kernel).alternatives]
    footprint = _footprint(tuner.graph)
    stored = {k.id: tuner.store.entry(tuner.hardware, (k.id, k.rule_code())) for k in kernels}
    timed = {e.kernel: e for e in _time_rules(tuner, [k for k in kernels if not stored[k.id]], footprint)}
    entries = [stored[kernel.id] or timed[kernel.id] for kernel in kernels]
    obsolete = _obsolete(tuner, kernels, entries, list(timed.values()))
    claims = [
        Claim(entry, kernel.calls, 0 if kernel.id in obsolete else _rule(kernel).alternatives)
        for kernel, entry in zip(kernels, entries, strict=True)
    ]
    shares = share(Effort(trials=args.trials, seconds=args.seconds), claims)

    searches, unsearched = [], []
    for kernel, entry, limit in zip(kernels, entries, shares.limits, strict=True):
        if limit is None:
            unsearched.append(entry.but(settled=entry.settled.most(shares.settled)))
            if entry.rule_seconds and unsearched[-1] != entry:
                tuner.store.add(tuner.hardware, unsearched[-1])
            continue
        name = f"kernel-{kernel.id[:12]}"
        task = {"kernel": kernel.to_json(), "entry": entry.model_dump(mode="json"), "footprint": footprint}
        (context.out / f"{name}.json").write_text(json.dumps(task))
        limits = SearchArguments(
            device=args.device,
            rpc=args.rpc,
            trials=limit.trials,
            seconds=limit.seconds,
            settled_trials=shares.settled.trials,
            settled_seconds=shares.settled.seconds,
        )
        searches.append(measuring_step(name, "search", limits, {"task": Output("survey", (f"{name}.json",))}))
    tuner.write(unsearched)

    names = [step.name for step in searches]
    inputs: dict[str, Input] = {name: Output(name) for name in names}
    inputs |= {"survey": Output("survey", (schedules_file.SCHEDULES_FILE,)), "graph": Inherited("graph")}
    parts = CollectArguments(
        device=args.device, rpc=args.rpc, dims=args.dims, searches=names, obsolete=obsolete
    )
    context.expand([*searches, measuring_step("collect", "collect", parts, inputs, publish=True)])
    reused = Count(sum(stored[entry.kernel] is not None for entry in unsearched), len(unsearched))
    SurveyResults(kernels=len(kernels), trials=Count(0), kernels_reused=reused).report(context)
    if (timed or searches) and not args.rpc and not args.device.is_host:
        _warn_of_stand_in(tuner)


def search(context: Context) -> None:
    args = SearchArguments.of(context)
    tuner = _Tuner(context, args)
    (path,) = context.input("task").iterdir()
    task = json.loads(path.read_bytes())
    kind: Any = GpuKernel if tuner.machine.cuda_arch else TunableKernel
    kernel = kind.from_json(task["kernel"], tuner.machine)
    (entry,) = tuner.latest([Entry(**task["entry"])])
    limit = Effort(trials=args.trials, seconds=args.seconds)
    found = KernelSearch(
        kernel, entry, limit, task["footprint"], tuner.stopwatch, tuner.store, tuner.hardware
    )
    found.run()
    settled = Effort(trials=args.settled_trials, seconds=args.settled_seconds)
    entry = found.entry.but(settled=entry.settled.most(settled))
    tuner.store.add(tuner.hardware, entry)
    tuner.write([entry])
    reused = Count(int(not found.measured), when_cached=1)
    SearchResults(trials=Count(found.measured), kernels_reused=reused).report(context)


def collect(context: Context) -> None:
    """Writes the best known record of each kernel, once the whole model is no slower with them."""
    args = CollectArguments.of(context)
    tuner = _Tuner(context, args)
    parts = (schedules_file.read(context.input(name), name) for name in ["survey", *args.searches])
    entries = schedules_file.combined(parts)[tuner.hardware]
    for entry in entries:
        context.watch_records(NAMESPACE, record_key(tuner.hardware, entry.identity))
    entries = tuner.latest(entries)
    recorded = [entry for entry in entries if entry.record and entry.kernel not in args.obsolete]
    kept, ratio = _worth_keeping(tuner, recorded, args.dims)
    tuner.write([entry if entry in kept else entry.but(record=None) for entry in entries])
    CollectResults(
        tuning_curves=_curves(tuner, entries), tuned_over_untuned=ratio, kernels_improved=len(kept)
    ).report(context)


def _obsolete(
    tuner: _Tuner, kernels: list[TunableKernel], entries: list[Entry], new: list[Entry]
) -> list[str]:
    """Warns of the records that no longer apply, and gives the ids of the `entries` that hold one."""
    held = [
        entry
        for kernel, entry in zip(kernels, entries, strict=True)
        if entry.record and not still_generates(kernel, entry.record.decisions, entry.record.code)
    ]
    earlier = predecessors(tuner.store.everything(), tuner.hardware, entries, new) if new else []
    for warning in obsolete_warnings([*earlier, *((entry.name, IN_THE_WAY) for entry in held)]):
        tuner.context.warn(f"{warning}\n  The schedule store keeps them.")
    return [entry.kernel for entry in held]


def _rule(kernel: TunableKernel) -> Point:
    return Point.near(kernel.decide, {})


def _footprint(graph: onnx.ModelProto) -> int:
    weights = filter(is_parameter, graph.graph.initializer)
    sizes = (math.prod(t.dims) * onnx.helper.tensor_dtype_to_np_dtype(t.data_type).itemsize for t in weights)
    return min(sum(sizes), _LARGEST_FOOTPRINT)


def _time_rules(tuner: _Tuner, kernels: list[TunableKernel], footprint: int) -> Iterator[Entry]:
    for start in range(0, len(kernels), processor.cores()):
        batch, stopwatch = kernels[start : start + processor.cores()], tuner.stopwatch
        began = time.monotonic()
        libraries = stopwatch.build([partial(kernel.compile, _rule(kernel).decisions) for kernel in batch])
        building = (time.monotonic() - began) / len(batch)
        for kernel, library in zip(batch, libraries, strict=True):
            began, workload = time.monotonic(), Workload(*kernel.sample(0), footprint)
            runs = (
                library
                if isinstance(library, Failure)
                else stopwatch.race([library], workload, SCREENING_ROUNDS)
            )
            cost = rounded(building + time.monotonic() - began)
            entry = Entry(
                name=kernel.description,
                kernel=kernel.id,
                rule=kernel.rule_code(),
                rule_seconds=0 if isinstance(runs, Failure) else rounded(min(runs[0].seconds)),
                trial_seconds=cost,
                spent=Effort(seconds=cost),
            )
            if isinstance(runs, Failure):
                tuner.context.warn(
                    f"{entry.name} is not tuned, since it cannot be timed alone: {runs.reason}"
                )
            else:
                tuner.store.add(tuner.hardware, entry)
            yield entry


def _warn_of_stand_in(tuner: _Tuner) -> None:
    name = tuner.device.name
    if not tuner.device.cuda:
        threads = min(processor.cores(), tuner.device.cores)
        tuner.context.warn(
            f"kernels for '{name}' are timed on this machine, with {threads} of its {tuner.device.cores} "
            f"threads. If it is no such device, set `rpc` in [device.{name}]."
        )


def _worth_keeping(tuner: _Tuner, recorded: list[Entry], dims: Dims) -> tuple[Sequence[Entry], float | None]:
    """The entries whose records to use, and the whole model's time with the best set over that without.

    Kernels are timed one by one, and cannot show what they do to each other.
    """
    context = tuner.context
    if not recorded:
        return recorded, None
    try:
        timed = best_records(tuner.graph, tuner.machine, dims, recorded, tuner.stopwatch)
    except MachineError as lack:
        # The records were imported or measured earlier, and using them needs no device.
        print(f"the whole model is not timed: {lack}")
        return recorded, None
    if isinstance(timed, Failure):
        context.warn(f"the whole model could not be timed with its records: {timed.reason}")
        return recorded, None
    kept, ratio = timed
    if ratio > _SLOWER:
        context.warn(
            f"the whole model is {ratio - 1:.1%} slower with its tuned records, so the rule's schedules "
            "are kept. If the machine was busy, remove the schedules and tune again."
        )
        kept = []
    return kept, rounded(ratio)


def _curves(tuner: _Tuner, entries: list[Entry]) -> dict[str, list[tuple[int, float]]]:
    curves, names = {}, Counter(entry.name for entry in entries)
    for entry in entries:
        best = {0: 1.0}
        for trial in tuner.store.trials(tuner.hardware, entry.identity):
            best[trial.number] = min(trial.best, *best.values())
        if entry.record:
            best[max(1, entry.spent.trials, *best)] = min(entry.record.ratio, *best.values())
        name = entry.name if names[entry.name] == 1 else f"{entry.name} ({entry.kernel[:8]})"
        if entry.rule_seconds:
            curves[name] = [(number, rounded(ratio * entry.rule_seconds)) for number, ratio in best.items()]
    return curves
