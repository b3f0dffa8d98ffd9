"""Sizes for dynamic dimensions: those that people usually deploy with, if the model runs at them."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from modelbuild.api import ActionError, UsageError, suggest
from modelbuild_compiler.dims import SizeRange
from modelbuild_rules.cli.init.steps import SizeResults
from modelbuild_rules.shared.checks.samples import Feed, seeded_samples
from modelbuild_rules.shared.checks.signature import InputSpec, Signature, default_sizes

#: For a batch, a token sequence and the side of an image.
_USUAL = {"batch": 1, "tokens": 128, "side": 224}
_RESERVED = 4


def feed_at(inputs: Sequence[InputSpec], dims: Mapping[str, int]) -> Feed:
    return seeded_samples(Signature(tuple(inputs), {name: (size,) for name, size in dims.items()}), 1).feeds[
        0
    ]


def choose_dims(
    given: Mapping[str, int],
    inputs: Sequence[InputSpec],
    run: Callable[[Feed], object],
    stated: Mapping[str, SizeRange] | None = None,
) -> SizeResults:
    """`run` raises ActionError where the model refuses a feed. `stated` are the ranges that it claims."""
    checked = default_sizes(tuple(inputs))
    for name in given.keys() - checked.keys():
        raise UsageError(f"--dim: no input has the dimension '{name}'. {suggest(name, checked)}")
    usual: dict[str, int] = {}
    for spec in sorted(inputs, key=lambda spec: np.issubdtype(spec.dtype, np.floating)):
        for axis, dim in enumerate(spec.shape):
            if isinstance(dim, str):
                role = "batch" if axis == 0 else "side" if len(spec.shape) == 4 else "tokens"
                usual.setdefault(dim, _USUAL[role])
    stated = {name: sizes for name, sizes in (stated or {}).items() if name in usual and name not in given}
    usual |= {name: sizes.typical for name, sizes in stated.items()}
    small = {name: min(sizes) for name, sizes in checked.items()}

    dims = {**usual, **given}
    if failure := _failure(run, inputs, dims):
        dims = {**small, **given}
        if _failure(run, inputs, dims):
            advice = " Give the size of each dynamic dimension with --dim NAME=SIZE." if dims else ""
            raise ActionError(f"{failure}\nCheck the inputs.{advice}")
    large = {name: max(sizes) for name, sizes in checked.items()}
    free = {name: size for name, size in dims.items() if usual[name] > 1 or name in given}
    tables = {
        name: _table(name, sizes, dims, partial(_failure, run, inputs)) for name, sizes in stated.items()
    }
    ranges = {name: table for name, table in tables.items() if table}
    guessed = [
        f"{name!r} from {ranges[name].get('min', 1)} to {ranges[name]['max']}"
        if name in ranges
        else f"{name!r} = {size}"
        for name, size in dims.items()
        if name not in given
    ]
    notes = [f"A library takes {', '.join(guessed)}. To change that, edit its `dims`."] * bool(guessed)
    sample_dims = free if free and _failure(run, inputs, large) else {}
    return SizeResults(dims={**dims, **ranges}, sample_dims=sample_dims, notes=notes)


def _table(
    name: str, stated: SizeRange, dims: Mapping[str, int], failure: Callable[[Mapping[str, int]], object]
) -> dict[str, int] | None:
    """The part of a stated range in which the model runs. Some keep a few positions for themselves."""

    def runs(size: int) -> bool:
        return not failure({**dims, name: size})

    typical = dims[name]
    greatest = next(filter(runs, range(stated.max, max(typical, stated.max - _RESERVED), -1)), None)
    if greatest is None or not runs(typical - 1):
        return None
    least = 1 if runs(1) else bisect.bisect_left(range(typical), True, lo=1, key=runs)
    return ({"min": least} if least > 1 else {}) | {"max": greatest, "typical": typical}


def _failure(
    run: Callable[[Feed], object], inputs: Sequence[InputSpec], dims: Mapping[str, int]
) -> str | None:
    try:
        run(feed_at(inputs, dims))
    except ActionError as error:
        return str(error)
    return None
