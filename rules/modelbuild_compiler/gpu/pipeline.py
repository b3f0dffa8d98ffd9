"""Compiles a high-level module for a GPU."""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax

from modelbuild_compiler.gpu.lowering import finish, fuse
from modelbuild_compiler.gpu.tunable import GpuKernel, kernels_in
from modelbuild_compiler.target.machine import Machine


def compile_gpu(
    module: tvm.IRModule, machine: Machine, schedules: Mapping[str, Any] | None
) -> tuple[relax.VMExecutable, int, int, list[str]]:
    """The executable, how many kernels it has, how many of those use a record, and warnings."""
    scheduled, kernels, tuned, warnings = schedule_module(module, machine, schedules or {})
    return finish(scheduled, machine), kernels, tuned, warnings


def schedule_module(
    module: tvm.IRModule, machine: Machine, schedules: Mapping[str, Any]
) -> tuple[tvm.IRModule, int, int, list[str]]:
    module = fuse(module, machine)
    kernels = kernels_in(module, machine)
    functions, tuned, stale = {}, 0, []
    for kernel in dict.fromkeys(kernels.values()):
        decisions = kernel.decide(lambda name, options, default: default)
        if record := schedules.get(kernel.id):
            if _applies(record, kernel, decisions):
                decisions, tuned = record["decisions"], tuned + 1
            else:
                stale.append(kernel.description)
        functions[kernel] = kernel.schedule(decisions)
    for name, kernel in kernels.items():
        module[name] = functions[kernel]

    warnings = [
        "CUDA libraries use TVM's general GPU schedules, with no cuDNN, cuBLAS or integer kernels. "
        "Convolutions and int8 models are likely to be slow; measure with `modelbuild bench`."
    ]
    if stale:
        warnings.append(f"records made by another compiler are not used; tune again: {', '.join(stale)}")
    return module, len(functions), tuned, warnings


def _applies(record: Mapping[str, Any], kernel: GpuKernel, rule: Mapping[str, int]) -> bool:
    def choose(name: str, options: tuple[int, ...], default: int) -> int:
        answer = record["decisions"].get(name)
        return answer if answer in options else default

    if kernel.decide(choose) != record["decisions"]:
        return False
    return (record["code"], record["rule"]) == (kernel.code(record["decisions"]), kernel.code(rule))
