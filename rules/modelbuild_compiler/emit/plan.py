"""Decides where every buffer of a scheduled program lives, and lists the calls that each entry makes.

`run` calls the kernels that depend on an input. With separate parameters, `prepare` calls the others when a
model is opened: it folds, transforms and packs. With embedded ones that happens at build time.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tvm.target import Target

from modelbuild_compiler.emit.arena import Lifetime, aligned, plan_arena
from modelbuild_compiler.emit.functions import function_of, identity
from modelbuild_compiler.emit.routines import Routine, Routines
from modelbuild_compiler.ir.identity import kind_of
from modelbuild_compiler.ir.kernel import FallbackKernel, Kernel
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import Buffer
from modelbuild_compiler.target.processor import Processor

#: The first bases: the library's read-only data, the arena, and what `prepare` makes. Then come one for each
#: separate parameter, each input and each output.
IMAGE, ARENA, PREPARED, FIRST_TENSOR = range(4)


@dataclass(frozen=True)
class Location:
    base: int
    offset: int = 0


@dataclass(frozen=True)
class Invocation:
    routine: Routine
    arguments: tuple[Location, ...]


@dataclass(frozen=True)
class EntryPoint:
    calls: tuple[Invocation, ...]
    arena_bytes: int

    def uses(self, base: int) -> bool:
        return any(place.base == base for call in self.calls for place in call.arguments)


class Plan:
    def __init__(
        self, program: Program, processor: Processor, target: Target, symbol: str, *, separate: bool
    ) -> None:
        self.program, self.target, self.symbol = program, target, symbol
        self.routines = Routines(symbol)
        self._processor = processor
        self._defined: dict[object, Routine] = {}
        self.static_kernels = [kernel for kernel in program.kernels if kernel.writes[0].static]
        dynamic = [kernel for kernel in program.kernels if not kernel.writes[0].static]

        self.parameters = range(FIRST_TENSOR, FIRST_TENSOR + len(program.parameters) * separate)
        self.inputs = range(self.parameters.stop, self.parameters.stop + len(program.inputs))
        self.outputs = range(self.inputs.stop, self.inputs.stop + len(program.outputs))
        tensors = [*(program.parameters if separate else []), *program.inputs, *program.outputs]
        self._places = {view.buffer: Location(base) for base, view in enumerate(tensors, FIRST_TENSOR)}

        weights = [buffer for buffer in _reads(dynamic) if buffer.static and buffer not in self._places]
        constants = [buffer for buffer in _reads(program.kernels) if buffer in program.constants]
        #: The offset of each buffer in the image. They lie in the order that they are read.
        self.image, self.image_bytes = self._store(constants if separate else weights, IMAGE)
        _, self.prepared_bytes = self._store([b for b in weights if b not in self._places], PREPARED)
        self.prepare = self._entry(self.static_kernels) if separate else None
        self.run = self._entry(dynamic)

    def _store(self, buffers: Sequence[Buffer], base: int) -> tuple[dict[Buffer, int], int]:
        offsets, end = {}, 0
        for buffer in buffers:
            offsets[buffer], end = end, end + aligned(size_of(buffer))
        self._places |= {buffer: Location(base, offset) for buffer, offset in offsets.items()}
        return offsets, end

    def _entry(self, kernels: Sequence[Kernel | FallbackKernel]) -> EntryPoint:
        steps: list[tuple[Routine, list[Hashable]]] = []
        lifetimes: dict[Hashable, Lifetime] = {}
        for kernel in (kernel for kernel in kernels if any(buffer.size for buffer in kernel.writes)):
            routine, step = self._routine(kernel), len(steps)
            sizes: list[tuple[Hashable, int]] = [(b, size_of(b)) for b in (*kernel.reads, *kernel.writes)]
            if routine.workspace_bytes:
                sizes.append((step, routine.workspace_bytes))
            for key, size in (pair for pair in sizes if pair[0] not in self._places):
                lifetimes[key] = Lifetime(size, lifetimes[key].first if key in lifetimes else step, step)
            steps.append((routine, [key for key, _ in sizes]))
        offsets, arena_bytes = plan_arena(lifetimes)
        places: Mapping[Hashable, Location] = {
            **{key: Location(ARENA, offset) for key, offset in offsets.items()},
            **dict(self._places.items()),
        }
        calls = (Invocation(routine, tuple(places[key] for key in keys)) for routine, keys in steps)
        return EntryPoint(tuple(calls), arena_bytes)

    def _routine(self, kernel: Kernel | FallbackKernel) -> Routine:
        if (key := identity(kernel)) not in self._defined:
            stem = kind_of(kernel) if isinstance(kernel, Kernel) else "fallback"
            self._defined[key] = self.routines.add(stem, function_of(kernel, self._processor, self.target))
        return self._defined[key]


def size_of(buffer: Buffer) -> int:
    return buffer.size * np.dtype(buffer.dtype).itemsize


def _reads(kernels: Iterable[Kernel | FallbackKernel]) -> list[Buffer]:
    return list(dict.fromkeys(buffer for kernel in kernels for buffer in kernel.reads))
