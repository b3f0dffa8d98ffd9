"""Reads a folder of images as samples. Sub-folders are classes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from modelbuild.api import ActionError
from modelbuild_rules.dataset.steps import Preprocessing
from modelbuild_rules.shared.checks import ragged
from modelbuild_rules.shared.checks.samples import LABELS, Feed, spread
from modelbuild_rules.shared.photos import LETTERBOX_FILL, Fitting

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def read_images(folder: Path, settings: Preprocessing, limit: int | None) -> Feed:
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES)
    files = sorted(file for file in found if not any(part.startswith(".") for part in file.parts))
    if not files:
        raise ActionError(f"`path` is a folder without images ({', '.join(sorted(_SUFFIXES))})")
    kept = spread({"index": np.arange(len(files)), **_labels(files)}, limit)
    files = [files[index] for index in kept.pop("index")]

    is_grey = not settings.raw and all(_is_grey(folder, file) for file in files)
    channels = settings.channels or (1 if is_grey else 3)
    mean, std = np.array(settings.mean or [0], np.float32), np.array(settings.std or [1], np.float32)
    if not {mean.size, std.size} <= {1, channels}:
        raise ActionError(
            f"images.mean and images.std need one value, or one for each of {channels} channels"
        )
    samples: list[np.ndarray] = []
    for file in files:
        with _opened(folder, file) as image:
            pixels = _pixels(image, channels, settings)
        if settings.raw:
            samples.append(np.round(pixels * 255).clip(0, 255).astype(np.uint8))
        else:
            samples.append((pixels - mean) / std)
    if settings.layout == "chw":
        samples = [sample.transpose(2, 0, 1) for sample in samples]
    # arr_0 is NumPy's name for a first array without one, and binds to a model's first input.
    return {settings.input or "arr_0": ragged.stacked(samples), **kept}


def _labels(files: list[Path]) -> Feed:
    """A folder named by a number is that class. Otherwise the classes count up in sorted order."""
    loose = [file for file in files if len(file.parts) == 1]
    if len(loose) == len(files):
        return {}
    if loose:
        raise ActionError(f"{loose[0]} has no class, while the images in sub-folders do. Move it into one.")
    classes = sorted({file.parts[0] for file in files})
    are_numbers = all(name.isdecimal() for name in classes)
    numbers = {name: int(name) if are_numbers else index for index, name in enumerate(classes)}
    return {LABELS: np.array([numbers[file.parts[0]] for file in files], np.int64)}


@contextmanager
def _opened(folder: Path, file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(folder / file) as image:
            yield image
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        reason = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ActionError(f"{file} cannot be read as an image: {reason}") from None


def _is_grey(folder: Path, file: Path) -> bool:
    with _opened(folder, file) as image:
        return Image.getmodebase(image.mode) == "L" and image.mode != "P"


def _fitting(settings: Preprocessing) -> Fitting:
    shorter = settings.resize
    return Fitting(
        shorter=shorter,
        stretch=None if shorter else settings.size,
        letterbox=settings.letterbox,
        crop=settings.size or (shorter, shorter) if shorter and settings.crop else None,
        crop_offset=settings.crop_offset or "round",
        interpolation=settings.interpolation,
        fill=LETTERBOX_FILL if settings.fill is None else settings.fill,
    )


def _pixels(image: Image.Image, channels: int, settings: Preprocessing) -> np.ndarray:
    """Height, width and channel, from 0 to 1."""
    image = ImageOps.exif_transpose(image)
    # Converting 16 bits to 8 would clip them rather than scale them.
    is_deep = image.mode.startswith("I")
    image = image.convert("F" if is_deep else "L" if channels == 1 else "RGB")
    image = _fitting(settings).apply(image)
    pixels = np.atleast_3d(np.asarray(image, np.float32)) / (65535 if is_deep else 255)
    return np.broadcast_to(pixels, (*pixels.shape[:2], channels))
