"""Sizes for dynamic dimensions: those that people usually deploy with, if the model runs at them."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from modelbuild.api import ActionError, UsageError, suggest
from modelbuild_rules.cli.init.steps import SizeResults
from modelbuild_rules.shared.checks.samples import Feed, seeded_samples
from modelbuild_rules.shared.checks.signature import InputSpec, Signature, default_sizes

#: For a batch, a token sequence and the side of an image.
_USUAL = {"batch": 1, "tokens": 128, "side": 224}


def feed_at(inputs: Sequence[InputSpec], dims: Mapping[str, int]) -> Feed:
    return seeded_samples(Signature(tuple(inputs), {name: (size,) for name, size in dims.items()}), 1).feeds[
        0
    ]


def choose_dims(
    given: Mapping[str, int], inputs: Sequence[InputSpec], run: Callable[[Feed], object]
) -> SizeResults:
    """`run` raises ActionError where the model refuses a feed."""
    checked = default_sizes(tuple(inputs))
    for name in given.keys() - checked.keys():
        raise UsageError(f"--dim: no input has the dimension '{name}'. {suggest(name, checked)}")
    usual: dict[str, int] = {}
    for spec in sorted(inputs, key=lambda spec: np.issubdtype(spec.dtype, np.floating)):
        for axis, dim in enumerate(spec.shape):
            if isinstance(dim, str):
                role = "batch" if axis == 0 else "side" if len(spec.shape) == 4 else "tokens"
                usual.setdefault(dim, _USUAL[role])
    small = {name: min(sizes) for name, sizes in checked.items()}

    dims = {**usual, **given}
    if failure := _failure(run, inputs, dims):
        dims = {**small, **given}
        if _failure(run, inputs, dims):
            advice = " Give the size of each dynamic dimension with --dim NAME=SIZE." if dims else ""
            raise ActionError(f"{failure}\nCheck the inputs.{advice}")
    large = {name: max(sizes) for name, sizes in checked.items()}
    free = {name: size for name, size in dims.items() if usual[name] > 1 or name in given}
    notes = []
    if guessed := [f"{name!r} = {size}" for name, size in dims.items() if name not in given]:
        notes.append(
            f"A library has fixed sizes, here {', '.join(guessed)}. To change them, edit its `dims`."
        )
    return SizeResults(
        dims=dims, sample_dims=free if free and _failure(run, inputs, large) else {}, notes=notes
    )


def _failure(
    run: Callable[[Feed], object], inputs: Sequence[InputSpec], dims: Mapping[str, int]
) -> str | None:
    try:
        run(feed_at(inputs, dims))
    except ActionError as error:
        return str(error)
    return None
