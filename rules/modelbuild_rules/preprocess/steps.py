"""What the steps of `preprocess` take and report."""

from dataclasses import dataclass
from typing import Literal

from modelbuild_rules.shared.contracts import Arguments, Results


@dataclass(frozen=True, kw_only=True)
class PreprocessArguments(Arguments):
    input: str | None = None
    #: The shorter side alone, or height and width.
    resize: list[int] | None = None
    letterbox: tuple[int, int] | None = None
    fill: int | None = None
    crop: tuple[int, int] | None = None
    crop_offset: Literal["round", "floor"]
    interpolation: str
    mean: list[float] | None = None
    std: list[float] | None = None
    bgr: bool


@dataclass(frozen=True, kw_only=True)
class PreprocessResults(Results):
    #: Each input's type and shape, by name.
    inputs: dict[str, str]
