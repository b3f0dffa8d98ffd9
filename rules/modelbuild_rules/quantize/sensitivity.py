"""Measures how much each layer costs in precision."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from modelbuild_rules.quantize.quantizer import Quantizer, Scheme
from modelbuild_rules.shared.checks import detections
from modelbuild_rules.shared.checks.columns import columns_of
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.samples import Feed, Samples
from modelbuild_rules.shared.checks.tolerance import TO_INT8, output_difference

#: Sensitivity takes one run for each layer, so it is measured on few samples.
SENSITIVITY_SAMPLES = 32

_SHOWN = 5


def output_error(samples: Samples, expected: Sequence[Feed], actual: Sequence[Feed]) -> float:
    """The largest relative error of any output, or of its columns of one scale, or the share of detections
    that change.

    It is rounded so that the last bits decide nothing.
    """
    pairing = detections.pair(samples, expected, actual, exact=False)
    expected, actual = pairing.expected, pairing.actual
    if any(a[name].shape != e[name].shape for e, a in zip(expected, actual, strict=True) for name in e):
        return np.inf
    errors = [output_difference(samples, expected, actual, name).relative for name in expected[0]]
    errors.append(pairing.changed / max(1, pairing.rows))
    for name in expected[0]:
        for columns in columns_of(samples.unpadded(expected, name), samples.unpadded(actual, name)):
            errors += map(columns.relative, columns.scaled_apart(TO_INT8))
    return float(f"{np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max():.3g}")


def rank_layers(quantizer: Quantizer, scheme: Scheme, samples: Samples) -> dict[str, float]:
    """The error of the outputs when only one layer is quantized, for each layer, the worst first."""
    expected = Reference(quantizer.float_model, repeatable=True).run(samples.feeds)
    names, sensitivity = [layer.name for layer in quantizer.layers(scheme)], {}
    for name in names:
        alone = replace(scheme, floats=(*scheme.floats, *(other for other in names if other != name)))
        actual = Reference(quantizer.build(alone), repeatable=True).run(samples.feeds)
        sensitivity[name] = output_error(samples, expected, actual)
    return dict(sorted(sensitivity.items(), key=lambda item: -item[1]))


def describe_sensitivity(sensitivity: dict[str, float]) -> str:
    lines = [f"  {name}: {error:.3g}" for name, error in list(sensitivity.items())[:_SHOWN]]
    return "\n".join(["The most sensitive layers, by the relative error that each causes alone:", *lines])
