"""The `dataset` rule: samples for calibration and checks, from arrays, images or a loader function."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, JsonValue, model_validator

from modelbuild.api import Attributes, BadAttribute, Planning, PythonName, PythonRule, SourcePath, Step
from modelbuild_rules.dataset.steps import DatasetArguments, Preprocessing
from modelbuild_rules.shared.contracts import from_json

Pixels = Annotated[int, Field(ge=1, le=16384)]


class Images(Attributes):
    """How the files of an image folder become samples."""

    input: Annotated[str, Field(min_length=1)] | None = None
    """The model input that they are for. The default is the first."""
    size: Annotated[list[Pixels], Field(min_length=2, max_length=2)] | None = None
    """Height and width. The default is the images' own."""
    resize: Pixels | None = None
    """Scale the shorter side to this and cut `size` from the centre, instead of stretching to `size`."""
    crop: bool = True
    """With `resize`, false keeps the whole image and so its proportions."""
    crop_offset: Literal["round", "floor"] | None = None
    """How an odd margin is halved: by default `round`, as torchvision does, or `floor` as transformers."""
    letterbox: Annotated[list[Pixels], Field(min_length=2, max_length=2)] | None = None
    """Height and width, inside which the whole image is fitted with its proportions kept."""
    fill: Annotated[int, Field(ge=0, le=255)] | None = None
    """The grey of a letterbox's borders. The default is 114."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    """Pillow's filter of that name."""
    raw: bool = False
    """Keep the pixels as uint8 [height, width, 3], for a model that scales them itself."""
    channels: Literal[1, 3] | None = None
    """The default is 1 if every image is grey, else 3 (RGB)."""
    mean: Annotated[list[Annotated[float, Field(allow_inf_nan=False)]], Field(min_length=1)] | None = None
    """Subtracted from each channel, after pixels are scaled to lie between 0 and 1."""
    std: Annotated[list[Annotated[float, Field(gt=0, allow_inf_nan=False)]], Field(min_length=1)] | None = (
        None
    )
    """Divides each channel, after `mean`."""
    layout: Literal["chw", "hwc"] | None = None
    """The default is `chw`, or `hwc` for raw images."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.raw and (self.mean or self.std):
            raise ValueError("raw images are not normalized, so they take no `mean` or `std`")
        if not self.crop and (self.size or not self.resize):
            raise ValueError("crop = false goes with `resize`, and without `size`")
        if self.letterbox and (self.size or self.resize):
            raise ValueError("a letterbox holds the whole image, and takes no `size` or `resize`")
        if self.fill is not None and not self.letterbox:
            raise ValueError("`fill` is for the borders of a `letterbox`")
        return self

    def preprocessing(self) -> Preprocessing:
        layout = self.layout or ("hwc" if self.raw else "chw")
        return from_json(Preprocessing, {**self.model_dump(), "layout": layout})


class Dataset(PythonRule):
    """Samples, keyed by input name, with optional labels."""

    rule: ClassVar[str] = "dataset"
    provides: ClassVar[str] = "dataset"

    path: SourcePath | None = None
    """An `.npz` file keyed by input name, or a folder of images."""
    loader: PythonName | None = None
    """`file.py:function` that returns a dict of arrays, or yields one dict for each sample."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for `loader`."""
    images: Images | None = None
    limit: Annotated[int, Field(ge=1)] | None = None
    """The most samples to keep."""

    def steps(self, planning: Planning) -> list[Step]:
        if (self.path is None) == (self.loader is None):
            raise BadAttribute(
                "loader" if self.loader else "path", "a dataset needs either `path` or `loader`"
            )
        if self.args and not self.loader:
            raise BadAttribute("args", "`args` are for a `loader`, and this dataset has a `path`")
        if self.images and not self.path:
            raise BadAttribute(
                "images", "`images` describes a folder in `path`, and this dataset has a `loader`"
            )
        if self.images and self.images.resize and self.images.resize < max(self.images.size or [0]):
            raise BadAttribute(
                "images.resize", "`size` is cut from the resized image, so it cannot be larger"
            )
        args = DatasetArguments(
            loader=self.loader.text if self.loader else None,
            args=self.args,
            images=self.images.preprocessing() if self.images else None,
            limit=self.limit,
        )
        step = Step(
            "read",
            "modelbuild_rules.dataset.collect:collect",
            args.json(),
            tools=["numpy", "pillow"],
        )
        if self.loader:
            return [replace(step, user_code=self.user_code(planning), env=self.env)]
        assert self.path
        return [replace(step, inputs={"path": self.path}, links=["path"])]
