"""Scoring a model's outputs: top-1 accuracy, or the user's metric."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelbuild.api import ActionError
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
    labels = np.squeeze(samples.labels)
    shapes = []
    for name in results[0]:
        output = np.squeeze(np.concatenate(samples.unpadded(results, name)))
        shapes.append(f"'{name}' {list(output.shape)}")
        if classes := _classes(name, output, labels):
            predicted, true = classes
            # PyTorch's losses skip positions labelled -100, such as padding.
            if (counted := true != _IGNORED).any():
                predicted, true = predicted[counted], true[counted]
            commonest = np.unique(true, return_counts=True)[1].max()
            return Accuracy(name, float(np.mean(predicted == true)), float(commonest / true.size), *classes)
    raise ValueError(
        f"no output ({', '.join(shapes)}) holds class scores for labels of shape {list(labels.shape)}"
    )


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
        "labels": samples.labels,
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


def _joined(samples: Samples, results: Sequence[Feed]) -> Feed:
    """Each array over all samples. Seeded feeds differ in shape; those shaped like the first are used."""
    parts = {name: samples.unpadded(results, name) for name in results[0]}
    alike = [i for i in range(len(results)) if all(p[i].shape[1:] == p[0].shape[1:] for p in parts.values())]
    if len(alike) < len(results) and not samples.seeded:
        raise ActionError("check.metric needs outputs of one shape for every sample, but the shapes vary")
    return {name: np.concatenate([arrays[i] for i in alike]) for name, arrays in parts.items()}
