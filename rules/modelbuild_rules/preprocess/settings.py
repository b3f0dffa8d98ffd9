"""Settles the attributes against the model's input: which axes are which, and what size it must get."""

from dataclasses import dataclass

import numpy as np

from modelbuild.api import ActionError, suggest
from modelbuild_rules.preprocess.steps import PreprocessArguments
from modelbuild_rules.shared.checks.signature import InputSpec, Signature
from modelbuild_rules.shared.photos import LETTERBOX_FILL, Fitting


@dataclass(frozen=True)
class Settings:
    #: The input as the model itself takes it.
    spec: InputSpec
    fitting: Fitting
    channels_first: bool
    channels: int
    bgr: bool
    mean: np.ndarray
    std: np.ndarray

    @property
    def has_batch(self) -> bool:
        return len(self.spec.shape) == 4

    @property
    def sides(self) -> tuple[int | str, ...]:
        """The model's height and width."""
        return self.spec.shape[-2:] if self.channels_first else self.spec.shape[-3:-1]


def settle(args: PreprocessArguments, signature: Signature) -> Settings:
    spec = _image_input(args.input, signature)
    if len(spec.shape) == 4 and isinstance(spec.shape[0], int) and spec.shape[0] != 1:
        raise ActionError(f"'{spec.name}' is {spec}, and a photo is one image. Export it with a batch of 1.")
    channels_first = spec.shape[-3] in (1, 3)
    channels = int(spec.shape[-3 if channels_first else -1])
    sides = spec.shape[-2:] if channels_first else spec.shape[-3:-1]
    if spec.dtype.kind != "f" and (args.mean or args.std):
        raise ActionError(
            f"'{spec.name}' is {spec}, which takes the pixels as they are, without `mean` or `std`"
        )
    mean, std = np.array(args.mean or [0], np.float32), np.array(args.std or [1], np.float32)
    if not {mean.size, std.size} <= {1, channels}:
        raise ActionError(f"`mean` and `std` need one value, or one for each channel of {spec}")

    resize, crop = args.resize or [], args.crop
    if len(resize) == 1 and not crop and isinstance(sides[0], int) and isinstance(sides[1], int):
        crop = sides[0], sides[1]
        if max(crop) > resize[0]:
            raise ActionError(f"resize = {resize[0]} leaves too little for '{spec.name}', which is {spec}")
    fitting = Fitting(
        shorter=resize[0] if len(resize) == 1 else None,
        stretch=(resize[0], resize[1]) if len(resize) == 2 else None,
        letterbox=args.letterbox,
        crop=crop,
        crop_offset=args.crop_offset,
        interpolation=args.interpolation,
        fill=(LETTERBOX_FILL if args.fill is None else args.fill) if args.letterbox else 0,
    )
    if window := fitting.window:
        if any(isinstance(side, int) and side != size for side, size in zip(sides, window, strict=True)):
            raise ActionError(
                f"the photo would become {window[0]} by {window[1]}, but '{spec.name}' is {spec}"
            )
    elif fitting.shorter and (any(isinstance(side, int) for side in sides) or sides[0] == sides[1]):
        raise ActionError(f"'{spec.name}' is {spec}, which does not take all proportions. Set `crop`.")
    return Settings(spec, fitting, channels_first, channels, args.bgr, mean, std)


def _image_input(name: str | None, signature: Signature) -> InputSpec:
    specs = {spec.name: spec for spec in signature.inputs}
    if name is None:
        images = [spec for spec in signature.inputs if _is_image(spec)]
        if len(images) != 1:
            listed = ", ".join(f"'{spec.name}' {spec}" for spec in signature.inputs)
            raise ActionError(f"set `input` to the model's image. Its inputs are {listed}.")
        return images[0]
    if name not in specs:
        raise ActionError(f"input: the model has no input '{name}'. {suggest(name, specs)}")
    if not _is_image(specs[name]):
        raise ActionError(
            f"'{name}' is {specs[name]}, and no image: that is floats or uint8, with an axis of 1 or 3 "
            "channels before or after its height and width, and perhaps a batch first."
        )
    return specs[name]


def _is_image(spec: InputSpec) -> bool:
    is_pixels = spec.dtype.kind == "f" or spec.dtype == np.uint8
    return is_pixels and len(spec.shape) in (3, 4) and bool({spec.shape[-3], spec.shape[-1]} & {1, 3})
