"""Kernels that pick elements by value. Each thread finds an element's place by counting those ahead of it."""

from math import prod

from modelbuild_compiler.gpu.kernels.writer import THREADS, Writer
from modelbuild_compiler.ir.kernel import Kernel, Selection, Sorting


def write_ranks(writer: Writer, kernel: Kernel) -> None:
    """Of equal elements, the earlier comes first. A thread stops once its element is out of the running."""
    assert isinstance(kernel.core, Selection | Sorting)
    (keys,), wanted = kernel.inputs, writer.index(kernel.out.shape[-1])
    keys = keys.splice(keys.rank, keys.rank, [1]) if isinstance(kernel.core, Selection) else keys
    *row, own = writer.unravel("i", keys.shape[:-1])
    ahead, behind = ("rival", "own") if kernel.core.largest else ("own", "rival")
    lines = [
        f"const I own = {own};",
        "I place = 0;",
        f"for (I rival = 0; rival < {writer.index(keys.shape[-2])} && place < {wanted}; rival++) {{",
        "bool loses = rival < own;",
        f"for (I part = {writer.index(keys.shape[-1])} - 1; part >= 0; part--) {{",
        f"const auto x = {writer.load(keys, [*row, ahead, 'part'])};",
        f"const auto y = {writer.load(keys, [*row, behind, 'part'])};",
        "loses = greater(x, y) || (loses && !greater(y, x));",
        "}",
        "place += loses;",
        "}",
        f"if (place < {wanted}) {writer.element(kernel.out, [*row, 'place'])} = own;",
    ]
    writer.for_each(keys.splice(keys.rank - 1, keys.rank).size, lines)


def write_compaction(writer: Writer, kernel: Kernel) -> None:
    (mask,), out = kernel.inputs, writer.pointer(kernel.out.buffer)
    test = f"[&](I i) {{ return {writer.load(mask, ['i'])}; }}"
    writer.launch([f"compact<{THREADS}>({writer.index(mask.size)}, {test}, {out});"], "1")


def write_suppression(writer: Writer, kernel: Kernel) -> None:
    boxes, scores, *scalars = kernel.inputs
    *rows, count = scores.shape
    image, label = writer.unravel("row", rows)
    lines = [
        f"suppress<{THREADS}>({writer.indices(prod(rows), count)},",
        *(f"{writer.load(view, [])}," for view in scalars),
        f"[&](I row, I box) {{ return {writer.load(scores, [image, label, 'box'])}; }},",
        f"[&](I row, I box, int side) {{ return {writer.load(boxes, [image, 'box', 'side'])}; }},",
        f"{writer.scratch('bool', scores.size)}, {writer.pointer(kernel.out.buffer)});",
    ]
    writer.launch(lines, writer.wide(prod(rows)))
