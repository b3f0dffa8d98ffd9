"""A checkpoint's sets of weights, and what the `weights` rule would make of them. No value is read."""

from collections import Counter
from pathlib import Path
from typing import Any

from modelbuild.api import ActionError
from modelbuild_rules.shared.checkpoints.reader import read_checkpoint
from modelbuild_rules.shared.checkpoints.tensor import StoredTensor
from modelbuild_rules.weights import keys, selection


def describe(path: Path) -> dict[str, Any]:
    contents = read_checkpoint(path)
    sets = selection.choices(contents.tree)
    taken = {tensor for tensors in sets.values() for tensor in tensors.values()}
    unused = [
        name
        for name, child in contents.tree.items()
        if taken.isdisjoint([child] if isinstance(child, StoredTensor) else child.flat().values())
    ]
    return {
        "format": contents.format,
        "entries": {name: str(value) for name, value in contents.tree.scalars.items()},
        "not_weights": unused,
        "sets": {select: _describe_set(tensors) for select, tensors in sets.items()},
    }


def _describe_set(tensors: selection.Tensors) -> dict[str, Any]:
    problems = [f"'{name}' {tensor.fault}" for name, tensor in tensors.items() if tensor.fault]
    try:
        plain = keys.unwrap({name: name for name in tensors})
    except ActionError as error:
        plain = {}
        problems.append(str(error))
    wrappers = {
        segment for new, old in plain.items() for segment in Counter(old.split(".")) - Counter(new.split("."))
    }
    readable = {name: tensor for name, tensor in tensors.items() if not tensor.fault}
    return {
        "parameters": sum(tensor.size for tensor in readable.values()),
        "bytes": sum(tensor.nbytes for tensor in readable.values()),
        "wrappers_to_strip": sorted(wrappers),
        "quantized": sum(tensor.dequantized for tensor in readable.values()) or None,
        "problems": problems,
        "tensors": [
            {"name": name, "dtype": tensor.dtype.name, "shape": list(tensor.shape)}
            for name, tensor in readable.items()
        ],
    }
