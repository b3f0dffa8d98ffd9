"""A plan whose routines are host functions that launch CUDA kernels."""

from collections.abc import Callable
from pathlib import Path

from tvm.target import Target

from modelbuild_compiler.emit.functions import identity
from modelbuild_compiler.emit.plan import Plan
from modelbuild_compiler.emit.routines import Routine
from modelbuild_compiler.gpu.kernels import (
    attention,
    chain,
    contraction,
    elementwise,
    fallback,
    grouped,
    ordering,
    recurrence,
    reduction,
)
from modelbuild_compiler.gpu.kernels.writer import Writer
from modelbuild_compiler.gpu.merging import Chain
from modelbuild_compiler.ir import kernel as cores
from modelbuild_compiler.ir.identity import kind_of
from modelbuild_compiler.ir.kernel import FallbackKernel, Kernel
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.sizes import upper
from modelbuild_compiler.target.processor import PORTABLE

#: The only PTX, and then the templates that kernels are written in.
INSTRUCTIONS, *TEMPLATES = (
    (Path(__file__).with_name("cuda") / f"{name}.cuh").read_text(encoding="ascii")
    for name in ("instructions", "arithmetic", "loops", "products", "attention")
)
_WRITE: dict[type, Callable[[Writer, Kernel], None]] = {
    cores.Pointwise: elementwise.write,
    cores.Assembly: elementwise.write_assembly,
    cores.Choice: elementwise.write_choice,
    cores.Stencil: elementwise.write_stencil,
    cores.Resampling: elementwise.write_resampling,
    cores.Reduction: reduction.write,
    cores.Contraction: contraction.write,
    cores.Attention: attention.write,
    cores.Selection: ordering.write_ranks,
    cores.Sorting: ordering.write_ranks,
    cores.Compaction: ordering.write_compaction,
    cores.Suppression: ordering.write_suppression,
    cores.GroupedProduct: grouped.write,
    cores.Recurrence: recurrence.write,
}


def _most_steps(kernel: Kernel) -> int:
    """A view that broadcasts or slides has more elements than its buffer, so a loop may be the longest."""
    if isinstance(kernel.core, cores.Selection):
        return upper(kernel.inputs[0].size)
    return max(upper(each.steps) for each in (kernel.stages if isinstance(kernel, Chain) else [kernel]))


class GpuPlan(Plan):
    on_gpu = True

    def __init__(self, program: Program, symbol: str, *, separate: bool) -> None:
        #: The C++ of each kernel, by name, in the order that `mb_launch` numbers them.
        self.kernels: dict[str, str] = {}
        #: The C of each routine.
        self.launchers: list[str] = []
        #: Whether a run waits for sizes that the GPU counts, and so is no fixed list of launches.
        self.counts = False
        #: The operators that leave a loop to one thread.
        self.serial: list[FallbackKernel] = []
        super().__init__(program, PORTABLE, Target("llvm"), symbol, separate=separate)

    @property
    def source(self) -> str:
        return "\n".join([INSTRUCTIONS, *TEMPLATES, *self.kernels.values()])

    def _routine(self, kernel: Kernel | FallbackKernel) -> Routine:
        if (key := identity(kernel)) not in self._defined:
            if isinstance(kernel, Kernel):
                kernel = kernel.anonymous()
                stem = "chain" if isinstance(kernel, Chain) else kind_of(kernel)
                writer = Writer(kernel.reads, kernel.writes, _most_steps(kernel))
                if isinstance(kernel, Chain):
                    chain.write(writer, kernel)
                else:
                    _WRITE[type(kernel.core)](writer, kernel)
            else:
                stem, writer = "fallback", Writer(kernel.reads, kernel.writes)
                self.serial += [kernel] * fallback.write(writer, kernel)
            self._defined[key] = self._define(f"{stem}_{len(self._defined)}", writer)
        return self._defined[key]

    def _define(self, stem: str, writer: Writer) -> Routine:
        name, workspace = f"{self.symbol}_{stem}", len(writer.buffers)
        values = {n: f"addresses[{n}]" for n in range(workspace + 1)} | {n: f"p{n}" for n in writer.sizes}
        lines = [f"int32_t {name}(const uint64_t *addresses, mb_team *team) {{"]
        lines += [f"  const int64_t p{n} = *(const int64_t *)addresses[{n}];" for n in writer.sizes]
        if writer.counted:
            values[workspace - 1], self.counts = values[workspace], True
        for part, launch in enumerate(writer.launches):
            kernel = f"{stem}_{part}"
            arguments = f"(uint64_t[]){{{''.join(f'{values[n]}, ' for n in launch.arguments)}0}}"
            shape = f"{launch.blocks}, {launch.threads}"
            lines.append(
                f"  mb_launch(team, {len(self.kernels)}, {shape}, {arguments}, {len(launch.arguments)});"
            )
            start = f'extern "C" __global__ void __launch_bounds__({launch.threads}, 1) {kernel}'
            self.kernels[kernel] = f"{start}({', '.join(launch.parameters)}) {{\n  {launch.body}\n}}\n"
        if writer.counted:
            lines.append(
                f"  mb_fetch_size(team, (int64_t *)addresses[{workspace - 1}], addresses[{workspace}]);"
            )
        self.launchers.append("\n".join([*lines, "  return 0;", "}"]))
        return Routine(name, writer.workspace_bytes, parallel=False)
