"""The sizes at which a library with ranged dimensions is checked."""

import numpy as np

from modelbuild_rules.shared.checks.edge_cases import EdgeCase
from modelbuild_rules.shared.checks.samples import describe_sizes, seeded_feed
from modelbuild_rules.shared.checks.signature import Signature

# Tiles and vectors are at most this wide, and mostly a power of two or three times one.
_WIDEST_TILE = 64


def sizes_to_check(signature: Signature) -> list[dict[str, int]]:
    """All dimensions at their typical, greatest and least sizes, and then at awkward ones.

    The least follows the greatest, so that it runs in memory that is full of other results.
    """
    columns = {}
    for place, (name, allowed) in enumerate(signature.ranges.items()):
        typical = signature.sizes[name][0]
        awkward = _awkward(allowed, typical, place)
        # Each dimension takes its turn to be large while its neighbours are small.
        turn = place % len(awkward)
        columns[name] = [typical, allowed[-1], allowed[0], *awkward[turn:], *awkward[:turn]]
    corners = dict.fromkeys(zip(*columns.values(), strict=True))
    return [dict(zip(columns, corner, strict=True)) for corner in corners]


def size_cases(signature: Signature) -> list[EdgeCase]:
    random = np.random.RandomState(1)
    return [
        EdgeCase(describe_sizes(dims), seeded_feed(signature, dims, random, pad=turn > 2), dims=dims)
        for turn, dims in enumerate(sizes_to_check(signature))
    ]


def _awkward(allowed: range, typical: int, place: int) -> list[int]:
    """Less than a vector, just short of `typical`, and just beyond whole tiles. Each is an odd multiple."""
    step = allowed.step
    beyond = min(max(2 * typical // step, _WIDEST_TILE // step), (typical + allowed[-1]) // (2 * step))
    multiples = (allowed[0] // step + 2, typical // step - 2, beyond)
    return [min(max(((n | 1) + 2 * place) * step, allowed[0]), allowed[-1]) for n in multiples]
