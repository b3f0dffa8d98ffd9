"""The inputs on which two stages are compared: a dataset's samples or seeded ones, cut into feeds."""

import bisect
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from modelbuild.api import ActionError, Context, suggest
from modelbuild_rules.shared.checks import ragged
from modelbuild_rules.shared.checks.selections import Selection
from modelbuild_rules.shared.checks.signature import InputSpec, Signature

#: The arrays of one inference, by input or output name.
Feed = dict[str, np.ndarray]

SAMPLES_FILE = "samples.npz"
LABELS = "labels"
#: That of nearly every speech model.
SAMPLE_RATE = 16000

_FEED_BYTES = 2**21
_FEED_SAMPLES = 64
_FEED_TOKENS = 2048


@dataclass(frozen=True)
class Samples:
    feeds: list[Feed]
    #: How many samples each feed holds. A fixed batch is filled up by repeating them.
    counts: list[int]
    #: The length of each feed's batch axis, or None where the inputs have no such axis.
    batches: list[int | None]
    labels: np.ndarray | None = None
    seeded: bool = False
    #: The model's outputs that are compared as sets of rows.
    selections: Mapping[str, Selection] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(self.counts)

    def unpadded(self, results: Sequence[Feed], name: str) -> list[np.ndarray]:
        """One output of every feed, without the filling, and with the sample as its first axis."""
        arrays = [np.asarray(result[name]) for result in results]
        # A count of detections may equal the batch by chance, so one feed does not decide.
        is_batched = all(a.shape[:1] == (batch,) for a, batch in zip(arrays, self.batches, strict=True))
        return [a[:n] if is_batched else a[np.newaxis] for a, n in zip(arrays, self.counts, strict=True)]


def samples_for(context: Context, signature: Signature, limit: int | None = None) -> Samples:
    """The samples of a step made by `Check.attach`; at most `limit` of them, spread over the dataset."""
    if not context.has_input("check.data"):
        return seeded_samples(signature, limit)
    arrays = read_dataset(context.input("check.data"))
    return dataset_samples(spread(arrays, limit), signature, "check.data")


def read_dataset(folder: Path) -> Feed:
    return ragged.from_members(read_arrays(folder / SAMPLES_FILE))


def read_arrays(path: Path) -> Feed:
    with np.load(path, allow_pickle=False) as archive:
        return {name: np.asarray(array) for name, array in archive.items()}


def write_arrays(path: Path, arrays: Feed) -> None:
    """An `.npz` file. Unlike `np.savez`, this takes any name, such as `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = b"modelbuild arrays %d" % (1 + any(map(ragged.is_ragged, arrays.values())))
        for name, array in ragged.to_members(arrays).items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def spread(arrays: Feed, limit: int | None) -> Feed:
    """At most `limit` evenly spaced samples, since datasets are often sorted by class."""
    total = len(next(iter(arrays.values())))
    if limit is None or total <= limit:
        return arrays
    return {name: array[np.arange(limit) * total // limit] for name, array in arrays.items()}


def dataset_samples(arrays: Feed, signature: Signature, attribute: str) -> Samples:
    """Cuts a dataset into feeds that the model accepts. Errors name the dataset by `attribute`."""
    unset = [spec for spec in signature.inputs if spec.name in signature.state - arrays.keys()]
    first_state = {
        s.name: np.zeros([0 if isinstance(n, str) else n for n in s.shape], s.dtype) for s in unset
    }
    signature = replace(signature, inputs=tuple(spec for spec in signature.inputs if spec not in unset))
    keys = {spec.name: _key(arrays, signature, spec, attribute) for spec in signature.inputs}
    samples = Samples([], [], [], arrays.get(LABELS), selections=signature.selections)
    for first, run in ragged.runs({key: arrays[key] for key in keys.values()}):
        is_part = any(ragged.is_ragged(arrays[key]) for key in keys.values())
        source = f"sample {first} of {attribute}" if is_part else attribute
        columns = {s.name: _column(run[keys[s.name]], keys[s.name], s, source) for s in signature.inputs}
        for feed, count, batch in _batches(columns, signature, attribute):
            if misfit := signature.misfit(feed):
                raise ActionError(f"{source} has {misfit}")
            samples.feeds.append(feed | first_state)
            samples.counts.append(count)
            samples.batches.append(batch)
    return samples


def _batches(columns: Feed, signature: Signature, attribute: str) -> Iterator[tuple[Feed, int, int | None]]:
    """Samples of one shape as feeds, each with its count of samples and the length of its batch axis."""
    total = len(next(iter(columns.values())))
    batched = [spec for spec in signature.inputs if columns[spec.name].ndim == len(spec.shape)]
    axes = [spec.shape[0] for spec in batched]
    if len(fixed := {size for size in axes if isinstance(size, int)}) > 1:
        raise ActionError(f"{attribute} cannot be batched: the inputs' first axes differ, {sorted(fixed)}")
    ranges = (signature.ranges[dim] for dim in axes if isinstance(dim, str) and dim in signature.ranges)
    allowed: Sequence[int] = [*fixed] or next(ranges, range(1, _FEED_SAMPLES + 1))
    if len(batched) < len(columns):
        counts = [1] * total
    elif fixed:
        counts = _cut(total, min(fixed))
    else:
        # A single sample comes first, so that a free batch size is always tried at two sizes.
        counts = [1, *_cut(total - 1, min(max(_batch_size(columns), allowed[0]), allowed[-1]))]
    start = 0
    for count in counts:
        batch = allowed[bisect.bisect_left(allowed, count)] if batched else None
        rows = slice(start, start + count) if batch == count else start + np.arange(batch or 0) % count
        feed = {
            s.name: np.asarray(columns[s.name][rows if s in batched else start]) for s in signature.inputs
        }
        yield feed, count, batch
        start += count


def _cut(total: int, size: int) -> list[int]:
    return [min(size, total - start) for start in range(0, total, size)]


def _batch_size(columns: Feed) -> int:
    """As many samples as keep activations small. A token stands for a whole row of activations."""
    sizes = [_FEED_SAMPLES]
    for column in columns.values():
        sizes.append(_FEED_BYTES // max(1, column[0].nbytes))
        if column.dtype.kind == "i":
            sizes.append(_FEED_TOKENS // max(1, column[0].size))
    return max(2, min(sizes))


def _key(arrays: Feed, signature: Signature, spec: InputSpec, attribute: str) -> str:
    # NumPy's name for an array that was saved without one.
    key = spec.name if spec.name in arrays else f"arr_{signature.inputs.index(spec)}"
    if key not in arrays:
        raise ActionError(
            f"{attribute} has no array for the input '{spec.name}'; it holds {', '.join(arrays)}. "
            f"{suggest(spec.name, arrays)}"
        )
    return key


def _column(array: np.ndarray, key: str, spec: InputSpec, attribute: str) -> np.ndarray:
    column = np.ascontiguousarray(array)
    sample = column.shape[1:]
    wanted = spec.shape[1:] if len(sample) < len(spec.shape) else spec.shape
    if len(sample) != len(wanted) or any(
        isinstance(dim, int) and dim != size for dim, size in zip(wanted, sample, strict=True)
    ):
        raise ActionError(
            f"{attribute} holds '{key}' with shape {list(column.shape)}, but the input is {spec}. "
            "A dataset's first axis counts its samples."
        )
    converted = column.astype(spec.dtype, copy=False)
    if (column.dtype.kind == "f") != (spec.dtype.kind == "f"):
        # Integers for a float input are nearly always pixels that were not yet scaled.
        fits = bool(np.isin(column, (0, 1)).all())
    else:
        fits = spec.dtype.kind == "f" or np.array_equal(column, converted)
    if not fits:
        raise ActionError(
            f"{attribute} holds '{key}' as {column.dtype} from {column.min()} to {column.max()}, but the "
            f"input is {spec}. Store the samples as the model takes them, after any scaling."
        )
    return converted


def seeded_samples(signature: Signature, limit: int | None = None, seed: int = 0) -> Samples:
    """Feeds that are the same on every machine and try each dynamic dimension at each of its sizes."""
    # Unlike Generator, RandomState promises the same stream in every NumPy release.
    random = np.random.RandomState(seed)
    feeds: list[Feed] = []
    for turn in range(max([3, *map(len, signature.sizes.values())])):
        if limit is not None and feeds and len(as_seeded(feeds)) >= limit:
            break
        dims = {name: sizes[turn % len(sizes)] for name, sizes in signature.sizes.items()}
        feeds.append(seeded_feed(signature, dims, random, pad=turn > 0))
    return replace(as_seeded(feeds), selections=signature.selections)


def seeded_feed(
    signature: Signature, dims: Mapping[str, int], random: np.random.RandomState, *, pad: bool = False
) -> Feed:
    feed = {spec.name: _draw(spec, shape_at(spec, dims), random, pad) for spec in signature.inputs}
    for spec in signature.inputs:
        if measured := _measured(spec, signature):
            feed[spec.name] = np.full_like(feed[spec.name], shape_at(measured, dims)[1])
    return feed


def _measured(spec: InputSpec, signature: Signature) -> InputSpec | None:
    """The rows of tokens or audio whose lengths `spec` holds. With lengths of 1, little would be compared."""
    if not is_length(spec) or spec.range or len(spec.shape) != 1 or spec.dtype.kind != "i":
        return None
    rows = [other for other in signature.inputs if len(other.shape) > 1]
    return rows[0] if len(rows) == 1 and rows[0].shape[:-1] == spec.shape else None


def as_seeded(feeds: list[Feed]) -> Samples:
    """A feed holds a batch if all its arrays start with the same size, and none is a photo."""
    leading = ({() if _is_photo(array) else array.shape[:1] for array in feed.values()} for feed in feeds)
    batches = [next(iter(sizes.pop()), None) if len(sizes) == 1 else None for sizes in leading]
    return Samples(feeds, [batch or 1 for batch in batches], batches, seeded=True)


def _is_photo(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and array.shape[2:] == (3,)


def describe_shapes(feed: Feed) -> str:
    return ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())


def describe_sizes(dims: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in dims.items())


def shape_at(spec: InputSpec, dims: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(dims[dim] if isinstance(dim, str) else dim for dim in spec.shape)


def marks_padding(spec: InputSpec) -> bool:
    """PyTorch's key_padding_mask marks what to ignore, where other masks mark what to keep."""
    return spec.dtype.kind == "b" and "padding" in spec.name.lower()


def is_length(spec: InputSpec) -> bool:
    return bool(re.search(r"length|(\b|_)lens?\b", spec.name.lower()))


def is_sample_rate(spec: InputSpec) -> bool:
    is_named = re.fullmatch(r"sr|sampl(e|ing)_?rate", spec.name.lower())
    return bool(is_named) and spec.dtype.itemsize > 1 and all(dim == 1 for dim in spec.shape)


def _draw(spec: InputSpec, shape: tuple[int, ...], random: np.random.RandomState, pad: bool) -> np.ndarray:
    name = spec.name.lower()
    values: np.ndarray = np.ones(shape)
    if spec.range and spec.dtype.kind == "f":
        values = random.uniform(*spec.range, shape)
    elif spec.range:
        values = random.randint(int(spec.range[0]), int(spec.range[1]) + 1, shape, np.int64)
    elif is_sample_rate(spec):
        values = np.full(shape, SAMPLE_RATE)
    elif "mask" in name and shape:
        if pad:
            lengths = random.randint((shape[-1] + 1) // 2, shape[-1] + 1, (*shape[:-1], 1))
            values = np.arange(shape[-1]) < lengths
        if marks_padding(spec):
            values = values == 0
    elif spec.dtype.kind == "f":
        values = random.standard_normal(shape)
    elif spec.dtype.itemsize == 1 and spec.dtype.kind != "b":
        values = random.randint(0, 256, shape)
    elif not is_length(spec):
        values = random.randint(0, 2, shape)
    return np.asarray(values).astype(spec.dtype)
