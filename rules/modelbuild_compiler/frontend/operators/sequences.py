"""Sequences, which exist only while a model is imported, as tuples of tensors."""

from itertools import accumulate, pairwise

import numpy as np
from tvm import relax

from modelbuild_compiler.frontend.node import Expr, Node, converts, shape


@converts("SplitToSequence")
def _split(node: Node) -> Expr:
    axis, lengths = node.get("axis", 0), node.known(1, 1)
    size = shape(node[0])[axis]
    cuts = accumulate(lengths, initial=0) if isinstance(lengths, list) else [*range(0, size, lengths), size]
    parts = [relax.op.strided_slice(node[0], [axis], [start], [stop]) for start, stop in pairwise(cuts)]
    if not node.has(1) and not node.get("keepdims", 1):
        parts = [relax.op.squeeze(part, [axis]) for part in parts]
    return relax.Tuple(parts)


@converts("OptionalHasElement")
def _has_element(node: Node) -> np.ndarray | None:
    return None if node.has(0) else np.array(False)


@converts("SequenceInsert")
def _insert(node: Node) -> Expr:
    items = list(node[0].fields)
    items.insert(node.scalar(2, len(items)), node[1])
    return relax.Tuple(items)
