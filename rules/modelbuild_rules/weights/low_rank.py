"""The arithmetic of merging an adapter, a block at a time.

Sums are in float64, so that the bytes hardly depend on the machine's matrix library. Results are at least
float32, since an update is often smaller than the spacing of half-precision values.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from modelbuild.api import ActionError
from modelbuild_rules.shared.checkpoints.tensor import BLOCK, Index, StoredTensor


def updated(
    module: str,
    weight: StoredTensor,
    down: StoredTensor,
    up: StoredTensor,
    scale: float,
    is_transposed: bool,
    magnitude: StoredTensor | None,
) -> StoredTensor:
    """`weight + scale * up @ down`. With DoRA's `magnitude`, each output's weights get that norm."""
    outputs, rank = up.shape[0], down.shape[0]
    shape = (outputs, *down.shape[1:])
    fits = weight.shape == (shape[::-1] if is_transposed else shape) and up.size == outputs * rank
    if not fits or (magnitude and magnitude.size != outputs):
        raise _misfit(f"{module}.weight", weight, f"factors of {list(up.shape)} and {list(down.shape)}")

    def summed(index: Index) -> np.ndarray:
        left, right = up.whole().reshape(outputs, rank), down.whole()
        if is_transposed:
            left, right = right.T, left.T
        product = np.tensordot(_wide(left[index[0]]), _wide(right[:, *index[1:]]), 1)
        return _wide(weight.read(index)) + scale * product

    if magnitude is None:
        return _computed(weight, summed)

    @functools.cache
    def gains() -> np.ndarray:
        squares = np.zeros(outputs)
        step = max(1, BLOCK // math.prod(weight.shape[1:]))
        for start in range(0, weight.shape[0], step):
            rows = slice(start, min(start + step, weight.shape[0]))
            block = np.square(summed((rows, *(slice(0, extent) for extent in weight.shape[1:]))))
            if is_transposed:
                squares += block.sum(0)
            else:
                squares[rows] = block.reshape(len(block), -1).sum(1)
        with np.errstate(divide="ignore", invalid="ignore"):
            gain = _wide(magnitude.whole()).ravel() / np.sqrt(squares)
        return np.broadcast_to(gain, weight.shape if is_transposed else weight.shape[::-1])

    return _computed(weight, lambda index: summed(index) * (gains() if is_transposed else gains().T)[index])


def shifted(module: str, bias: StoredTensor | None, shift: StoredTensor, scale: float) -> StoredTensor:
    if bias is None:
        raise ActionError(f"the adapter adds a bias to '{module}', which has none to merge it into.")
    if bias.shape != shift.shape:
        raise _misfit(f"{module}.bias", bias, f"a bias of {list(shift.shape)}")
    return _computed(bias, lambda index: _wide(bias.read(index)) + scale * _wide(shift.read(index)))


def with_rows(module: str, table: StoredTensor, rows: list[int], values: StoredTensor) -> StoredTensor:
    """An embedding with the tokens that were trained. PEFT calls their values a delta, but they replace."""
    if values.shape != (len(rows), *table.shape[1:]) or not all(row in range(table.shape[0]) for row in rows):
        found = f"{list(values.shape)} for the {len(rows)} tokens of `trainable_token_indices`"
        raise _misfit(f"{module}.weight", table, found)

    def read(index: Index) -> np.ndarray:
        block = _wide(table.read(index))
        for row, value in zip(rows, values.whole(), strict=True):
            if index[0].start <= row < index[0].stop:
                block[row - index[0].start] = value[index[1:]]
        return block

    return _computed(table, read)


def _computed(like: StoredTensor, read: Callable[[Index], np.ndarray]) -> StoredTensor:
    dtype = np.dtype("float64" if like.dtype == np.float64 else "float32")
    return replace(like, dtype=dtype, read=lambda index: read(index).astype(dtype))


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64)


def _misfit(name: str, tensor: StoredTensor, found: str) -> ActionError:
    return ActionError(
        f"the adapter does not fit '{name}', of shape {list(tensor.shape)}: it has {found}. "
        "Check that `checkpoint` is the model that it was trained on."
    )
