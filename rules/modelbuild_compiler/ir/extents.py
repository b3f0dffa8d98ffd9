"""Arithmetic on the extents of axes."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def divisors(count: int, limit: int) -> list[int]:
    return [divisor for divisor in range(1, min(count, limit) + 1) if count % divisor == 0]
