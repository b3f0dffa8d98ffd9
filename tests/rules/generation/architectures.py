"""Tiny `transformers` generators, with seeded weights so large that each token depends on those before."""

import json

import tokenizers
import torch
import transformers

VOCABULARY = 97
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LLAMA = {
    **_TOKENS,
    **{"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256},
}
_BART = {
    **_TOKENS,
    **{"d_model": 32, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "init_std": 0.3},
    **{"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2},
}
#: The class, its configuration and its settings for generating.
ARCHITECTURES = {
    # Grouped heads, rotary positions, a sliding window and tied embeddings.
    "mistral": ("CausalLM", {**_LLAMA, "sliding_window": 9, "tie_word_embeddings": True}, {}),
    "gpt2": ("CausalLM", {**_TOKENS, "n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}, {}),
    # Its attention is its own, with ALiBi.
    "bloom": (
        "CausalLM",
        {**_TOKENS, "hidden_size": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.3},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_new_tokens": 3, "forced_eos_token_id": 2},
    ),
    "t5": (
        "Seq2SeqLM",
        {
            **_TOKENS,
            "d_model": 32,
            "d_kv": 8,
            "d_ff": 48,
            "num_layers": 1,
            "num_heads": 4,
            "decoder_start_token_id": 0,
        },
        {"forced_bos_token_id": 5, "no_repeat_ngram_size": 1},
    ),
    "whisper": (
        "SpeechSeq2Seq",
        {
            **_BART,
            "num_mel_bins": 8,
            "max_source_positions": 50,
            "max_target_positions": 64,
            "decoder_start_token_id": 90,
        },
        {
            **{
                "lang_to_id": {"<|en|>": 91, "<|de|>": 92, "<|fr|>": 93},
                "task_to_id": {"transcribe": 94, "translate": 95},
            },
            **{
                "no_timestamps_token_id": 96,
                "is_multilingual": True,
                "forced_decoder_ids": [[1, None], [2, 94]],
            },
            **{"suppress_tokens": list(range(70, 97)), "begin_suppress_tokens": [2, 3, 4]},
        },
    ),
}


def add_tokenizer(folder, **settings):
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save(name, folder):
    """Writes a checkpoint, and returns the model and the name of its class."""
    kind, config, settings = ARCHITECTURES[name]
    torch.manual_seed(0)
    factory = getattr(transformers, f"AutoModelFor{kind}")
    model = factory.from_config(
        transformers.AutoConfig.for_model(name, **config), attn_implementation="eager"
    )
    for key, value in {**settings, "_from_model_config": False}.items():
        setattr(model.generation_config, key, value)
    model.save_pretrained(folder)
    return model.eval(), f"transformers:{factory.__name__}"
