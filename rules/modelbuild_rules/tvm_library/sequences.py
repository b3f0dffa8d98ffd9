"""The calls on which a library with state is checked, one after another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from modelbuild.api import ActionError, Context
from modelbuild.runtime.api import Manifest
from modelbuild_compiler.dims import Dims
from modelbuild_compiler.feedback import SOURCE, TOKENS, Feedback, Generation
from modelbuild_rules.shared.checks import texts
from modelbuild_rules.shared.checks.samples import Feed, Samples, read_dataset, samples_for, seeded_samples
from modelbuild_rules.shared.checks.signature import signature_of
from modelbuild_rules.shared.checks.sizes import size_cases
from modelbuild_rules.shared.checks.stateful import StatefulReference
from modelbuild_rules.shared.graphs.files import OnnxModel
from modelbuild_rules.shared.libraries.loading import load_here

_SEEDED_ROUNDS = 8
#: Tokens times weights, up to which a generator's context is filled: about a minute's work at the worst.
_NATIVE_WORK, _EMULATED_WORK = 10**12, 10**9
_FEWEST_TOKENS = 14
_GREEDY_TOKENS = 8


@dataclass(frozen=True)
class Calls:
    """The check's own come before the samples. The first of all is seeded, and is the golden one."""

    own: list[Feed]
    samples: Samples
    feedback: Feedback
    #: Those of the state's dimensions.
    sizes: dict[str, int]
    tokens: int | None = None

    def run(self, graph: OnnxModel) -> list[Feed]:
        """The results of them all, from the first state."""
        return StatefulReference(graph, self.feedback, self.sizes).run(self.feeds)

    @property
    def feeds(self) -> list[Feed]:
        return [*self.own, *self.samples.feeds]


def calls_for(
    context: Context, model: OnnxModel, feedback: Feedback, manifest: Manifest, dims: Dims, is_native: bool
) -> Calls:
    if feedback.generation:
        samples = _of_generator(context, model, feedback, manifest, is_native)
        own, tokens = [], sum(feed[feedback.generation.tokens].size for feed in samples.feeds)
    else:
        whole = signature_of(model.proto).bind(dims)
        signature = replace(whole, inputs=tuple(s for s in whole.inputs if s.name not in feedback.state))
        rounds = 1 if context.has_input("check.data") else _SEEDED_ROUNDS
        own = [feed for seed in range(1, rounds + 1) for feed in seeded_samples(signature, seed=seed).feeds]
        own, samples, tokens = (
            own + [case.feed for case in size_cases(signature)],
            samples_for(context, signature),
            None,
        )
    sizes = {name: size for name, size in dims.items() if isinstance(size, int) and not feedback.generation}
    return Calls(own, samples, feedback, sizes, tokens)


def check_greedy_tokens(library: Path, manifest: Manifest, generation: Generation, feed: Feed) -> None:
    """Greedy decoding computes only some logits, with kernels that no call has run. `top_k` computes all."""
    assert manifest.context
    model, count = load_here(library), min(_GREEDY_TOKENS, manifest.context - 1)
    prompt: dict[str, Any] = {**feed, generation.tokens: feed[generation.tokens][:, :1]}
    screened, plain = (
        model.generate(**prompt, max_new_tokens=count, top_k=top_k, stop_tokens=())[0].tolist()
        for top_k in (None, 1)
    )
    if screened != plain:
        raise ActionError(f"the library's greedy tokens are {screened}, but its logits give {plain}")


def _of_generator(
    context: Context, model: OnnxModel, feedback: Feedback, manifest: Manifest, is_native: bool
) -> Samples:
    """One text that fills the context if time allows. Each other length of source starts another."""
    generation = feedback.generation
    assert generation and manifest.context
    first, ranges = signature_of(model.proto).inputs[0], {dim.name: dim for dim in manifest.dims}
    weights = sum(int(np.prod(tensor.shape)) for tensor in manifest.parameters)
    affordable = max(_FEWEST_TOKENS, (_NATIVE_WORK if is_native else _EMULATED_WORK) // max(1, weights))
    length = min(manifest.context, affordable)
    sources = [1]
    if source := ranges.get(SOURCE):
        sources = list(
            dict.fromkeys([source.typical, min(source.max, max(source.min, affordable)), source.min])
        )
    given = [
        texts.seeded_text(generation, first, 3 if n else length, n, size) for n, size in enumerate(sources)
    ]
    if context.has_input("check.data"):
        given = _with_data(context, given, feedback, manifest, model)
    most = ranges[TOKENS].max
    feeds = [
        feed
        for text in given
        for feed in texts.calls(text, generation, texts.call_ends(text.tokens.size, most))
    ]
    return Samples(feeds, [1] * len(feeds), [1] * len(feeds), seeded=not context.has_input("check.data"))


def _with_data(
    context: Context, seeded: Sequence[texts.Text], feedback: Feedback, manifest: Manifest, model: OnnxModel
) -> list[texts.Text]:
    """The user's texts follow one seeded token. Without an encoder there is one cache, so they are joined."""
    generation = feedback.generation
    assert generation
    arrays, first = read_dataset(context.input("check.data")), signature_of(model.proto).inputs[0]
    found, (head, *rest) = list(texts.dataset_texts(arrays, generation, first, "check.data")), seeded
    if generation.source:
        return [*seeded, *(replace(text, tokens=text.tokens[:, : manifest.context]) for text in found)]
    joined = np.concatenate(
        [head.tokens[:, : texts.FIRST_CALL], *(text.tokens for text in found), head.tokens], 1
    )
    return [replace(head, tokens=joined[:, : head.tokens.size]), *rest]
