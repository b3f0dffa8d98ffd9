"""A chain of kernels as one launch. A block takes a row through them all, with a barrier after each."""

from math import prod

from modelbuild_compiler.gpu.kernels.arithmetic import finish
from modelbuild_compiler.gpu.kernels.reduction import combining, element_of, power_of_two
from modelbuild_compiler.gpu.kernels.writer import THREADS, WARP, Writer
from modelbuild_compiler.gpu.merging import Chain, loops_of, row_axes, row_length
from modelbuild_compiler.ir.kernel import Assembly, Kernel, Reduction
from modelbuild_compiler.sizes import Extent


def write(writer: Writer, chain: Chain) -> None:
    threads = min(THREADS, max(WARP, power_of_two(row_length(chain.stages, chain.rows) // 2)))
    lines = [f"for (I row = blockIdx.x; row < {writer.index(chain.rows)}; row += gridDim.x) {{"]
    for stage in chain.stages:
        lines += [*_stage(writer, stage, chain.rows, threads), "__syncthreads();"]
    writer.launch([*lines, "}"], writer.wide(chain.rows), threads, shares=True)


def _stage(writer: Writer, kernel: Kernel, rows: Extent, threads: int) -> list[str]:
    lines = []
    for first, *others in loops_of(kernel):
        axes = row_axes(first, rows)
        position = [*writer.unravel("row", first.shape[:axes]), *writer.unravel("i", first.shape[axes:])]
        length = writer.index(prod(first.shape[axes:]))
        if isinstance(kernel.core, Reduction):
            start, combine = combining(kernel.core.combine, kernel.core.body[-1].dtype)
            return [
                f"reduce_row<{threads}>({length}, {start}, [&](I i) {{",
                *element_of(writer, kernel, position),
                f"}}, {combine}, [&](auto total) {{",
                *finish(writer, kernel, position[: kernel.out.rank], "total"),
                "});",
            ]
        lines.append(f"for (I i = threadIdx.x; i < {length}; i += {threads}) {{")
        if isinstance(kernel.core, Assembly):
            lines += [f"{writer.element(others[0], position)} = {writer.load(first, position)};", "}"]
        else:
            lines += [*finish(writer, kernel, position), "}"]
    return lines
