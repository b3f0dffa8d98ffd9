"""Kernels one at a time, for tuning: their decisions, their code, and libraries that run nothing else."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from modelbuild_compiler.codegen.digest import code_digest
from modelbuild_compiler.codegen.function import write_function
from modelbuild_compiler.dims import Dims
from modelbuild_compiler.emit.library import LibraryCode
from modelbuild_compiler.emit.plan import Plan
from modelbuild_compiler.emit.tables import Declarations
from modelbuild_compiler.frontend.bounded import BOUNDED_PAIRS
from modelbuild_compiler.frontend.importer import ImportedModel, import_model
from modelbuild_compiler.frontend.interface import Carried, TensorSpec
from modelbuild_compiler.ir import chains
from modelbuild_compiler.ir.identity import from_json, kernel_id, kind_of, to_json
from modelbuild_compiler.ir.kernel import Chain, Contraction, FallbackKernel, Kernel
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import Buffer, SizeBuffer, View
from modelbuild_compiler.lowering.module import lower
from modelbuild_compiler.schedule import chain
from modelbuild_compiler.schedule.context import LATEST, Chooser, Revision, answering, by_rule, work
from modelbuild_compiler.schedule.records import TuningResults, applicable, is_complete
from modelbuild_compiler.schedule.rules import append_scheduled, schedule_program
from modelbuild_compiler.sizes import typical, varies
from modelbuild_compiler.target.llvm import cpu_target
from modelbuild_compiler.target.machine import Machine
from modelbuild_compiler.target.processor import Processor, processor_of


class InvalidDecisions(Exception):
    """The decisions are not a complete set of answers to a kernel's questions."""


@dataclass(frozen=True)
class TunableKernel:
    """`calls` is how often one inference runs the kernel."""

    kernel: Kernel
    machine: Machine
    calls: int = 1
    revision: Revision = LATEST

    @property
    def id(self) -> str:
        return kernel_id(self.kernel)

    @property
    def description(self) -> str:
        return describe(self.kernel)

    @property
    def work(self) -> int:
        """Roughly, the operations in one call."""
        return work(self.kernel)

    @property
    def members(self) -> list["TunableKernel"]:
        """The two of a chain."""
        own = chains.members(self.kernel) if isinstance(self.kernel.core, Chain) else ()
        return [replace(self, kernel=kernel) for kernel in own]

    def decide(self, chooser: Chooser) -> dict[str, int]:
        """Puts each of the schedule's questions to `chooser`. Later ones depend on the earlier answers."""
        decisions: dict[str, int] = {}

        def record(name: str, options: tuple[int, ...], default: int) -> int:
            decisions[name] = chooser(name, options, default)
            if type(decisions[name]) is not int or decisions[name] not in options:
                raise InvalidDecisions(f"{name} is {decisions[name]!r}, which is not one of {options}")
            return decisions[name]

        self._program(record)
        return decisions

    def chooser(self, decisions: Mapping[str, int]) -> Chooser:
        """The chooser that gives these answers, once they are found to be valid."""
        if not is_complete(self, decisions):
            raise InvalidDecisions(f"{dict(decisions)} is no schedule of {self.description}")
        return answering(decisions)

    def code(self, decisions: Mapping[str, int]) -> str:
        """A digest of the TIR that these decisions give."""
        kernels = [k for k in self._program(self.chooser(decisions)).kernels if isinstance(k, Kernel)]
        functions = [
            write_function(k.anonymous(), self._processor) for k in kernels if not k.out.buffer.static
        ]
        return code_digest(functions)

    def rule_code(self) -> str:
        return self.code(self.decide(by_rule))

    def earlier_rule_codes(self) -> Iterator[str]:
        """The digests that `rule_code` had in earlier releases, the latest first."""
        for revision in reversed([each for each in Revision if each < self.revision]):
            yield self.code(replace(self, revision=revision).decide(by_rule))

    def compile(self, decisions: Mapping[str, int]) -> LibraryCode:
        """A library with `transform_params` and `main`, like a model with separate parameters."""
        program = self._program(self.chooser(decisions))
        plan = Plan(program, self._processor, cpu_target(self.machine), "kernel", separate=True)
        sides = (program.inputs, program.outputs, program.parameters)
        inputs, outputs, parameters = ([TensorSpec("", v.shape, v.dtype) for v in side] for side in sides)
        return LibraryCode(plan, Declarations(inputs, outputs, parameters))

    def sample(self, seed: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Inputs and parameters for that library. They are the same whatever the decisions."""
        generator = np.random.default_rng(seed)

        def values(buffer: Buffer) -> np.ndarray:
            if isinstance(buffer, SizeBuffer):
                return np.array([buffer.symbol.typical], buffer.dtype)
            size = int(_flat(buffer).size)
            if "float" not in buffer.dtype:
                return generator.integers(0, 2 if buffer.dtype == "bool" else 8, size).astype(buffer.dtype)
            reader = next(each.kernel for each in self.members or [self] if buffer in each.kernel.reads)
            if isinstance(reader.core, Contraction) and buffer in (v.buffer for v in reader.inputs[2:]):
                return np.zeros(size, buffer.dtype)  # Floats are padded with 0, and Winograd relies on it.
            # Positive, for roots and logarithms, and sized so that sums come to about 1.
            summed = any(view.buffer == buffer for view in reader.inputs[1:2])
            scale = 4 / max(1, typical(reader.steps)) if summed else 1
            return (generator.uniform(0.01, 1, size) * scale).astype(buffer.dtype)

        arrays = {buffer: values(buffer) for buffer in self.kernel.reads}
        return [a for b, a in arrays.items() if not b.static], [a for b, a in arrays.items() if b.static]

    def to_json(self) -> dict[str, Any]:
        return {"kernel": to_json(self.kernel), "calls": self.calls}

    @staticmethod
    def from_json(document: Mapping[str, Any], machine: Machine) -> "TunableKernel":
        return TunableKernel(from_json(document["kernel"]), machine, document["calls"])

    @property
    def _processor(self) -> Processor:
        return processor_of(self.machine)

    def _program(self, chooser: Chooser) -> Program:
        kernel = self.kernel.anonymous()
        program = Program(first_number=len(kernel.reads) + 1)
        for buffer in kernel.reads:
            (program.parameters if buffer.static else program.inputs).append(_flat(buffer))
        append_scheduled(program, kernel, self._processor, chooser, revision=self.revision)
        program.outputs.append(_flat(kernel.out.buffer))
        return program


def describe(kernel: Kernel | FallbackKernel) -> str:
    """Its kind, then the type and the shapes that it works on."""
    if isinstance(kernel, Kernel) and isinstance(kernel.core, Chain):
        first, second = describe(kernel.core.first).split(" "), describe(kernel.core.second).split(" ")
        return " ".join([kind_of(kernel), *first[1:], "->", second[0], second[-1]])
    if isinstance(kernel, FallbackKernel):
        kind, out = f"fallback-{kernel.name}", kernel.outputs[0]
    else:
        kind, out = kind_of(kernel), kernel.out
    *given, result = (
        "x".join(str(typical(n)) + "~" * varies(n) for n in view.shape) or "1"
        for view in (*kernel.inputs[:2], out)
    )
    return " ".join(
        [kind, (kernel.inputs or [out])[0].dtype, *([", ".join(given), "->"] if given else []), result]
    )


def _flat(buffer: Buffer) -> View:
    """A kernel is measured at its typical sizes, which it is given as inputs."""
    return View.dense(buffer, [max(1, typical(buffer.size))])


def kernels_of(program: Program, machine: Machine) -> list[TunableKernel]:
    """The distinct kernels that inference runs, apart from those that have no rule."""
    dynamic = [k for k in program.kernels if isinstance(k, Kernel) and not k.out.buffer.static]
    return [
        TunableKernel(kernel, machine, calls)
        for kernel, calls in Counter(k.anonymous() for k in dynamic).items()
    ]


def lower_as_tuned(
    model: ImportedModel, machine: Machine, carried: Carried, results: TuningResults
) -> tuple[Program, set[str]]:
    """Also gives the ids of the kernels that today's rule would not have, and that stay for their records."""

    def lowered(processor: Processor) -> tuple[Program, set[str]]:
        program = lower(model.module, processor, carried, model.nodes)
        return program, _link_chains(program, machine, results)

    processor = processor_of(machine)
    program, apart = lowered(processor)
    if not (results and processor.sums_byte_pairs and model.module["main"].attrs[BOUNDED_PAIRS]):
        return program, apart
    if results.keys() <= (ids := {kernel.id for kernel in kernels_of(program, machine)}):
        return program, apart
    # The others may be of the same products, on data that is widened to 16 bits.
    widened, also_apart = lowered(replace(processor, sums_byte_pairs=False))
    others = kernels_of(widened, machine)
    if results.keys() & (ids - {kernel.id for kernel in others}):
        return program, apart
    dated = applicable([kernel for kernel in others if kernel.id not in ids], results)[0].keys()
    return (widened, also_apart | dated) if dated else (program, apart)


def _link_chains(program: Program, machine: Machine, results: TuningResults) -> set[str]:
    """Gives the ids of the kernels that it leaves out, since they have records of their own that apply."""
    apart: set[str] = set()

    def allows(first: Kernel, second: Kernel) -> bool:
        whole = TunableKernel(chains.chained(first, second), machine)
        own = {k.id: results[k.id] for k in whole.members if k.id in results and whole.id not in results}
        recorded, _ = applicable(whole.members, own)
        apart.update(recorded)
        return not recorded

    chain.link(program, processor_of(machine), allows)
    return apart


def rule_in_model(program: Program, machine: Machine) -> dict[str, dict[str, int]]:
    """The rule's decisions by kernel id. In a model it may spare room that a kernel alone would take."""
    found: dict[str, dict[str, int]] = {}

    def note(kernel: str, name: str, options: tuple[int, ...], default: int) -> int:
        return found.setdefault(kernel, {}).setdefault(name, default)

    choosers = {each.kernel: partial(note, each.id) for each in kernels_of(program, machine)}
    schedule_program(program, processor_of(machine), choosers)
    return found


def tunable_kernels(graph: onnx.ModelProto, machine: Machine, dims: Dims) -> list[Any]:
    """The distinct kernels of a model. `graph` is that of a `SplitModel`."""
    module = import_model(graph, dims, bool(machine.cuda_arch)).module
    if machine.cuda_arch:
        from modelbuild_compiler.gpu.source.tunable import gpu_kernels

        return gpu_kernels(module, machine)
    program = lower(module, processor_of(machine))
    _link_chains(program, machine, {})
    return kernels_of(program, machine)
