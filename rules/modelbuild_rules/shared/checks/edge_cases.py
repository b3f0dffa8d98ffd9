"""Seeded feeds at the edges of what a model takes: left padding, a wholly masked row, and huge integers.

Nothing says that a model is meant for them, so each counts only where the reference gives a finite answer.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from modelbuild.api import ActionError
from modelbuild_rules.shared.checks.samples import (
    Feed,
    is_length,
    is_sample_rate,
    marks_padding,
    seeded_samples,
)
from modelbuild_rules.shared.checks.signature import InputSpec, Signature
from modelbuild_rules.shared.graphs import walk

# For each operator that takes sizes or counts, the position of the first. A huge one would exhaust memory.
_SIZES_FROM = dict.fromkeys(("ConstantOfShape", "Loop", "Range"), 0)
_SIZES_FROM |= dict.fromkeys(
    ("Expand", "OneHot", "Pad", "Pow", "Reshape", "Resize", "Slice", "Tile", "TopK"), 1
)
_FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}
# Well beyond the integers that float32 holds exactly, while their squares still fit in it.
_BITS_AS_FLOAT = 31


@dataclass(frozen=True)
class EdgeCase:
    #: Completes "on a sample with …".
    description: str
    feed: Feed
    #: Whether it is bound to overflow any type narrower than float32.
    is_huge: bool = False
    #: Set if only its sizes are unusual, and not its values.
    dims: Mapping[str, int] | None = None


#: An edge case, and the reference's results for it.
Answered = tuple[EdgeCase, Feed]


def edge_cases(graph: onnx.GraphProto, signature: Signature) -> list[EdgeCase]:
    usual = seeded_samples(signature, limit=1).feeds[0]
    cases = []
    for spec in signature.inputs:
        shape = usual[spec.name].shape
        if spec.dtype.kind == "b" or "mask" in spec.name.lower():
            for what, mask in (
                _masks(spec, shape) if shape and all(shape) and spec.range in (None, (0, 1)) else ()
            ):
                cases.append(EdgeCase(f"{what} in '{spec.name}'", usual | {spec.name: mask}))
        elif all(shape) and (bits := _free_bits(graph, spec)):
            values = _integers(spec, shape, bits)
            description = f"'{spec.name}' from {values.min()} to {values.max()}"
            cases.append(EdgeCase(description, usual | {spec.name: values}, is_huge=True))
    return cases


def answered(cases: Sequence[EdgeCase], reference: Callable[[Feed], Feed]) -> Iterator[Answered]:
    """The cases that the reference takes."""
    for case in cases:
        try:
            results = reference(case.feed)
        except ActionError:
            continue
        if is_answer(results):
            yield case, results


def is_answer(results: Feed) -> bool:
    """Minus infinity is one: masked logits are written so."""
    return all(array.dtype.kind != "f" or (array < np.inf).all() for array in results.values())


def _masks(spec: InputSpec, shape: tuple[int, ...]) -> Iterator[tuple[str, np.ndarray]]:
    length = shape[-1]
    rows = np.arange(np.prod(shape[:-1], dtype=int))[:, np.newaxis]
    left_padded = np.arange(length) >= (length // 2 + rows) % length
    but_first = np.broadcast_to(rows > 0, left_padded.shape)
    masks = {"left padding": left_padded, "a wholly masked row": but_first}
    if marks_padding(spec):
        masks = {what: ~mask for what, mask in masks.items()}
    elif spec.dtype.kind == "b":
        # Its name does not say which value masks.
        masks = {"left padding": left_padded, "a row all false": but_first, "a row all true": ~but_first}
    for what, mask in masks.items():
        yield what, mask.reshape(shape).astype(spec.dtype)


def _free_bits(graph: onnx.GraphProto, spec: InputSpec) -> int:
    """How many bits the magnitudes of an input may have, or 0 if it is no integer that takes any value."""
    if spec.dtype.kind not in "iu" or spec.dtype.itemsize == 1 or spec.range:
        return 0
    if is_length(spec) or is_sample_rate(spec):
        return 0
    bits, reached = int(np.iinfo(spec.dtype).max).bit_length(), {spec.name}
    for node in walk.all_nodes(graph):
        if reached.intersection(node.input[_SIZES_FROM.get(node.op_type, len(node.input)) :]):
            return 0
        sources = node.input[:1] if node.op_type.startswith("Gather") else walk.reads(node)
        if node.op_type not in ("Shape", "Size") and reached.intersection(sources):
            reached.update(node.output)
            if node.op_type == "Cast" and walk.attribute(node, "to") in _FLOATS:
                bits = min(bits, _BITS_AS_FLOAT)
    return bits


def _integers(spec: InputSpec, shape: tuple[int, ...], bits: int) -> np.ndarray:
    """Magnitudes of every length, the longest first. They stop short of the ends, where `x + 1` overflows."""
    random, count = np.random.RandomState(0), int(np.prod(shape))
    longest = random.randint(2 ** (bits - 1), 2**bits - 2 ** (bits - 3), count, np.uint64)
    shifts = random.randint(0, bits, count, np.uint64) * (np.arange(count) > 0)
    values = (longest >> shifts).astype(spec.dtype)
    if spec.dtype.kind == "i":
        values[1::2] *= -1
    return values.reshape(shape)
