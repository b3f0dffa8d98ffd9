"""From Relax operators to fused kernels, and from scheduled kernels to an executable with CUDA source."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import tvm
from tvm import relax, s_tir, tirx
from tvm.relax.backend.cuda import pipeline
from tvm.target import Target

from modelbuild_compiler.target.llvm import cpu_target
from modelbuild_compiler.target.machine import Machine

#: What every architecture gives a block without being asked for more.
SHARED_BYTES = 48 * 1024
MOST_THREADS = 1024
_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"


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
        relax.transform.LegalizeOps(),
        relax.transform.AnnotateTIROpPattern(),
        relax.transform.FuseOps(),
        relax.transform.FuseTIR(),
        relax.transform.RewriteDataflowReshape(),
        relax.transform.DeadCodeElimination(),
    ]
    with target:
        return tvm.transform.Sequential(passes)(module)


def can_launch(function: tirx.PrimFunc, machine: Machine) -> bool:
    """Whether all of a scheduled kernel runs on the GPU, within the limits of a block."""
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
    return bool(tirx.analysis.verify_memory(lowered) and s_tir.analysis.verify_gpu_code(lowered, limits))


def finish(module: tvm.IRModule, machine: Machine) -> relax.VMExecutable:
    target = cuda_target(machine)
    passes = pipeline.dataflow_lower_passes(target) + pipeline.finalize_passes(target)
    with _source_only():
        return tvm.compile(module, target, relax_pipeline=tvm.transform.Sequential(passes))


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
