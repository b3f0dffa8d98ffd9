"""The JavaScript that comes with a WebAssembly library."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modelbuild_compiler.emit.library import LibraryCode
    from modelbuild_compiler.frontend.interface import TensorSpec

MODULE_FILE = "model.mjs"
#: Beside the C interface, the module calls these functions of the C library.
NEEDED_EXPORTS = ("aligned_alloc",)

_SOURCES = Path(__file__).with_name("js")
#: A program for Node that runs the library beside it on files.
RUN_FILES = _SOURCES / "run_files.mjs"


def module_for(code: "LibraryCode") -> str:
    """Users' names reach it only as JSON."""
    description = {
        "symbol": code.symbol,
        "separate": code.embedded is None,
        "dims": [{"name": name, **asdict(sizes)} for name, sizes in code.declared.dims.items()],
        "inputs": _described(code.declared.inputs),
        "outputs": _described(code.declared.outputs),
        "stateful": code.plan.keeps_state,
    }
    if generation := code.declared.generation:
        description |= {"context": code.declared.context, "vocabulary": generation.vocabulary}
    text = (_SOURCES / MODULE_FILE).read_text(encoding="ascii")
    return text.replace("/* description */ null", json.dumps(description))


def _described(specs: Sequence["TensorSpec"]) -> list[dict[str, Any]]:
    """In a `shape`, an axis that varies has its dimension or formula. `most` is the greatest shape."""
    return [
        {
            "name": spec.name,
            "dtype": spec.dtype,
            "shape": [dim or size for size, dim in zip_longest(spec.shape, spec.dims)],
            "most": list(spec.shape),
        }
        for spec in specs
    ]
