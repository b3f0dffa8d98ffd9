"""Arithmetic on the extents of axes."""

from modelbuild_compiler.sizes import Extent, upper


def ceil_div(count: Extent, size: Extent) -> Extent:
    return -(-count // size)


def divisors(count: Extent, limit: int) -> list[int]:
    """Those up to `limit` that divide it at every size."""
    return [divisor for divisor in range(1, min(upper(count), limit) + 1) if count % divisor == 0]
