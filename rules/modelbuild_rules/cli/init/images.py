"""Learns from a model's own image transform what sizes it gives, and whether `preprocess` can stand in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from modelbuild_compiler.dims import SizeRange
from modelbuild_rules.shared.photos import Fitting

#: Heights and widths: the usual one, odd margins both ways, and both extremes.
_PHOTOS = ((480, 640), (333, 517), (519, 331), (251, 1001), (1001, 251))
#: In steps of a pixel's value. Some processors resize in floats, and do not round between their passes.
_LARGEST_MEAN_ERROR = 0.5


@dataclass(frozen=True)
class Transform:
    #: From a photo to [channels, height, width], as the model's library does it.
    apply: Callable[[Image.Image], Any]
    #: What it seems to do, as attributes of `preprocess`.
    settings: dict[str, Any]

    @cached_property
    def _trials(self) -> list[tuple[Image.Image, np.ndarray]]:
        random = np.random.RandomState(0)
        blotches = Image.fromarray(random.randint(0, 256, (60, 60, 3), np.uint8))
        photos = [blotches.resize(size[::-1], Image.Resampling.NEAREST) for size in _PHOTOS]
        return [(photo, np.asarray(self.apply(photo))) for photo in photos]

    def shape(self) -> tuple[list[int | str], dict[str, SizeRange]]:
        """Without the batch. Where photos keep their proportions, the sides have ranges."""
        *front, heights, widths = zip(*(array.shape for _, array in self._trials), strict=True)
        sides = {"height": heights, "width": widths}
        ranges = {
            name: SizeRange(min(sizes), max(sizes), sizes[0], math.gcd(*sizes))
            for name, sizes in sides.items()
            if len(set(sizes)) > 1
        }
        last = [name if name in ranges else sizes[0] for name, sizes in sides.items()]
        return [*(sizes[0] for sizes in front), *last], ranges

    def offer(self) -> dict[str, Any] | None:
        """The settings, if they give the transform's own pixels."""
        given = self.settings
        if given["interpolation"] not in ("nearest", "bilinear", "bicubic", "lanczos") or self.shape()[1]:
            return None
        resize, crop = given.get("resize"), given.get("crop")
        fitting = Fitting(
            shorter=resize if isinstance(resize, int) else None,
            stretch=None if resize is None or isinstance(resize, int) else (resize[0], resize[1]),
            crop=crop and (crop[0], crop[1]),
            crop_offset=given.get("crop_offset", "round"),
            interpolation=given["interpolation"],
        )
        mean, std = np.array(given.get("mean", 0)), np.array(given.get("std", 1))
        for photo, wanted in self._trials:
            pixels = np.asarray(fitting.apply(photo))[..., :: -1 if given.get("bgr") else 1]
            if wanted.shape != (3, *pixels.shape[:2]):
                return None
            errors = np.abs((wanted.transpose(1, 2, 0) * std + mean) * 255 - pixels)
            if not errors.mean() <= _LARGEST_MEAN_ERROR:
                return None
        fits = not (crop and resize) or all(np.greater_equal(resize, crop))
        return given if fits else None


def numbers(values: float | Sequence[float]) -> list[float]:
    return [float(value) for value in np.atleast_1d(values)]
