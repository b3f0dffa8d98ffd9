"""The step that runs an exported graph, read back from disk, against PyTorch.

torch is imported only for a dataset, or to explain a failure.
"""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from modelbuild.api import ActionError, Context
from modelbuild_rules.onnx.expected import read_expected
from modelbuild_rules.onnx.half import with_rounding
from modelbuild_rules.shared.checks.divergence import first_drift
from modelbuild_rules.shared.checks.judge import Comparison, assess, judge, judge_onnx_cost
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.samples import Feed, Samples, describe_shapes, samples_for, seeded_samples
from modelbuild_rules.shared.checks.signature import signature_of
from modelbuild_rules.shared.checks.steps import CheckArguments, Limits
from modelbuild_rules.shared.checks.tolerance import FP32, TO_FP16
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
    tolerance = TO_FP16 if is_half else FP32
    rounding = with_rounding(model) if is_half else model
    signature, runtime = signature_of(model.proto), Reference(rounding)

    @functools.cache
    def source() -> "DeclaredModel":
        from modelbuild_rules.onnx.construct import construct

        return construct(context)[0]

    def locate(feed: Feed) -> str | None:
        once, again = source().run(feed), source().run(feed)
        if any(not np.array_equal(once[name], again[name], equal_nan=True) for name in once):
            return _UNREPEATABLE
        exact = model
        if is_half:
            exact = OnnxModel.read(context.input("float"))
            unrounded = replace(comparison, actual=Reference(exact).run(samples.feeds), tolerance=FP32)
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
        return Comparison(sides, samples, list(map(_unsqueezed, expected, actual)), actual, tolerance)

    samples, recorded = samples_for(context, signature), read_expected(context.input("expected"))
    expected = recorded if recorded and samples.seeded else [source().run(feed) for feed in samples.feeds]
    comparison = compared(samples, expected)
    judge(context, comparison, locate)

    # A dataset has one size of everything but the batch; the seeded samples have two.
    resizable = any(isinstance(dim, str) for spec in signature.inputs for dim in spec.shape[1:])
    if resizable and not samples.seeded and recorded and _are_finite(recorded):
        limits = replace(CheckArguments.of(context).check, max_accuracy_drop=None, metric=None)
        if problems := assess(compared(seeded_samples(signature), recorded), limits, None).problems:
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
