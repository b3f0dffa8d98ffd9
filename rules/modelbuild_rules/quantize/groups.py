"""Rounds a matrix to 4 or 8 bits, with a scale for each group of values along its rows."""

from dataclasses import dataclass

import numpy as np

#: The codes that a group's largest magnitude is tried at. It takes the negative side, which is longer.
_REACHES = {4: np.linspace(7, 9.25, 10), 8: np.array([127.0])}
#: Rows are taken a few at a time, so that the search stays in cache.
_CHUNK = 1 << 15
#: Every column counts at least this share of the mean, since calibration sees only some inputs.
_FLOOR = 0.01
#: Scales are float16 if the largest lies in this range, which leaves small ones enough bits.
_HALF_RANGE = (2.0**-13, 6e4)


@dataclass(frozen=True)
class Rounded:
    bits: int
    group: int
    #: int8 [rows, columns].
    codes: np.ndarray
    #: [rows, groups]. A scale may be negative.
    scales: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.codes.size * self.bits // 8 + self.scales.nbytes

    def values(self) -> np.ndarray:
        return self.codes * np.repeat(self.scales.astype(np.float32), self.group, 1)[:, : self.codes.shape[1]]


def rounded(matrix: np.ndarray, bits: int, group: int, importance: np.ndarray | None = None) -> Rounded:
    """`importance` is the mean square of what each column multiplies. It weighs that column's error."""
    rows, columns = matrix.shape
    padding = -columns % group
    weights = (
        np.ones(columns)
        if importance is None or not importance.any()
        else importance / importance.mean() + _FLOOR
    )
    weights = np.pad(weights, (0, padding)).astype(np.float32).reshape(-1, group)
    peak = max(float(matrix.max()), -float(matrix.min())) / (1 << bits - 1)
    kind = np.float16 if _HALF_RANGE[0] < peak < _HALF_RANGE[1] else np.float32
    codes, scales = np.empty(matrix.shape, np.int8), np.empty((rows, len(weights)), kind)
    step = max(1, _CHUNK // columns)
    for start in range(0, rows, step):
        part = np.pad(matrix[start : start + step], ((0, 0), (0, padding))).reshape(-1, len(weights), group)
        scales[start : start + step] = chosen = _best_scales(part, bits, weights).astype(kind)
        found = _codes(part, _inverse(chosen.astype(np.float32)), bits)
        codes[start : start + step] = found.reshape(len(part), -1)[:, :columns]
    return Rounded(bits, group, codes, scales)


def _best_scales(groups: np.ndarray, bits: int, weights: np.ndarray) -> np.ndarray:
    """Each reach gives codes, and those their least-squares scale. The one that explains most is kept."""
    low, high = groups.min(-1), groups.max(-1)
    extreme = np.where(high > -low, high, low)
    # Of at most 1, so that no square overflows or vanishes.
    unit = groups * _inverse(-extreme)[..., np.newaxis]
    weighted = unit * weights
    best, most = np.zeros_like(extreme), np.zeros_like(extreme)
    for reach in _REACHES[bits]:
        codes = _codes(unit, np.float32(reach), bits)
        product = np.einsum("rgk,rgk->rg", weighted, codes)
        scale = product * _inverse(np.einsum("rgk,rgk->rg", codes * weights, codes))
        best, most = np.where(product * scale > most, scale, best), np.maximum(most, product * scale)
    return best * -extreme


def _codes(groups: np.ndarray, inverse: np.ndarray | np.float32, bits: int) -> np.ndarray:
    codes = groups * np.asarray(inverse)[..., np.newaxis]
    return np.clip(np.rint(codes, out=codes), -(1 << bits - 1), (1 << bits - 1) - 1, out=codes)


def _inverse(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=np.abs(values) >= np.finfo(np.float32).tiny)
