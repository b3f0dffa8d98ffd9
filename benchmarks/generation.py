"""Generators beside llama.cpp and ONNX Runtime, on two threads.

    pip install gguf
    python benchmarks/generation.py [--folder DIR] [--llama BIN] [--speech X.wav] [PART...]

`build` times SmolLM2-135M from its checkpoint to a checked 4-bit library. `speed` and `perplexity` hold that
against Q4_0, and need the folder of llama.cpp's programs. `whisper` needs 30 s of speech at 16 kHz.
Exits with 1 if a bound is missed.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import numpy as np
import onnxruntime
import psutil
from libraries import Rows, report

from modelbuild.runtime import load
from modelbuild.runtime.api import read_manifest
from modelbuild_compiler.feedback import Feedback
from modelbuild_rules.shared.checks.stateful import StatefulReference, opener_with
from modelbuild_rules.shared.graphs.files import OnnxModel
from modelbuild_rules.shared.toolchain import programs

MODELS = {
    "smol": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "gpt": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    "whisper": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
}
TARGETS = """
[target.{name}]
checkpoint = {{ rule = "checkpoint", hub = "{hub}" }}
weights = {{ rule = "weights", checkpoint = ":checkpoint" }}
int4 = {{ rule = "quantize", model = ":onnx", mode = "weights" }}
library = {{ rule = "tvm_library", model = ":{source}", device = "host" }}
[target.{name}.onnx]
rule = "onnx"
task = "generate"
model = "transformers:{factory}"
config = ":checkpoint"
weights = ":weights"
"""
#: English prose that every Python has.
TEXT = "\n".join(topics[name] for name in ("objects", "execmodel", "types", "exceptions", "assignment"))
CHUNKS, ROUNDS = 8, 3


class Bench:
    def __init__(self, root: Path, llama: Path | None, speech: Path | None) -> None:
        self.root, self.llama, self.speech = root, llama, speech
        root.mkdir(exist_ok=True)
        tables = (
            TARGETS.format(name=name, hub=hub, factory=factory, source="int4" if name == "smol" else "onnx")
            for name, (hub, factory) in MODELS.items()
        )
        (root / "buildfile.toml").write_text("[workspace]\n" + "".join(tables))

    def start(self, *labels: str, cache: str = "cache") -> psutil.Popen:
        command = [sys.executable, "-P", "-m", "modelbuild", "build", "--cache-dir", cache, *labels]
        return psutil.Popen(command, cwd=self.root, stdout=sys.stderr)

    def out(self, name: str, target: str) -> Path:
        if (
            not (folder := self.root / "out" / name / target).exists()
            and self.start(f"//{name}:{target}").wait()
        ):
            sys.exit(1)
        return folder

    def pretrained(self, name: str):
        import torch
        import transformers

        return getattr(transformers, MODELS[name][1]).from_pretrained(MODELS[name][0], dtype=torch.float32)

    def tokens(self, name: str) -> np.ndarray:
        from tokenizers import Tokenizer

        return np.array(
            [Tokenizer.from_file(str(self.out(name, "library") / "tokenizer.json")).encode(TEXT).ids]
        )

    def q4_0(self) -> Path:
        import llama_cpp

        if not (path := self.root / "q4_0.gguf").exists():
            llama_cpp.convert(
                self.pretrained("smol"),
                self.out("smol", "library") / "tokenizer.json",
                self.root / "f32.gguf",
            )
            subprocess.run(
                [self.llama / "llama-quantize", self.root / "f32.gguf", path, "Q4_0"],
                check=True,
                capture_output=True,
            )
        return path

    def build(self) -> Rows:
        with tempfile.TemporaryDirectory(dir=self.root) as cache:
            self.start("//smol:checkpoint", cache=cache).wait()
            began, peak = time.perf_counter(), 0
            process = self.start("//smol:onnx", "//smol:int4", "//smol:library", cache=cache)
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max(
                        peak, sum(each.memory_full_info().pss for each in (process, *process.children(True)))
                    )
                time.sleep(0.25)
            if process.returncode:
                sys.exit(1)
            yield "SmolLM2, checkpoint to checked library: minutes", (time.perf_counter() - began) / 60, 5
        yield "SmolLM2, the same: GB in all processes", peak / 1e9, 4

    def speed(self) -> Rows:
        import llama_cpp

        manifest, peer = read_manifest(library := self.out("smol", "library")), self.q4_0()
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(library, Path(scratch, "library"))
            shutil.copy(Path(__file__).with_suffix(".c"), folder)
            program, rounds = programs.compile_program("generation", manifest, folder), []
            for _ in range(ROUNDS):
                printed, peak = llama_cpp.watched([program])
                plain, flash = (llama_cpp.speed(self.llama, peer, flash) for flash in (0, 1))
                rounds.append(
                    [*json.loads(printed), peak, *map(max, plain[:2], flash[:2]), min(plain[2], flash[2])]
                )
        ours, theirs = np.median(rounds, 0).reshape(2, 3)
        for n, what in enumerate(("prompt", "tokens after it")):
            yield (
                f"SmolLM2, time for the {what}: {ours[n]:.0f} against {theirs[n]:.0f} a second",
                theirs[n] / ours[n],
                1,
            )
        yield (
            f"SmolLM2, peak memory: {ours[2] / 1e6:.0f} against {theirs[2] / 1e6:.0f} MB",
            ours[2] / theirs[2],
            1.1,
        )
        yield (
            f"SmolLM2, size: {manifest.library_bytes / 1e6:.1f} MB",
            manifest.library_bytes / peer.stat().st_size,
            1.1,
        )
        read, most = ours[1] * manifest.library_bytes, bandwidth()
        print(f"decoding reads {read / 1e9:.1f} GB/s: {read / most:.0%} of a plain scan's {most / 1e9:.1f}")

    def perplexity(self) -> Rows:
        import llama_cpp
        import torch

        (text := self.root / "text.txt").write_text(TEXT)
        half, model, exact = llama_cpp.CHUNK // 2, load(self.out("smol", "library")), self.pretrained("smol")
        losses = []
        for chunk in self.tokens("smol")[:, : CHUNKS * 2 * half].reshape(CHUNKS, 1, -1):
            model.reset()
            for part in np.split(chunk[:, :half], 2, 1):
                model(part)
            ours = np.concatenate(
                [model(chunk[:, n : n + 1])["logits"][0] for n in range(half, 2 * half - 1)]
            )
            with torch.no_grad():
                sides = (exact(torch.tensor(chunk)).logits[0, half:-1], torch.tensor(ours))
            losses.append(
                [
                    torch.nn.functional.cross_entropy(side, torch.tensor(chunk[0, half + 1 :]))
                    for side in sides
                ]
            )
        before, after = np.exp(np.mean(losses, 0))
        peer = llama_cpp.perplexity(self.llama, self.q4_0(), text, CHUNKS)
        what = f"SmolLM2, rise in perplexity from {before:.2f}: to {after:.2f} against {peer:.2f}"
        yield what, (after - before) / (peer - before), 1.1

    def with_onnx_runtime(self, name: str) -> Callable[..., list[int]]:
        """Greedy, with a cache and all optimizations. An encoder runs once."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 2
        model = OnnxModel.read(self.out(name, "onnx"))
        session = StatefulReference(model, feedback := Feedback.of(model.proto), opener=opener_with(options))

        def generate(source: dict, prompt: np.ndarray, count: int) -> list[int]:
            session.reset()
            tokens = []
            for _ in range(count):
                logits = session({**source, feedback.generation.tokens: prompt})["logits"]
                tokens.append(int(logits.argmax()))
                prompt = np.array([tokens[-1:]])
            return tokens

        return generate

    def fp32(self) -> Rows:
        import torch

        for name in ("gpt", "t5"):
            ids, model = self.tokens(name)[:, :64], load(self.out(name, "library"), threads=2)
            source, prompt = ({"input_ids": ids}, np.array([[0]])) if name == "t5" else ({}, ids)
            peer, exact = self.with_onnx_runtime(name), self.pretrained(name)
            expected = exact.generate(
                torch.tensor(ids), max_new_tokens=64, do_sample=False, eos_token_id=None
            )[0, -64:]

            def ours(model=model, ids=ids) -> list[int]:
                # Another source first, so that the encoder runs.
                model.generate(input_ids=[[5]], max_new_tokens=1)
                return model.generate(input_ids=ids, max_new_tokens=64, stop_tokens=())[0].tolist()

            if not ours() == peer(source, prompt, 64) == expected.tolist():
                sys.exit(f"{name}: the tokens are not those of transformers")
            own, theirs = race(ours, lambda peer=peer, source=source, prompt=prompt: peer(source, prompt, 64))
            yield (
                f"{MODELS[name][0]}, time: {64 / own:.0f} against {64 / theirs:.0f} tokens a second",
                own / theirs,
                1 / 1.3,
            )

    def whisper(self) -> Rows:
        import scipy.io.wavfile
        import torch
        from transformers import AutoProcessor

        processor, (rate, sound) = (
            AutoProcessor.from_pretrained(MODELS["whisper"][0]),
            scipy.io.wavfile.read(self.speech),
        )
        features = processor(sound / 2**15, sampling_rate=rate, return_tensors="np")["input_features"]
        model, peer = load(self.out("whisper", "library"), threads=2), self.with_onnx_runtime("whisper")
        tokens = model.generate(input_features=features)[0]
        expected = self.pretrained("whisper").generate(torch.tensor(features))[0]
        texts = [processor.decode(side, skip_special_tokens=True) for side in (tokens, expected)]
        print(texts[0])
        if texts[0] != texts[1]:
            sys.exit(f"transformers gives: {texts[1]}")
        start = np.array(
            [
                processor.tokenizer.convert_tokens_to_ids(
                    ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
                )
            ]
        )

        def ours() -> None:
            # A source that differs, so that the encoder runs.
            features[0, 0, -1] += 1e-6
            model.generate(input_features=features)

        own, theirs = race(ours, lambda: peer({"input_features": features}, start, len(tokens)))
        yield f"whisper-tiny, {len(tokens)} tokens: {own:.2f} against {theirs:.2f} s", own / theirs, 1


def race(*sides: Callable[[], object]) -> list[float]:
    def seconds(side: Callable[[], object]) -> float:
        # The other side's threads stop spinning.
        time.sleep(0.3)
        began = time.perf_counter()
        side()
        return time.perf_counter() - began

    return [median(times) for times in zip(*(map(seconds, sides) for _ in range(5)), strict=True)]


def bandwidth() -> float:
    """Bytes a second that two threads read from memory."""
    halves = np.ones((2, 1 << 26), np.int64)
    with ThreadPoolExecutor(2) as pool:
        return halves.nbytes / race(lambda: list(pool.map(np.max, halves)))[0]


def main() -> int:
    parts = ["build", "speed", "perplexity", "fp32", "whisper"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=parts, metavar="PART", help=", ".join(parts))
    parser.add_argument("--folder", type=Path, help="keep the workspace here, and reuse what is in its out/")
    parser.add_argument("--llama", type=Path, metavar="BIN")
    parser.add_argument("--speech", type=Path, metavar="X.wav")
    options = parser.parse_args()
    for part, option in (("speed", "llama"), ("perplexity", "llama"), ("whisper", "speech")):
        if part in options.parts and not getattr(options, option):
            parser.error(f"{part} needs --{option}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench((options.folder or Path(scratch)).absolute(), options.llama, options.speech)
        return report([row for part in options.parts for row in getattr(bench, part)()])


if __name__ == "__main__":
    sys.exit(main())
