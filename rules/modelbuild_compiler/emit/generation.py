"""Writes a generator's settings as the C that `c/generate.h` goes by."""

from collections.abc import Iterator, Sequence

from modelbuild_compiler.emit.plan import Plan
from modelbuild_compiler.feedback import PAST, SOURCE, TOKENS, Generation
from modelbuild_compiler.schedule.screening import FIRST_LOGIT, LOGITS


def generation_source(plan: Plan, settings: Generation) -> Iterator[str]:
    places = {symbol.name: position for position, symbol in enumerate(plan.symbols)}
    numbers = {
        "TOKENS": places[TOKENS],
        "PAST": places[PAST],
        "SOURCE": places.get(SOURCE, -1),
        "HAS_SOURCE": int(settings.source is not None),
        "ENCODES": int(plan.encode is not None),
        "SCREENS": int(bool(plan.head)),
        "FIRST_LOGIT": places.get(FIRST_LOGIT, -1),
        "LOGITS": places.get(LOGITS, -1),
        "FORCED_FIRST": -1 if settings.forced_first is None else settings.forced_first,
        "FORCED_LAST": -1 if settings.forced_last is None else settings.forced_last,
        "MIN_LENGTH": settings.min_length,
        "MIN_NEW_TOKENS": settings.min_new_tokens,
        "REPETITION_PENALTY": f"{float(settings.repetition_penalty)!r}f",
        "NO_REPEAT": settings.no_repeat_ngram_size,
        "START_LENGTH": len(settings.start),
    }
    yield from (f"#define MB_{name} ({value})" for name, value in numbers.items())
    yield _tokens("mb_start_tokens", [token for choices in settings.start for token in (*choices, -1)])
    yield _tokens("mb_stop_tokens", settings.stop_tokens)
    yield _tokens("mb_suppressed", settings.suppressed)
    yield _tokens("mb_suppressed_first", settings.suppressed_first)


def _tokens(name: str, tokens: Sequence[int]) -> str:
    """A list ends with -1."""
    return f"static const int32_t {name}[] = {{{', '.join(map(str, [*tokens, -1]))}}};"
