"""What a schedule rule is given, and how it asks for the decisions that tuning may overrule."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum

from modelbuild_compiler.ir.formula import cost
from modelbuild_compiler.ir.identity import stored_decision
from modelbuild_compiler.ir.kernel import (
    Attention,
    Chain,
    Contraction,
    Kernel,
    Pointwise,
    Recurrence,
    Reduction,
    Stencil,
)
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.schedule.records import ADDED, BY_ELEMENT
from modelbuild_compiler.sizes import Extent, bounds, typical
from modelbuild_compiler.target.processor import PORTABLE, Processor

#: Answers a named decision with one of its options. The third argument is the rule's answer.
Chooser = Callable[[str, tuple[int, ...], int], int]

#: Waking the other threads takes about as long as this many vector instructions.
PARALLEL_WORK = 12_000
#: Smaller norms and formulas gain too, as their data lies in the caches of all the cores that made it.
_SHARED_WORK = 3_000
#: What moving a vector between the caches and the registers costs, in instructions.
_MEMORY_COST = 8
#: The answer to `parallel`, beside 0 and 1, by which each call goes by its own sizes.
BY_SIZE = 2


class Revision(IntEnum):
    """Of the rule. All ask the same questions, and a record names the code of the answers that it beat."""

    FIRST = 1
    BY_ELEMENT = 2
    CACHES = 3
    FEWER_PRODUCTS = 4
    RANGED_SLICES = 5
    PHASES = 6
    RANGED_WINOGRAD = 7


LATEST = max(Revision)


def by_rule(name: str, options: tuple[int, ...], default: int) -> int:
    return default


def answering(decisions: Mapping[str, int]) -> Chooser:
    answers = ADDED | dict(decisions)
    return lambda name, options, default: answers[name]


@dataclass(frozen=True)
class Scheduling:
    """Kernels that a rule adds to `program`, such as those that pack weights, run before its own."""

    program: Program
    processor: Processor
    chooser: Chooser
    #: Whether the library has no room left for weights in a larger form.
    compact: bool = False
    revision: Revision = LATEST

    def choose(self, name: str, options: Iterable[int], default: int) -> int:
        offered = tuple(sorted({*options, default}))
        return self.chooser(stored_decision(name), offered, default) if len(offered) > 1 else default

    def answered(self, **answers: int) -> "Scheduling":
        """One that does not ask these questions, and answers them so."""
        ask = self.chooser
        return replace(
            self, chooser=lambda name, *rest: answers[name] if name in answers else ask(name, *rest)
        )

    def preferring(self, **usual: int) -> "Scheduling":
        """One whose rule gives these answers, where they are on offer."""

        def chooser(name: str, options: tuple[int, ...], default: int) -> int:
            return self.chooser(name, options, usual[name] if usual.get(name) in options else default)

        return replace(self, chooser=chooser)

    def prefixed(self, prefix: str) -> "Scheduling":
        """One whose questions are told from another's by the start of their names."""
        return replace(self, chooser=lambda name, *rest: self.chooser(prefix + name, *rest))

    def revised(self, revision: Revision, answer: int, before: int) -> int:
        return answer if self.revision >= revision else before

    def by_element(self, matters: bool) -> tuple[Processor, dict[str, int]]:
        """The processor to schedule for, and what a schedule needs to be written for the same."""
        if matters and not self.choose(BY_ELEMENT, (0, 1), self.revised(Revision.BY_ELEMENT, 1, 0)):
            return self.processor.broadcasting(), {"broadcasts": 1}
        return self.processor, {}

    def parallel(self, kernel: Kernel) -> int:
        """Whether to use more than one thread."""
        instructions = work(kernel) // self.processor.lanes
        if self.processor.cores == 1:
            return 0
        if kernel.symbols:
            least, most = (n >= 0 for n in bounds(spare_work(kernel, self.processor)))
            return BY_SIZE if least != most else int(most)
        is_light = isinstance(kernel.core, Pointwise | Reduction) and self.revision >= Revision.CACHES
        enough = _SHARED_WORK if is_light else PARALLEL_WORK
        options = (0, 1) if self.asks_about_threads(kernel) else ()
        return self.choose("parallel", options, int(instructions >= enough))

    def asks_about_threads(self, kernel: Kernel) -> bool:
        """Only near the threshold is that worth measuring."""
        is_near = PARALLEL_WORK // 8 < work(kernel) // self.processor.lanes < PARALLEL_WORK * 8
        return is_near and self.processor.cores > 1 and not kernel.symbols


def work(kernel: Kernel) -> int:
    """Roughly, the operations on single elements in one call at the typical sizes."""
    return typical(work_by_size(kernel))


def spare_work(kernel: Kernel, processor: Processor) -> Extent:
    """By how much a call's work exceeds what is worth waking other threads for."""
    return work_by_size(kernel) - PARALLEL_WORK * processor.lanes


def work_by_size(kernel: Kernel) -> Extent:
    if isinstance(kernel.core, Chain):
        return work_by_size(kernel.core.first) + work_by_size(kernel.core.second)
    return kernel.out.size * (kernel.steps + cost(kernel.formula) + _MEMORY_COST)


def scheduled(kernel: Kernel, **decisions: int) -> Kernel:
    return replace(kernel, schedule=tuple(decisions.items()))


def decisions_for(kernel: Kernel, processor: Processor) -> tuple[Processor, dict[str, int]]:
    """The processor as a scheduled kernel takes it, and its other decisions."""
    decisions = dict(kernel.schedule)
    return processor.broadcasting() if decisions.pop("broadcasts", 0) else processor, decisions


def processor_for(kernel: Kernel, processor: Processor) -> Processor:
    """The processor that a kernel is scheduled and written for.

    One that depends only on weights runs on the device or on the build machine, as parameters are separate or
    embedded. If its schedule rests on the width of vectors, both have to take the same width.
    """
    tiled = isinstance(kernel.core, Attention | Contraction | Stencil | Recurrence)
    return replace(PORTABLE, cores=processor.cores) if tiled and kernel.out.buffer.static else processor
