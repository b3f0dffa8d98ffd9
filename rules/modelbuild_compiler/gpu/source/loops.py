"""The schedule for operators that TVM writes as plain loops, which none of its own rules take."""

from dataclasses import dataclass

from tvm import IRModule, tirx
from tvm.target import Target

from modelbuild_compiler.gpu.nests import is_parallel, nests_for_threads
from modelbuild_compiler.gpu.source.lowering import thread_extents

_THREADS = 256


@dataclass(frozen=True)
class Scheduled:
    mod: IRModule


class PlainLoops:
    """Each nest is a launch. A parallel loop has a thread for each iteration, and any other has one."""

    def apply(self, function: tirx.PrimFunc, target: Target, tunable: bool) -> Scheduled:
        # Some, such as ScatterElements, come with their threads.
        if thread_extents(function):
            return Scheduled(IRModule({"main": function}))
        flat, statements = nests_for_threads(function)
        body = tirx.stmt_seq(*map(_launch, statements))
        return Scheduled(IRModule({"main": flat.with_body(body).without_attr("target")}))


def _launch(statement: tirx.Stmt) -> tirx.Stmt:
    if isinstance(statement, tirx.AllocBuffer | tirx.DeclBuffer):
        return statement
    count, dtype = (
        (int(statement.extent), statement.loop_var.ty.dtype) if is_parallel(statement) else (1, "int32")
    )
    block, thread, threads = tirx.Var("block", dtype), tirx.Var("thread", dtype), min(count, _THREADS)
    if is_parallel(statement):
        position = block * threads + thread
        start = tirx.Bind(statement.loop_var, statement.min + position)
        statement = tirx.IfThenElse(position < count, tirx.SeqStmt([start, statement.body]), None)
    for variable, extent, tag in (
        (thread, threads, "threadIdx.x"),
        (block, -(-count // threads), "blockIdx.x"),
    ):
        axis = tirx.IterVar(None, tirx.Var(tag, dtype), tirx.IterVar.ThreadIndex, tag)
        bounds = tirx.const(0, dtype), tirx.const(extent, dtype)
        statement = tirx.For(variable, *bounds, tirx.ForKind.THREAD_BINDING, statement, axis)
    return statement
