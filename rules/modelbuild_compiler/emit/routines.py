"""Rewrites a kernel's TIR so that it needs nothing of TVM's runtime.

A routine is `kernel(addresses, team)`, as `c/plan.h` declares it. Each parallel loop becomes a task of its
own, which the team runs. Memory that TVM would allocate becomes an offset: into the thread's scratch within
a task, and elsewhere into a workspace, which is the kernel's last address.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import tvm_ffi
from tvm import DataType, ir, tirx

from modelbuild_compiler.codegen.writer import SHARED_WHEN
from modelbuild_compiler.emit.arena import aligned
from modelbuild_compiler.frontend.extents import extent_of
from modelbuild_compiler.sizes import upper, varies

_HANDLE = ir.PointerType(ir.PrimType("void"))
_WORD = "uint64"
#: Larger arrays do not go on a thread's stack.
_STACK_BYTES = 1024


@dataclass(frozen=True)
class Routine:
    name: str
    workspace_bytes: int
    parallel: bool


class Routines:
    """The functions of one library. All their names start with `symbol`."""

    def __init__(self, symbol: str) -> None:
        self._symbol = symbol
        self.functions: dict[str, tirx.PrimFunc] = {}
        self._defined = 0
        #: By the number that `<symbol>_share` is given.
        self.tasks: list[str] = []
        #: What the hungriest task needs on each thread.
        self.scratch_bytes = 0

    def continued(self) -> "Routines":
        """For a library that is linked with these functions, and so need not define them."""
        more = Routines(self._symbol)
        more._defined, more.tasks, more.scratch_bytes = self._defined, list(self.tasks), self.scratch_bytes
        return more

    def add(self, stem: str, function: tirx.PrimFunc) -> Routine:
        """`function` takes flat buffers, and holds no blocks."""
        name, first_task = f"{self._symbol}_{stem}_{self._defined}", len(self.tasks)
        table, team, workspace = (tirx.Var(word, _HANDLE) for word in ("addresses", "team", "workspace"))
        body = tvm_ffi.structural_map(function.body, (tirx.For, lambda loop: self._shared(name, loop, team)))
        body, workspace_bytes = _carved(body, workspace)
        arguments = [*function.params, *([workspace] if workspace_bytes else [])]
        self._define(name, [table, team], _unpacked(table, arguments), body)
        return Routine(name, workspace_bytes, len(self.tasks) > first_task)

    def _shared(self, kernel: str, loop: tirx.For, team: ir.Var) -> tirx.Stmt:
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        table, scratch = tirx.Var("captured", _HANDLE), tirx.Var("scratch", _HANDLE)
        begin, end, dtype = tirx.Var("begin", "int64"), tirx.Var("end", "int64"), loop.loop_var.ty.dtype
        # These bounds hold anyway. Stating them spares every division by a constant its care for signs.
        first = tirx.Max(tirx.Cast(dtype, begin), tirx.const(0, dtype))
        count = tirx.Min(tirx.Cast(dtype, end), loop.extent) - first
        body, scratch_bytes = _carved(loop.body, scratch)
        part = tirx.For(loop.loop_var, loop.min + first, count, tirx.ForKind.SERIAL, body)
        captured = list(tirx.analysis.undefined_vars(part, [begin, end, scratch]))
        self.scratch_bytes = max(self.scratch_bytes, scratch_bytes)
        self.tasks.append(f"{kernel}_task_{len(self.tasks)}")
        self._define(self.tasks[-1], [table, begin, end, scratch], _unpacked(table, captured), part)

        words = tirx.decl_buffer((len(captured) + 1,), _WORD, "words", scope="local", layout=None)
        stores = [tirx.BufferStore(words, _word(variable), [n]) for n, variable in enumerate(captured)]
        arguments = team, len(self.tasks) - 1, tirx.address_of(words[0]), tirx.Cast("int64", loop.extent)
        wanted = loop.annotations.get(SHARED_WHEN, tirx.const(1, "int32"))
        call = tirx.call_extern("int32", f"{self._symbol}_share", *arguments, wanted)
        return tirx.SeqStmt([tirx.AllocBuffer(words), *stores, tirx.Evaluate(call)])

    def _define(self, name: str, parameters: list[ir.Var], start: list[tirx.Stmt], body: tirx.Stmt) -> None:
        # A compute scope becomes a function of its own, whose buffers LLVM is told never overlap.
        scope = tirx.AttrStmt(0, "compute_scope", ir.StringImm(f"{name}_loops"), body)
        function = tirx.PrimFunc(parameters, tirx.SeqStmt([*start, scope]), ir.PrimType("int32"))
        self._defined += 1
        self.functions[name] = function.with_attr({"global_symbol": name, "tirx.noalias": True})


def _carved(body: tirx.Stmt, memory: ir.Var) -> tuple[tirx.Stmt, int]:
    """The statement with its large arrays laid end to end in `memory`, and the bytes that they take."""
    used = 0

    def place(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        nonlocal used
        array = allocation.buffer
        if array.scope() == "local":
            return allocation
        count = prod(map(extent_of, array.shape))
        size = upper(count) * DataType(array.ty.dtype.dtype).itemsize
        if 0 < size <= _STACK_BYTES and not varies(count):
            return allocation
        start, used = used, used + aligned(size + (not size))
        return _declared(array, tirx.reinterpret(_WORD, memory) + tirx.IntImm(_WORD, start))

    body = tvm_ffi.structural_map(body, (tirx.AllocBuffer, place))
    return body, used


def _word(variable: ir.Var) -> ir.Expr:
    if tirx.is_buffer_var(variable):
        return tirx.reinterpret(_WORD, variable.data)
    if isinstance(variable.ty, ir.PointerType):
        return tirx.reinterpret(_WORD, variable)
    if "float" in str(variable.ty.dtype):
        return tirx.reinterpret(_WORD, tirx.Cast("float64", variable))
    return tirx.Cast(_WORD, variable)


def _unpacked(table: ir.Var, variables: Sequence[ir.Var]) -> list[tirx.Stmt]:
    """Defines each variable by its word of the table. It is the reverse of `_word`."""
    words = tirx.decl_buffer((len(variables) + 1,), _WORD, "words", layout=None)
    statements = [_declared(words, tirx.reinterpret(_WORD, table))]
    for position, variable in enumerate(variables):
        word = words[position]
        if tirx.is_buffer_var(variable):
            statements.append(_declared(variable, word))
        elif isinstance(variable.ty, ir.PointerType):
            statements.append(tirx.Bind(variable, tirx.reinterpret(variable.ty, word)))
        else:
            value = tirx.reinterpret("float64", word) if "float" in str(variable.ty.dtype) else word
            statements.append(tirx.Bind(variable, tirx.Cast(variable.ty.dtype, value)))
    return statements


def _declared(array: tirx.Buffer, address: ir.Expr) -> tirx.Stmt:
    return tirx.DeclBuffer(array, data=tirx.reinterpret(array.data.ty, address))
