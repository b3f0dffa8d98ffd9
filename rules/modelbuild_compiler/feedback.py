"""What a graph carries from one call to the next, and how it generates. Both are kept in its metadata.

Importing this module does not import TVM.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import onnx

from modelbuild_compiler.dims import Dims, SizeRange
from modelbuild_compiler.errors import CompileError, DimensionError

KEY, VERSION = "modelbuild.feedback", 1
#: A generator's dimensions: the tokens of one call, those in the cache before it, and the encoder's.
TOKENS, PAST, SOURCE = "tokens", "past", "source"
#: What a build file gives in the place of `PAST`: the most tokens that the cache holds.
CONTEXT = "context"

_USUAL_CONTEXT = 2048
#: A longer prompt is taken in several calls, which bounds the arena.
_MOST_TOKENS = 128
_USUAL_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class Generation:
    """The graph takes tokens [1, n], and gives the logits [1, 1, vocabulary] after the last."""

    #: The names of the inputs. Only a model with an encoder has a `source`.
    tokens: str
    source: str | None = None
    vocabulary: int
    #: The most tokens that the model can place, if it has a limit. The second is the encoder's.
    positions: int | None = None
    source_positions: int | None = None
    #: What a decoder starts from. Where there are several tokens, such as languages, it picks the likeliest.
    start: list[list[int]] = field(default_factory=list)
    #: The rest mean what they do in a `generation_config.json`, from which they come.
    stop_tokens: list[int] = field(default_factory=list)
    suppressed: list[int] = field(default_factory=list)
    suppressed_first: list[int] = field(default_factory=list)
    forced_first: int | None = None
    forced_last: int | None = None
    min_length: int = 0
    min_new_tokens: int = 0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0

    def __post_init__(self) -> None:
        """A file from elsewhere may hold anything, and these go into C and index the logits."""
        forced = [token for token in (self.forced_first, self.forced_last) if token is not None]
        lists = [*self.start, self.stop_tokens, self.suppressed, self.suppressed_first, forced]
        if not all(type(n) is int and 0 <= n < self.vocabulary for tokens in lists for n in tokens):
            raise ValueError("a token is outside the vocabulary")
        counts = (self.vocabulary, self.min_length, self.min_new_tokens, self.no_repeat_ngram_size)
        if not all(type(n) is int and 0 <= n < 2**31 for n in counts) or not all(self.start):
            raise ValueError("a count is not valid")
        if not 0 < self.repetition_penalty < 1e30:
            raise ValueError("repetition_penalty is not a positive number")

    def dims(self, given: Dims) -> dict[str, int | SizeRange]:
        """The graph's dimensions, from a build file's."""
        if PAST in given:
            raise DimensionError(f"dims.{PAST} follows from dims.{CONTEXT}; give that instead")
        context = _most(given, CONTEXT, self.positions, _USUAL_CONTEXT)
        tokens = min(context, _most(given, TOKENS, None, _MOST_TOKENS))
        if context < len(self.start) + 2 or not tokens:
            raise DimensionError(f"dims.{CONTEXT} = {context} leaves no room to generate")
        dims = {name: size for name, size in given.items() if name != CONTEXT}
        dims[TOKENS] = SizeRange(1, tokens, min(tokens, _USUAL_TOKENS))
        dims[PAST] = SizeRange(0, context - 1, min(context - 1, 2 * _USUAL_TOKENS))
        if self.source_positions:
            source = _most(given, SOURCE, self.source_positions, _USUAL_CONTEXT)
            if not isinstance(given.get(SOURCE), SizeRange):
                dims[SOURCE] = SizeRange(1, max(1, source), max(1, min(source, _USUAL_TOKENS)))
        return dims


def _most(given: Dims, name: str, limit: int | None, usual: int) -> int:
    size = given.get(name, min(usual, limit or usual))
    most = size if isinstance(size, int) else size.max
    if limit and most > limit:
        raise DimensionError(f"dims.{name} is {most}, but the model has only {limit} positions")
    return most


@dataclass(frozen=True)
class Feedback:
    #: For each input that is state, the output that feeds it in the next call.
    state: Mapping[str, str] = field(default_factory=dict)
    #: A generator's state is its caches, which grow along `PAST`. Any other starts as zeros.
    generation: Generation | None = None

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Feedback":
        text = next((entry.value for entry in model.metadata_props if entry.key == KEY), None)
        if text is None:
            return cls()
        try:
            document: dict[str, Any] = json.loads(text)
            if document["version"] != VERSION:
                raise ValueError(f"it is version {document['version']}, and this is version {VERSION}")
            return cls(
                dict(document["state"]), document["generation"] and Generation(**document["generation"])
            )
        except (ValueError, KeyError, TypeError) as error:
            raise CompileError(f"the model's metadata {KEY} cannot be read: {error}") from None

    def with_state(self, more: Mapping[str, str]) -> "Feedback":
        return replace(self, state={**self.state, **more})

    def store(self, model: onnx.ModelProto) -> None:
        for position in reversed(range(len(model.metadata_props))):
            if model.metadata_props[position].key == KEY:
                del model.metadata_props[position]
        if self.state:
            model.metadata_props.add(key=KEY, value=json.dumps({"version": VERSION, **asdict(self)}))

    def dims(self, given: Dims) -> Dims:
        return self.generation.dims(given) if self.generation else given
