"""The step that runs an exported graph, read back from disk, against PyTorch.

torch is imported only for a dataset, or when the default tolerance is missed.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from modelbuild.api import ActionError, Context
from modelbuild_compiler.feedback import Feedback
from modelbuild_rules.onnx.expected import read_expected
from modelbuild_rules.onnx.half import with_rounding
from modelbuild_rules.onnx.learned_scales import has_quantizers
from modelbuild_rules.shared.checks.divergence import first_drift
from modelbuild_rules.shared.checks.edge_cases import edge_cases, is_answer
from modelbuild_rules.shared.checks.judge import judge, judge_edge_case, judge_onnx_cost
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.samples import (
    Feed,
    Samples,
    as_seeded,
    describe_shapes,
    samples_for,
    seeded_samples,
)
from modelbuild_rules.shared.checks.signature import signature_of
from modelbuild_rules.shared.checks.steps import CheckArguments, Limits
from modelbuild_rules.shared.checks.tolerance import FP32, FP64, TO_FP16, float_tolerance, tolerance_for
from modelbuild_rules.shared.checks.verdict import Comparison, assess
from modelbuild_rules.shared.graphs.files import OnnxModel

if TYPE_CHECKING:
    from modelbuild_rules.onnx.declared import DeclaredModel

_KEEP = "`keep_fp32` leaves the modules that it names in float32."
_FROZEN = (
    "The export keeps only the Python branches and loops that its example took. If they depend on a size, "
    "compute it without them, or write a fixed size in `inputs`."
)
_UNREPEATABLE = (
    "PyTorch itself gives other results each time that it runs. In eval mode, the model must not draw random "
    "numbers or change its buffers. F.dropout needs training=self.training."
)


def verify(context: Context) -> None:
    model = OnnxModel.read(context.input("model"))
    is_half = context.has_input("float")
    tolerance = TO_FP16 if is_half else FP64 if float_tolerance(model) is FP64 else FP32
    rounding = with_rounding(model) if is_half else model
    signature, runtime = signature_of(model.proto), Reference(rounding)

    @functools.cache
    def source() -> "DeclaredModel":
        from modelbuild_rules.onnx.stateful import StatefulModel
        from modelbuild_rules.onnx.stored import model_of

        return StatefulModel.as_in(Feedback.of(model.proto), model_of(context)[0])

    def rerun(feeds: Sequence[Feed]) -> list[Feed]:
        from modelbuild_rules.onnx import noise

        # Random draws would pass for rounding.
        if not is_repeatable(feeds[0]):
            raise ActionError(_UNREPEATABLE)
        return list(map(_unsqueezed, noise.rerun(source(), feeds), map(run, feeds)))

    def is_repeatable(feed: Feed) -> bool:
        once, again = source().run(feed), source().run(feed)
        return all(np.array_equal(once[name], again[name], equal_nan=True) for name in once)

    def locate(feed: Feed) -> str | None:
        if not is_repeatable(feed):
            return _UNREPEATABLE
        exact = model
        if is_half:
            exact = OnnxModel.read(context.input("float"))
            actual = Reference(exact)(feed)
            wanted = _unsqueezed(source().run(feed), actual)
            unrounded = Comparison(comparison.sides, as_seeded([feed]), [wanted], [actual], FP32, rerun)
            if not assess(unrounded, Limits(), None).problems:
                return "\n".join(filter(None, [first_drift(exact, rounding, feed, tolerance), _KEEP]))
        from modelbuild_rules.onnx.locate import first_stray_node

        stray = first_stray_node(source(), exact, feed)
        sized = f"They part on {describe_shapes(feed)}. {_FROZEN}"
        return "\n".join(filter(None, [stray, sized if signature.sizes or not stray else None]))

    def run(feed: Feed) -> Feed:
        try:
            return runtime(feed)
        except ActionError as error:
            raise ActionError(f"{error}\nPyTorch runs on {describe_shapes(feed)}. {_FROZEN}") from None

    def compared(samples: Samples, expected: list[Feed]) -> Comparison:
        sides = ("PyTorch", "the fp16 model" if is_half else "ONNX Runtime")
        actual = [run(feed) for feed in samples.feeds]
        # PyTorch multiplies by a scale's inverse where ONNX divides, so a few values round the other way.
        allowed = tolerance_for(model, samples, actual) if has_quantizers(model.proto.graph) else tolerance
        return Comparison(sides, samples, list(map(_unsqueezed, expected, actual)), actual, allowed, rerun)

    samples, seeded = samples_for(context, signature), seeded_samples(signature)
    by_number = read_expected(context.input("expected"))
    numbers = range(len(seeded.feeds))
    recorded = [by_number[number] for number in numbers] if by_number.keys() >= set(numbers) else None
    expected = recorded if recorded and samples.seeded else [source().run(feed) for feed in samples.feeds]
    comparison = compared(samples, expected)
    judge(context, comparison, locate)

    # Numbered as the export numbered them, from the graph that it wrote.
    graph = (OnnxModel.read(context.input("float")) if is_half else model).proto.graph
    for number, case in enumerate(edge_cases(graph, signature) if samples.seeded else (), len(numbers)):
        if number not in by_number or not is_answer(by_number[number]) or (is_half and case.is_huge):
            continue
        try:
            actual = runtime(case.feed)
        except ActionError as error:
            context.warn(f"PyTorch takes a sample with {case.description}, but {error}")
        else:
            judge_edge_case(
                context, comparison, (case, _unsqueezed(by_number[number], actual)), actual, locate
            )

    # A dataset has one size of everything but the batch; the seeded samples have two.
    resizable = any(isinstance(dim, str) for spec in signature.inputs for dim in spec.shape[1:])
    if resizable and not samples.seeded and recorded and _are_finite(recorded):
        limits = CheckArguments.of(context).check.bounds()
        if problems := assess(compared(seeded, recorded), limits, None).problems:
            heading = "the model matches PyTorch on check.data, but not on seeded samples of other sizes:"
            raise ActionError("\n  ".join([heading, *problems]))
    judge_onnx_cost(context, model, samples)


def _unsqueezed(expected: Feed, actual: Feed) -> Feed:
    """A bare `squeeze()` also removes a batch of one. A graph's ranks are fixed, so it keeps that axis."""
    return {
        name: array.reshape(actual[name].shape)
        if array.ndim < actual[name].ndim and array.squeeze().shape == actual[name].squeeze().shape
        else array
        for name, array in expected.items()
    }


def _are_finite(results: list[Feed]) -> bool:
    return all(np.isfinite(array).all() for result in results for array in result.values())
