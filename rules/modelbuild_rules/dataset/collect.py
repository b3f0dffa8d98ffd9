"""The step that gathers a dataset's samples, validates them and stores them as `samples.npz`."""

import itertools
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from modelbuild.api import ActionError, Context
from modelbuild_rules.dataset.images import read_images
from modelbuild_rules.dataset.steps import DatasetArguments, DatasetResults, Preprocessing
from modelbuild_rules.shared.checks import ragged
from modelbuild_rules.shared.checks.samples import (
    LABELS,
    SAMPLES_FILE,
    Feed,
    read_arrays,
    spread,
    write_arrays,
)
from modelbuild_rules.shared.checks.user_errors import seed_generators, users_code

_LOADER_FORMS = "return a dict of arrays keyed by input name, or yield such a dict for each sample"


def collect(context: Context) -> None:
    args = DatasetArguments.of(context)
    if args.loader:
        arrays = _from_loader(context, args.loader, args)
    elif context.input("path").is_dir():
        arrays = read_images(context.input("path"), args.images or Preprocessing(), args.limit)
    elif args.images:
        raise ActionError("`images` describes a folder of images, but `path` is a file")
    else:
        arrays = _from_archive(context.input("path"))
    _validate(arrays)
    arrays = {name: _dense(array) for name, array in sorted(spread(arrays, args.limit).items())}
    write_arrays(context.out / SAMPLES_FILE, arrays)
    described = {name: ragged.describe(array) for name, array in arrays.items()}
    DatasetResults(samples=len(next(iter(arrays.values()))), arrays=described).report(context)


def _dense(array: np.ndarray) -> np.ndarray:
    return ragged.stacked(list(array)) if ragged.is_ragged(array) else np.ascontiguousarray(array)


def _from_archive(path: Path) -> Feed:
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise ActionError("`path` is a git-LFS pointer, not the data. Run `git lfs pull`.")
        raise ActionError("`path` is not a whole .npz file. Save it with np.savez(path, INPUT_NAME=samples).")
    try:
        return ragged.from_members(read_arrays(path))
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ActionError(f"`path` is not an .npz file of numeric arrays: {error}") from None


def _from_loader(context: Context, reference: str, args: DatasetArguments) -> Feed:
    with users_code(f"{reference} failed"):
        seed_generators()
        loader = context.load(reference)
        seed_generators()
        result = loader(**args.args)
        if isinstance(result, Mapping):
            return {str(name): _all_samples(str(name), value) for name, value in result.items()}
        if not isinstance(result, Iterable) and not hasattr(result, "__getitem__"):
            raise ActionError(f"{reference} returned {type(result).__name__}; it must {_LOADER_FORMS}")
        samples = []
        for sample in itertools.islice(result, args.limit):
            if not isinstance(sample, Mapping):
                raise ActionError(f"{reference} gave a {type(sample).__name__}; it must {_LOADER_FORMS}")
            samples.append({str(name): _array(str(name), value) for name, value in sample.items()})
    for index, sample in enumerate(samples):
        if _ranks(sample) != _ranks(samples[0]):
            raise ActionError(
                f"sample {index} of {reference} is {_shapes(sample)}, but the first is "
                f"{_shapes(samples[0])}. Samples may differ in size, but not in their names or ranks."
            )
    names = samples[0] if samples else ()
    return {name: ragged.stacked([sample[name] for sample in samples]) for name in names}


def _all_samples(name: str, value: Any) -> np.ndarray:
    """A list may hold samples of different shapes, as a tokenizer gives them without padding."""
    if not isinstance(value, list | tuple) or not value:
        return _array(name, value)
    samples = [_array(name, sample) for sample in value]
    if len({sample.ndim for sample in samples}) > 1:
        raise ActionError(f"the samples of '{name}' may differ in size, but not in rank")
    return ragged.stacked(samples)


def _array(name: str, value: Any) -> np.ndarray:
    """A copy, because a generator may fill the same buffer for every sample."""
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value).copy()
    if array.dtype == object:
        raise _not_numbers(name, array)
    return array


def _shapes(sample: Feed) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in sample.items()}


def _ranks(sample: Feed) -> dict[str, int]:
    return {name: array.ndim for name, array in sample.items()}


def _not_numbers(name: str, array: np.ndarray) -> ActionError:
    found = f"{array.dtype}{list(array.shape)}"
    return ActionError(f"'{name}' is {found}; a dataset holds numbers, with the sample as first axis")


def _validate(arrays: Feed) -> None:
    for name, array in arrays.items():
        for first, block in enumerate(ragged.blocks(array)):
            if block.dtype.kind not in "fiub" or not block.ndim:
                raise _not_numbers(name, block)
            if block.dtype.kind == "f" and (holes := np.argwhere(np.isnan(block) | np.isposinf(block))).size:
                raise ActionError(f"'{name}' holds NaN or infinity, first in sample {first + holes[0][0]}")
    counts = {name: len(array) for name, array in arrays.items()}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"'{name}' has {count}" for name, count in counts.items())
        raise ActionError(f"the arrays differ in their number of samples: {listed}")
    if not any(count for name, count in counts.items() if name != LABELS):
        raise ActionError("the dataset holds no samples")
