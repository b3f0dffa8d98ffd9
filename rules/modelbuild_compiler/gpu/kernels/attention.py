"""Attention as one launch: on tensor cores if its operands are halves, and otherwise in floats."""

from math import prod

from modelbuild_compiler.gpu.kernels.arithmetic import finish
from modelbuild_compiler.gpu.kernels.contraction import halves_of
from modelbuild_compiler.gpu.kernels.writer import ENOUGH_BLOCKS, WARP, Writer, literal
from modelbuild_compiler.ir.extents import ceil_div
from modelbuild_compiler.ir.kernel import Attention, Kernel
from modelbuild_compiler.sizes import typical

_WARPS = 4
#: In floats: the results that a thread can keep in registers, for all its queries.
_MOST_HELD = 16
#: On tensor cores: the side of a matrix, and the longest head whose fragments fit in registers.
_SIDE, _LONGEST_HEAD = 16, 128
#: A result, from the weighted `sum` of values and the `total` of the weights.
_QUOTIENTS = {
    "nan": "sum / total",
    "zeros": "total == 0 ? 0.f : sum / total",
    "guarded": "total > 0 ? sum / total : 0.f",
}


def write(writer: Writer, kernel: Kernel) -> None:
    assert isinstance(kernel.core, Attention)
    (queries, keys, values, *bias), core = kernel.inputs, kernel.core
    (*outer, count, width), depth = kernel.out.shape, queries.shape[-1]
    head, heads = writer.unravel("head", outer), prod(outer)
    operands = [(queries, [*head, "line"]), *((view, [*head[:2], "line"]) for view in (keys, values))]
    if all(view.dtype == "float16" for view, _ in operands) and max(depth, width) <= _LONGEST_HEAD:
        template, each = f"tensor_attend<{ceil_div(depth, _SIDE)}, {ceil_div(width, _SIDE)}>", _SIDE
        loads = [halves_of(writer, view, line) for view, line in operands]
    else:
        # More queries for each warp read the keys less often, but leave fewer blocks.
        most = min(typical(count), typical(heads * count) // ENOUGH_BLOCKS) // _WARPS
        each = next((n for n in (4, 2) if n <= most and n * width <= WARP * _MOST_HELD), 1)
        template = f"attend<{depth}, {width}, {each}>"
        loads = [f"return {writer.load(view, [*line, 'k'])};" for view, line in operands]

    score = f"product * {literal(core.scale, 'float32')}"
    if core.softcap:
        score = f"tanhf({score} / {literal(core.softcap, 'float32')}) * {literal(core.softcap, 'float32')}"
    score = " + ".join([score, *(writer.load(view, [*head, "query", "key"]) for view in bias)])
    lines = [
        f"{template}({writer.indices(heads, count, keys.shape[2])},",
        *(f"[&](I head, I line, I k) {{ {load} }}," for load in loads),
        f"[&](I head, I query, I key, float product) {{ return {score}; }},",
        "[&](I head, I query, I k, float sum, float total) {",
        f"if (k >= {width}) return;",
        *finish(writer, kernel, [*head, "query", "k"], _QUOTIENTS[core.undefined]),
        "});",
    ]
    writer.launch(lines, f"{writer.wide(heads)} * {writer.groups(count, _WARPS * each)}", WARP * _WARPS)
