"""What a kernel computes, apart from how. Kernels are plain data: they hash, compare and travel as JSON."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Literal

from modelbuild_compiler.ir.formula import Formula, views_of, with_views
from modelbuild_compiler.ir.view import Buffer, Shape, SizeBuffer, View, size_buffer
from modelbuild_compiler.sizes import Extent, Symbol, larger, symbols_of, upper, varies

#: Adding this to a score of attention gives the same as putting it in the score's place.
ABSORBING = -1e30


@dataclass(frozen=True)
class Window:
    """How a convolution or a pool slides along one axis of `size` elements, to give `count` results."""

    size: Extent
    count: Extent
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: Extent = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def after(self) -> Extent:
        return larger(0, (self.count - 1) * self.stride + self.span - self.before - self.size)

    @property
    def padded(self) -> bool:
        return upper(self.before) > 0 or upper(self.after) > 0

    def unpadded(self) -> "Window":
        """The same window, over an input that holds its padding."""
        return replace(self, size=self.before + self.size + self.after, before=0)

    def live_taps(self) -> range:
        """The taps that are left without those at either end that read nothing but padding."""
        first = max(0, -upper(self.source(self.count - 1, 0)) // self.dilation)
        last = min(self.kernel - 1, upper(self.size - 1 + self.before) // self.dilation)
        return range(first, last + 1) if first <= last else range(self.kernel)

    def trimmed(self) -> "Window":
        """The window with only its live taps."""
        taps = self.live_taps()
        return replace(self, kernel=len(taps), before=self.before - taps.start * self.dilation)

    def source(self, result: Any, tap: Any) -> Any:
        """The position in the input that a tap of a result reads."""
        return result * self.stride + (tap * self.dilation - self.before)


@dataclass(frozen=True)
class Pointwise:
    """Nothing but the kernel's formula."""


@dataclass(frozen=True)
class Assembly:
    """Copies each input to its place in the result: an offset and strides. It takes no formula."""

    places: tuple[tuple[Extent, Shape], ...]


@dataclass(frozen=True)
class Reduction:
    """Combines `body`, whose `core` terms are the inputs, over their axes beyond the result's."""

    combine: str
    body: Formula


@dataclass(frozen=True)
class Contraction:
    """A matrix product or convolution: data [batch, rows, K] by weights [batch, taps, K, N].

    There are `batch` batch axes, and the last row axes are slid along by `windows`. If these reach past the
    data, a third input holds the padding's value K times.
    """

    batch: int
    windows: tuple[Window, ...]
    depth: Extent

    @property
    def steps(self) -> Extent:
        return self.depth * prod(window.kernel for window in self.windows)

    def rows_of(self, data: View) -> Shape:
        """The result's shape, without its columns."""
        return (*data.shape[: -1 - len(self.windows)], *(window.count for window in self.windows))


@dataclass(frozen=True)
class GroupedProduct:
    """A matrix product in which both sides are integers, with a scale for each group along the sum.

    Inputs are data [rows, K], its scales [rows, groups], each group's sum times minus the zero point, and the
    packed codes and scales of `lowering.grouped`. If there are zero points too, they come last, `zero` is 0
    and the sums are times -1.
    """

    bits: int
    zero: int


@dataclass(frozen=True)
class Attention:
    """softmax(scale * queries . keys + bias) . values. A `softcap` other than 0 bounds the scaled products.

    Inputs are queries [batch, H, G, T, D], keys and values [batch, H, S, D], and any bias
    [batch, H, G, T, S].
    """

    scale: float
    softcap: float
    #: What a query gives from which every key is hidden. `guarded` gives zeros for a score of NaN too.
    undefined: Literal["nan", "zeros", "guarded"]


@dataclass(frozen=True)
class Stencil:
    """A pool or depthwise convolution of data [batch, space, C]. Padding is left out of the result.

    Optional inputs are weights [taps, C], and then a zero point to subtract from the data.
    """

    combine: str
    windows: tuple[Window, ...]


@dataclass(frozen=True)
class Resampling:
    """Of data [A, rows, B], firsts [N] and weights [N, taps], the weighted sums [A, N, B] of runs of rows.

    A first row is clamped to the data, and taps beyond its last row are left out.
    """


@dataclass(frozen=True)
class Selection:
    """The positions of the largest or smallest elements of each row, in order. It takes no formula."""

    largest: bool


@dataclass(frozen=True)
class Choice:
    """Copies the first input if `truth`, a symbol, is 1, and otherwise the second. It takes no formula.

    A plan skips the kernels that only the other input needs.
    """

    truth: Extent


@dataclass(frozen=True)
class Compaction:
    """Of a mask [N], gives [1 + N]: how many of its elements are true, and then their positions."""


@dataclass(frozen=True)
class Sorting:
    """Of keys [rows, N, parts], the positions [rows, N] in order. Equal keys keep theirs."""

    largest: bool


@dataclass(frozen=True)
class Suppression:
    """Non-maximum suppression. Gives [images, classes, 1 + N]: a count, and from the end, the boxes kept.

    Inputs are boxes [images, N, 4] with their least corner first, scores [images, classes, N], and three
    scalars: the most to keep, and the thresholds of overlap and of score.
    """


@dataclass(frozen=True)
class Stage:
    """Multiplies the first state by the weights of `gates`, and gives each state in turn by its update.

    The updates' `core` terms are the products of all gates, then the states, then the operands.
    """

    gates: tuple[int, ...]
    updates: tuple[Formula, ...]


@dataclass(frozen=True)
class Recurrence:
    """Gives the states [1 + steps * stages, states, batch, H] before and after each stage of each step.

    Inputs are weights [gates, H, H], first states, and operands [steps, batch, H]. It takes no formula.
    """

    stages: tuple[Stage, ...]


@dataclass(frozen=True)
class WinogradInput:
    """Transforms overlapping tiles of data [batch, H, W, C] to [points, points, batch, rows, columns, C].

    A second input holds the padding's value C times, if that is not 0.
    """

    tile: int
    windows: tuple[Window, ...]


@dataclass(frozen=True)
class WinogradWeights:
    """Transforms packed weights [3, 3, …] to [points, points, …]. int8 ones are widened to int16."""


@dataclass(frozen=True)
class WinogradProduct:
    """Multiplies transformed tiles [points, points, tiles, K] by weights that it transforms as it reads them.

    The weights are [N / lanes, K, 3, 3, lanes]. It takes no formula.
    """


@dataclass(frozen=True)
class WinogradSlices:
    """The same, by way of the cache. The weights are [N / width, steps, 3, 3, a step's for one panel]."""


@dataclass(frozen=True)
class WinogradOutput:
    """Transforms products [points, points, batch, rows, columns, N] back to [batch, H, W, N]."""

    tile: int


@dataclass(frozen=True)
class WinogradBands:
    """Both transforms and the products between them, for a few tiles at a time.

    The inputs are the transformed weights, then those of a `WinogradInput`.
    """

    tile: int
    windows: tuple[Window, ...]


@dataclass(frozen=True)
class WinogradRows:
    """Transforms data [batch, H, L] along H alone, to [batch, tiles, points, groups, L].

    The window's taps are taken in groups, each of as many as a tile of results leaves of the points.
    """

    tile: int
    window: Window


@dataclass(frozen=True)
class WinogradAxis:
    """A `product` of such rows whose first window counts the points. It transforms their sums back."""

    tile: int
    product: Contraction


@dataclass(frozen=True)
class WinogradPhases:
    """Multiplies transformed tiles [side, side, tiles, K] of stride 2, and transforms the sums back."""

    tile: int


@dataclass(frozen=True)
class StrassenInput:
    """Of data [rows, K] and factors [K], for each pair of rows: the seven sums of halves, then two scales."""


@dataclass(frozen=True)
class StrassenProduct:
    """A `product` of those sums, whose window counts the seven. A third input has the rows' scales."""

    product: Contraction


@dataclass(frozen=True)
class PairedInput:
    """Of data [rows, K] and factors [K], each row scaled and padded, then 0, minus its pairs' sum, its scale.

    A third input, as long as the padded row, is 1 where a pair starts and else 0.
    """


@dataclass(frozen=True)
class Chain:
    """Two kernels, of which the second alone reads the first's result. It takes no formula.

    Their buffers are numbered as the chain's inputs, and then its result.
    """

    first: "Kernel"
    second: "Kernel"


Core = (
    Pointwise
    | Assembly
    | Reduction
    | Contraction
    | GroupedProduct
    | Attention
    | Stencil
    | Resampling
    | Selection
    | Choice
    | Compaction
    | Sorting
    | Suppression
    | Recurrence
    | WinogradInput
    | WinogradWeights
    | WinogradProduct
    | WinogradSlices
    | WinogradOutput
    | WinogradBands
    | WinogradRows
    | WinogradAxis
    | WinogradPhases
    | StrassenInput
    | StrassenProduct
    | PairedInput
    | Chain
)
_WITHOUT_FORMULA = (
    Assembly,
    Chain,
    Choice,
    Compaction,
    Recurrence,
    Selection,
    Sorting,
    Suppression,
    WinogradProduct,
    WinogradSlices,
)


@dataclass(frozen=True)
class Kernel:
    """Runs `core` on `inputs`, and stores `formula` of each result in `out`.

    The formula's views have the shape of `out`, which is the whole of its buffer. `schedule` is empty until
    the kernel is scheduled, which may also repack its inputs.
    """

    core: Core
    inputs: tuple[View, ...]
    formula: Formula
    out: View
    schedule: tuple[tuple[str, int], ...] = ()

    @cached_property
    def symbols(self) -> list[Symbol]:
        """Those whose sizes it has to be told."""
        truth = [self.core.truth] if isinstance(self.core, Choice) else []
        return symbols_in([*self.inputs, self.out], truth, self.formula, self.core)

    @property
    def reads(self) -> list[Buffer]:
        views = (*self.inputs, *views_of(self.formula))
        return list(dict.fromkeys([*(view.buffer for view in views), *map(size_buffer, self.symbols)]))

    @property
    def writes(self) -> list[Buffer]:
        return [self.out.buffer]

    @property
    def takes_formula(self) -> bool:
        return not isinstance(self.core, _WITHOUT_FORMULA)

    @property
    def steps(self) -> Extent:
        """How many elements the core combines into each result."""
        match self.core:
            case Contraction():
                return self.core.steps
            case GroupedProduct():
                return self.inputs[0].shape[-1]
            case Attention():
                return 3 * self.inputs[1].shape[2]
            case Stencil(windows=windows):
                return prod(window.kernel for window in windows)
            case Reduction():
                return prod(self.inputs[0].shape[self.out.rank :])
            case Resampling():
                return self.inputs[2].shape[1]
            case Recurrence():
                return self.inputs[0].size // self.out.shape[-1]
        return 1

    def outer_views(self) -> list[View]:
        """The views that are indexed like the result."""
        return [*views_of(self.formula), self.out]

    def with_outer_views(self, views: Sequence[View]) -> "Kernel":
        return replace(self, formula=with_views(self.formula, views[:-1]), out=views[-1])

    def with_buffers(self, change: Callable[[Buffer], Buffer]) -> "Kernel":
        def moved(views: Sequence[View]) -> tuple[View, ...]:
            return tuple(replace(view, buffer=change(view.buffer)) for view in views)

        return replace(self, inputs=moved(self.inputs)).with_outer_views(moved(self.outer_views()))

    def anonymous(self) -> "Kernel":
        """The kernel with its buffers numbered as its arguments, so that equal structures compare equal."""
        numbers = {buffer: number for number, buffer in enumerate(self.reads + self.writes)}
        return self.with_buffers(
            lambda buffer: (
                buffer if isinstance(buffer, SizeBuffer) else replace(buffer, number=numbers[buffer])
            )
        )


@dataclass(frozen=True, eq=False)
class FallbackKernel:
    """An operator that has no rule here, as TVM's own TIR `function` of row-major tensors."""

    name: str
    function: Any
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]

    @cached_property
    def symbols(self) -> list[Symbol]:
        return symbols_in([*self.inputs, *self.outputs])

    @property
    def reads(self) -> list[Buffer]:
        return [*(view.buffer for view in self.inputs), *map(size_buffer, self.symbols)]

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.outputs]


@dataclass(frozen=True, eq=False)
class Control:
    """A step that goes by the symbol in `flag`, and keeps the `held` buffers alive.

    `enter` skips past the `repeat` with the same flag if that is 0, and `repeat` goes back if it is not.
    Between the two, kernels may write the held buffers again. `fail` ends the run if its flag is not 0.
    """

    kind: Literal["enter", "repeat", "fail"]
    flag: SizeBuffer
    held: tuple[Buffer, ...]

    @property
    def reads(self) -> list[Buffer]:
        return [self.flag, *self.held]

    @property
    def writes(self) -> list[Buffer]:
        return self.reads


Step = Kernel | FallbackKernel | Control


def symbols_in(
    views: Sequence[View], extents: Sequence[Extent] = (), formula: Formula = (), core: Core | None = None
) -> list[Symbol]:
    """The symbols of every size in these parts of a kernel."""
    terms, found = [*formula, *getattr(core, "body", ())], list(extents)
    for view in (*views, *(term.view for term in terms if term.view)):
        found += (*view.shape, *view.strides, view.offset)
    found += (value for term in terms for value in term.value)
    found += (n for w in getattr(core, "windows", ()) for n in (w.size, w.count, w.before))
    found += (n for offset, strides in getattr(core, "places", ()) for n in (offset, *strides))
    return list(symbols_of(*filter(varies, found)))
