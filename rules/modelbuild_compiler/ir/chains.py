"""Pairs a product with the kernel that alone reads its large result, for a schedule to interleave them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod

from modelbuild_compiler.ir import formula
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Chain, Contraction, Kernel, Stencil, Step, Window
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import Buffer, View

#: The number of the buffer between a chain's members.
_BETWEEN = -10


@dataclass(frozen=True)
class Lines:
    """How the second member goes through its data: by a window over each image's lines, of so many `rows`."""

    images: int
    window: Window
    rows: int

    def band(self, bands: int) -> int:
        """The lines of results in one. The last band overlaps the one before."""
        return ceil_div(self.window.count, bands)

    def band_rows(self, bands: int) -> int:
        """The most rows of data that any band needs."""
        window, band = self.window, self.band(bands)
        firsts = {min(n * band, window.count - band) for n in range(bands)}
        ends = (
            (window.source(first, 0), window.source(first + band - 1, window.kernel - 1)) for first in firsts
        )
        return self.rows * max(min(last + 1, window.size) - max(first, 0) for first, last in ends)


def lines_of(reader: Kernel) -> Lines:
    images, *space, _ = reader.inputs[0].shape
    if isinstance(reader.core, Stencil):
        return Lines(images, reader.core.windows[0], prod(space[1:]))
    return Lines(1, Window(images * prod(space), images * prod(space)), 1)


def link(program: Program, suits: Callable[[Kernel, Kernel], bool]) -> None:
    """Puts a chain in the place of each two neighbours that can be one, and that it `suits`."""
    uses = Counter(buffer for kernel in program.kernels for buffer in (*kernel.reads, *kernel.writes))
    uses.update(view.buffer for view in program.results)
    kernels: dict[int, Step] = dict(enumerate(program.kernels))
    dynamic = [position for position, kernel in kernels.items() if not kernel.writes[0].static]
    for before, after in pairwise(dynamic):
        first, second = kernels[before], kernels[after]
        if not (isinstance(first, Kernel) and isinstance(second, Kernel)):
            continue
        if uses[first.out.buffer] == 2 and _reads_in_order(first, second) and suits(first, second):
            kernels[after] = chained(first, second)
            del kernels[before]
    program.restart(list(kernels.values()))


def _reads_in_order(first: Kernel, second: Kernel) -> bool:
    """Whether a run of the second's rows needs only a run of the first's."""
    if not isinstance(first.core, Contraction) or first.core.batch or first.symbols or second.symbols:
        return False
    is_pointwise = isinstance(second.core, Contraction) and not (second.core.batch or second.core.windows)
    if not (is_pointwise or (isinstance(second.core, Stencil) and len(second.core.windows) > 1)):
        return False
    data, *others = *second.inputs, *formula.views_of(second.formula)
    is_only_data = all(view.buffer != first.out.buffer for view in others)
    return is_only_data and data == first.out and data.is_dense()


def chained(first: Kernel, second: Kernel) -> Kernel:
    between, out = first.out.buffer, second.out
    reads = [buffer for buffer in dict.fromkeys(first.reads + second.reads) if buffer != between]
    numbers = {buffer: number for number, buffer in enumerate([*reads, out.buffer])} | {between: _BETWEEN}
    inner = (each.with_buffers(lambda b: replace(b, number=numbers[b])) for each in (first, second))
    inputs = tuple(View.dense(buffer, [buffer.size]) for buffer in reads)
    return Kernel(Chain(*inner), inputs, formula.core(out.dtype).formula(), out)


def members(kernel: Kernel, number: int = _BETWEEN) -> tuple[Kernel, Kernel]:
    """On the chain's own buffers. That between them gets this `number`."""
    assert isinstance(kernel.core, Chain)
    buffers = [view.buffer for view in (*kernel.inputs, kernel.out)]

    def outer(buffer: Buffer) -> Buffer:
        return replace(buffer, number=number) if buffer.number == _BETWEEN else buffers[buffer.number]

    return kernel.core.first.with_buffers(outer), kernel.core.second.with_buffers(outer)
