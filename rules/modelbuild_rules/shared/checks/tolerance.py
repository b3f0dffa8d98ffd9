"""How far two tensors differ, and how far they may by default.

Every default is relative to the size of the reference, so outputs near 1e-21 are held as tightly as any.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from modelbuild_rules.shared.checks.reference import INTEGER_OPERATORS, Reference
from modelbuild_rules.shared.checks.samples import Feed, Samples
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel, tensors

# Values this low are fills for masked positions, and say nothing about the size of the others.
_MASKED = -1e9
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")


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


FP32 = Tolerance("fp32", of_peak=1e-4, rtol=1e-3, flips=1e-4)
FP16 = Tolerance("fp16", of_peak=1e-2, rtol=1e-2, flips=0.02)
INT8 = Tolerance("int8", relative=0.02, flips=0.05)
TO_FP16 = replace(FP16, lossy=True)
TO_INT8 = Tolerance("int8", relative=0.3, flips=0.2, lossy=True)


class Difference:
    """Two arrays of one shape, compared in float64. Infinities and mask fills that agree are left out."""

    def __init__(self, expected: np.ndarray, actual: np.ndarray) -> None:
        self.is_float = expected.dtype.kind == "f"
        wide, other = expected.astype(np.float64).ravel(), actual.astype(np.float64).ravel()
        with np.errstate(all="ignore"):
            masked = (wide <= _MASKED) & np.isclose(other, wide, rtol=1e-2, atol=0)
            same_infinity = np.isinf(wide) & (wide == other)
            if (ignored := masked | same_infinity).any():
                wide, other = wide[~ignored], other[~ignored]
            self.expected, self.actual = wide, other
            self.errors = np.abs(other - wide)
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
            rounded = np.floor if tolerance.precision == "fp32" else np.ceil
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


def output_difference(
    samples: Samples, expected: Sequence[Feed], actual: Sequence[Feed], name: str
) -> Difference:
    """The difference in one output over all samples."""
    sides = ([part.ravel() for part in samples.unpadded(side, name)] for side in (expected, actual))
    return Difference(*map(np.concatenate, sides))


def tolerance_for(model: OnnxModel, samples: Samples, expected: Sequence[Feed]) -> Tolerance:
    """The default for running `model` on another runtime, given ONNX Runtime's `expected` results."""
    nodes = list(walk.all_nodes(model.proto.graph))
    if any(node.op_type in (*_QUANTIZERS, *INTEGER_OPERATORS) for node in nodes):
        # A value next to a rounding boundary may fall either way, and deep models amplify each such flip.
        # So measure how far flips alone move this model's outputs.
        jittered = Reference(_jittered(model)).run(samples.feeds)
        noise = [output_difference(samples, expected, jittered, name) for name in expected[0]]
        measured = max((3 * d.relative for d in noise if d.is_float and np.isfinite(d.relative)), default=0)
        return replace(INT8, relative=float(np.clip(measured, INT8.relative, TO_INT8.relative)))
    types = {tensor.data_type for tensor in tensors(model.proto)}
    types |= {value.type.tensor_type.elem_type for value in model.proto.graph.input}
    types |= {walk.attribute(node, "to") for node in nodes if node.op_type == "Cast"}
    return FP16 if types & {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16} else FP32


def _jittered(model: OnnxModel) -> OnnxModel:
    """The model with each value moved by up to one part in 10,000 just before it is quantized."""
    model = model.copy()
    graph = model.proto.graph
    names, varying = walk.Names(graph), walk.activations(graph)
    fast, small = names.fresh("frequency"), names.fresh("amplitude")
    graph.initializer.append(numpy_helper.from_array(np.array(1e4, np.float32), fast))
    graph.initializer.append(numpy_helper.from_array(np.array(1e-4, np.float32), small))
    stored = {tensor.name: tensor.data_type for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        is_half = any(stored.get(name) == onnx.TensorProto.FLOAT16 for name in node.input[1:2])
        if node.op_type in _QUANTIZERS and node.input[0] in varying and not is_half:
            value = source = node.input[0]
            for operator, *others in (
                ["Mul", fast],
                ["Sin"],
                ["Mul", small],
                ["Mul", source],
                ["Add", source],
            ):
                nodes.append(helper.make_node(operator, [value, *others], [names.fresh(f"{source}_jitter")]))
                value = nodes[-1].output[0]
            node.input[0] = value
        nodes.append(node)
    walk.set_nodes(graph, nodes)
    return model
