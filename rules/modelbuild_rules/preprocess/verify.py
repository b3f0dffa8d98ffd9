"""The step that holds a model which takes photos to Pillow, followed by the model as it was."""

from dataclasses import replace

import numpy as np
from PIL import Image

from modelbuild.api import ActionError, Context
from modelbuild_rules.preprocess.prepend import LAST_NODE
from modelbuild_rules.preprocess.settings import Settings, settle
from modelbuild_rules.preprocess.steps import PreprocessArguments
from modelbuild_rules.shared.checks.judge import judge, judge_onnx_cost
from modelbuild_rules.shared.checks.noise import rerun_of
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.samples import Feed, samples_for
from modelbuild_rules.shared.checks.signature import signature_of
from modelbuild_rules.shared.checks.tolerance import tolerance_for
from modelbuild_rules.shared.checks.verdict import Comparison
from modelbuild_rules.shared.graphs.files import OnnxModel

#: In steps of a pixel's value. Normalizing in float16 moves one by less.
_LARGEST_ERROR = 0.5


def verify(context: Context) -> None:
    original, model = (OnnxModel.read(context.input(name)) for name in ("model", "preprocessed"))
    settings = settle(PreprocessArguments.of(context), signature_of(original.proto))
    samples, name = samples_for(context, signature_of(model.proto)), settings.spec.name
    inner = next(node.output[0] for node in model.proto.graph.node if node.name == LAST_NODE)
    whole = Reference(model, [inner, *(output.name for output in model.proto.graph.output)])
    reference, expected, actual = Reference(original), list[Feed](), list[Feed]()
    for feed in samples.feeds:
        wanted = by_pillow(feed[name], settings)
        expected.append(reference({**feed, name: wanted}))
        actual.append(whole(feed))
        # A model may be too blunt for its outputs to show that its image is wrong.
        _require_same(wanted, actual[-1].pop(inner), feed[name], settings)
    tolerance = replace(tolerance_for(model, samples, actual), lossy=False)
    sides = ("Pillow and the model", "the model that takes photos")
    judge(context, Comparison(sides, samples, expected, actual, tolerance, rerun_of(model)))
    judge_onnx_cost(context, model, samples)


def by_pillow(photo: np.ndarray, settings: Settings) -> np.ndarray:
    image = Image.fromarray(photo).convert("RGB" if settings.channels == 3 else "L")
    pixels = np.atleast_3d(np.asarray(settings.fitting.apply(image)))[..., :: -1 if settings.bgr else 1]
    if settings.spec.dtype.kind == "f":
        pixels = (pixels.astype(np.float32) / 255 - settings.mean) / settings.std
    pixels = pixels.transpose(2, 0, 1) if settings.channels_first else pixels
    return np.ascontiguousarray(pixels[np.newaxis] if settings.has_batch else pixels, settings.spec.dtype)


def _require_same(wanted: np.ndarray, found: np.ndarray, photo: np.ndarray, settings: Settings) -> None:
    subject = f"a photo of {photo.shape[0]} by {photo.shape[1]}"
    if wanted.shape != found.shape:
        raise ActionError(f"{subject} becomes {list(found.shape)}, and in Pillow {list(wanted.shape)}")
    steps = np.abs(found.astype(np.float64) - wanted)
    if settings.spec.dtype.kind == "f":
        steps *= 255 * settings.std.reshape(-1, *[1, 1] * settings.channels_first)
    if not steps.max() <= _LARGEST_ERROR:
        raise ActionError(f"the pixels of {subject} differ from Pillow's by up to {steps.max():.3g} of 255")
