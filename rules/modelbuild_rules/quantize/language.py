"""How much a generator's predictions change: its perplexity, their divergence, and the likeliest token."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from modelbuild.api import ActionError, Context
from modelbuild_compiler.feedback import Feedback
from modelbuild_rules.quantize.steps import LanguageResults
from modelbuild_rules.shared.checks import texts
from modelbuild_rules.shared.checks.samples import Feed, read_dataset, spread
from modelbuild_rules.shared.checks.signature import signature_of
from modelbuild_rules.shared.checks.stateful import StatefulReference
from modelbuild_rules.shared.checks.steps import Limits
from modelbuild_rules.shared.checks.texts import Text
from modelbuild_rules.shared.checks.verdict import rounded_figure
from modelbuild_rules.shared.graphs.files import OnnxModel
from modelbuild_rules.shared.graphs.generators import at_every_position

#: Without any limit in `check`. In nats a token; small models lose 0.1 to 0.3 at 4 bits.
DEFAULT_DIVERGENCE = 0.5
_WRITTEN_TEXTS, _WRITTEN_TOKENS = 3, 64
#: Logits are held for this many tokens at a time.
_CALL = 128


def texts_for(
    context: Context, model: OnnxModel, name: str, limit: int | None = None, seed: int = 0
) -> list[Text]:
    """Those of the dataset that is the input `name`. What it lacks, the float model writes."""
    feedback, first = Feedback.of(model.proto), signature_of(model.proto).inputs[0]
    generation = feedback.generation
    assert generation
    if context.has_input(name):
        arrays = spread(read_dataset(context.input(name)), limit)
        given = list(texts.dataset_texts(arrays, generation, first, name))
        if generation.tokens in arrays:
            if all(text.tokens.size < 2 for text in given):
                raise ActionError(
                    f"{name} has no text of more than one token, so there is nothing to predict"
                )
            return given
    else:
        seeded = (texts.seeded_text(generation, first, 1, seed + n) for n in range(_WRITTEN_TEXTS))
        given = [replace(text, tokens=texts.first_tokens(generation)) for text in seeded]
    reference, random = StatefulReference(model, feedback), np.random.RandomState(seed)
    written = []
    for text in given:
        tokens, length = (
            text.tokens[0].tolist(),
            min(_WRITTEN_TOKENS, generation.positions or _WRITTEN_TOKENS),
        )
        logits = reference.run([text.feed(generation)])[0]["logits"]
        while len(tokens) < length:
            tokens.append(int(np.argmax(logits.ravel() + random.gumbel(size=logits.size))))
            if generation.source and context.has_input(name) and tokens[-1] in generation.stop_tokens:
                break
            logits = reference({**text.source, generation.tokens: np.array([tokens[-1:]])})["logits"]
        written.append(replace(text, tokens=np.array([tokens])))
    return written


class Predictor:
    """Gives the logits after each token, and any further outputs of the model."""

    def __init__(self, model: OnnxModel) -> None:
        feedback = Feedback.of(model.proto)
        assert feedback.generation
        self._generation, self._reference = (
            feedback.generation,
            StatefulReference(at_every_position(model), feedback),
        )

    def each(self, given: Sequence[Text], more: Feed | None = None) -> Iterator[Feed]:
        """A text's last token is only predicted."""
        for text in given:
            self._reference.reset()
            for start, end in _spans(text):
                yield self._reference({**text.feed(self._generation, start, end), **(more or {})})


def _spans(text: Text) -> list[tuple[int, int]]:
    return [
        (start, min(start + _CALL, text.tokens.size - 1)) for start in range(0, text.tokens.size - 1, _CALL)
    ]


def compared(given: Sequence[Text], expected: Iterable[Feed], actual: Iterable[Feed]) -> LanguageResults:
    targets = (text.tokens[0, start + 1 : end + 1] for text in given for start, end in _spans(text))
    rows = []
    for tokens, *sides in zip(targets, expected, actual, strict=True):
        before, after = (_log_softmax(side["logits"][0]) for side in sides)
        places = np.arange(len(tokens)), tokens
        agrees = before.argmax(-1) == after.argmax(-1)
        rows.append(np.stack([-before[places], -after[places], divergence(before, after), agrees]))
    table = np.concatenate(rows, 1, dtype=np.float64)
    old, new, diverged, agreement = table.mean(1)
    return LanguageResults(
        tokens=table.shape[1],
        perplexity=rounded_figure(np.exp(new)),
        reference_perplexity=rounded_figure(np.exp(old)),
        perplexity_rise=rounded_figure(np.expm1(new - old)),
        divergence=rounded_figure(diverged),
        top_agreement=round(float(agreement), 4),
    )


def divergence(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Kullback and Leibler's, for each row of logits."""
    before, after = _log_softmax(expected), _log_softmax(actual)
    with np.errstate(invalid="ignore"):
        return np.where(np.isneginf(before), 0, np.exp(before) * (before - after)).sum(-1)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def problems(found: LanguageResults, limits: Limits) -> Iterator[str]:
    """A NaN misses every limit."""
    most, name = limits.max_divergence, "check.max_divergence = "
    if not limits.of_language:
        most, name = DEFAULT_DIVERGENCE, "the default of "
    if most is not None and not found.divergence <= most:
        yield f"its predictions diverge by {found.divergence:.3g} nats a token, above {name}{most:g}"
    if (most := limits.max_perplexity_rise) is not None and not found.perplexity_rise <= most:
        yield (
            f"perplexity rises from {found.reference_perplexity:.4g} to {found.perplexity:.4g}, "
            f"by more than check.max_perplexity_rise = {most:g}"
        )
    if (least := limits.min_top_agreement) is not None and not found.top_agreement >= least:
        yield f"the top token agrees in {found.top_agreement:.1%}, below check.min_top_agreement = {least:g}"
