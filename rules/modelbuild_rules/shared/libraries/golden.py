"""One feed with its expected outputs, which a library's check leaves for self-tests and for timing."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from modelbuild.runtime.api import Manifest, sizes_of
from modelbuild_rules.shared.checks.samples import Feed

_TERMS_FILE = "golden.json"


@dataclass(frozen=True)
class Terms:
    #: The largest |found - expected| / |expected| of a floating-point output, by Euclidean length.
    relative_error: float
    #: The fraction of any other output that may differ.
    flips: float
    #: False when the feed is one of the user's samples.
    seeded: bool
    #: The size of each dimension that varies, and the shapes of the inputs and then the outputs.
    dims: dict[str, int] = field(default_factory=dict)
    shapes: list[list[int]] = field(default_factory=list)
    version: int = 1


def write_golden(folder: Path, manifest: Manifest, feed: Feed, outputs: Feed, terms: Terms) -> None:
    """Raw files named by position, as the example program reads and writes them."""
    for role, tensors, arrays in (("input", manifest.inputs, feed), ("output", manifest.outputs, outputs)):
        for index, tensor in enumerate(tensors):
            (folder / f"{role}{index}.bin").write_bytes(arrays[tensor.name].tobytes())
    given = [feed[tensor.name] for tensor in manifest.inputs]
    sizes = zip(manifest.dims, sizes_of(manifest.dims, manifest.inputs, given), strict=True)
    shapes = [list(array.shape) for array in (*given, *(outputs[tensor.name] for tensor in manifest.outputs))]
    terms = replace(terms, dims={dim.name: size for dim, size in sizes}, shapes=shapes)
    (folder / _TERMS_FILE).write_text(json.dumps(asdict(terms)))


def read_terms(folder: Path) -> Terms | None:
    path = folder / _TERMS_FILE
    return Terms(**json.loads(path.read_bytes())) if path.is_file() else None


def read_feed(folder: Path, manifest: Manifest) -> Feed:
    terms = read_terms(folder)
    assert terms
    return {
        tensor.name: np.fromfile(folder / f"input{index}.bin", tensor.dtype).reshape(terms.shapes[index])
        for index, tensor in enumerate(manifest.inputs)
    }
