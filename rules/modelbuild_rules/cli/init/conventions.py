"""The sizes that the files of `transformers` state, whether the model is PyTorch's or was exported."""

from collections.abc import Mapping
from typing import Any

from modelbuild_compiler.dims import SizeRange
from modelbuild_rules.shared.checks.samples import SAMPLE_RATE

#: Memory is planned for the longest input, and attention's grows with its square.
_USUAL_TOKENS, _UNSTATED_TOKENS, _MOST_TOKENS = 32, 512, 2048
_USUAL_SECONDS, _MOST_SECONDS = 4, 30
_POSITIONS = ("max_target_positions", "max_position_embeddings", "n_positions")


def token_range(config: Mapping[str, Any], most: int | None = None) -> SizeRange:
    stated = (size for size in map(config.get, _POSITIONS) if isinstance(size, int) and size > 0)
    longest = min(next(stated, _UNSTATED_TOKENS), most or _MOST_TOKENS, _MOST_TOKENS)
    return SizeRange(1, longest, min(longest, _USUAL_TOKENS))


def audio_range(preprocessor: Mapping[str, Any]) -> SizeRange:
    rate = preprocessor.get("sampling_rate", SAMPLE_RATE)
    return SizeRange(1, _MOST_SECONDS * rate, _USUAL_SECONDS * rate)


def image_size(config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> list[int] | None:
    """The height and width of what the model's preprocessor gives it."""
    crop = preprocessor.get("crop_size") if preprocessor.get("do_center_crop", True) else None
    for size in crop, preprocessor.get("size"), config.get("image_size"):
        match size:
            case int(side) | {"shortest_edge": int(side)}:
                return [side, side]
            case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
                return [height, width]
    return None
