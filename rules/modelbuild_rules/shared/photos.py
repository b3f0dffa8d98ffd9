"""How a photo is fitted to a model, as Pillow does it: for image folders, and as `preprocess`'s reference."""

from dataclasses import dataclass
from typing import Literal

from PIL import Image

#: The grey that YOLO models are trained with.
LETTERBOX_FILL = 114


@dataclass(frozen=True, kw_only=True)
class Fitting:
    """At most one of `shorter`, `stretch` and `letterbox`, and then `crop`. Pairs are height and width."""

    shorter: int | None = None
    stretch: tuple[int, int] | None = None
    letterbox: tuple[int, int] | None = None
    crop: tuple[int, int] | None = None
    #: Where the margins of a crop cannot be equal.
    crop_offset: Literal["round", "floor"] = "round"
    interpolation: str = "bilinear"
    #: The value, from 0 to 255, of what lies outside the photo.
    fill: int = 0

    @property
    def window(self) -> tuple[int, int] | None:
        """The size of the result, if that is the same for every photo."""
        return self.letterbox or self.crop or self.stretch

    def resized(self, height: int, width: int) -> tuple[int, int]:
        if self.shorter:
            side = min(height, width)
            return height * self.shorter // side, width * self.shorter // side
        if self.letterbox:
            rows, columns = self.letterbox
            return (
                max(1, min(rows, round(height * columns / width))),
                max(1, min(columns, round(width * rows / height))),
            )
        return self.stretch or (height, width)

    def apply(self, image: Image.Image) -> Image.Image:
        size = self.resized(image.height, image.width)
        # The order decides roundings. Left to itself, Pillow 13 takes the rows of a tall photo first.
        for rows in (image.height, size[0]):
            image = image.resize((size[1], rows), Image.Resampling[self.interpolation.upper()])
        if not (window := self.window):
            return image
        top, left = map(self._offset, size, window)
        fill = self.fill * 257 if image.mode == "F" else (self.fill,) * len(image.getbands())
        canvas = Image.new(image.mode, window[::-1], fill)
        canvas.paste(image, (-left, -top))
        return canvas

    def _offset(self, size: int, window: int) -> int:
        if self.letterbox:
            return -((window - size) // 2)
        return round((size - window) / 2) if self.crop_offset == "round" else (size - window) // 2
