"""The loop of a recurrent layer. A block takes one sequence through every step, a thread for each unit."""

from modelbuild_compiler.gpu.kernels.arithmetic import evaluate
from modelbuild_compiler.gpu.kernels.writer import THREADS, Writer, value_type
from modelbuild_compiler.ir.kernel import Kernel, Recurrence


def write(writer: Writer, kernel: Kernel) -> None:
    assert isinstance(kernel.core, Recurrence)
    (weights, initial, *operands), out, stages = kernel.inputs, kernel.out, kernel.core.stages
    length, slots, batch, hidden = out.shape
    units = f"for (I unit = threadIdx.x; unit < {hidden}; unit += {THREADS}) {{"
    gates = [f"gate{gate}" for gate in range(weights.shape[0])]
    kind = value_type(out.dtype)

    def state(time: str, slot: int, unit: str = "unit") -> str:
        return writer.element(out, [time, str(slot), "row", unit])

    lines = [f"for (I row = blockIdx.x; row < {writer.index(batch)}; row += gridDim.x) {{", units]
    lines += [f"{state('0', n)} = {writer.load(initial, [str(n), 'row', 'unit'])};" for n in range(slots)]
    lines += ["}", f"for (I step = 0; step < ({writer.index(length)} - 1) / {len(stages)}; step++) {{"]
    for number, stage in enumerate(stages):
        before = f"step * {len(stages)} + {number}"
        lines += ["__syncthreads();", units, *(f"{kind} {gate} = 0;" for gate in gates)]
        lines += [f"for (I k = 0; k < {hidden}; k++) {{", f"const {kind} x = {state(before, 0, 'k')};"]
        lines += [f"{gates[n]} += x * {writer.load(weights, [str(n), 'k', 'unit'])};" for n in stage.gates]
        lines.append("}")
        cores = [*gates, *(state(before, slot) for slot in range(slots))]
        cores += [writer.load(view, ["step", "row", "unit"]) for view in operands]
        for slot, update in enumerate(stage.updates):
            body, result = evaluate(writer, update, (), cores, f"u{slot}_")
            lines += [*body, f"{state(f'{before} + 1', slot)} = {result};"]
        lines.append("}")
    writer.launch([*lines, "}}"], writer.wide(batch), shares=True)
