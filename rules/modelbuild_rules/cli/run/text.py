"""`run --text` and `run --audio`: a generator's tokenizer, its chat template and its features of sound."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from modelbuild.api import MachineError, UsageError
from modelbuild.runtime import ModelError
from modelbuild.runtime.api import Manifest, is_library, read_manifest
from modelbuild_rules.shared.libraries.loading import load_here

#: Without `--max-new-tokens`, since some models never stop.
_USUAL_TOKENS = 256


def write(label: str, folder: Path, text: str | None, audio: Path | None, chat: bool, **options: Any) -> None:
    """Prints what the library generates, as it comes."""
    manifest = read_manifest(folder) if is_library(folder) else None
    if not manifest or not manifest.context:
        raise UsageError(f'{label} is not a library that generates. Name a tvm_library of task = "generate".')
    if obstacle := manifest.device.obstacle():
        raise MachineError(f'{label} cannot generate here: {obstacle}. Build it with device = "host".')
    with _extra():
        from tokenizers import Tokenizer
        from tokenizers.decoders import DecodeStream
    tokenizer = Tokenizer.from_file(str(_file(label, folder, manifest, "tokenizer.json")))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    first = manifest.inputs[0]
    if (first.dtype == "int64") != (audio is None):
        wanted = "--text" if audio else "--audio" if first.name == "input_features" else "--input"
        raise UsageError(f"{label} takes '{first.name}'. Give it with {wanted}.")
    if audio:
        prompts = _features(_file(label, folder, manifest, "preprocessor_config.json"), audio)
    else:
        assert text is not None
        conversation = _conversation(folder, manifest, text) if chat else None
        tokens = tokenizer.encode(conversation or text, add_special_tokens=not conversation).ids
        prompts = iter([np.array([tokens], np.int64)])

    model = load_here(folder)
    for prompt in prompts:
        most = options["max_new_tokens"]
        if most is None and len(manifest.inputs) == 1:
            most = max(1, min(_USUAL_TOKENS, manifest.context - prompt.size))
        decoder, count = DecodeStream(skip_special_tokens=True), 0
        try:
            for token in model.stream(**{**options, "max_new_tokens": most, first.name: prompt}):
                count += 1
                print(decoder.step(tokenizer, token) or "", end="", flush=True)
        except ModelError as error:
            raise UsageError(str(error)) from None
        finally:
            print()
        if count == most and options["max_new_tokens"] is None:
            print(f"stopped after {count} tokens; --max-new-tokens asks for more", file=sys.stderr)


@contextmanager
def _extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise MachineError(f"this needs {error.name}. Install modelbuild's extra `generate`.") from None


def _file(label: str, folder: Path, manifest: Manifest, name: str) -> Path:
    if name not in manifest.tokenizer_files:
        raise UsageError(
            f"{label} has no {name}. Its model's `config` must be a folder or checkpoint that has one."
        )
    return folder / name


def _conversation(folder: Path, manifest: Manifest, text: str) -> str | None:
    """The text as a user's turn, if the model has a chat template. That is rendered in a sandbox."""
    with _extra():
        import jinja2.sandbox

    files = {
        name: (folder / name).read_text("utf-8")
        for name in manifest.tokenizer_files
        if name != "tokenizer.json"
    }
    settings = {
        k: v
        for n in ("special_tokens_map.json", "tokenizer_config.json")
        for k, v in json.loads(files.get(n, "{}")).items()
    }
    template = files.get("chat_template.jinja") or settings.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    if not template:
        return None

    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    special = {
        k: v["content"] if isinstance(v, dict) else v
        for k, v in settings.items()
        if k.endswith("_token") and v
    }
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    helpers = {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
    try:
        messages = [{"role": "user", "content": text}]
        return environment.from_string(template).render(
            special | helpers, messages=messages, add_generation_prompt=True
        )
    except jinja2.TemplateError as error:
        raise UsageError(f"the model's chat template fails: {error}. --no-chat does without it.") from None


def _features(settings: Path, path: Path) -> Iterator[np.ndarray]:
    """Of each stretch of a WAV file that the model can take at once."""
    with _extra():
        import scipy.io.wavfile
        import scipy.signal
        from transformers import AutoFeatureExtractor
    try:
        rate, samples = scipy.io.wavfile.read(path)
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"{path} cannot be read as a WAV file: {error}") from None
    if not samples.size:
        raise UsageError(f"{path} holds no sound")
    sound = samples.reshape(len(samples), -1).mean(1)
    if samples.dtype.kind != "f":
        scale = 2.0 ** (8 * samples.dtype.itemsize - 1)
        sound = sound / scale - (samples.dtype.kind == "u")
    extractor = AutoFeatureExtractor.from_pretrained(settings, trust_remote_code=False)
    wanted = extractor.sampling_rate
    sound = scipy.signal.resample_poly(
        sound, wanted // math.gcd(wanted, rate), rate // math.gcd(wanted, rate)
    )
    for start in range(0, len(sound), extractor.n_samples):
        part = sound[start : start + extractor.n_samples].astype(np.float32)
        yield extractor(part, sampling_rate=wanted, return_tensors="np")["input_features"]
