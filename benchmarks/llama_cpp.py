"""llama.cpp as a peer: a Llama checkpoint in its format, its speed and its perplexity."""

import json
import re
import subprocess
import time
from pathlib import Path

import gguf
import numpy as np

CHUNK = 512


def convert(model, tokenizer_file: Path, path: Path) -> None:
    """A `LlamaForCausalLM` with SmolLM's kind of tokenizer, as float32."""
    config, tokenizer = model.config, json.loads(tokenizer_file.read_bytes())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    vocabulary = tokenizer["model"]["vocab"]
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # It rotates neighbours, where `transformers` rotates the two halves of a head.
            values = (
                values.reshape(-1, 2, config.head_dim // 2, values.shape[1])
                .swapaxes(1, 2)
                .reshape(values.shape)
            )
        writer.add_tensor(names.get_name(name, (".weight",)), np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def watched(command: list) -> tuple[str, int]:
    """What a program prints, which must fit a pipe, and its peak memory."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        while process.poll() is None:
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = int(found[1]) * 1024
            time.sleep(0.1)
        if process.returncode:
            raise RuntimeError(f"{command[0]} ended with {process.returncode}")
        return process.stdout.read(), peak


def speed(programs: Path, model: Path, flash: int) -> tuple[float, float, int]:
    """Tokens a second for a prompt of 128 and for the 128 after it, and the peak memory."""
    command = [programs / "llama-bench", "-m", model, "-t", "2", "-r", "3", "-fa", str(flash), "-o", "json"]
    runs = [watched([*command, *sizes.split()]) for sizes in ("-p 128 -n 0", "-p 0 -n 128 -d 128")]
    return *(json.loads(printed)[0]["avg_ts"] for printed, _ in runs), max(peak for _, peak in runs)


def perplexity(programs: Path, model: Path, text: Path, chunks: int) -> float:
    """Of the second half of each chunk."""
    options = ["-m", model, "-f", text, "-t", "2", "-c", str(CHUNK), "--chunks", str(chunks), "--no-escape"]
    done = subprocess.run(
        [programs / "llama-perplexity", *options], capture_output=True, text=True, check=True
    )
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])
