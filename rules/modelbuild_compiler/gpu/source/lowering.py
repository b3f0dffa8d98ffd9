"""From Relax operators to fused kernels, and from scheduled kernels to an executable with CUDA source."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.relax.backend.cuda import pipeline
from tvm.target import Target

from modelbuild_compiler.errors import SOURCE_FORM, USE_A_CUBIN, CompileError
from modelbuild_compiler.target.llvm import cpu_target
from modelbuild_compiler.target.machine import Machine

#: What every architecture gives a block without being asked for more.
SHARED_BYTES = 48 * 1024
MOST_THREADS = 1024
_MOST_BLOCKS = {"blockIdx.x": 2**31 - 1, "blockIdx.y": 65_535, "blockIdx.z": 65_535}
_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"
#: The functions that fast math replaces. It makes a power of a negative base NaN.
_APPROXIMATED = ("cosf", "exp10f", "expf", "log10f", "log2f", "logf", "powf", "sinf", "tanf", "tanhf")


def cuda_target(machine: Machine, threads: int = MOST_THREADS) -> Target:
    limits = {"max_threads_per_block": threads, "max_shared_memory_per_block": SHARED_BYTES}
    return Target({"kind": "cuda", "arch": machine.cuda_arch, **limits}, host=cpu_target(machine))


def fuse(module: tvm.IRModule, machine: Machine) -> tvm.IRModule:
    """Nothing is folded, so the kernels are the same whether the weights are embedded or separate."""
    target = cuda_target(machine)
    passes = [
        relax.transform.DecomposeOpsForInference(),
        relax.backend.DispatchSortScan(),
        relax.transform.FuseTransposeMatmul(),
        relax.transform.LegalizeOps(_legalizers(module)),
        relax.transform.AnnotateTIROpPattern(),
        relax.transform.FuseOps(),
        relax.transform.FuseTIR(),
        relax.transform.RewriteDataflowReshape(),
        relax.transform.DeadCodeElimination(),
    ]
    try:
        with target:
            return tvm.transform.Sequential(passes)(module)
    except RuntimeError as error:
        # An error loses its type on its way through a pass.
        if str(error).startswith(SOURCE_FORM):
            raise CompileError(str(error)) from None
        raise


def _legalizers(module: tvm.IRModule) -> dict[str, Callable[[relax.BlockBuilder, relax.Call], Any]]:
    """TVM's own for each operator that the module calls, but they name an operator that they fail on."""

    def legalize(builder: relax.BlockBuilder, call: relax.Call) -> Any:
        try:
            return call.op.get_attr("FLegalize")(builder, call)
        except RuntimeError as error:
            name, kind = call.op.name.rpartition(".")[2], call.args[0].ty
            raise CompileError(f"{SOURCE_FORM} cannot have {name} of {kind}. {USE_A_CUBIN}") from error

    values = (binding.value for block in module["main"].body.blocks for binding in block.bindings)
    operators = (value.op for value in values if isinstance(getattr(value, "op", None), tvm.ir.Op))
    return {operator.name: legalize for operator in operators if operator.get_attr("FLegalize")}


def can_launch(function: tirx.PrimFunc, machine: Machine) -> bool:
    """Whether all of a scheduled kernel runs on the GPU, within the limits of a block and of a grid."""
    passes = [
        tirx.transform.BindTarget(cuda_target(machine)),
        s_tir.transform.LowerCrossThreadReduction(),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.LiftThreadBinding(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.UnifyThreadBinding(),
        s_tir.transform.LowerMatchBuffer(),
        s_tir.transform.LowerOpaqueBlock(),
        tirx.transform.FlattenBuffer(),
    ]
    module = tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
    lowered = tvm.transform.Sequential(passes)(module)["main"]
    limits = {"max_threads_per_block": MOST_THREADS, "max_shared_memory_per_block": SHARED_BYTES}
    is_valid = tirx.analysis.verify_memory(lowered) and s_tir.analysis.verify_gpu_code(lowered, limits)
    return bool(is_valid) and fits_a_grid(lowered)


def fits_a_grid(function: tirx.PrimFunc) -> bool:
    """TVM's own analysis passes over this."""
    known = ((tag, n.value) for tag, n in thread_extents(function) if isinstance(n, tirx.IntImm))
    return all(extent <= _MOST_BLOCKS.get(tag, extent) for tag, extent in known)


def thread_extents(function: tirx.PrimFunc) -> list[tuple[str, tvm.ir.Expr]]:
    """The size of each axis of each launch, by its tag."""
    extents = []

    def note(node: tirx.AttrStmt | tirx.For) -> tirx.Stmt:
        if isinstance(node, tirx.For) and node.thread_binding is not None:
            extents.append((node.thread_binding.thread_tag, node.extent))
        elif isinstance(node, tirx.AttrStmt) and node.attr_key == "thread_extent":
            extents.append((node.node.thread_tag, node.value))
        return node

    tvm_ffi.structural_map(function.body, [(tirx.AttrStmt, note), (tirx.For, note)])
    return extents


def finish(module: tvm.IRModule, machine: Machine) -> relax.VMExecutable:
    target = cuda_target(machine)
    passes = pipeline.dataflow_lower_passes(target) + pipeline.finalize_passes(target)
    tvm_ffi.register_global_func("tvm_callback_cuda_postproc", _without_fast_math, override=True)
    with _source_only():
        return tvm.compile(module, target, relax_pipeline=tvm.transform.Sequential(passes))


def _without_fast_math(source: str, target: Target) -> str:
    """TVM compiles with fast math, on boards too. That spares what is called by libdevice's name."""
    lines = []
    for name in _APPROXIMATED:
        source, calls = re.subn(rf"\b(?<!::){name}\(", f"__nv_{name}(", source)
        lines += [f'extern "C" __device__ float __nv_{name}(float{", float" * (name == "powf")});'] * bool(
            calls
        )
    return "\n".join([*lines, source])


@contextmanager
def _source_only() -> Iterator[None]:
    """Where it finds a driver, TVM would embed a cubin, and the bytes would depend on the build machine."""
    before = os.environ.get(_SOURCE_ONLY)
    os.environ[_SOURCE_ONLY] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_SOURCE_ONLY]
        else:
            os.environ[_SOURCE_ONLY] = before
