"""Builds the TIR of one kernel, statement by statement, with explicit vectors."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import prod
from typing import Any

from tvm import ir, tirx

from modelbuild_compiler.codegen.extents import with_sizes
from modelbuild_compiler.ir.view import Buffer, SizeBuffer, View, coalesce
from modelbuild_compiler.sizes import Extent, Size, Undecided, least_positive, upper, variable, varies

#: A TIR expression. An index may also be a Python integer or a `Size`.
Expr = Any
#: The annotation of a parallel loop that says whether, at this call's sizes, it is worth sharing.
SHARED_WHEN = "shared_when"


class Writer:
    """The function's arguments are flat tensors, one for each of `buffers`.

    With `spare_work`, parallel loops use other threads only in calls in which that is not negative.
    """

    def __init__(self, buffers: Sequence[Buffer], spare_work: Extent | None = None) -> None:
        self._spare_work = spare_work
        self._arguments = {
            buffer: tirx.decl_buffer((index(upper(buffer.size)),), buffer.dtype, f"a{position}", layout=None)
            for position, buffer in enumerate(buffers)
        }
        self._blocks: list[list[tirx.Stmt]] = [[]]
        self._names = 0
        # LLVM would pack a vector of booleans into bits, and a tensor has a byte for each.
        self._memory = {
            buffer: self.pointer(tirx.reinterpret("uint64", tirx.address_of(argument[0])), "int8")
            if buffer.dtype == "bool"
            else argument
            for buffer, argument in self._arguments.items()
        }

    def function(self) -> tirx.PrimFunc:
        sizes = {b.symbol: array for b, array in self._arguments.items() if isinstance(b, SizeBuffer)}
        body = with_sizes(_sequence(self._blocks[0]), sizes)
        return tirx.PrimFunc(list(self._arguments.values()), body).with_attr("tirx.noalias", True)

    @contextmanager
    def loop(self, extent: Expr, parallel: int = 0) -> Iterator[Expr]:
        if _is_one(extent):
            yield 0
            return
        if varies(extent) and upper(extent) == 1:
            with self.when(at_least(extent, 1)):
                yield 0
            return
        variable = tirx.Var(self._name("i"), "int64")
        self._blocks.append([])
        yield variable
        kind = tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL
        body = _sequence(self._blocks.pop())
        notes = {}
        if parallel and self._spare_work is not None:
            notes[SHARED_WHEN] = self.let(tirx.Cast("int32", index(self._spare_work) >= 0))
        self._emit(tirx.For(variable, index(0), index(extent), kind, body, annotations=notes))

    def widths(self, extent: Extent, lanes: int) -> Iterator[int]:
        """The widest vector, of at most `lanes`, that fits in `extent`.

        Where that varies it gives several, and the code that is written for each runs at the sizes that suit.
        """
        if not varies(extent):
            yield min(lanes, extent)
            return
        least, beyond = max(1, least_positive(extent)), upper(extent) + 1
        for width in (lanes, 4, 1):
            width = max(width, min(least, lanes))
            if width < beyond and width <= lanes:
                with self.when(at_least(extent, width), below(extent, beyond)):
                    yield width
                beyond = width

    @contextmanager
    def loops(self, extents: Sequence[int]) -> Iterator[list[Expr]]:
        with ExitStack() as stack:
            yield [stack.enter_context(self.loop(extent)) for extent in extents]

    @contextmanager
    def tasks(self, extents: Sequence[Expr], parallel: int) -> Iterator[list[Expr]]:
        """Nested loops as one, of which each thread takes an equal, contiguous share."""
        with self.loop(prod(extents), parallel) as task:
            yield [self.let(coordinate) for coordinate in coordinates(task, extents)]

    @contextmanager
    def when(self, *conditions: Expr) -> Iterator[None]:
        self._blocks.append([])
        yield
        body, condition = _sequence(self._blocks.pop()), every(conditions)
        if condition is not False:
            self._emit(body if condition is True else tirx.IfThenElse(condition, body, None))

    @contextmanager
    def repeat(self, condition: Expr) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = _sequence(self._blocks.pop())
        self._emit(tirx.While(condition, body))

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Statements that LLVM compiles as a function of their own, with all registers to themselves."""
        self._blocks.append([])
        yield
        body = _sequence(self._blocks.pop())
        self._emit(tirx.AttrStmt(0, "compute_scope", ir.StringImm(self._name("apart")), body))

    @contextmanager
    def importing(self, source: str) -> Iterator[None]:
        """Statements that may call the functions that this text of LLVM's defines."""
        self._blocks.append([])
        yield
        body = _sequence(self._blocks.pop())
        self._emit(tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(source), body))

    def let(self, value: Expr) -> Expr:
        """Computes a value once, here."""
        if isinstance(value, int | Size | ir.Var | tirx.IntImm | tirx.FloatImm):
            return value
        if lanes_of(value) > 1 and element(value) == "bool":
            # TVM stores a vector of booleans as bits, and loads it as bytes.
            held = self.let(cast(value, "int32"))
            return tirx.NE(held, number(0, held))
        if lanes_of(value) > 1:
            # TVM analyses the range of whatever is bound, which is slow for vectors and fails for some.
            return self.variable(value).value
        variable = tirx.Var(self._name("v"), value.ty)
        self._emit(tirx.Bind(variable, value))
        return variable

    def variable(self, initial: Expr) -> "Variable":
        """A value that can change. LLVM keeps it in a register."""
        variable = Variable(self, self.scratch(str(initial.ty.dtype), 1))
        variable.set(initial)
        return variable

    def scratch(self, dtype: str, size: int) -> tirx.Buffer:
        """A small array on the thread's stack."""
        array = tirx.decl_buffer((size,), dtype, self._name("s"), scope="local", layout=None)
        # Left to itself, TVM would ask its runtime for the memory.
        self._emit(tirx.AllocBuffer(array, {"disable_lower_builtin": tirx.const(True, "bool")}))
        return array

    def borrow(self, buffer: Buffer) -> None:
        """Gives a buffer that is no argument some of the runtime's memory for this thread."""
        array = tirx.decl_buffer((buffer.size,), buffer.dtype, self._name("w"), layout=None)
        self._emit(tirx.AllocBuffer(array))
        self._memory[buffer] = array

    def move(self, buffer: Buffer, address: Expr) -> None:
        """From here on, a buffer that is no argument starts at this address."""
        self._memory[buffer] = self.pointer(address, buffer.dtype)

    def address(self, buffer: Buffer, offset: Expr) -> Expr:
        """As an integer, so it may lie outside the buffer."""
        start = tirx.reinterpret("uint64", tirx.address_of(self._memory[buffer][0]))
        return start + tirx.Cast("uint64", index(offset * View.dense(buffer, ()).itemsize))

    def place(self, buffer: Buffer, offset: Expr) -> Expr:
        """A pointer to an element."""
        return tirx.address_of(self._memory[buffer][index(offset)])

    def pointer(self, address: Expr, dtype: str) -> tirx.Buffer:
        """An array that starts at an address."""
        array = tirx.decl_buffer((index(1 << 40),), dtype, self._name("p"), data_alignment=1, layout=None)
        self._emit(tirx.DeclBuffer(array, data=tirx.reinterpret(ir.PointerType(ir.PrimType(dtype)), address)))
        return array

    def prefetch(self, buffer: Buffer, offset: Expr, level: int = 2) -> None:
        """Brings a line to the first or second cache. An address that is not mapped is ignored."""
        pointer = tirx.reinterpret(ir.PointerType(ir.PrimType("int8")), self.address(buffer, offset))
        read, locality, data = (tirx.const(flag, "int32") for flag in (0, 4 - level, 1))
        call = tirx.call_llvm_intrin("void", "llvm.prefetch", pointer, read, locality, data)
        self._emit(tirx.Evaluate(call))

    def load(self, source: Buffer | tirx.Buffer, offset: Expr, lanes: int = 1, stride: int = 1) -> Expr:
        """A scalar if `stride` is 0. An `offset` that is a vector gathers."""
        array = self._memory[source] if isinstance(source, Buffer) else source
        value = tirx.BufferLoad(array, [lanes_at(offset, lanes, stride)])
        return (
            tirx.NE(value, number(0, value))
            if isinstance(source, Buffer) and source.dtype == "bool"
            else value
        )

    def store(
        self, target: Buffer | tirx.Buffer, offset: Expr, value: Expr, lanes: int = 1, stride: int = 1
    ) -> None:
        array = self._memory[target] if isinstance(target, Buffer) else target
        value = cast(value, "int8") if element(value) == "bool" else value
        self._emit(tirx.BufferStore(array, spread(value, lanes), [lanes_at(offset, lanes, stride)]))

    def _emit(self, statement: tirx.Stmt) -> None:
        self._blocks[-1].append(statement)

    def _name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"


class Variable:
    def __init__(self, writer: Writer, cell: tirx.Buffer) -> None:
        self._writer, self._cell = writer, cell
        self.value = tirx.BufferLoad(cell, [0])

    def set(self, value: Expr) -> None:
        self._writer._emit(tirx.BufferStore(self._cell, value, [0]))


def index(value: Expr) -> Expr:
    if isinstance(value, Size):
        return variable(value)
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def at_least(extent: Extent, bound: int) -> Expr:
    """A Python boolean if it is the same at every size."""
    try:
        return extent >= bound
    except Undecided:
        return index(extent) >= bound


def below(extent: Extent, bound: int) -> Expr:
    return at_least(-extent, 1 - bound)


def least(left: Expr, right: Expr) -> Expr:
    return (
        min(left, right)
        if isinstance(left, int) and isinstance(right, int)
        else tirx.Min(index(left), index(right))
    )


def every(conditions: Sequence[Expr]) -> Expr:
    """The conjunction of conditions, as a Python boolean if it is known now."""
    if any(condition is False for condition in conditions):
        return False
    unknown = [condition for condition in conditions if condition is not True]
    return tirx.all(*unknown) if unknown else True


def within(position: Expr, size: Extent) -> Expr:
    if varies(size):
        return every([at_least(position, 0), index(position) < index(size)])
    if isinstance(position, int):
        return 0 <= position < size
    return tirx.LT(tirx.Cast("uint64", index(position)), tirx.IntImm("uint64", size))


def last_start(start: Expr, extent: Extent, tile: int) -> Expr:
    """Moves a tile back so that it ends within `extent`, or to 0 if it cannot."""
    moved = least(start, extent - tile)
    return tirx.Max(index(moved), index(0)) if varies(extent) and least_positive(extent) < tile else moved


def coordinates(flat: Expr, extents: Sequence[Expr]) -> list[Expr]:
    """The row-major coordinates of a position that is in range."""
    result = []
    for axis, extent in enumerate(extents):
        inner, wraps = prod(extents[axis + 1 :]), not _is_one(prod(extents[:axis]))
        if _is_one(extent) or isinstance(flat, int):
            result.append(0 if _is_one(extent) or not flat else flat // inner % extent)
        else:
            quotient = index(flat) if _is_one(inner) else tirx.Div(index(flat), index(inner))
            result.append(tirx.Mod(quotient, index(extent)) if wraps else quotient)
    return result


def _is_one(extent: Expr) -> bool:
    return isinstance(extent, int) and extent == 1


def dot(positions: Sequence[Expr], strides: Sequence[int]) -> Expr:
    return sum(position * stride for position, stride in zip(positions, strides, strict=True) if stride)


def flat_offset(view: View, start: int, stop: int, flat: Expr) -> Expr:
    """How far into `view` a position lies that counts through a run of its axes."""
    (run,) = coalesce([View(view.buffer, view.shape[start:stop], view.strides[start:stop])])
    return dot(coordinates(flat, run.shape), run.strides)


def element(value: Expr) -> str:
    return str(value.ty.dtype).partition("x")[0]


def lanes_of(value: Expr) -> int:
    return 1 if isinstance(value, int | Size) else value.ty.dtype.lanes


def vector(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def spread(value: Expr, lanes: int) -> Expr:
    return tirx.Broadcast(value, lanes) if lanes > 1 and lanes_of(value) == 1 else value


def cast(value: Expr, dtype: str) -> Expr:
    return value if element(value) == dtype else tirx.Cast(vector(dtype, lanes_of(value)), value)


def number(value: Extent | float, like: Expr) -> Expr:
    return spread(scalar(value, element(like)), lanes_of(like))


def scalar(value: Extent | float, dtype: str) -> Expr:
    return cast(index(value), dtype) if varies(value) else tirx.const(value, dtype)


def lanes_at(offset: Expr, lanes: int, stride: int) -> Expr:
    if lanes == 1 or stride == 0:
        return index(offset)
    if lanes_of(offset) > 1:
        return offset + tirx.Ramp(index(0), index(stride), lanes)
    return tirx.Ramp(index(offset), index(stride), lanes)


def _sequence(statements: list[tirx.Stmt]) -> tirx.Stmt:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(0)
