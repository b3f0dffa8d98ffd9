"""Compiles a model to a library that holds a cubin, and has the C interface of a library for a CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tvm import IRModule

from modelbuild_compiler.emit.c_text import literal
from modelbuild_compiler.emit.files import CUDA_FILE, SOURCE_FILE, Interfaces
from modelbuild_compiler.emit.library import LibraryCode
from modelbuild_compiler.emit.tables import RUNTIME, Declarations, tables
from modelbuild_compiler.frontend.interface import Carried
from modelbuild_compiler.gpu import nvrtc
from modelbuild_compiler.gpu.halves import narrow
from modelbuild_compiler.gpu.kernels.contraction import with_packed_weights
from modelbuild_compiler.gpu.merging import merge
from modelbuild_compiler.gpu.nests import ONE_THREAD, SLOW_ITERATIONS
from modelbuild_compiler.gpu.plan import GpuPlan
from modelbuild_compiler.ir.kernel import Contraction, GroupedProduct, Kernel, Selection, Sorting
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.lowering.module import lower
from modelbuild_compiler.schedule.context import by_rule
from modelbuild_compiler.schedule.fallback import iterations
from modelbuild_compiler.schedule.rules import append_scheduled
from modelbuild_compiler.sizes import typical
from modelbuild_compiler.target.processor import PORTABLE, Processor

#: What the lowering takes a GPU's thread for: it loads 16 bytes at once, and multiplies signed bytes.
_THREAD = Processor(16, 255, 1, "sdot", 0, converts_halves=True)
_CUBIN_FILE, _PTX_FILE = "kernels.cubin", "kernels.ptx"
_ORDERING, _PRODUCTS = (Selection, Sorting), (Contraction, GroupedProduct)


@dataclass(frozen=True, kw_only=True)
class GpuLibraryCode(LibraryCode):
    plan: GpuPlan
    architecture: str
    binary: nvrtc.Binary

    @property
    def more_functions(self) -> tuple[str, ...]:
        return (*super().more_functions, "run_on")

    def write(self, folder: Path, interfaces: Interfaces) -> list[str]:
        """Writes `CUDA_FILE` and `SOURCE_FILE`, and returns the flags that compile the latter there."""
        plan = self.plan
        self._write_image(folder)
        (folder / CUDA_FILE).write_text(plan.source, encoding="ascii")
        (folder / _CUBIN_FILE).write_bytes(self.binary.cubin)
        (folder / _PTX_FILE).write_bytes(self.binary.ptx)
        names = "".join(f"{literal(name)}, " for name in plan.kernels)
        resident = "".join(f"{int(plan.run.uses(base))}, " for base in plan.parameters)
        parts = [
            "#define _GNU_SOURCE",
            tables(plan, self.declared),
            f"#define MB_STATIC {int(interfaces.static)}",
            f"#define MB_ARCHITECTURE {self.architecture.removeprefix('sm_')}",
            f"#define MB_ARCHITECTURE_NAME {literal(self.architecture)}",
            f"#define MB_NVRTC_VERSION {literal(nvrtc.version())}",
            f"#define MB_CUBIN_FILE {literal(_CUBIN_FILE)}",
            f"#define MB_PTX_FILE {literal(_PTX_FILE)}",
            f"#define MB_IMAGE_BYTES ((size_t){plan.image_bytes}u)",
            f"#define MB_COUNTS {int(plan.counts)}",
            f"#define MB_KERNELS {len(plan.kernels)}",
            f"static const char *const mb_kernel_names[] = {{{names}NULL}};",
            f"static const char mb_is_resident[] = {{{resident}0}};",
            # The host's code needs only the baseline's instructions.
            "static const struct { signed char word, bit; } mb_required[] = {{-1, 0}};",
            '#include "instance.h"',
            *plan.launchers,
        ]
        (folder / SOURCE_FILE).write_text("\n".join(parts) + "\n", encoding="ascii")
        return ["-std=gnu23", "-fvisibility=hidden", f"-I{RUNTIME}"]


def compile_library(
    module: IRModule,
    carried: Carried,
    declared: Declarations,
    architecture: str,
    arrays: Sequence[np.ndarray] | None,
    symbol: str,
) -> tuple[GpuLibraryCode, int, int, list[str]]:
    """The code, how many kernels it has, how many of those use a record, and warnings."""
    program = lower(module, _THREAD, carried)
    narrow(program)
    _pack(program)
    merge(program)
    if arrays is not None:
        _schedule_folding(program)
    plan = GpuPlan(program, symbol, separate=arrays is None)
    binary = nvrtc.compile_source(plan.source, architecture)
    embedded = (
        None if arrays is None else dict(zip((v.buffer for v in program.parameters), arrays, strict=True))
    )
    code = GpuLibraryCode(
        plan=plan, declared=declared, embedded=embedded, architecture=architecture, binary=binary
    )
    return code, len({call.routine.name for call in plan.run.calls}), 0, list(_warnings(plan, binary))


def _warnings(plan: GpuPlan, binary: nvrtc.Binary) -> Iterator[str]:
    for name in sorted(
        {kernel.name for kernel in plan.serial if iterations(kernel.function) >= SLOW_ITERATIONS}
    ):
        yield f"{name} {ONE_THREAD}"
    kernels = [
        step for step in plan.program.kernels if isinstance(step, Kernel) and not step.out.buffer.static
    ]
    for length in sorted(
        {typical(k.inputs[0].shape[k.out.rank - 1]) for k in kernels if isinstance(k.core, _ORDERING)}
    ):
        if length >= SLOW_ITERATIONS:
            yield f"ordering {length:,} elements may be slow on a GPU, which may compare every pair."
    if any(isinstance(k.core, _PRODUCTS) and k.inputs[0].dtype == "int8" for k in kernels):
        yield "products of integers do not use tensor cores. On a GPU, fp16 is likely to be faster."
    if binary.spilled:
        yield f"these CUDA kernels run out of registers, and may be slow: {', '.join(binary.spilled)}"


def _pack(program: Program) -> None:
    steps = program.kernels
    program.restart([])
    for step in steps:
        if isinstance(step, Kernel) and isinstance(step.core, Contraction) and not step.out.buffer.static:
            step = with_packed_weights(program, step)
        program.kernels.append(step)


def _schedule_folding(program: Program) -> None:
    """With embedded parameters, the kernels that depend on no input run on the build machine's processor."""
    steps = program.kernels
    program.restart([])
    for step in steps:
        if isinstance(step, Kernel) and step.out.buffer.static:
            append_scheduled(program, step, PORTABLE, by_rule)
        else:
            program.kernels.append(step)
