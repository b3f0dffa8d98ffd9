"""The step that runs a generator's graph a few tokens at a time, against PyTorch on the whole text."""

import itertools

import torch

from modelbuild.api import ActionError, Context
from modelbuild_compiler.feedback import Feedback
from modelbuild_rules.onnx.construct import with_weights
from modelbuild_rules.onnx.generation.decoder import Decoder
from modelbuild_rules.shared.checks import texts
from modelbuild_rules.shared.checks.judge import judge, judge_size
from modelbuild_rules.shared.checks.noise import with_disturbed_sums
from modelbuild_rules.shared.checks.samples import Feed, Samples, read_dataset
from modelbuild_rules.shared.checks.signature import signature_of
from modelbuild_rules.shared.checks.stateful import StatefulReference
from modelbuild_rules.shared.checks.tolerance import FP32
from modelbuild_rules.shared.checks.verdict import Comparison
from modelbuild_rules.shared.graphs.files import OnnxModel, size_on_disk

_SEEDED_LENGTH = 57
_MOST_TEXTS = 16
_MOST_IN_A_CALL = 128


def verify(context: Context) -> None:
    model = OnnxModel.read(context.input("model")).spilled(context.scratch / "model")
    feedback, first = Feedback.of(model.proto), signature_of(model.proto).inputs[0]
    generation = feedback.generation
    assert generation
    if is_seeded := not context.has_input("check.data"):
        # The second starts from one token, as a decoder does.
        given = [
            texts.seeded_text(generation, first, _SEEDED_LENGTH),
            texts.seeded_text(generation, first, 2, 1, 1),
        ]
    else:
        found = texts.dataset_texts(
            read_dataset(context.input("check.data")), generation, first, "check.data"
        )
        given = list(itertools.islice(found, _MOST_TEXTS))
    ends = [texts.call_ends(text.tokens.size, _MOST_IN_A_CALL) for text in given]
    sequences = [texts.calls(text, generation, own) for text, own in zip(given, ends, strict=True)]

    decoder, expected = Decoder(with_weights(context)[0]).eval(), list[Feed]()
    for text, own in zip(given, ends, strict=True):
        logits = decoder.whole(*map(torch.from_numpy, text.feed(generation).values())).numpy()
        expected += [{"logits": logits[:, end - 1 : end].copy()} for end in own]
    del decoder

    def run(graph: OnnxModel) -> list[Feed]:
        reference = StatefulReference(graph, feedback)
        return [result for feeds in sequences for result in reference.run(feeds)]

    feeds, actual = [feed for feeds in sequences for feed in feeds], run(model)

    def rerun(_: object) -> list[Feed]:
        """PyTorch's logits, moved as far as other rounding moves the graph's."""
        sides = zip(expected, actual, run(with_disturbed_sums(model)), strict=True)
        return [{"logits": e["logits"] + (moved["logits"] - a["logits"])} for e, a, moved in sides]

    samples = Samples(feeds, [1] * len(feeds), [1] * len(feeds), seeded=is_seeded)
    try:
        judge(context, Comparison(("PyTorch", "ONNX Runtime"), samples, expected, actual, FP32, rerun))
    except ActionError as error:
        advice = "The graph ran with its caches, and PyTorch on the whole text without one."
        raise ActionError(f"{error}\n{advice}") from None
    judge_size(context, size_on_disk(context.input("model")))
