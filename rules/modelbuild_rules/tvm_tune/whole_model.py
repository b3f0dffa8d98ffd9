"""The last word on a set of records: the time of the whole model with them, over its time without."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from modelbuild.runtime.api import without_torch
from modelbuild_compiler.dims import Dims
from modelbuild_compiler.target.machine import Machine
from modelbuild_rules.shared.schedules.entries import Entry
from modelbuild_rules.shared.schedules.schedules_file import compiler_records
from modelbuild_rules.tvm_tune.effect import effect
from modelbuild_rules.tvm_tune.in_place import ModelInPlace
from modelbuild_rules.tvm_tune.isolation import Failure
from modelbuild_rules.tvm_tune.made_up import made_up_values
from modelbuild_rules.tvm_tune.stopwatch import Stopwatch, Workload

with without_torch():
    from modelbuild_compiler.compile import compile_model

_ROUNDS = 16
#: Where memory lies, or a busy neighbour, can move one whole race by a tenth. So the median of these counts.
#: They are even, so that in place each of two libraries is as often loaded first.
_RACES = 6
_RATIOS = (0.9, 0.8)


def best_records(
    graph: onnx.ModelProto,
    machine: Machine,
    dims: Dims,
    recorded: Sequence[Entry],
    stopwatch: Stopwatch,
) -> tuple[Sequence[Entry], float] | Failure:
    """The entries whose records to use, and the model's time with them over its untuned time.

    A narrow win of a kernel alone is often a loss among its neighbours. So the model is also timed with
    only the records that won by more.
    """
    subsets = ([e for e in recorded if e.record and e.record.ratio <= bound] for bound in _RATIOS)
    choices = list({len(subset): subset for subset in (recorded, *subsets) if subset}.values())

    def executable(entries: Sequence[Entry]) -> Any:
        return compile_model(graph, machine, dims, None, compiler_records(entries)).code

    libraries: list[Path] = []
    for built in stopwatch.build([partial(executable, each) for each in ([], *choices)]):
        if isinstance(built, Failure):
            return built
        libraries.append(built)
    inputs, weights = made_up_values(graph, dims)
    races = []
    for _ in range(_RACES):
        runs = stopwatch.race(libraries, Workload(inputs, list(weights.values())), _ROUNDS)
        if isinstance(runs, Failure):
            return runs
        races.append([run.over(runs[0]) for run in runs[1:]])
    return min(zip(choices, np.median(races, 0).tolist(), strict=True), key=lambda pair: pair[1])


def best_records_in_place(
    model: ModelInPlace, recorded: Sequence[Entry], proven: Collection[str] = ()
) -> tuple[Sequence[Entry], float] | Failure:
    """The same, where each layer can be timed. The second choice leaves out the records that lose there.

    They may have been found in another model, or among other neighbours. Those whose code is `proven` stay,
    since they won far longer races in this one.
    """

    def timed(entries: Sequence[Entry]) -> list[np.ndarray] | Failure:
        variant, races = model.keep(model.choices_of(entries)), []
        for _ in range(_RACES):
            if isinstance(seconds := model.race([model.rule, variant], _ROUNDS), Failure):
                return seconds
            races.append(seconds)
        return races

    def ratio(races: list[np.ndarray]) -> float:
        return float(np.median([np.median(tuned.sum(1) / rule.sum(1)) for rule, tuned in races]))

    if isinstance(races := timed(recorded), Failure):
        return races
    choices, changed = [(recorded, ratio(races))], {entry.kernel for entry in recorded}
    reached = {layer for layer, seconds in zip(model.layers, races[0][0, 0], strict=True) if seconds}
    gaining = [
        e
        for e in recorded
        if e.kernel not in reached
        or (e.record and e.record.code in proven)
        or effect(model.layers, races, e.kernel, changed).mean < 0
    ]
    if 0 < len(gaining) < len(recorded) and not isinstance(races := timed(gaining), Failure):
        choices.append((gaining, ratio(races)))
    return min(choices, key=lambda pair: pair[1])
