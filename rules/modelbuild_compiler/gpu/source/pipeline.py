"""Compiles a high-level module for a GPU."""

import tvm
from tvm import relax

from modelbuild_compiler.errors import SOURCE_FORM
from modelbuild_compiler.gpu.nests import ONE_THREAD
from modelbuild_compiler.gpu.source.lowering import finish, fuse
from modelbuild_compiler.gpu.source.tunable import kernels_in
from modelbuild_compiler.schedule.context import by_rule
from modelbuild_compiler.schedule.records import TuningResults, applicable
from modelbuild_compiler.target.machine import Machine


def compile_source(
    module: tvm.IRModule, machine: Machine, schedules: TuningResults | None
) -> tuple[relax.VMExecutable, int, int, list[str]]:
    """The executable, how many kernels it has, how many of those use a record, and warnings."""
    scheduled, kernels, tuned, warnings = schedule_module(module, machine, schedules or {})
    return finish(scheduled, machine), kernels, tuned, warnings


def schedule_module(
    module: tvm.IRModule, machine: Machine, schedules: TuningResults
) -> tuple[tvm.IRModule, int, int, list[str]]:
    module = fuse(module, machine)
    kernels = kernels_in(module, machine)
    distinct = list(dict.fromkeys(kernels.values()))
    recorded, obsolete = applicable(distinct, schedules)
    functions = {
        kernel: kernel.schedule(recorded.get(kernel.id) or kernel.decide(by_rule)) for kernel in distinct
    }
    for name, kernel in kernels.items():
        module[name] = functions[kernel]

    warnings = [
        f"{SOURCE_FORM} uses TVM's general GPU schedules, without tensor cores, and is likely to be slow. "
        "With the extra `cuda`, and without `schedules` or `rpc`, it would be a cubin."
    ]
    warnings += [f"{kernel.description} {ONE_THREAD}" for kernel in distinct if kernel.is_serial]
    return module, len(functions), len(recorded), warnings + obsolete
