"""The `preprocess` rule: gives an ONNX model an input that is a photo, and compares it with Pillow."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from modelbuild.api import BadAttribute, Dep, Needs, Output, Planning, PythonRule, Step
from modelbuild_rules.preprocess.steps import PreprocessArguments
from modelbuild_rules.shared.checks.attributes import ONNX_PRELOAD, ONNX_TOOLS, Check
from modelbuild_rules.shared.checks.views import CHECK_VIEWS

Pixels = Annotated[int, Field(ge=1, le=16384)]
Pair = Annotated[list[Pixels], Field(min_length=2, max_length=2)]
SideOrPair = Annotated[
    Annotated[Pixels, Tag("<side>")] | Annotated[Pair, Tag("<pair>")],
    Discriminator(lambda value: "<pair>" if isinstance(value, list) else "<side>"),
]
Finite = Annotated[float, Field(allow_inf_nan=False)]


class Preprocess(PythonRule):
    """Puts resizing, cropping and normalization into an ONNX model, which then takes a uint8 photo."""

    rule: ClassVar[str] = "preprocess"
    provides: ClassVar[str] = "onnx"
    metric_views = CHECK_VIEWS

    model: Annotated[Dep, Needs("onnx")]
    """An `onnx`, `onnx_file` or `quantize` target."""
    input: Annotated[str, Field(min_length=1)] | None = None
    """The input that becomes a photo. The default is the only one that could be an image."""
    resize: SideOrPair | None = None
    """The length of the shorter side, or [height, width] to stretch to."""
    letterbox: SideOrPair | None = None
    """[height, width]. The whole photo is fitted inside, in the centre, with its proportions kept."""
    fill: Annotated[int, Field(ge=0, le=255)] | None = None
    """The grey of a letterbox's borders. The default is 114."""
    crop: SideOrPair | None = None
    """What is cut from the centre: a square's side, or [height, width]."""
    crop_offset: Literal["round", "floor"] = "round"
    """How an odd margin is halved: `round` as torchvision and timm do, or `floor` as transformers does."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    """Pillow's filter of that name."""
    mean: Annotated[list[Finite], Field(min_length=1, max_length=3)] | None = None
    """Subtracted from each of the model's channels, after pixels are scaled to lie between 0 and 1."""
    std: Annotated[list[Annotated[Finite, Field(gt=0)]], Field(min_length=1, max_length=3)] | None = None
    """Divides each channel, after `mean`."""
    bgr: bool = False
    """The model takes blue first. The photo is RGB all the same."""
    check: Check = Field(default_factory=Check)
    """What the result must satisfy when it is compared with Pillow and then `model`."""

    def steps(self, planning: Planning) -> list[Step]:
        resize, crop = [self.resize] if isinstance(self.resize, int) else self.resize, _pair(self.crop)
        if self.letterbox and (resize or crop):
            raise BadAttribute(
                "letterbox", "a letterbox holds the whole photo, and takes no `resize` or `crop`"
            )
        if self.fill is not None and not self.letterbox:
            raise BadAttribute("fill", "`fill` is for the borders of a `letterbox`")
        if crop and resize and (crop[0] > resize[0] or crop[1] > resize[-1]):
            raise BadAttribute("crop", "`crop` is cut from the resized photo, so it cannot be larger")
        args = PreprocessArguments(
            input=self.input,
            resize=resize,
            letterbox=_pair(self.letterbox),
            fill=self.fill,
            crop=crop,
            crop_offset=self.crop_offset,
            interpolation=self.interpolation,
            mean=self.mean,
            std=self.std,
            bgr=self.bgr,
        )
        prepend = Step(
            "prepend",
            "modelbuild_rules.preprocess.prepend:prepend",
            args=args.json(),
            inputs={"model": self.model},
            tools=(*ONNX_TOOLS, "pillow"),
            preload=ONNX_PRELOAD,
        )
        check = replace(
            prepend,
            name="check",
            function="modelbuild_rules.preprocess.verify:verify",
            inputs={"model": self.model, "preprocessed": Output("prepend")},
            publish=False,
        )
        return [prepend, self.check.attach(check, self, planning)]


def _pair(size: int | list[int] | None) -> tuple[int, int] | None:
    return None if size is None else (size, size) if isinstance(size, int) else (size[0], size[1])
