"""The compiler's entry point: an ONNX graph becomes a Relax VM executable."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import tvm
from tvm import IRModule, relax
from tvm.target import Target

from modelbuild_compiler.emit.executable import Emitter
from modelbuild_compiler.frontend.importer import ImportedModel, import_model
from modelbuild_compiler.frontend.interface import TensorSpec
from modelbuild_compiler.ir.kernel import FallbackKernel
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.lowering.module import lower
from modelbuild_compiler.schedule.context import by_rule, work
from modelbuild_compiler.schedule.fallback import iterations
from modelbuild_compiler.schedule.records import TuningResults, applicable
from modelbuild_compiler.schedule.rules import append_scheduled
from modelbuild_compiler.target.llvm import cpu_target
from modelbuild_compiler.target.machine import Machine
from modelbuild_compiler.target.processor import Processor, processor_of
from modelbuild_compiler.tunable import kernels_of

#: An operator with no rule matters if it may take this share of the time, and this many iterations.
_SLOW_SHARE = 0.2
_SLOW_ITERATIONS = 100_000
#: Parameters are transformed once, so compiling that quickly matters more than running it quickly.
_ANY_HOST = Processor(16, 16, 1, "", 0)


@dataclass(frozen=True)
class CompiledModel:
    executable: relax.VMExecutable
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    parameters: list[TensorSpec]
    constants: list[TensorSpec]
    kernels: int
    tuned_kernels: int
    warnings: list[str]


def compile_model(
    graph: onnx.ModelProto,
    machine: Machine,
    dims: Mapping[str, int],
    params: Mapping[str, np.ndarray] | None = None,
    schedules: TuningResults | None = None,
) -> CompiledModel:
    """Compile the `graph` of a `SplitModel`, embedding `params` if they are given."""
    model = import_model(graph, dims, bool(machine.cuda_arch))
    arrays = None if params is None else [params[spec.name] for spec in model.parameters]
    if machine.cuda_arch:
        from modelbuild_compiler.gpu.pipeline import compile_gpu

        compiled = compile_gpu(_with_parameters(model, arrays), machine, schedules)
    else:
        compiled = _compile_cpu(model.module, machine, arrays, schedules or {})
    executable, kernels, tuned, warnings = compiled
    signature = model.inputs, model.outputs, model.parameters, model.constants
    return CompiledModel(executable, *signature, kernels, tuned, warnings)


def _compile_cpu(
    module: IRModule, machine: Machine, arrays: list[np.ndarray] | None, schedules: TuningResults
) -> tuple[relax.VMExecutable, int, int, list[str]]:
    processor = processor_of(machine)
    program = lower(module, processor)
    kernels = kernels_of(program, machine)
    fallback = [k for k in program.kernels if isinstance(k, FallbackKernel) and not k.writes[0].static]
    recorded, warnings = applicable(kernels, schedules)
    choosers = {k.kernel: k.chooser(recorded[k.id]) for k in kernels if k.id in recorded}
    warnings += _slow_operators(fallback, sum(k.calls * work(k.kernel) for k in kernels) // processor.lanes)

    unscheduled = program.kernels
    program.restart([])
    for kernel in unscheduled:
        if isinstance(kernel, FallbackKernel):
            program.kernels.append(kernel)
        else:
            append_scheduled(program, kernel, processor, choosers.get(kernel.anonymous(), by_rule))

    emitter = Emitter(program, processor)
    if arrays is None:
        emitter.add_transform()
    emitter.add_main(None if arrays is None else _transform_here(program, arrays))
    return emitter.build(cpu_target(machine)), len(kernels) + len(fallback), len(choosers), warnings


def _slow_operators(fallback: list[FallbackKernel], vector_work: int) -> list[str]:
    counts: Counter[str] = Counter()
    for kernel in fallback:
        counts[kernel.name] += iterations(kernel.function)
    total = vector_work + counts.total()
    return [
        f"{name} has no optimized schedule. Its plain loops may take {count / total:.0%} of the time."
        for name, count in counts.most_common()
        if count >= max(_SLOW_ITERATIONS, _SLOW_SHARE * total)
    ]


def _transform_here(program: Program, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Runs `transform_params` on this machine, with baseline instructions so that every machine agrees."""
    emitter = Emitter(program, _ANY_HOST)
    if not emitter.transformed:
        return []
    emitter.add_transform()
    machine = relax.VirtualMachine(emitter.build(Target({"kind": "llvm", "opt-level": 1})), tvm.cpu())
    return [tensor.numpy() for tensor in machine["transform_params"](*map(tvm.runtime.tensor, arrays))]


def _with_parameters(model: ImportedModel, arrays: list[np.ndarray] | None) -> IRModule:
    """The module with its parameters bound, or with a `transform_params` that leaves them as they are."""
    if arrays is not None:
        variables = model.module["main"].params[len(model.inputs) :]
        return relax.transform.BindParams(
            "main", dict(zip(variables, map(tvm.runtime.tensor, arrays), strict=True))
        )(model.module)
    builder = relax.BlockBuilder(model.module)
    variables = [
        relax.Var(f"x{n}", relax.TensorType(p.shape, p.dtype)) for n, p in enumerate(model.parameters)
    ]
    with builder.function("transform_params", variables):
        builder.emit_func_output(relax.Tuple(variables))
    return builder.get()
