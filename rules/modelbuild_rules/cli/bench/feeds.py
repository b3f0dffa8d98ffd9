"""The inputs that `modelbuild bench` times: a seeded one at some sizes, a file's first, or a dataset's."""

from collections.abc import Mapping
from pathlib import Path

from modelbuild.api import ActionError, Context, suggest
from modelbuild_rules.cli.bench.steps import BenchArguments
from modelbuild_rules.shared.checks import ragged
from modelbuild_rules.shared.checks.samples import (
    Feed,
    dataset_samples,
    read_arrays,
    read_dataset,
    seeded_samples,
    spread,
)
from modelbuild_rules.shared.checks.signature import Signature, describe_range, signature_of
from modelbuild_rules.shared.graphs.files import OnnxModel

_MOST_SAMPLES = 256


def feeds_to_time(context: Context) -> tuple[list[Feed], dict[str, int]]:
    """Also the sizes that ONNX Runtime may take for fixed, since the library does."""
    options = BenchArguments.of(context).bench
    declared = signature_of(OnnxModel.read(context.input("model")).proto)
    signature = declared.bind(options.dims)
    _refuse_unfit(options.sizes, declared, signature, options.dims if context.has_input("library") else {})
    signature = declared.bind({**options.dims, **options.sizes})

    arrays, source = None, "--input"
    if context.has_input("data"):
        arrays, source = spread(read_dataset(context.input("data")), _MOST_SAMPLES), "--data"
    elif options.input:
        arrays = ragged.from_members(read_arrays(Path(options.input)))
    if arrays is None or dataset_samples(spread(arrays, 1), signature, source).batches[0]:
        batches = (dim for spec in signature.inputs for dim in spec.shape[:1] if isinstance(dim, str))
        signature = signature.bind(
            {d: signature.sizes[d][0] if d in signature.ranges else 1 for d in batches}
        )
    if arrays is None:
        feeds = seeded_samples(signature, limit=1).feeds
    else:
        feeds = dataset_samples(arrays, signature, source).feeds[: 1 if options.input else None]

    sizes, ranged = [declared.sizes_in(feed) for feed in feeds], declared.bind(options.dims).ranges
    constant = (dim for dim, size in sizes[0].items() if all(each[dim] == size for each in sizes))
    return feeds, {dim: sizes[0][dim] for dim in constant if dim not in ranged}


def _refuse_unfit(
    sizes: Mapping[str, int], declared: Signature, bound: Signature, compiled: Mapping[str, object]
) -> None:
    for dim, size in sizes.items():
        if dim not in declared.sizes:
            hint = suggest(dim, declared.sizes) if declared.sizes else "Its shapes are fixed."
            raise ActionError(f"--dim: the model has no dynamic dimension '{dim}'. {hint}")
        if dim in bound.ranges and size not in bound.ranges[dim]:
            raise ActionError(f"--dim {dim}={size}: the library takes {describe_range(bound.ranges[dim])}")
        if dim not in bound.ranges and compiled.get(dim, size) != size:
            raise ActionError(
                f"--dim {dim}={size}: the library takes only {compiled[dim]}. `dims` can give it a range."
            )
