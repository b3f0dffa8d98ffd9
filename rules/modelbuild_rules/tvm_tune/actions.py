"""The steps of `tvm_tune` that measure: a survey of the kernels, their searches, and the collection."""

import json
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx

from modelbuild.api import ActionError, Context, Inherited, Input, MachineError, Output
from modelbuild.runtime.api import processor, without_torch
from modelbuild_compiler.frontend.parameters import is_parameter
from modelbuild_compiler.schedule.records import obsolete_warnings, still_generates
from modelbuild_rules.shared.contracts import Count
from modelbuild_rules.shared.libraries.parts import GRAPH_FILE, compiler_errors, warn_of_unused_dims
from modelbuild_rules.shared.schedules import schedules_file
from modelbuild_rules.shared.schedules.entries import Effort, Entry, merged, rounded
from modelbuild_rules.tvm_tune.budget import Claim, share
from modelbuild_rules.tvm_tune.in_place import Choices, ModelInPlace
from modelbuild_rules.tvm_tune.isolation import Failure
from modelbuild_rules.tvm_tune.model_search import ModelSearch
from modelbuild_rules.tvm_tune.obsolete import IN_THE_WAY, predecessors
from modelbuild_rules.tvm_tune.progress import Progress
from modelbuild_rules.tvm_tune.search import SCREENING_ROUNDS, KernelSearch, give_the_rules_results
from modelbuild_rules.tvm_tune.space import Experience, Point, Space, alternatives, starting_from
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
from modelbuild_rules.tvm_tune.whole_model import best_records, best_records_in_place

with without_torch():
    from modelbuild_compiler.gpu.source.tunable import GpuKernel
    from modelbuild_compiler.tunable import TunableKernel, tunable_kernels
    from modelbuild_rules.shared.devices.resolve import machine_for, resolve_device

#: Weights beyond this come from main memory on any device, so timing with more would change nothing.
_LARGEST_FOOTPRINT = 64_000_000
#: The whole model's time over its untuned time, above which a user is told that its records are set aside.
_SLOWER = 1.005
#: Of a search: the code of each record that won its finals.
_PROVEN_FILE = "proven.json"


class _Tuner:
    """What every step needs."""

    def __init__(self, context: Context, args: MeasuringArguments) -> None:
        self.context, self.rpc, self.dims = context, args.rpc, args.dims
        self.device = resolve_device(args.device, context.machine)
        self.machine = machine_for(self.device)
        self.hardware = schedules_file.hardware_of(self.device)
        self.store = Store(context.records(NAMESPACE))
        #: Why kernels could not be timed.
        self.failures: list[str] = []

    @cached_property
    def stopwatch(self) -> Stopwatch:
        """Made on first use, since stored schedules need no device."""
        return Stopwatch(self.device, self.rpc, self.context.scratch)

    @property
    def can_time_in_place(self) -> bool:
        """On a board or a GPU, TVM's runtime runs the code, and it has no clock for each kernel."""
        return not self.rpc and not self.device.cuda

    @cached_property
    def model(self) -> ModelInPlace:
        self.stopwatch  # noqa: B018  It refuses a device that this machine cannot run.
        with compiler_errors():
            return ModelInPlace(self.graph, self.device, self.dims, self.context.scratch)

    @cached_property
    def seconds_in_place(self) -> dict[str, float]:
        """The time of one call with the rule's schedule, for each kernel that runs on made-up values."""
        if not self.can_time_in_place:
            return {}
        timed = self.model.race([self.model.rule], SCREENING_ROUNDS)
        if isinstance(timed, Failure):
            print(f"kernels are timed alone, since the model does not run on made-up values: {timed.reason}")
            return {}
        layers, seconds = np.array(self.model.layers), np.median(timed[0], 0)
        return {i: mean for i in set(self.model.layers) if (mean := float(seconds[layers == i].mean()))}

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
    kernels = [kernel for kernel in kernels if alternatives(kernel.decide)]
    footprint = _footprint(tuner.graph)
    stored = {k.id: tuner.store.entry(tuner.hardware, (k.id, k.rule_code())) for k in kernels}
    timed = {e.kernel: e for e in _time_rules(tuner, [k for k in kernels if not stored[k.id]], footprint)}
    entries = [stored[kernel.id] or timed[kernel.id] for kernel in kernels]
    if timed and not any(entry.rule_seconds for entry in entries):
        reasons = "".join(f"\n  {reason}" for reason in dict.fromkeys(tuner.failures))
        raise ActionError(f"no kernel could be timed on '{tuner.device.name}', so nothing is tuned:{reasons}")
    obsolete = _obsolete(tuner, kernels, entries, list(timed.values()))
    claims = [
        Claim(entry, kernel.calls, 0 if kernel.id in obsolete else alternatives(kernel.decide))
        for kernel, entry in zip(kernels, entries, strict=True)
    ]
    shares = share(Effort(trials=args.trials, seconds=args.seconds), claims)

    tasks, unsearched = [], []
    for kernel, entry, limit in zip(kernels, entries, shares.limits, strict=True):
        if limit:
            tasks.append(
                {"kernel": kernel.to_json(), "entry": entry.model_dump(), "limit": limit.model_dump()}
            )
            continue
        unsearched.append(entry.but(settled=entry.settled.most(shares.settled)))
        if entry.rule_seconds and unsearched[-1] != entry:
            tuner.store.add(tuner.hardware, unsearched[-1])
    tuner.write(unsearched)

    searches, recorded = [], [entry.model_dump() for entry in entries if entry.record]
    searching = SearchArguments(
        device=args.device,
        rpc=args.rpc,
        dims=args.dims,
        settled_trials=shares.settled.trials,
        settled_seconds=shares.settled.seconds,
    )
    # Kernels that are searched together share each compilation and each run of the model.
    groups = min(len(tasks), context.workers) if tuner.can_time_in_place else len(tasks)
    for number in range(groups):
        name = f"search-{number + 1}"
        task = {"kernels": tasks[number::groups], "recorded": recorded, "footprint": footprint}
        (context.out / f"{name}.json").write_text(json.dumps(task))
        sources: dict[str, Input] = {"task": Output("survey", (f"{name}.json",)), "graph": Inherited("graph")}
        searches.append(measuring_step(name, "search", searching, sources))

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
    """Kernels are timed in their model where that can be, and otherwise one by one."""
    args, began = SearchArguments.of(context), time.monotonic()
    tuner = _Tuner(context, args)
    (path,) = context.input("task").iterdir()
    task = json.loads(path.read_bytes())
    kind: Any = GpuKernel if tuner.machine.cuda_arch else TunableKernel
    kernels, experience = {}, Experience()
    for each in task["kernels"]:
        (entry,) = tuner.latest([Entry(**each["entry"])])
        kernel = kind.from_json(each["kernel"], tuner.machine)
        rule = tuner.model.rule_decisions[entry.kernel] if entry.kernel in tuner.seconds_in_place else {}
        limit, space = (
            Effort(**each["limit"]),
            Space(starting_from(kernel.decide, rule), entry.name, experience),
        )
        kernels[entry.kernel] = Progress(kernel, entry, limit, tuner.store, tuner.hardware, space)

    def verify(tried: Choices) -> list[bool]:
        return give_the_rules_results([(kernels[i].kernel, tried[i]) for i in tried], tuner.stopwatch)

    proven = []
    if in_place := {i: progress for i, progress in kernels.items() if i in tuner.seconds_in_place}:
        known = [*(Entry(**each) for each in task["recorded"]), *(each.entry for each in in_place.values())]
        records = tuner.model.choices_of(known)
        winners = ModelSearch(tuner.model, in_place, records, verify, began).run()
        proven = [record.code for i in winners if (record := kernels[i].entry.record)]
    (context.out / _PROVEN_FILE).write_text(json.dumps(proven))
    for progress in (kernels[i] for i in kernels if i not in in_place):
        KernelSearch(progress, task["footprint"], tuner.stopwatch).run()

    settled = Effort(trials=args.settled_trials, seconds=args.settled_seconds)
    entries = [p.entry.but(settled=p.entry.settled.most(settled)) for p in kernels.values()]
    for entry in entries:
        tuner.store.add(tuner.hardware, entry)
    tuner.write(entries)
    counts = [progress.measured for progress in kernels.values()]
    SearchResults(trials=Count(sum(counts)), kernels_reused=Count(counts.count(0), len(counts))).report(
        context
    )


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
    proven = [json.loads((context.input(name) / _PROVEN_FILE).read_bytes()) for name in args.searches]
    kept, ratio = _worth_keeping(tuner, recorded, set().union(*proven))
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
    added = {entry.kernel for entry in new}
    chained = (k for k in kernels if isinstance(k, TunableKernel) and k.id in added)
    fused = {member.id for kernel in chained for member in kernel.members}
    earlier = predecessors(tuner.store.everything(), tuner.hardware, entries, new, fused) if new else []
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
    began, in_place = time.monotonic(), tuner.seconds_in_place if kernels else {}
    cost = rounded((time.monotonic() - began) / max(1, len(in_place)))
    for kernel in (kernel for kernel in kernels if kernel.id in in_place):
        entry = _first_entry(kernel, in_place[kernel.id], cost)
        tuner.store.add(tuner.hardware, entry)
        yield entry
    yield from _time_alone(tuner, [kernel for kernel in kernels if kernel.id not in in_place], footprint)


def _first_entry(kernel: TunableKernel, seconds: float, cost: float) -> Entry:
    return Entry(
        name=kernel.description,
        kernel=kernel.id,
        rule=kernel.rule_code(),
        rule_seconds=rounded(seconds),
        trial_seconds=cost,
        spent=Effort(seconds=cost),
    )


def _time_alone(tuner: _Tuner, kernels: list[TunableKernel], footprint: int) -> Iterator[Entry]:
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
            entry = _first_entry(kernel, 0 if isinstance(runs, Failure) else min(runs[0].seconds), cost)
            if isinstance(runs, Failure):
                tuner.failures.append(runs.reason)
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


def _worth_keeping(
    tuner: _Tuner, recorded: list[Entry], proven: set[str]
) -> tuple[Sequence[Entry], float | None]:
    """The entries whose records to use, and the whole model's time with the best set over that without."""
    context = tuner.context
    if not recorded:
        return recorded, None
    try:
        if tuner.can_time_in_place:
            timed = best_records_in_place(tuner.model, recorded, proven)
        else:
            timed = best_records(tuner.graph, tuner.machine, tuner.dims, recorded, tuner.stopwatch)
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
    return kept if ratio < 1 else [], rounded(ratio)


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
