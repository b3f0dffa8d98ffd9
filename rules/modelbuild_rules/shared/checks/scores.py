"""Scoring a model's outputs: top-1 accuracy, or the user's metric."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelbuild.api import ActionError
from modelbuild_rules.shared.checks import ragged
from modelbuild_rules.shared.checks.samples import Feed, Samples
from modelbuild_rules.shared.checks.user_errors import users_code

_IGNORED = -100


@dataclass(frozen=True)
class Accuracy:
    #: The output that was scored.
    output: str
    value: float
    #: What always answering with the commonest label would score.
    baseline: float
    #: The classes that were predicted and the true ones, in the labels' shape.
    predicted: np.ndarray
    true: np.ndarray


def accuracy(samples: Samples, results: Sequence[Feed]) -> Accuracy:
    """Top-1 accuracy of the first output that fits the labels. Raises `ValueError` if none does."""
    if samples.labels is None:
        raise ValueError("check.data has no 'labels' array")
    labels, shapes = samples.labels, []
    for name in results[0]:
        output = ragged.gathered(samples.unpadded(results, name))
        shapes.append(f"'{name}' {ragged.describe(output)}")
        if classes := _all_classes(name, output, labels):
            predicted, true = classes
            # PyTorch's losses skip positions labelled -100, such as padding.
            if (counted := true != _IGNORED).any():
                predicted, true = predicted[counted], true[counted]
            commonest = np.unique(true, return_counts=True)[1].max()
            return Accuracy(name, float(np.mean(predicted == true)), float(commonest / true.size), *classes)
    raise ValueError(
        f"no output ({', '.join(shapes)}) holds class scores for labels of {ragged.describe(labels)}"
    )


def _all_classes(name: str, output: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Samples of different shapes give their classes end to end."""
    if not ragged.is_ragged(output) and not ragged.is_ragged(labels):
        return _classes(name, np.squeeze(output), np.squeeze(labels))
    if len(output) != len(labels):
        return None
    pairs = [
        _classes(name, np.asarray(o)[None], np.asarray(t)[None]) for o, t in zip(output, labels, strict=True)
    ]
    if not all(pairs):
        return None
    predicted, true = (np.concatenate([pair[side] for pair in pairs if pair], axis=None) for side in (0, 1))
    return predicted, true


def _classes(name: str, output: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The predicted and the true classes, if this output fits the labels."""
    if output.dtype.kind != "f":
        return (output, labels) if output.shape == labels.shape else None
    if output.shape == labels.shape:
        is_one_hot = labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
        return (output.argmax(1), labels.argmax(1)) if is_one_hot else None
    if np.array_equal(labels, np.round(labels)):
        # Classes are the last axis for tokens, and the second for segmentation.
        for axis in (-1, 1):
            if output.ndim > max(axis, 0) and (predicted := output.argmax(axis)).shape == labels.shape:
                if labels.max() >= output.shape[axis]:
                    raise ValueError(
                        f"a label is {labels.max()}, but '{name}' has {output.shape[axis]} classes"
                    )
                return np.asarray(predicted), labels
    return None


def user_score(
    metric: Callable[..., Any], samples: Samples, results: Sequence[Feed], expected: Sequence[Feed]
) -> float | bool:
    """Calls `metric(outputs, labels)`, or with whichever of those, `reference` and `inputs` it names."""
    offered = {
        "outputs": _joined(samples, results),
        "labels": None if samples.labels is None else _listed(samples.labels),
        "reference": _joined(samples, expected),
        "inputs": _joined(samples, samples.feeds),
    }
    parameters = inspect.signature(metric).parameters
    with users_code("check.metric failed"):
        if all(name in offered or p.default is not p.empty for name, p in parameters.items()):
            score = metric(**{name: value for name, value in offered.items() if name in parameters})
        else:
            score = metric(offered["outputs"], offered["labels"])
    if isinstance(score, bool | np.bool_):
        return bool(score)
    if not hasattr(score, "__float__") or np.ndim(score) or not np.isfinite(float(score)):
        raise ActionError(f"check.metric must return a finite number, True or False, but returned {score!r}")
    return float(score)


def _joined(samples: Samples, results: Sequence[Feed]) -> dict[str, Any]:
    """Each array over all samples. Seeded feeds differ in shape; those shaped like the first are used."""
    parts = {name: samples.unpadded(results, name) for name in results[0]}
    if samples.seeded:
        shapes = [[array.shape[1:] for array in feed.values()] for feed in samples.feeds]
        parts = {
            n: [p for p, s in zip(each, shapes, strict=True) if s == shapes[0]] for n, each in parts.items()
        }
    return {name: _listed(ragged.gathered(each)) for name, each in parts.items()}


def _listed(array: np.ndarray) -> np.ndarray | list[np.ndarray]:
    return list(array) if ragged.is_ragged(array) else array
