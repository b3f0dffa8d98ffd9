"""What a model's files say, and a library does not do."""

from collections.abc import Iterator
from typing import Any

from modelbuild_rules.cli.init.sentences import MODULES
from modelbuild_rules.cli.init.sources import Files, Saved
from modelbuild_rules.shared.checkpoints.adapters import ADAPTER_CONFIG

TOKENIZER = "tokenizer.json"
_TOKENIZERS = (TOKENIZER, "tokenizer_config.json", "vocab.txt", "spiece.model")


def on_checkpoint(saved: Saved, inputs: list[str]) -> Iterator[str]:
    config, files = saved.config, saved.files
    yield from _on_inputs(files, saved.preprocessor, inputs)
    if "auto_map" in config:
        yield "config.json names code in `auto_map`. That is never run, so results may differ."
    if "quantization_config" in config:
        yield "config.json's `quantization_config` is not applied. Prefer the float model, and `quantize`."
    if config and files.has(ADAPTER_CONFIG):
        yield "An adapter lies beside the model. To merge it, name it as the `adapter` of //model:weights."
    if activation := _reranker_activation(config):
        yield f"CrossEncoder.predict() applies {activation} to `logits`, and the library does not."


def on_generator(files: Files) -> Iterator[str]:
    if not files.has(TOKENIZER):
        yield f"There is no {TOKENIZER} beside the model, so the library takes and gives only token ids."
    if files.table("generation_config.json").get("do_sample"):
        yield "The model's settings ask for sampling. A library is greedy unless it is given a temperature."


def on_graph(
    files: Files, preprocessor: dict[str, Any], voice: dict[str, Any], inputs: list[str], outputs: list[str]
) -> Iterator[str]:
    yield from _on_inputs(files, preprocessor, inputs)
    if "pixel_values" in inputs and preprocessor:
        yield "The library takes what the model's image processor gives, and not a photo."
    if "last_hidden_state" in outputs and "sentence_embedding" not in outputs:
        listed = f", though {MODULES} lists some" * files.has(MODULES)
        yield f"The file gives each token's state, with no pooling or normalization{listed}."
    if "phoneme_id_map" in voice:
        yield "The library takes the ids of phonemes, which the voice's JSON file lists, and not text."


def _on_inputs(files: Files, preprocessor: dict[str, Any], inputs: list[str]) -> Iterator[str]:
    if "input_ids" in inputs and any(map(files.has, _TOKENIZERS)):
        yield "The library takes token ids, as the model's own tokenizer gives them, and truncates nothing."
    rate = f" at {preprocessor['sampling_rate']} Hz" if "sampling_rate" in preprocessor else ""
    if "input_features" in inputs or ("input_values" in inputs and "num_mel_bins" in preprocessor):
        yield f"The library takes what the model's feature extractor makes of audio{rate}, and not the audio."
    elif "input_values" in inputs and preprocessor:
        scaled = ", scaled to zero mean and unit variance as its feature extractor does"
        yield f"Give the library audio{rate}{scaled * bool(preprocessor.get('do_normalize', True))}."


def _reranker_activation(config: dict[str, Any]) -> str | None:
    settings = config.get("sentence_transformers")
    named = settings.get("activation_fn") if isinstance(settings, dict) else None
    name = str(named or config.get("sbert_ce_default_activation_function") or "").rpartition(".")[2]
    is_scorer = len(config.get("id2label") or ()) == 1 and "SequenceClassification" in str(
        config.get("architectures")
    )
    return None if name == "Identity" else name or ("Sigmoid" if is_scorer else None)
