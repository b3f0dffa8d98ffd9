"""Decides where every buffer of a scheduled program lives, and lists the calls that each entry makes.

`run` calls the kernels that depend on an input. With separate parameters, `prepare` calls the others when a
model is opened: it folds, transforms and packs. With embedded ones that happens at build time.
In a generator, `encode` calls the kernels that depend on its source and not on its tokens. `score` and
`bound` call those of its head.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from tvm.target import Target

from modelbuild_compiler.emit.arena import Lifetime, aligned, plan_arena
from modelbuild_compiler.emit.functions import function_of, identity
from modelbuild_compiler.emit.guards import guards_of
from modelbuild_compiler.emit.routines import Routine, Routines
from modelbuild_compiler.ir.identity import kind_of
from modelbuild_compiler.ir.kernel import Control, FallbackKernel, Kernel, Step, symbols_in
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import Buffer, SizeBuffer, size_buffer
from modelbuild_compiler.sizes import symbols_of, upper
from modelbuild_compiler.target.processor import Processor

#: The first bases: the library's read-only data, the arena, what `prepare` makes, the symbols' sizes, what an
#: instance keeps between runs, and the state for the next run, which then changes places with that.
#: Then come one for each separate parameter, each input and each output.
IMAGE, ARENA, PREPARED, SIZES, KEPT, NEXT, FIRST_TENSOR = range(7)


@dataclass(frozen=True)
class Location:
    base: int
    offset: int = 0


@dataclass(frozen=True)
class Invocation:
    routine: Routine
    arguments: tuple[Location, ...]
    kernel: Kernel | FallbackKernel


@dataclass(frozen=True)
class Test:
    """If whether a size is other than 0 equals `when`, goes on at the step `target`, or fails without one."""

    size: Location
    when: bool
    target: int | None


@dataclass(frozen=True)
class EntryPoint:
    steps: tuple[Invocation | Test, ...]
    arena_bytes: int

    @property
    def calls(self) -> list[Invocation]:
        return [step for step in self.steps if isinstance(step, Invocation)]

    def uses(self, base: int) -> bool:
        return any(place.base == base for call in self.calls for place in call.arguments)


class Plan:
    on_gpu = False

    def __init__(
        self,
        program: Program,
        processor: Processor,
        target: Target,
        symbol: str,
        *,
        separate: bool,
        extends: "Plan | None" = None,
    ) -> None:
        """The routines of a plan that it `extends` are not written again."""
        self.program, self.target, self.symbol = program, target, symbol
        self.routines: Routines = extends.routines.continued() if extends else Routines(symbol)
        self.processor = processor
        self._defined: dict[object, Routine] = dict(extends._defined) if extends else {}
        self.static_kernels = [
            k for k in program.kernels if not isinstance(k, Control) and k.writes[0].static
        ]
        dynamic = [kernel for kernel in program.kernels if not kernel.writes[0].static]

        self.parameters = range(FIRST_TENSOR, FIRST_TENSOR + len(program.parameters) * separate)
        self.inputs = range(self.parameters.stop, self.parameters.stop + len(program.inputs))
        self.outputs = range(self.inputs.stop, self.inputs.stop + len(program.outputs))
        tensors = [*(program.parameters if separate else []), *program.inputs, *program.outputs]
        self._places = {view.buffer: Location(base) for base, view in enumerate(tensors, FIRST_TENSOR)}

        found = [b.symbol for k in dynamic for b in (*k.reads, *k.writes) if isinstance(b, SizeBuffer)]
        given = (s for view in (*program.inputs, *program.outputs) for n in view.shape for s in symbols_of(n))
        #: The inputs' dimensions, in the order that they appear, and then the counts.
        self.symbols = [s for s in dict.fromkeys([*given, *found]) if size_buffer(s) not in self._places]
        self._places |= {size_buffer(s): Location(SIZES, 8 * n) for n, s in enumerate(self.symbols)}

        head = program.head
        bounding = head.bounding if head else ()
        weights = [b for b in _reads([*dynamic, *bounding]) if b.static and b not in self._places]
        constants = [b for b in _reads([*program.kernels, *bounding]) if b in program.constants]
        #: The offset of each buffer in the image. They lie in the order that they are read.
        self.image, self.image_bytes = self._store(constants if separate else weights, IMAGE)
        _, self.prepared_bytes = self._store([b for b in weights if b not in self._places], PREPARED)
        self.prepare = self._entry(self.static_kernels) if separate else None

        once, each_time = _by_source_alone(program, dynamic)
        made = {buffer for kernel in once for buffer in kernel.writes}
        encoded = [buffer for buffer in _reads(each_time) if buffer in made]
        kept = [*(before.buffer for before, _ in program.state), *program.caches, *encoded]
        kept += [head.hidden] if head else []
        offsets, self.kept_bytes = self._store([b for b in kept if b not in self._places], KEPT)
        self._places |= {
            after.buffer: Location(NEXT, offsets[before.buffer]) for before, after in program.state
        }
        self.encode = self._entry(once, encoded) if once else None
        results = [*(view.buffer for view in program.results), *map(size_buffer, symbols_in(program.outputs))]
        self.run = self._entry(each_time, results)
        self.head = {"score": self._entry([head.exact]), "bound": self._entry(bounding)} if head else {}

    @property
    def entries(self) -> dict[str, EntryPoint]:
        named = {"run": self.run, "prepare": self.prepare, "encode": self.encode, **self.head}
        return {name: entry for name, entry in named.items() if entry}

    @property
    def running(self) -> list[EntryPoint]:
        """The entries that share an instance's arena and threads."""
        return [entry for entry in (self.run, self.encode, *self.head.values()) if entry]

    @property
    def keeps_state(self) -> bool:
        return bool(self.program.state or self.program.caches)

    def _store(self, buffers: Sequence[Buffer], base: int) -> tuple[dict[Buffer, int], int]:
        offsets, end = {}, 0
        for buffer in buffers:
            offsets[buffer], end = end, end + aligned(size_of(buffer))
        self._places |= {buffer: Location(base, offset) for buffer, offset in offsets.items()}
        return offsets, end

    def _entry(self, kernels: Sequence[Step], results: Sequence[Buffer] = ()) -> EntryPoint:
        kernels = [kernel for kernel in kernels if any(buffer.size for buffer in kernel.writes)]
        routines = [None if isinstance(kernel, Control) else self._routine(kernel) for kernel in kernels]
        arguments: list[list[Hashable]] = []
        lifetimes: dict[Hashable, Lifetime] = {}
        entered: dict[Buffer, int] = {}
        for step, (kernel, routine) in enumerate(zip(kernels, routines, strict=True)):
            sizes: list[tuple[Hashable, int]] = [(b, size_of(b)) for b in (*kernel.reads, *kernel.writes)]
            if routine and routine.workspace_bytes:
                sizes.append((step, routine.workspace_bytes))
            for key, size in (pair for pair in sizes if pair[0] not in self._places):
                lifetimes[key] = Lifetime(size, lifetimes[key].first if key in lifetimes else step, step)
            arguments.append([key for key, _ in sizes])
            if isinstance(kernel, Control) and kernel.kind != "fail":
                start = entered.setdefault(kernel.flag, step)
                # What a loop holds, or reads from before it, has to last through every iteration.
                for key, life in lifetimes.items():
                    if life.first < start <= life.last or key in kernel.held:
                        lifetimes[key] = Lifetime(life.size, min(life.first, start), step)
        offsets, arena_bytes = plan_arena(lifetimes)
        places: Mapping[Hashable, Location] = {
            **{key: Location(ARENA, offset) for key, offset in offsets.items()},
            **dict(self._places.items()),
        }
        calls = [
            Invocation(routine, tuple(places[key] for key in keys), kernel)
            if routine and not isinstance(kernel, Control)
            else None
            for kernel, routine, keys in zip(kernels, routines, arguments, strict=True)
        ]
        return EntryPoint(self._with_tests(kernels, calls, results), arena_bytes)

    def _with_tests(
        self, kernels: Sequence[Step], calls: Sequence[Invocation | None], results: Sequence[Buffer]
    ) -> tuple[Invocation | Test, ...]:
        """Turns loops, bounds and the conditions of branches into jumps."""
        steps: list[Invocation | Test] = []
        entered: dict[Buffer, int] = {}
        rows = zip(guards_of(kernels, results), kernels, calls, strict=True)
        for guard, grouped in groupby(rows, lambda row: row[0]):
            run = list(grouped)
            end = len(steps) + len(guard) + len(run)
            tests = sorted((self._places[flag].offset, wanted) for flag, wanted in guard)
            steps += [Test(Location(SIZES, offset), not wanted, end) for offset, wanted in tests]
            for _, kernel, call in run:
                if call:
                    steps.append(call)
                    continue
                assert isinstance(kernel, Control)
                flag = self._places[kernel.flag]
                if kernel.kind == "repeat":
                    steps[entered[kernel.flag]] = Test(flag, False, len(steps) + 1)
                    steps.append(Test(flag, True, entered[kernel.flag] + 1))
                else:
                    entered[kernel.flag] = len(steps)
                    steps.append(Test(flag, True, None))
        return tuple(steps)

    def _routine(self, kernel: Kernel | FallbackKernel) -> Routine:
        if (key := identity(kernel)) not in self._defined:
            stem = kind_of(kernel) if isinstance(kernel, Kernel) else "fallback"
            self._defined[key] = self.routines.add(stem, function_of(kernel, self.processor, self.target))
        return self._defined[key]


def _by_source_alone(program: Program, kernels: Sequence[Step]) -> tuple[list[Step], list[Step]]:
    """The kernels of a generator's encoder, and all the others. Its source is the first of two inputs."""
    if not program.generates or len(program.inputs) < 2:
        return [], list(kernels)
    source, tokens = program.inputs
    writers = Counter(buffer for kernel in kernels for buffer in kernel.writes)
    changing = {tokens.buffer, *program.caches, *(view.buffer for view in program.outputs)}
    changing |= {buffer for buffer, count in writers.items() if count > 1}
    own = symbols_in([source])
    once, each_time = list[Step](), list[Step]()
    for kernel in kernels:
        sizes = (buffer.symbol for buffer in kernel.reads if isinstance(buffer, SizeBuffer))
        changes = changing.intersection([*kernel.reads, *kernel.writes]) or any(
            s.declared and s not in own for s in sizes
        )
        (each_time if changes else once).append(kernel)
        changing.update(kernel.writes if changes else ())
    return once, each_time


def size_of(buffer: Buffer) -> int:
    return upper(buffer.size) * np.dtype(buffer.dtype).itemsize


def _reads(kernels: Iterable[Step]) -> list[Buffer]:
    return list(dict.fromkeys(buffer for kernel in kernels for buffer in kernel.reads))
