"""Collects the launches that make up one step of a plan. Sizes are text that host and device both read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite, prod

import numpy as np

from modelbuild_compiler.emit.arena import aligned
from modelbuild_compiler.emit.shapes import expression
from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.ir.view import Buffer, SizeBuffer, View, size_buffer
from modelbuild_compiler.sizes import Extent, lower, upper, varies

THREADS, WARP = 256, 32
#: About how many blocks it takes to keep a large GPU busy.
ENOUGH_BLOCKS = 128
#: Below this, positions and the strides of a grid over them fit in 32 bits.
_NARROW_INDEX = 1 << 30
_WHOLE = {8: "char", 16: "short", 32: "int", 64: "long long"}
_TYPES = {"bool": "bool", "float16": "half", "float32": "float", "float64": "double"}
_TYPES |= {f"int{bits}": f"signed {name}" for bits, name in _WHOLE.items()}
_TYPES |= {f"uint{bits}": f"unsigned {name}" for bits, name in _WHOLE.items()}


def stored_type(dtype: str) -> str:
    if dtype not in _TYPES:
        raise CompileError(f"a CUDA library cannot hold values of type {dtype}")
    return _TYPES[dtype]


def value_type(dtype: str) -> str:
    return "float" if dtype == "float16" else stored_type(dtype)


def literal(number: float, dtype: str) -> str:
    if "float" not in dtype:
        return f"({value_type(dtype)}){int(number) % 2**64}" + "ULL" * (not 0 <= number < 2**31)
    with np.errstate(over="ignore"):
        exact = float(np.array(number, dtype))
    if isfinite(exact):
        return f"({value_type(dtype)})({exact.hex()})"
    return f"({value_type(dtype)})bits_as<float>({np.float32(exact).view('uint32')}u)"


@dataclass(frozen=True)
class Launch:
    """`arguments` are positions among the step's addresses. `blocks` is a size, and may be 0."""

    parameters: tuple[str, ...]
    arguments: tuple[int, ...]
    body: str
    blocks: str
    threads: int


class Writer:
    """The step's addresses are its `buffers`, then any workspace. In code they are `p0`, `p1` and so on.

    A size that the step reads is passed by value. One that it writes is `counted`: it goes to the workspace,
    from where the host fetches it.
    """

    def __init__(self, reads: Sequence[Buffer], writes: Sequence[Buffer], most: int = 0) -> None:
        self.buffers, self._reads = [*reads, *writes], len(reads)
        self.launches: list[Launch] = []
        self.counted = isinstance(writes[0], SizeBuffer)
        self.workspace_bytes = aligned(8) * self.counted
        self._most = max(most, *(upper(buffer.size) for buffer in self.buffers))

    @property
    def sizes(self) -> list[int]:
        """The positions of the sizes that it reads."""
        return [n for n, buffer in enumerate(self.buffers[: self._reads]) if isinstance(buffer, SizeBuffer)]

    def wide(self, extent: Extent) -> str:
        """In 64 bits."""
        return expression(extent, lambda symbol: f"p{self.buffers.index(size_buffer(symbol))}")

    def index(self, extent: Extent) -> str:
        """In `I`, the type of the kernel's positions."""
        return f"(I){self.wide(extent)}"

    def indices(self, *extents: Extent) -> str:
        return ", ".join(map(self.index, extents))

    def groups(self, count: Extent, size: int) -> str:
        """How many groups of this size it takes."""
        return f"(({self.wide(count)} + {size - 1}) / {size})"

    def unravel(self, flat: str, shape: Sequence[Extent]) -> list[str]:
        """The position along each axis of the element `flat`, in row-major order."""
        positions = []
        for axis, extent in enumerate(shape):
            inner = prod(shape[axis + 1 :])
            text = flat if inner == 1 else f"{flat} / {self._divisor(inner)}"
            is_first = prod(shape[:axis]) == 1
            positions.append(
                "0" if extent == 1 else text if is_first else f"{text} % {self._divisor(extent)}"
            )
        return positions

    def offset(self, view: View, position: Sequence[str], wide: bool = False) -> str:
        number = self.wide if wide else self.index
        steps = (f"({at}) * {number(n)}" for at, n in zip(position, view.strides, strict=True) if n)
        return " + ".join([number(view.offset), *steps])

    def pointer(self, buffer: Buffer) -> str:
        """A buffer that the step both reads and writes has two addresses. This is the later."""
        return f"p{len(self.buffers) - 1 - self.buffers[::-1].index(buffer)}"

    def element(self, view: View, position: Sequence[str]) -> str:
        return f"{self.pointer(view.buffer)}[{self.offset(view, position)}]"

    def load(self, view: View, position: Sequence[str]) -> str:
        return f"({value_type(view.dtype)}){self.element(view, position)}"

    def scratch(self, dtype: str, count: Extent) -> str:
        """An array that lasts through the step's launches."""
        start, self._most = self.workspace_bytes, max(self._most, upper(count))
        self.workspace_bytes += aligned(max(1, upper(count)) * np.dtype(dtype).itemsize)
        return f"(({stored_type(dtype)} *)(p{len(self.buffers)} + {start}LL))"

    def launch(self, lines: Sequence[str], blocks: str, threads: int = THREADS, shares: bool = False) -> None:
        """It gets only the addresses that it mentions. With `shares`, threads read what others wrote."""
        index = "int" if self._most < _NARROW_INDEX else "long long"
        body = "\n  ".join([f"using I = {index};", *lines])
        used = sorted({int(number) for number in re.findall(r"\bp(\d+)\b", body)})
        parameters = tuple(self._parameter(position, shares) for position in used)
        self.launches.append(Launch(parameters, tuple(used), body, blocks, threads))

    def for_each(self, count: Extent, lines: Sequence[str], each: int = 1) -> None:
        """A launch that runs the lines for every `i` below `count`."""
        start = f"for_each<{THREADS}, {each}>({self.index(count)}, [&](I i) {{"
        self.launch([start, *lines, "});"], self.groups(count, THREADS * each))

    def _divisor(self, extent: Extent) -> str:
        if varies(extent) and lower(extent) < 1:
            return f"(I)mb_larger(1, {self.wide(extent)})"
        return self.index(extent or 1)

    def _parameter(self, position: int, shares: bool) -> str:
        if position == len(self.buffers):
            return f"char *p{position}"
        if position in self.sizes:
            return f"long long p{position}"
        kind = stored_type(self.buffers[position].dtype)
        if position < self._reads:
            return f"const {kind} *__restrict__ p{position}"
        # Loads through a restricted pointer may be moved across a barrier.
        return f"{kind} *{'' if shares else '__restrict__ '}p{position}"
