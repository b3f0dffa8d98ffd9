"""Sizes for dynamic dimensions: those that people usually deploy with, if the model runs at them."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from modelbuild.api import ActionError, UsageError, suggest
from modelbuild_compiler.dims import SizeRange
from modelbuild_rules.cli.init import conventions
from modelbuild_rules.cli.init.steps import SizeResults
from modelbuild_rules.shared.checks.samples import Feed, seeded_samples
from modelbuild_rules.shared.checks.signature import InputSpec, Signature, default_sizes

#: For a batch, a token sequence and the side of an image.
_USUAL = {"batch": 1, "tokens": 128, "side": 224}
#: For a model that runs at none of those, which is likely to take audio.
_WINDOWS = (512, 1024, 256, 4096, 16000)
#: How many positions a model may keep for itself.
_RESERVED = 4

#: Why the model does not run at some sizes, if it does not.
Failure = Callable[[Mapping[str, int]], str | None]


def feed_at(inputs: Sequence[InputSpec], dims: Mapping[str, int]) -> Feed:
    signature = Signature(tuple(inputs), {name: (size,) for name, size in dims.items()})
    return seeded_samples(signature, 1).feeds[0]


def choose_dims(
    given: Mapping[str, int],
    inputs: Sequence[InputSpec],
    run: Callable[[Feed], object],
    stated: Mapping[str, SizeRange] | None = None,
    known: Mapping[str, int] | None = None,
) -> SizeResults:
    """`run` raises ActionError where the model refuses a feed. `stated` and `known` are what it claims."""
    checked = default_sizes(tuple(inputs))
    for name in given.keys() - checked.keys():
        raise UsageError(f"--dim: no input has the dimension '{name}'. {suggest(name, checked)}")
    failure = _failures(run, inputs)
    settled = {name: size for name, size in (known or {}).items() if name in checked} | dict(given)
    usual = _usual_sizes(inputs)
    stated = {name: sizes for name, sizes in (stated or {}).items() if name in usual and name not in settled}
    usual |= {name: sizes.typical for name, sizes in stated.items()}

    dims = usual | settled
    if reason := failure(dims):
        small = {name: min(sizes) for name, sizes in checked.items()} | settled
        lengths = [name for name, size in dims.items() if size > 1 and name not in settled]
        windows = [dims | {name: size} for name in lengths for size in _WINDOWS] if len(lengths) == 1 else []
        if (found := next((each for each in [small, *windows] if not failure(each)), None)) is None:
            advice = " Give the size of each dynamic dimension with --dim NAME=SIZE." if dims else ""
            raise ActionError(f"{reason}\nCheck the inputs.{advice}")
        dims = found
        if dims is not small:
            stated[lengths[0]] = conventions.audio_range({})
    tables = {name: _table(name, sizes, dims, failure) for name, sizes in stated.items()}
    ranges = {name: table for name, table in tables.items() if table}
    guessed = [_described(name, ranges.get(name, size)) for name, size in dims.items() if name not in given]
    notes = [f"A library takes {', '.join(guessed)}. To change that, edit its `dims`."] * bool(guessed)
    return SizeResults(dims={**dims, **ranges}, sample_dims=_for_checks(checked, dims, failure), notes=notes)


def _usual_sizes(inputs: Sequence[InputSpec]) -> dict[str, int]:
    usual: dict[str, int] = {}
    for spec in sorted(inputs, key=lambda spec: np.issubdtype(spec.dtype, np.floating)):
        for axis, dim in enumerate(spec.shape):
            if isinstance(dim, str):
                role = "batch" if axis == 0 else "side" if len(spec.shape) == 4 else "tokens"
                usual.setdefault(dim, _USUAL[role])
    return usual


def _for_checks(
    checked: Mapping[str, tuple[int, ...]], dims: Mapping[str, int], failure: Failure
) -> dict[str, int]:
    """The sizes that the model's own check has to be told, since it does not run at those of the default."""
    pinned: dict[str, int] = {}
    batches = {name for name, sizes in checked.items() if 1 in sizes and dims[name] == 1}
    for names in (dims.keys() - batches, batches):
        trials = ({name: end(sizes) for name, sizes in checked.items()} | pinned for end in (min, max))
        if any(map(failure, trials)):
            pinned |= {name: size for name, size in dims.items() if name in names}
    return pinned


def _table(name: str, stated: SizeRange, dims: Mapping[str, int], failure: Failure) -> dict[str, int] | None:
    """The part of a stated range in which the model runs, around the size at which it is known to."""

    def fails(size: int) -> bool:
        return bool(failure({**dims, name: size}))

    def last_to_run(sizes: range) -> int:
        """The first is known to, and the last ones are the likeliest."""
        hoped = (size for size in sizes[: -_RESERVED - 1 : -1] if not fails(size))
        return next(hoped, None) or sizes[bisect.bisect_left(sizes, True, lo=1, key=fails) - 1]

    typical, step = dims[name], stated.multiple_of
    if typical not in stated.sizes:
        return None
    up, down = range(typical, stated.max + 1, step), range(typical, stated.min - 1, -step)
    neighbours = [*down[1:2], *up[1:2]]
    if all(map(fails, neighbours)):
        return None
    least, greatest = last_to_run(down), last_to_run(up)
    # A model that takes only some multiples has gaps, which a search passes over.
    if any(fails(size) for size in neighbours if least < size < greatest):
        return None
    table = ({"min": least} if least > step else {}) | {"max": greatest, "typical": typical}
    return table | ({"multiple_of": step} if step > 1 else {})


def _described(name: str, sizes: int | Mapping[str, int]) -> str:
    if isinstance(sizes, int):
        return f"{name!r} = {sizes}"
    step = sizes.get("multiple_of", 1)
    return f"{name!r} from {sizes.get('min', step)} to {sizes['max']}" + f" in multiples of {step}" * (
        step > 1
    )


def _failures(run: Callable[[Feed], object], inputs: Sequence[InputSpec]) -> Failure:
    @cache
    def attempt(dims: frozenset[tuple[str, int]]) -> str | None:
        try:
            run(feed_at(inputs, dict(dims)))
        except ActionError as error:
            return str(error)
        return None

    return lambda dims: attempt(frozenset(dims.items()))
