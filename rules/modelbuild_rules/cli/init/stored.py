"""The inputs that a `.pt2` file was exported for."""

from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from modelbuild_compiler.dims import SizeRange

#: For a dimension that the export left without a limit: the least that a library takes, and in examples.
_LONGEST, _TIMES_THE_EXAMPLE = 512, 4


def exported_inputs(path: Path) -> tuple[list[dict[str, Any]], dict[str, SizeRange]]:
    """Axes that the export holds equal share a name."""
    with path.open("rb") as file:
        program = torch.export.load(file)
    traced: dict[str, Any] = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    values = [
        (name, traced[name])
        for name in program.graph_signature.user_inputs
        if torch.is_tensor(traced.get(name))
    ]
    examples = [each for each in pytree.tree_leaves(program.example_inputs) if torch.is_tensor(each)]
    names: dict[Any, str] = {}
    inputs, ranges = [], {}
    for number, (name, value) in enumerate(values):
        for axis, size in enumerate(value.shape):
            if isinstance(size, int) or size.node.expr in names:
                continue
            wish = _usual_name(axis, value.dim())
            dim = names[size.node.expr] = wish if wish and wish not in names.values() else f"{name}_{axis}"
            valid = program.range_constraints.get(size.node.expr)
            # The tracer takes 0 and 1 for constants, and so reports 2 where the model has no least size.
            least = int(valid.lower) if valid and valid.lower > 2 else 1
            typical = examples[number].shape[axis] if examples else max(least, 2)
            is_bounded = valid and valid.upper < 2**31
            most = int(valid.upper) if is_bounded else max(_LONGEST, _TIMES_THE_EXAMPLE * typical)
            if dim != "batch" or is_bounded or least > 1:
                ranges[dim] = SizeRange(least, most, typical)
        shape = [size if isinstance(size, int) else names[size.node.expr] for size in value.shape]
        dtype = str(value.dtype).removeprefix("torch.")
        inputs.append({"name": name, "shape": shape} | ({"dtype": dtype} if dtype != "float32" else {}))
    return inputs, ranges


def _usual_name(axis: int, rank: int) -> str | None:
    return {(2, 1): "sequence", (4, 2): "height", (4, 3): "width"}.get((rank, axis)) if axis else "batch"
