"""The compiler's entry point: an ONNX graph becomes the code of a library."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import tvm
from tvm import IRModule, relax

from modelbuild_compiler.dims import Dims, SizeRange
from modelbuild_compiler.emit.files import DEFAULT_SYMBOL
from modelbuild_compiler.emit.library import LibraryCode
from modelbuild_compiler.emit.plan import Plan
from modelbuild_compiler.emit.tables import Declarations
from modelbuild_compiler.errors import SOURCE_FORM, USE_A_CUBIN, CompileError
from modelbuild_compiler.feedback import PAST, Feedback
from modelbuild_compiler.frontend.importer import ImportedModel, import_model
from modelbuild_compiler.frontend.interface import Carried, TensorSpec, carried_by
from modelbuild_compiler.gpu.halves import rounded
from modelbuild_compiler.gpu.library import compile_library
from modelbuild_compiler.ir.kernel import FallbackKernel
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.schedule.context import work
from modelbuild_compiler.schedule.fallback import iterations
from modelbuild_compiler.schedule.records import TuningResults, applicable
from modelbuild_compiler.schedule.rules import schedule_program
from modelbuild_compiler.target.llvm import cpu_target
from modelbuild_compiler.target.machine import Machine
from modelbuild_compiler.target.processor import processor_of
from modelbuild_compiler.tunable import kernels_of, lower_as_tuned

#: An operator with no rule matters if it may take this share of the time, and this many iterations.
_SLOW_SHARE = 0.2
_SLOW_ITERATIONS = 100_000


@dataclass(frozen=True)
class CompiledModel:
    #: In a CUDA library's source form it is an executable of TVM's virtual machine.
    code: LibraryCode | relax.VMExecutable
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    parameters: list[TensorSpec]
    constants: list[TensorSpec]
    #: The inputs' dimensions that vary.
    dims: dict[str, SizeRange]
    kernels: int
    tuned_kernels: int
    warnings: list[str]
    #: The most tokens that a generator holds.
    context: int = 0


def compile_model(
    graph: onnx.ModelProto,
    machine: Machine,
    dims: Dims,
    params: Mapping[str, np.ndarray] | None = None,
    schedules: TuningResults | None = None,
    symbol: str = DEFAULT_SYMBOL,
    as_source: bool = False,
) -> CompiledModel:
    """Compile the `graph` of a `SplitModel`, embedding `params` if they are given.

    `as_source` asks for a CUDA library's source form.
    """
    feedback = Feedback.of(graph)
    if feedback.generation and machine.cuda_arch:
        raise CompileError('a CUDA library cannot generate. Export the model without task = "generate".')
    if feedback.state and as_source:
        raise CompileError(f"{SOURCE_FORM} keeps no `state`. {USE_A_CUBIN}")
    if machine.cuda_arch and not as_source:
        graph = rounded(graph)
    model = import_model(graph, feedback.dims(dims), as_source)
    carried = carried_by(feedback, model.inputs, model.outputs)
    inputs = [spec for position, spec in enumerate(model.inputs) if position not in carried.pairs]
    outputs = [spec for position, spec in enumerate(model.outputs) if position not in carried.pairs.values()]
    ranges = {name: sizes for name, sizes in model.dims.items() if any(name in spec.dims for spec in inputs)}
    context = model.dims[PAST].max + 1 if feedback.generation else 0
    declared = Declarations(inputs, outputs, model.parameters, ranges, feedback.generation, context)
    arrays = None if params is None else [params[spec.name] for spec in model.parameters]
    if as_source:
        from modelbuild_compiler.gpu.source.pipeline import compile_source

        compiled = compile_source(_with_parameters(model, arrays), machine, schedules)
    elif machine.cuda_arch:
        compiled = compile_library(model.module, carried, declared, machine.cuda_arch, arrays, symbol)
    else:
        compiled = _compile_cpu(model, carried, declared, machine, arrays, schedules or {}, symbol)
    code, kernels, tuned, warnings = compiled
    warnings += _expanded_weights(code.plan.program) if isinstance(code, LibraryCode) else []
    signature = inputs, outputs, model.parameters, model.constants, ranges
    return CompiledModel(code, *signature, kernels, tuned, warnings, context)


def _compile_cpu(
    model: ImportedModel,
    carried: Carried,
    declared: Declarations,
    machine: Machine,
    arrays: list[np.ndarray] | None,
    schedules: TuningResults,
    symbol: str,
) -> tuple[LibraryCode, int, int, list[str]]:
    processor = processor_of(machine)
    program, dated = lower_as_tuned(model, machine, carried, schedules)
    kernels = kernels_of(program, machine)
    fallback = [k for k in program.kernels if isinstance(k, FallbackKernel) and not k.writes[0].static]
    recorded, warnings = applicable(kernels, schedules, dated)
    choosers = {k.kernel: k.chooser(recorded[k.id]) for k in kernels if k.id in recorded}
    warnings += _slow_operators(fallback, sum(k.calls * work(k.kernel) for k in kernels) // processor.lanes)

    program = schedule_program(program, processor, choosers)
    plan = Plan(program, processor, cpu_target(machine), symbol, separate=arrays is None)
    embedded = (
        None if arrays is None else dict(zip((v.buffer for v in program.parameters), arrays, strict=True))
    )
    code = LibraryCode(plan, declared, embedded)
    return code, len(kernels) + len(fallback), len(choosers), warnings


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


def _expanded_weights(program: Program) -> list[str]:
    made = [buffer for kernel in program.kernels for buffer in kernel.writes if buffer in program.expanded]
    return [
        f"weights that are quantized in groups are stored as {4 * sum(buffer.size for buffer in made):,} "
        "bytes of float32. They stay packed only where a product sums along their groups, of a multiple of 8."
    ] * bool(made)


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
