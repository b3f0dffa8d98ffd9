"""What the step of `dataset` takes and reports."""

from dataclasses import dataclass
from typing import Any, Literal

from modelbuild_rules.shared.contracts import Arguments, Results


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The `images` table."""

    input: str | None = None
    size: tuple[int, int] | None = None
    resize: int | None = None
    crop: bool = True
    crop_offset: Literal["round", "floor"] | None = None
    letterbox: tuple[int, int] | None = None
    fill: int | None = None
    interpolation: str = "bilinear"
    raw: bool = False
    channels: int | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    layout: Literal["chw", "hwc"] = "chw"


@dataclass(frozen=True, kw_only=True)
class DatasetArguments(Arguments):
    loader: str | None = None
    args: dict[str, Any]
    images: Preprocessing | None = None
    limit: int | None = None


@dataclass(frozen=True, kw_only=True)
class DatasetResults(Results):
    samples: int
    #: Each array's type and shape, by name.
    arrays: dict[str, str]
