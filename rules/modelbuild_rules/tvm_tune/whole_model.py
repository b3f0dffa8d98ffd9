"""Times a whole model with and without its records. Weights do not change its time, so it makes some up."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from modelbuild.runtime.api import without_torch
from modelbuild_compiler.dims import Dims
from modelbuild_compiler.frontend.parameters import is_parameter
from modelbuild_compiler.target.machine import Machine
from modelbuild_rules.shared.schedules.entries import Entry
from modelbuild_rules.shared.schedules.schedules_file import compiler_records
from modelbuild_rules.tvm_tune.isolation import Failure
from modelbuild_rules.tvm_tune.stopwatch import Stopwatch, Workload

with without_torch():
    from modelbuild_compiler.compile import compile_model

_ROUNDS = 16
#: Where memory happens to lie moves a whole race by a few percent, so a set of records counts as its worst.
_RACES = 3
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
    sizes = {name: dim if isinstance(dim, int) else dim.typical for name, dim in dims.items()}
    inputs = []
    for value in graph.graph.input:
        kind = value.type.tensor_type
        shape = [dim.dim_value or sizes[dim.dim_param] for dim in kind.shape.dim]
        inputs.append(_harmless(shape, kind.elem_type, 1))
    weights = filter(is_parameter, graph.graph.initializer)
    parameters = [_harmless(list(t.dims), t.data_type, 1 / math.prod(t.dims[1:])) for t in weights]
    races = []
    for _ in range(_RACES):
        runs = stopwatch.race(libraries, Workload(inputs, parameters), _ROUNDS)
        if isinstance(runs, Failure):
            return runs
        races.append([run.over(runs[0]) for run in runs[1:]])
    return min(zip(choices, np.max(races, 0).tolist(), strict=True), key=lambda pair: pair[1])


def _harmless(shape: list[int], element: int, scale: float) -> np.ndarray:
    """Zero is a valid index. Positive floats that sum to about one stay clear of the slow subnormal range."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
    return np.full(shape, scale if dtype.kind == "f" else 0, dtype)
