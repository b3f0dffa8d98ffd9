"""Reads how a model generates from its configuration, and picks out the files that travel with it."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelbuild.api import ActionError, Context
from modelbuild.runtime.api import TOKENIZER_FILES
from modelbuild_compiler.feedback import Generation

if TYPE_CHECKING:
    from modelbuild_rules.onnx.generation.decoder import Decoder

_FILE = "generation_config.json"
#: Settings that would change greedy tokens, with the values at which they do nothing.
_NOT_HONOURED = {
    **dict.fromkeys(("num_beams", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "return_timestamps", "stop_strings"), None),
}


def extract(context: Context) -> None:
    for name in (_FILE, *TOKENIZER_FILES):
        if (path := context.input("config") / name).is_file():
            shutil.copyfile(path, context.out / name)


def generation_of(context: Context, decoder: "Decoder", vocabulary: int, folder: Path) -> Generation:
    from transformers import GenerationConfig

    config = decoder.model.config.get_text_config()
    try:
        settings = GenerationConfig.from_pretrained(folder) if (folder / _FILE).is_file() else None
    except (OSError, ValueError, TypeError) as error:
        raise ActionError(f"{_FILE} cannot be read: {error}") from None
    given = {
        k: v for k, v in (settings or decoder.model.generation_config).to_dict().items() if v is not None
    }
    if ignored := [name for name, idle in _NOT_HONOURED.items() if given.get(name) and given[name] != idle]:
        context.warn(f"the model's settings have {', '.join(ignored)}, which a library does not honour")

    def tokens(name: str) -> list[int]:
        listed = given.get(name, [])
        return [n for n in (listed if isinstance(listed, list) else [listed]) if 0 <= n < vocabulary]

    def limit(*names: str) -> int | None:
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    positions = limit("max_target_positions", "max_position_embeddings")
    is_text = decoder.source == "input_ids"
    return Generation(
        tokens=decoder.tokens,
        source=decoder.source,
        vocabulary=vocabulary,
        positions=positions,
        source_positions=(limit("max_source_positions", "max_position_embeddings") or 2**20)
        if is_text
        else None,
        start=_start(given, tokens("decoder_start_token_id") or tokens("bos_token_id"))
        if decoder.source
        else [],
        stop_tokens=tokens("eos_token_id"),
        suppressed=tokens("suppress_tokens"),
        suppressed_first=tokens("begin_suppress_tokens"),
        forced_first=next(iter(tokens("forced_bos_token_id")), None),
        forced_last=next(iter(tokens("forced_eos_token_id")), None),
        min_length=given.get("min_length", 0),
        min_new_tokens=given.get("min_new_tokens", 0),
        repetition_penalty=float(given.get("repetition_penalty", 1)),
        no_repeat_ngram_size=given.get("no_repeat_ngram_size", 0),
    )


def _start(given: dict[str, Any], first: list[int]) -> list[list[int]]:
    """Speech models follow the first token with a language, a task, and that they want no timestamps."""
    if not first:
        raise ActionError("the model's settings have no decoder_start_token_id")
    languages, task = given.get("lang_to_id", {}), given.get("task")
    if language := given.get("language", "").lower():
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        name = language if language in languages else f"<|{TO_LANGUAGE_CODE.get(language, language)}|>"
        if name not in languages:
            raise ActionError(f"{_FILE} has the language '{language}', which the model lacks")
        languages, task = {name: languages[name]}, task or "transcribe"
    choices = sorted(languages.values())
    forced = [choices if token is None else [token] for _, token in given.get("forced_decoder_ids", [])]
    if task and "task_to_id" in given:
        forced = [choices, [given["task_to_id"][task]]]
    forced = forced or [choices]
    if "no_timestamps_token_id" in given and [given["no_timestamps_token_id"]] not in forced:
        forced.append([given["no_timestamps_token_id"]])
    return [first, *filter(None, forced)]
