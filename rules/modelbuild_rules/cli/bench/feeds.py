"""The inputs that `modelbuild bench` times: a seeded one at some sizes, a file's first, or a dataset's."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from modelbuild.api import ActionError, Context, suggest
from modelbuild_compiler.dims import SizeRange
from modelbuild_compiler.feedback import PAST, Feedback
from modelbuild_rules.cli.bench.steps import BenchArguments
from modelbuild_rules.shared.checks import ragged, texts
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
#: A generator is timed on this many tokens, one in each call, with its source encoded beforehand.
_TOKENS = 32


def feeds_to_time(context: Context) -> tuple[list[Feed], dict[str, int]]:
    """Also the sizes that ONNX Runtime may take for fixed, since the library does."""
    options = BenchArguments.of(context).bench
    proto = OnnxModel.read(context.input("model")).proto
    declared = signature_of(proto)
    if generation := Feedback.of(proto).generation:
        if options.sizes or options.input or context.has_input("data"):
            raise ActionError(
                "a generator is timed on seeded tokens, so it takes no --dim, --input or --data"
            )
        context_size = generation.dims(options.dims if context.has_input("library") else {})[PAST]
        assert isinstance(context_size, SizeRange)
        text = texts.seeded_text(generation, declared.inputs[0], min(_TOKENS, context_size.max))
        return texts.calls(text, generation, range(1, text.tokens.size + 1)), {}
    declared = replace(declared, state=declared.state | set(options.state))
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
