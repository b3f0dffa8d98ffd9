"""A product and its reader, taken through a piece at a time, so that what lies between them stays in cache.

A piece is a band of rows. Before a pool or a depthwise convolution it is also a share of the channels, since
the rows at a band's edges have to be computed for both its neighbours.
"""

from collections.abc import Callable
from dataclasses import replace

from modelbuild_compiler.ir import chains
from modelbuild_compiler.ir.extents import ceil_div, divisors
from modelbuild_compiler.ir.kernel import Kernel, Stencil
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.schedule import contraction, stencil
from modelbuild_compiler.schedule.context import Scheduling, by_rule, scheduled, work
from modelbuild_compiler.schedule.requantizing import shortened
from modelbuild_compiler.schedule.winograd_ways import is_direct
from modelbuild_compiler.target.processor import Processor

#: The decisions of the second member have this before their names.
_SECOND = "then_"
#: The rows of a product that a band has at least. A tile has at most 12.
_FEWEST_ROWS = 24
#: In multiply-adds: a byte that leaves the cache and comes back, and one of weights that is read again.
_SPILL_COST, _READING_COST = 4, 2


def link(program: Program, processor: Processor, allows: Callable[[Kernel, Kernel], bool]) -> None:
    """Makes chains wherever pieces may pay, of the pairs that it `allows`."""

    def suits(first: Kernel, second: Kernel) -> bool:
        is_large = _spilled_bytes(first, processor) > 0 and first.out.size >= second.out.size
        if not is_large or _weight_bytes(first, second) > processor.cache_bytes or not _bands(second):
            return False
        return is_direct(first, processor) and allows(first, second)

    chains.link(program, suits)


def schedule(kernel: Kernel, scheduling: Scheduling) -> Kernel:
    program, processor = scheduling.program, scheduling.processor
    first, second = chains.members(kernel, program.allocate((), "int8", static=False).buffer.number)
    bands = scheduling.choose("bands", (0, *_bands(second)), _usual_bands(first, second, scheduling))

    def member(each: Kernel, prefix: str) -> Kernel:
        own = _in_a_piece(scheduling.prefixed(prefix)) if bands else scheduling.prefixed(prefix)
        rule = stencil.schedule if isinstance(each.core, Stencil) else contraction.schedule
        result = shortened(program, rule(each, own))
        assert isinstance(result, Kernel)
        return result

    first, second = member(first, ""), member(second, _SECOND)
    if not bands:
        program.kernels.append(first)
        return second
    shares = _shares(first, second)
    fitting = (n for n in shares if _fits(first, second, bands, n, processor))
    parts = scheduling.choose("shares", shares, next(fitting, shares[-1]))
    parallel = int(processor.cores > 1)
    return scheduled(chains.chained(first, second), bands=bands, parts=parts, parallel=parallel)


def _in_a_piece(scheduling: Scheduling) -> Scheduling:
    alone = replace(scheduling.processor, cores=1)
    return replace(scheduling, processor=alone).answered(blocks=1, parts=1)


def _spilled_bytes(first: Kernel, processor: Processor) -> int:
    return first.out.size * first.out.itemsize - processor.cores * processor.cache_bytes // 2


def _weight_bytes(*kernels: Kernel) -> int:
    return sum(view.size * view.itemsize for kernel in kernels for view in kernel.inputs[1:2])


def _bands(reader: Kernel) -> list[int]:
    """Into how many each image, or all the rows of a product, can be cut."""
    lines = chains.lines_of(reader)
    counts = {n << shift for n in (1, 3, 7) for shift in range(lines.window.count.bit_length())}
    even = sorted({ceil_div(lines.window.count, lines.band(n)) for n in counts})
    return [n for n in even if lines.band_rows(n) >= _FEWEST_ROWS]


def _shares(first: Kernel, second: Kernel) -> list[int]:
    """Into how many the channels can be cut. `first` is scheduled."""
    panels, *_, span, _ = first.inputs[1].shape
    is_even = isinstance(second.core, Stencil) and span > 1 and first.out.shape[-1] == panels * span
    return divisors(panels, panels) if is_even else [1]


def _fits(first: Kernel, second: Kernel, bands: int, parts: int, processor: Processor) -> bool:
    """Whether a piece stays in cache, and there are enough for the threads to even out their work."""
    lines = chains.lines_of(second)
    rows, count = lines.band_rows(bands), lines.images * bands * parts
    piece_bytes = rows * first.out.shape[-1] // parts * first.out.itemsize
    return piece_bytes <= processor.cache_bytes // 2 and count >= 4 * processor.cores


def _usual_bands(first: Kernel, second: Kernel, scheduling: Scheduling) -> int:
    processor, lines = scheduling.processor, chains.lines_of(second)
    trial = replace(scheduling, program=scheduling.program.for_scheduling(), chooser=by_rule)
    parts = _shares(contraction.schedule(first, _in_a_piece(trial)), second)[-1]
    weight_bytes = _weight_bytes(first, second)

    def loss(bands: int) -> float:
        if not bands:
            return _spilled_bytes(first, processor) * _SPILL_COST
        count = lines.images * bands
        repeated = count * lines.band_rows(bands) * first.out.shape[-1] - first.out.size
        reading = count * weight_bytes * _READING_COST * (weight_bytes > processor.cache_bytes // 2)
        return repeated * work(first) // first.out.size + reading

    return min([0, *(n for n in _bands(second) if _fits(first, second, n, parts, processor))], key=loss)
