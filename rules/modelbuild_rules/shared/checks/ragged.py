"""Datasets whose samples differ in shape.

In memory, such an array has the type `object` and holds one array for each sample, so it is counted and
indexed like any other. In an `.npz` file, its samples are the members `name[0]`, `name[1]` and so on.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

Arrays = dict[str, np.ndarray]

_MEMBER = re.compile(r"(.+)\[(0|[1-9][0-9]{0,8})\]", re.DOTALL)


def is_ragged(array: np.ndarray) -> bool:
    return array.dtype == object


def stacked(samples: Sequence[np.ndarray]) -> np.ndarray:
    """One array with the sample as its first axis, which is ragged only if it has to be."""
    if all(sample.shape == samples[0].shape for sample in samples):
        return np.stack(samples)
    common = np.result_type(*{sample.dtype for sample in samples if sample.size} or {samples[0].dtype})
    ragged = np.empty(len(samples), object)
    for index, sample in enumerate(samples):
        ragged[index] = np.asarray(sample, common, order="C")
    return ragged


def gathered(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The reverse of `blocks`."""
    return stacked([np.asarray(sample) for part in parts for sample in part])


def blocks(array: np.ndarray) -> list[np.ndarray]:
    """Plain arrays that hold all the samples in order, each with the sample as its first axis."""
    return [sample[np.newaxis] for sample in array] if is_ragged(array) else [array]


def runs(arrays: Mapping[str, np.ndarray]) -> Iterator[tuple[int, Arrays]]:
    """The stretches of samples that have one shape, as plain arrays, each with its first sample's number."""
    ragged = [array for array in arrays.values() if is_ragged(array)]
    if not ragged:
        yield 0, dict(arrays)
        return
    for _, run in itertools.groupby(range(len(ragged[0])), lambda n: [array[n].shape for array in ragged]):
        numbers = list(run)
        parts = {name: array[numbers[0] : numbers[-1] + 1] for name, array in arrays.items()}
        yield numbers[0], {name: np.stack(list(p)) if is_ragged(p) else p for name, p in parts.items()}


def describe(array: np.ndarray) -> str:
    """Such as `int64[200, 5-100]`."""
    if not is_ragged(array):
        return f"{array.dtype}{list(array.shape)}"
    axes = zip(*(sample.shape for sample in array), strict=True)
    sizes = ("-".join(map(str, sorted({min(axis), max(axis)}))) for axis in axes)
    return f"{array[0].dtype}[{', '.join([str(len(array)), *sizes])}]"


def to_members(arrays: Mapping[str, np.ndarray]) -> Arrays:
    members: Arrays = {}
    for name, array in arrays.items():
        is_split = is_ragged(array)
        members |= {f"{name}[{n}]": sample for n, sample in enumerate(array)} if is_split else {name: array}
    return members


def from_members(members: Mapping[str, np.ndarray]) -> Arrays:
    """Raises `ValueError` if a sample is missing or has another rank."""
    arrays: Arrays = {}
    numbered: dict[str, dict[int, np.ndarray]] = {}
    for member, array in members.items():
        if (match := _MEMBER.fullmatch(member)) and match[1] not in members:
            numbered.setdefault(match[1], {})[int(match[2])] = array
        else:
            arrays[member] = array
    for name, samples in numbered.items():
        for number in range(len(samples)):
            if number not in samples:
                raise ValueError(f"it holds '{name}[{max(samples)}]', but not '{name}[{number}]'")
            if samples[number].ndim != samples[0].ndim:
                shapes = [list(samples[n].shape) for n in (number, 0)]
                raise ValueError(f"'{name}[{number}]' has shape {shapes[0]}, and '{name}[0]' {shapes[1]}")
        arrays[name] = stacked([samples[number] for number in range(len(samples))])
    return arrays
