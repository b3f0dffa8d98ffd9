"""How far two tensors differ, and how far they may by default.

Every default is relative to the size of the reference, so outputs near 1e-21 are held as tightly as any.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from modelbuild_rules.shared.checks import detections
from modelbuild_rules.shared.checks.grouped import grouped_products, with_rounded_data
from modelbuild_rules.shared.checks.noise import QUANTIZERS, with_disturbed_quantizers
from modelbuild_rules.shared.checks.reference import INTEGER_OPERATORS, Reference
from modelbuild_rules.shared.checks.samples import Feed, Samples
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel, tensors

# Values this low are fills for masked positions, and say nothing about the size of the others.
_MASKED = -1e9
#: How many times the measured rounding noise an error may be. One run only samples that noise.
NOISE_MARGIN = 3


@dataclass(frozen=True)
class Tolerance:
    """Either a bound on every value (`of_peak` and `rtol`) or one on the whole tensor (`relative`)."""

    precision: str
    #: The absolute tolerance, as a fraction of the reference's largest magnitude.
    of_peak: float = 0
    rtol: float = 0
    #: The largest |candidate - reference| / |reference|, by Euclidean length.
    relative: float | None = None
    #: The fraction of an integer or boolean output that may differ: an argmax falls either way at a tie.
    flips: float = 0
    #: The stage gives up precision on purpose, so any bound on quality in `check` replaces this one.
    lossy: bool = False
    #: Like `relative`, for each column that is judged on its own scale.
    column: float = 0
    #: The most that the model's rounding noise can excuse, as a fraction of the largest magnitude.
    noise_limit: float = 0

    @property
    def name(self) -> str:
        """As build files call it."""
        return "float64" if self.precision == "fp64" else self.precision

    @property
    def is_exact(self) -> bool:
        """Whether the two sides differ by rounding alone, in types wide enough for that to decide nothing."""
        return self.precision in ("fp32", "fp64")

    def for_one_feed(self) -> "Tolerance":
        """A bound on the error's length was set for many samples together, and one strays further."""
        if self.relative is None:
            return self
        relative = min(NOISE_MARGIN * self.relative, TO_INT8.relative or 0)
        return replace(self, relative=relative, column=max(self.column, NOISE_MARGIN * relative))


FP64 = Tolerance("fp64", of_peak=1e-10, rtol=1e-9, flips=1e-4, column=1e-9, noise_limit=1e-8)
FP32 = Tolerance("fp32", of_peak=1e-4, rtol=1e-3, flips=1e-4, column=1e-3, noise_limit=1e-2)
FP16 = Tolerance("fp16", of_peak=1e-2, rtol=1e-2, flips=0.02, column=0.05)
INT8 = Tolerance("int8", relative=0.02, flips=0.05, column=0.1)
TO_FP16 = replace(FP16, lossy=True)
TO_INT8 = Tolerance("int8", relative=0.3, flips=0.2, column=0.3, lossy=True)


def fills(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Where two floating-point arrays have the same infinity, or both have a mask's fill."""
    with np.errstate(all="ignore"):
        masked = (expected <= _MASKED) & np.isclose(actual, expected, rtol=1e-2, atol=0)
    return masked | (np.isinf(expected) & (expected == actual))


class Difference:
    """Two arrays of one shape, compared in float64. Infinities and mask fills that agree are left out."""

    def __init__(self, expected: np.ndarray, actual: np.ndarray) -> None:
        self.is_float = expected.dtype.kind == "f"
        wide, other = expected.astype(np.float64).ravel(), actual.astype(np.float64).ravel()
        with np.errstate(all="ignore"):
            if self.is_float and (ignored := fills(wide, other)).any():
                wide, other = wide[~ignored], other[~ignored]
            self.expected, self.actual = wide, other
            self.errors = np.abs(other - wide)
            if not self.is_float:
                # Beyond 2**53, float64 cannot tell neighbours apart.
                self.errors = np.maximum(self.errors, (expected != actual).ravel())
            self.peak = float(np.abs(wide).max(initial=0))
            self.largest = float(self.errors.max(initial=0))
            lengths = [np.linalg.norm(values) for values in (wide, other, self.errors)]
            self.relative = float(lengths[2] / lengths[0]) if self.largest != 0 else 0.0
            self.cosine = (
                float(np.nan_to_num(wide @ other / lengths[0] / lengths[1])) if self.largest else 1.0
            )
            self.typical = float(lengths[0] / np.sqrt(max(1, wide.size)))

    def beyond(self, atol: float, rtol: float) -> str | None:
        """Describes the values that are further than `atol + rtol * |reference|` away, if any are."""
        with np.errstate(all="ignore"):
            excess = self.errors - (atol + rtol * np.abs(self.expected))
        if not (count := np.count_nonzero(~(excess <= 0))):
            return None
        worst = np.argmax(excess)
        return (
            f"{count:,} of {excess.size:,} values are beyond atol {atol:.3g} + rtol {rtol:.3g}; the worst is "
            f"{self.actual[worst]:.6g} for {self.expected[worst]:.6g}, off by {self.errors[worst]:.3g}"
        )

    def outside(self, tolerance: Tolerance) -> str | None:
        """Describes how the default tolerance is missed, if it is."""
        if not self.is_float:
            count = np.count_nonzero(self.errors)
            rounded = np.floor if tolerance.is_exact else np.ceil
            is_close = count <= rounded(tolerance.flips * self.errors.size)
            return None if is_close else f"{count:,} of {self.errors.size:,} values differ"
        if tolerance.relative is None:
            return self.beyond(tolerance.of_peak * self.peak, tolerance.rtol)
        if self.relative <= tolerance.relative:
            return None
        return (
            f"the relative error is {self.relative:.3g}, above {tolerance.relative:.3g} "
            f"(cosine {self.cosine:.4f}, largest error {self.largest:.3g})"
        )

    def is_explained_by(self, noise: "Difference", tolerance: Tolerance) -> bool:
        """Whether this is no more than the model's own rounding gives, at its worst and overall."""
        if not self.is_float:
            flips, by_noise = (int(np.count_nonzero(side.errors)) for side in (self, noise))
            return flips <= min(NOISE_MARGIN * by_noise, tolerance.noise_limit * self.errors.size)
        return not (
            self.largest > NOISE_MARGIN * noise.largest
            or self.relative > NOISE_MARGIN * noise.relative
            or self.largest > tolerance.noise_limit * self.peak
        )


def output_difference(
    samples: Samples, expected: Sequence[Feed], actual: Sequence[Feed], name: str
) -> Difference:
    """The difference in one output over all samples."""
    sides = ([part.ravel() for part in samples.unpadded(side, name)] for side in (expected, actual))
    return Difference(*map(np.concatenate, sides))


def tolerance_for(
    model: OnnxModel,
    samples: Samples,
    expected: Sequence[Feed],
    run: Callable[[OnnxModel], Sequence[Feed]] | None = None,
) -> Tolerance:
    """The default for running `model` on another runtime, given ONNX Runtime's `expected` results.

    `run` gives those of another graph, where calling it on each sample would not.
    """
    nodes = list(walk.all_nodes(model.proto.graph))
    is_grouped = bool(grouped_products(model.proto.graph))
    if is_grouped or any(node.op_type in (*QUANTIZERS, *INTEGER_OPERATORS) for node in nodes):
        # A value next to a rounding boundary may fall either way, and deep models amplify each such flip.
        # So measure how far flips alone move this model's outputs.
        moved = with_disturbed_quantizers(with_rounded_data(model) if is_grouped else model)
        jittered = run(moved) if run else Reference(moved, folded=is_grouped).run(samples.feeds)
        paired = detections.pair(samples, expected, jittered, exact=False)
        pairs = list(zip(paired.expected, paired.actual, strict=True))
        alike = (name for name in expected[0] if all(e[name].shape == a[name].shape for e, a in pairs))
        noise = [output_difference(samples, paired.expected, paired.actual, name) for name in alike]
        measured = max(
            (NOISE_MARGIN * d.relative for d in noise if d.is_float and np.isfinite(d.relative)), default=0
        )
        relative = float(np.clip(measured, INT8.relative, TO_INT8.relative))
        return replace(INT8, relative=relative, column=max(INT8.column, NOISE_MARGIN * relative))
    return float_tolerance(model)


def float_tolerance(model: OnnxModel) -> Tolerance:
    """The default for the narrowest floating-point type that the model computes in."""
    graph = model.proto.graph
    casts = [node for node in walk.all_nodes(graph) if node.op_type == "Cast"]
    declared = {value.type.tensor_type.elem_type for value in graph.input}
    types = declared | {t.data_type for t in tensors(model.proto)} | {walk.attribute(n, "to") for n in casts}
    if types & {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}:
        return FP16
    # A float32 literal does not make a float32 model: that is just how precision gets lost unnoticed.
    varying = walk.activations(graph)
    types = declared | {tensor.data_type for tensor in graph.initializer}
    types |= {walk.attribute(node, "to") for node in casts if node.output[0] in varying}
    is_double = onnx.TensorProto.DOUBLE in types and onnx.TensorProto.FLOAT not in types
    return FP64 if is_double else FP32
