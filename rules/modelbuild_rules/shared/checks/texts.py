"""The tokens on which generators are compared. Both sides are given them, so a near tie decides nothing."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from modelbuild.api import ActionError, suggest
from modelbuild_compiler.feedback import SOURCE, Generation
from modelbuild_rules.shared.checks.samples import Feed, shape_at
from modelbuild_rules.shared.checks.signature import InputSpec

#: How many tokens each call takes: a prompt, single tokens, and further prompts of sizes that suit no tile.
FIRST_CALL = 11
_CALLS = (FIRST_CALL, 1, 1, 1, 37, 1, 3, 1)
_SEEDED_SOURCE = 19


@dataclass(frozen=True)
class Text:
    #: The decoder's, as [1, n].
    tokens: np.ndarray
    #: The encoder's input by its name, if there is an encoder.
    source: Feed

    def feed(self, generation: Generation, start: int = 0, end: int | None = None) -> Feed:
        return {**self.source, generation.tokens: self.tokens[:, start:end]}


def seeded_text(
    generation: Generation, first: InputSpec, length: int, seed: int = 0, source: int = _SEEDED_SOURCE
) -> Text:
    """`first` is the graph's first input, and `source` its length if that is the encoder's tokens."""
    random = np.random.RandomState(seed)
    tokens = random.randint(
        0, generation.vocabulary, (1, min(length, generation.positions or length)), np.int64
    )
    if not generation.source:
        return Text(tokens, {})
    shape = shape_at(first, {SOURCE: min(source, generation.source_positions or source)})
    is_float = first.dtype.kind == "f"
    values = random.standard_normal(shape) if is_float else random.randint(0, generation.vocabulary, shape)
    return Text(tokens, {first.name: values.astype(first.dtype)})


def dataset_texts(arrays: Feed, generation: Generation, first: InputSpec, attribute: str) -> Iterator[Text]:
    """Each sample, without its padding. With only the encoder's input, the tokens are the first ones."""
    if first.name not in arrays:
        raise ActionError(
            f"{attribute} has no array for the input '{first.name}'; it holds {', '.join(arrays)}. "
            f"{suggest(first.name, arrays)}"
        )

    def tokens(name: str, number: int) -> np.ndarray:
        row, mask = np.ravel(arrays[name][number]), arrays.get(name.replace("input_ids", "attention_mask"))
        row = row if mask is None else row[np.ravel(mask[number]) != 0]
        if row.dtype.kind not in "iu" or not row.size or row.min() < 0 or row.max() >= generation.vocabulary:
            raise ActionError(
                f"sample {number} of {attribute}: '{name}' must be tokens below {generation.vocabulary}"
            )
        return row.astype(np.int64)[np.newaxis]

    for number, sample in enumerate(arrays[first.name]):
        source: Feed = {}
        if generation.source and first.dtype.kind != "f":
            source = {first.name: tokens(first.name, number)[:, : generation.source_positions]}
        elif generation.source:
            if sample.shape not in (first.shape, first.shape[1:]):
                raise ActionError(
                    f"{attribute} holds '{first.name}' of shape {list(sample.shape)}, but it is {first}"
                )
            source = {first.name: sample.reshape(first.shape).astype(first.dtype)}
        given = tokens(generation.tokens, number) if generation.tokens in arrays else first_tokens(generation)
        yield Text(given[:, : generation.positions], source)


def first_tokens(generation: Generation) -> np.ndarray:
    """A decoder's start, or for a causal model the token that parts one text from the next."""
    return np.array(
        [[choices[0] for choices in generation.start] or generation.stop_tokens[:1] or [0]], np.int64
    )


def call_ends(length: int, most: int, sizes: Sequence[int] = _CALLS) -> list[int]:
    """Where the calls end that take a text. After `sizes`, each takes `most`, and the last one token."""
    steps = itertools.chain((min(size, most) for size in sizes), itertools.repeat(most))
    ends = itertools.takewhile(lambda end: end < length - 1, itertools.accumulate(steps))
    return [*ends, *([length - 1] if length > 1 else []), length]


def calls(text: Text, generation: Generation, ends: Sequence[int]) -> list[Feed]:
    return [text.feed(generation, start, end) for start, end in itertools.pairwise([0, *ends])]
