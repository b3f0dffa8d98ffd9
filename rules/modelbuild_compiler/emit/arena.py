"""Places buffers in one block of memory, so that two share bytes only if they are never alive together."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from modelbuild_compiler.target.processor import CACHE_LINE

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Lifetime:
    """A buffer of at most `size` bytes, which the steps from `first` to `last` need."""

    size: int
    first: int
    last: int

    @property
    def steps(self) -> range:
        return range(self.first, self.last + 1)


def aligned(size: int) -> int:
    return size + -size % CACHE_LINE


def plan_arena(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Each buffer's offset, and the arena's size. The largest go first, each as low as it fits."""
    offsets: dict[Key, int] = {}
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for key, lifetime in sorted(lifetimes.items(), key=lambda item: -item[1].size):
        size, offset = aligned(lifetime.size), 0
        for start, end in sorted({span for step in lifetime.steps for span in taken[step]}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[key] = offset
        for step in lifetime.steps:
            taken[step].append((offset, offset + size))
    return offsets, max((end for spans in taken.values() for _, end in spans), default=0)
