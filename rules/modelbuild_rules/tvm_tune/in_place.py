"""Builds a whole model with some schedules changed, and times each kernel where it runs, on this machine.

So a kernel finds its data where its neighbours left it, its weights as cold as they really are, and the
threads of the library itself.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy

from modelbuild.runtime.api import Device, processor, without_torch
from modelbuild_compiler.dims import Dims
from modelbuild_compiler.schedule.records import still_generates
from modelbuild_rules.shared.libraries.timed import TimedLibrary
from modelbuild_rules.shared.schedules.entries import Decisions, Entry
from modelbuild_rules.shared.toolchain.linking import link_extension
from modelbuild_rules.tvm_tune.isolation import LONGEST_SECONDS, Failure, isolated
from modelbuild_rules.tvm_tune.made_up import made_up_values

with without_torch():
    from modelbuild_compiler.compile import compile_model
    from modelbuild_compiler.ir.identity import kernel_id
    from modelbuild_compiler.ir.kernel import Kernel
    from modelbuild_compiler.profiling.layers import layers_of
    from modelbuild_compiler.profiling.timed import TimedCode
    from modelbuild_compiler.tunable import kernels_of, rule_in_model
    from modelbuild_rules.shared.devices.resolve import machine_for

#: The schedules that are not the rule's, by the ids of their kernels.
Choices = Mapping[str, Decisions]

#: How long one library runs before the next has its turn.
_TURN_SECONDS = 0.005
#: A quick model gets up to this many times the rounds, until each library has run for about this long.
_MOST_REPEATS, _RACE_SECONDS = 3, 0.2


@dataclass(frozen=True)
class Variant:
    library: Path
    #: For each layer, its steps in a run.
    steps: list[list[int]]
    length: int


class ModelInPlace:
    """Only new kernels are compiled for a variant. The others are linked from those that were kept."""

    def __init__(self, graph: onnx.ModelProto, device: Device, dims: Dims, folder: Path) -> None:
        self._device, self._folders = device, (folder / f"variant-{number}" for number in count())
        machine = machine_for(device)
        self._code = TimedCode.of(compile_model(graph, machine, dims).code)
        kernels = [layer.kernel for layer in layers_of(self._code.plan)]
        #: The id of each layer's kernel, in the order that they run. A fallback has none.
        self.layers = [kernel_id(kernel) if isinstance(kernel, Kernel) else "" for kernel in kernels]
        assert self._code.plan.program.unscheduled
        self._kernels = {k.id: k for k in kernels_of(self._code.plan.program.unscheduled, machine)}
        self.rule_decisions = rule_in_model(self._code.plan.program.unscheduled, machine)
        self._objects: list[Path] = []
        self._races = count()
        self.rule = self._keep(self._code)
        self._inputs, values = made_up_values(graph, dims)
        self._parameters = folder / "made-up.safetensors"
        safetensors.numpy.save_file(values, self._parameters)

    def choices_of(self, entries: Iterable[Entry]) -> Choices:
        """The schedules of those records that still apply. Of two for one kernel, the later counts."""
        return {
            entry.kernel: record.decisions
            for entry in entries
            if (record := entry.record)
            and still_generates(self._kernels[entry.kernel], record.decisions, record.code)
        }

    def keep(self, choices: Choices) -> Variant:
        """For schedules that are known to compile, and that later variants are likely to have too."""
        return self._keep(self._rescheduled(choices)) if choices else self.rule

    def build(self, variants: Sequence[Choices]) -> list[Variant | Failure]:
        """Compiles them at once, each in a process of its own."""

        def job(choices: Choices, folder: Path) -> Variant:
            return self._link(self._rescheduled(choices), folder)[0]

        return isolated([partial(job, choices, next(self._folders)) for choices in variants], LONGEST_SECONDS)

    def race(self, variants: Sequence[Variant], rounds: int) -> np.ndarray | Failure:
        """Runs them in turns for at least `rounds`, in a fresh process. Gives [variant, round, layer]."""
        # The first to be loaded gets the most scattered pages, and is slower by a few percent.
        shift = next(self._races) % len(variants)
        shifted = [*variants[shift:], *variants[:shift]]
        (seconds,) = isolated([partial(self._race, shifted, rounds)], LONGEST_SECONDS)
        return seconds if isinstance(seconds, Failure) else np.roll(seconds, shift, 0)

    def _rescheduled(self, choices: Choices) -> TimedCode:
        return self._code.rescheduled(
            {self._kernels[i].kernel: decisions for i, decisions in choices.items()}
        )

    def _keep(self, code: TimedCode) -> Variant:
        variant, self._objects = self._link(code, next(self._folders))
        self._code = code
        return variant

    def _link(self, code: TimedCode, folder: Path) -> tuple[Variant, list[Path]]:
        folder.mkdir()
        library, objects = link_extension(code, self._objects, self._device, folder)
        steps = [list(layer.parts) for layer in layers_of(code.plan)]
        return Variant(library, steps, len(code.plan.run.steps)), objects

    def _race(self, variants: Sequence[Variant], rounds: int) -> np.ndarray:
        threads = min(self._device.cores, processor.cores())
        libraries = [
            TimedLibrary(v.library, self._code, v.length, threads, self._parameters) for v in variants
        ]
        seconds, order = [list[list[float]]() for _ in variants], list(range(len(variants)))
        self._turn(libraries[-1])  # A process's first turn is slow.
        end = time.perf_counter() + _RACE_SECONDS * len(variants)
        while len(seconds[0]) < rounds * (_MOST_REPEATS if time.perf_counter() < end else 1):
            for index in order:
                steps = self._turn(libraries[index])
                seconds[index].append([steps[own].sum() for own in variants[index].steps])
            order.reverse()
        return np.array(seconds)

    def _turn(self, library: TimedLibrary) -> np.ndarray:
        """Each step counts as its fastest, since few are interrupted."""
        library.run(self._inputs)  # The last turn was another's, and left the caches cold.
        runs, end = list[np.ndarray](), time.perf_counter() + _TURN_SECONDS
        while not runs or time.perf_counter() < end:
            runs.append(library.run(self._inputs).seconds)
        return np.min(runs, 0)
