"""Splits a target's samples among calibration, the search and the final judgement.

Both steps split them alike, from the same inputs. The search never sees a sample that judges it.
"""

import hashlib
from functools import cached_property

import numpy as np

from modelbuild.api import ActionError, Context
from modelbuild_rules.quantize.steps import QuantizeArguments
from modelbuild_rules.shared.checks import ragged
from modelbuild_rules.shared.checks.samples import (
    LABELS,
    Feed,
    Samples,
    dataset_samples,
    read_dataset,
    seeded_samples,
    spread,
)
from modelbuild_rules.shared.checks.signature import Signature

_SEARCHED = 512
_JUDGED_BY_DEFAULT = 128


class SampleSplit:
    def __init__(self, context: Context, signature: Signature) -> None:
        self._signature = signature
        args = QuantizeArguments.of(context)
        self._is_search = args.mode == "auto"
        self._is_scored = args.check.max_accuracy_drop is not None or args.check.metric is not None
        self._calibration, self._data = (
            read_dataset(context.input(name)) if context.has_input(name) else None
            for name in ("calibration", "check.data")
        )

    def calibration(self) -> list[Feed]:
        assert self._calibration is not None
        arrays = _halves(self._calibration)[0] if self._is_search and not self._data else self._calibration
        if not any(_varies(array) for name, array in arrays.items() if name != LABELS):
            raise ActionError(
                "every value in `calibration` is the same. It needs typical inputs of the model."
            )
        return dataset_samples(arrays, self._signature, "calibration").feeds

    def searched(self, limit: int = _SEARCHED) -> Samples:
        if source := self._spare_calibration or (self._data and _halves(self._data)[0]):
            attribute = "calibration" if self._spare_calibration else "check.data"
            return dataset_samples(spread(source, limit), self._signature, attribute)
        return seeded_samples(self._signature, seed=1)

    def judged(self, limit: int | None = None) -> Samples:
        if self._data:
            arrays = _halves(self._data)[1] if self._is_search and not self._spare_calibration else self._data
            return dataset_samples(spread(arrays, limit), self._signature, "check.data")
        if self._calibration:
            # Random inputs would lie outside the calibrated ranges, and fail an honest model.
            arrays = _halves(self._calibration)[1] if self._is_search else self._calibration
            return dataset_samples(
                spread(arrays, limit or _JUDGED_BY_DEFAULT), self._signature, "calibration"
            )
        return seeded_samples(self._signature)

    @cached_property
    def repeated(self) -> np.ndarray:
        """For each calibration sample, whether it is in `check.data` too."""
        if not self._calibration or not self._data:
            return np.zeros(0, bool)
        judged = set(_fingerprints(self._data))
        return np.array([mark in judged for mark in _fingerprints(self._calibration)])

    @cached_property
    def _spare_calibration(self) -> Feed | None:
        """The calibration samples that can steer the search. With too few, it takes half of `check.data`."""
        if not self._calibration:
            return None
        if not self._data:
            return _halves(self._calibration)[0]
        lacks_labels = self._is_scored and LABELS in self._data and LABELS not in self._calibration
        if lacks_labels or self.repeated.mean() > 0.5:
            return None
        return {name: array[~self.repeated] for name, array in self._calibration.items()}


def _varies(array: np.ndarray) -> bool:
    ends = {end for block in ragged.blocks(array) if block.size for end in (block.min(), block.max())}
    return len(ends) > 1


def _halves(arrays: Feed) -> tuple[Feed, Feed]:
    total = len(next(iter(arrays.values())))
    if total < 2:
        raise ActionError(
            'mode = "auto" needs more than one sample: it searches on some, and is judged on others'
        )
    is_first = np.random.RandomState(0).permutation(total) < total // 2
    first, second = ({name: array[rows] for name, array in arrays.items()} for rows in (is_first, ~is_first))
    return first, second


def _fingerprints(arrays: Feed) -> list[bytes]:
    columns = [array for name, array in sorted(arrays.items()) if name != LABELS]
    rows = zip(*columns, strict=True)
    return [hashlib.sha256(b"".join(part.tobytes() for part in row)).digest() for row in rows]
