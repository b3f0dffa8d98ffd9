"""Merges elementwise kernels into their neighbours, so that the values between them stay in registers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from modelbuild_compiler.ir.formula import substitute
from modelbuild_compiler.ir.kernel import Kernel, Pointwise, Step
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import Buffer, SizeBuffer, View

#: Longer formulas spill registers and are slow to compile.
_LONGEST_FORMULA = 80


def fuse(program: Program) -> None:
    """Merges each kernel into its only reader. Going backwards, the arms of a diamond have met by then."""
    program.prune()
    kernels = dict(enumerate(program.kernels))
    outputs = {view.buffer for view in program.results}
    readers: dict[Buffer, set[int]] = defaultdict(set)
    for position in reversed(list(kernels)):
        kernel, home = kernels[position], position
        if (
            isinstance(kernel, Kernel)
            and kernel.out.buffer not in outputs
            and not isinstance(kernel.out.buffer, SizeBuffer)
            and len(readers[kernel.out.buffer]) == 1
        ):
            (reader,) = readers[kernel.out.buffer]
            if both := merged(kernel, kernels[reader]):
                kernels[reader], home = both, reader
                del kernels[position]
        for buffer in kernel.reads:
            readers[buffer].add(home)
    program.restart(list(kernels.values()))


def merged(producer: Kernel, consumer: Step) -> Kernel | None:
    buffer = producer.out.buffer
    if not isinstance(consumer, Kernel) or not producer.takes_formula:
        return None
    if buffer.static != consumer.out.buffer.static or any(view.buffer == buffer for view in consumer.inputs):
        return None
    if len(producer.formula) + len(consumer.formula) > _LONGEST_FORMULA:
        return None
    (op, read), *others = {(t.op, t.view) for t in consumer.formula if t.view and t.view.buffer == buffer}
    # Fusing across a change of the innermost axis would turn vector loads or stores into scalar ones.
    if others or op != "load" or not read.is_whole() or read.innermost != consumer.out.innermost:
        return None

    if isinstance(producer.core, Pointwise) and (
        views := _reindex(producer.outer_views(), producer.out, read)
    ):
        definition = producer.with_outer_views(views).formula
        return replace(consumer, formula=substitute(consumer.formula, read, definition))
    if isinstance(consumer.core, Pointwise) and (
        views := _reindex(consumer.outer_views(), read, producer.out)
    ):
        moved = consumer.with_outer_views(views)
        return replace(
            producer, formula=substitute(moved.formula, producer.out, producer.formula), out=moved.out
        )
    return None


def _reindex(views: Sequence[View], source: View, target: View) -> list[View] | None:
    """Views that are indexed like `source`, indexed like `target` instead. Both are all of one buffer."""
    shape = target.permute(target.order).shape
    moved = [view.permute(source.order).reshape(shape) for view in views]
    return None if None in moved else [view.unpermute(target.order) for view in moved if view]
