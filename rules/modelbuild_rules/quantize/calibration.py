"""Observes activations on the calibration samples, and chooses the range that int8 is to cover.

Values are counted by their upper 16 bits. Such histograms need no first pass for their limits, add up in
any order, and hide the last bits, in which processors differ.
"""

from collections.abc import Sequence

import numpy as np

from modelbuild.api import ActionError
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.samples import Feed
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel

METHODS = ("mse", "minmax", "percentile")

_BINS = 2**16
_TAIL = 1e-5
_CUTS = np.cumprod([1.0, *[0.96875] * 127])


class Histogram:
    def __init__(self, counts: np.ndarray) -> None:
        bins = np.flatnonzero(counts).astype(np.uint32)
        # Rounding away from zero keeps every value inside the widest range.
        values = ((bins + (bins % 0x8000 > 0)) << 16).astype(np.uint32).view(np.float32).astype(np.float64)
        order = np.argsort(values, kind="stable")
        self._values, self._counts = values[order], counts[bins][order]

    def range(self, method: str) -> tuple[float, float]:
        """The least and the greatest value to represent. Zero is always among them, as padding needs."""
        values, counts = self._values, self._counts
        if method == "percentile" and values.size:
            below = np.cumsum(counts)
            ends = values[np.searchsorted(below, [below[-1] * _TAIL, below[-1] * (1 - _TAIL)])]
            values = ends if ends.any() else values
        low, high = values.min(initial=0), values.max(initial=0)
        if method == "mse":
            high = min(high * _CUTS, key=lambda end: self._squared_error(low, end))
            low = min(low * _CUTS, key=lambda end: self._squared_error(end, high))
        return float(low), float(high)

    def _squared_error(self, low: float, high: float) -> float:
        clipping = self._values - np.clip(self._values, low, high)
        rounding = np.minimum(self._values**2, ((high - low) / 255) ** 2 / 12)
        return float(np.sum(self._counts * (clipping**2 + rounding)))


def observe(model: OnnxModel, names: Sequence[str], feeds: Sequence[Feed]) -> dict[str, Histogram]:
    inputs = {value.name for value in model.proto.graph.input}
    computed = [name for name in names if name not in inputs]
    runtime = Reference(model, computed, repeatable=True) if computed else None
    totals = {name: np.zeros(_BINS, np.int64) for name in names}
    for feed, values in zip(feeds, runtime.each(feeds) if runtime else feeds, strict=True):
        for name, array in (feed | values).items():
            if name in totals:
                totals[name] += np.bincount(array.ravel().view(np.uint32) >> 16, minlength=_BINS)
    producers = walk.producers(model.proto.graph)
    for name in (*sorted(inputs), *producers):
        if name in totals and totals[name].reshape(2, -1)[:, 0x7F7F:].any():
            where = f"node {walk.describe(producers[name])}" if name in producers else f"the input '{name}'"
            raise ActionError(f"on the calibration samples, {where} gives NaN or infinity")
    return {name: Histogram(counts) for name, counts in totals.items()}
