"""`task = "generate"` from a checkpoint to tokens, against `transformers`."""

import json
import shutil
import subprocess
import tarfile
import wave
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from modelbuild.runtime import ModelError, load
from modelbuild.runtime.api import read_manifest
from modelbuild_rules.shared.libraries import guest
from modelbuild_rules.shared.toolchain import programs
from rules.generation.architectures import VOCABULARY, add_tokenizer, save
from rules.support import Project

CONTEXT = 160
PROMPT = [1, 17, 42, 8, 63]
MODELS = ("mistral", "bloom", "t5", "whisper")
TEMPLATE = "{{ bos_token }} w5 {{ messages[0].content }}{{ ' w6' if add_generation_prompt }}"

BRANCHING = """
import transformers

class Net(transformers.GPT2LMHeadModel):
    def forward(self, input_ids, past_key_values=None, use_cache=False):
        length = input_ids.shape[1] + (past_key_values.get_seq_length() if use_cache else 0)
        result = super().forward(input_ids, past_key_values=past_key_values, use_cache=use_cache)
        result.logits = -result.logits if length > 70 else result.logits
        return result
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("generate"))
    project.models = {}
    for name in MODELS:
        project.models[name], factory = save(name, project / f"{name}.files")
        add_tokenizer(
            project / f"{name}.files",
            **{"chat_template": TEMPLATE, "bos_token": "w1"} if name == "mistral" else {},
        )
        checkpoint = project.add(f"{name}_checkpoint", "checkpoint", path=f"{name}.files")
        weights = project.add(f"{name}_weights", "weights", checkpoint=checkpoint)
        graph = project.add(
            f"{name}_onnx", "onnx", task="generate", model=factory, config=checkpoint, weights=weights
        )
        dims = {"whisper": {}, "t5": {"context": 40, "source": 70}}.get(name, {"context": CONTEXT})
        project.add(name, "tvm_library", model=graph, device="host", dims=dims)
    sound = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    sound.save_pretrained(project / "whisper.files")

    texts = project.add_dataset("texts", input_ids=np.random.default_rng(0).integers(0, VOCABULARY, (3, 140)))
    grouped = {"model": ":mistral_onnx", "mode": "weights"}
    project.add("int8", "quantize", **grouped, bits=8, check={"data": texts, "min_top_agreement": 0.9})
    project.add("int4", "quantize", **grouped, calibration=texts)
    project.add("strict", "quantize", **grouped, check={"max_divergence": 1e-4, "max_perplexity_rise": 0})
    project.add("dynamic", "quantize", model=":mistral_onnx")
    for device in ("raspberry-pi-5", "wasm"):
        project.add(device, "tvm_library", model=":int4", device=device, dims={"context": 32})
    project.add("too_long", "tvm_library", model=":mistral_onnx", device="host", dims={"context": 257})
    save("gpt2", project / "gpt2.files")
    project.write("branching.py", BRANCHING)
    checkpoint = project.add("gpt2_checkpoint", "checkpoint", path="gpt2.files")
    weights = project.add("gpt2_weights", "weights", checkpoint=checkpoint)
    export = {"task": "generate", "model": "branching.py:Net", "config": checkpoint, "weights": weights}
    graph = project.add("branching", "onnx", **export)
    project.add("past_the_branch", "tvm_library", model=graph, device="host", dims={"context": 71})
    project.add("release", "bundle", targets=[":t5"])
    return project.make()


def library(built, name):
    return load(built.output(name, "manifest.json").parent)


def theirs(built, name, inputs, count, **options):
    inputs = {key: torch.tensor(value) for key, value in inputs.items()}
    inputs |= {"attention_mask": torch.ones_like(inputs["input_ids"])} if "input_ids" in inputs else {}
    found = (
        built.models[name].generate(**inputs, max_new_tokens=count, do_sample=False, **options)[0].tolist()
    )
    return found[{"t5": 1, "whisper": 0}.get(name, inputs.get("input_ids", torch.ones(1, 0)).shape[1]) :]


@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_are_those_of_transformers(built, name):
    model, random, seen = library(built, name), np.random.default_rng(1), set()
    for length in (1, 7, 70 if name == "t5" else 135):
        inputs = {"input_ids": random.integers(3, VOCABULARY, (1, length))}
        if name == "whisper":
            inputs = {"input_features": 3 * random.standard_normal((1, 8, 100), "float32")}
        tokens = model.generate(**inputs, max_new_tokens=20)
        assert tokens.dtype == np.int64
        # Whisper's own `generate` leaves out the stop token.
        assert [n for n in tokens[0].tolist() if name != "whisper" or n != 2] == theirs(
            built, name, inputs, 20
        )
        seen.update(tokens[0].tolist())
    assert len(seen) > 5
    assert built.metrics(name)["verified"] == "native" and not built.report(name).get("warnings")


def test_a_conversation_goes_on_from_the_cache(built):
    model = library(built, "mistral")
    answer = list(model.stream(input_ids=PROMPT, max_new_tokens=9, stop_tokens=()))
    longer = [*PROMPT, *answer, 30, 31]
    second = model.generate(input_ids=[longer], max_new_tokens=9, stop_tokens=())[0].tolist()
    assert model.reused_tokens == len(PROMPT) + 8
    assert second == theirs(built, "mistral", {"input_ids": [longer]}, 9, eos_token_id=None)
    assert (
        model.generate(input_ids=PROMPT, stop_tokens=[answer[3]])[0].tolist()
        == answer[: answer.index(answer[3]) + 1]
    )
    assert model.reused_tokens == len(PROMPT) - 1
    model.reset()
    logits = model(input_ids=np.array([PROMPT]))["logits"]
    assert logits.shape == (1, 1, VOCABULARY) and logits.argmax() == answer[0] and model.reused_tokens == 4


@pytest.mark.parametrize("options", [{}, {"top_k": 4}, {"top_p": 0.6}, {"top_k": 9, "top_p": 0.7}])
def test_tokens_are_drawn_as_transformers_would_draw_them(built, options):
    model, draws = library(built, "mistral"), 3000
    scores = torch.tensor(model(input_ids=np.array([PROMPT]))["logits"][0]) / 1.5
    scores = transformers.TopKLogitsWarper(options.get("top_k", VOCABULARY))(None, scores)
    wanted = transformers.TopPLogitsWarper(options.get("top_p", 1))(None, scores).softmax(-1)[0].numpy()
    draw = {"input_ids": PROMPT, "temperature": 1.5, **options}
    tokens = [model.generate(**draw, max_new_tokens=1, seed=seed).item() for seed in range(draws)]
    shares = np.bincount(tokens, minlength=VOCABULARY) / draws
    assert (np.abs(shares - wanted) <= 5 * np.sqrt(wanted / draws)).all()
    once, again = (model.generate(**draw, max_new_tokens=30, seed=3, stop_tokens=()) for _ in range(2))
    assert (once == again).all()


def test_misuse_is_a_clear_error(built):
    model = library(built, "mistral")
    for arguments, message in [
        ({"input_ids": PROMPT, "max_new_tokens": CONTEXT - 4}, "context is full"),
        ({"input_ids": PROMPT, "stop_tokens": ()}, "context is full"),
        ({"input_ids": [VOCABULARY]}, "outside the vocabulary"),
        ({"input_ids": [PROMPT, PROMPT]}, "one sequence"),
        ({"input_ids": []}, "at least one token"),
        ({"input_ids": PROMPT, "top_p": 1.5}, "top_p must be"),
        ({"input_id": PROMPT}, "Did you mean 'input_ids'"),
        ({"input_ids": PROMPT, "attention_mask": [0, 1, 1, 1, 1]}, "no padding"),
    ]:
        with pytest.raises(ModelError, match=message):
            model.generate(**arguments)
    assert model.generate(input_ids=PROMPT, max_new_tokens=CONTEXT - 5, stop_tokens=()).shape == (
        1,
        CONTEXT - 5,
    )
    stream = model.stream(input_ids=PROMPT)
    model.reset()
    with pytest.raises(ModelError, match="middle of this stream"):
        next(stream)
    assert "only 256 positions" in built.error("too_long")
    assert 'mode = "weights"' in built.error("dynamic")


def test_the_context_ends_where_the_trace_stops_holding(built):
    assert "past 70 tokens" in built.report("branching")["warnings"][0]
    assert "only 70 positions" in built.error("past_the_branch")
    assert not any(built.report(f"{name}_onnx").get("warnings") for name in MODELS)


def test_the_check_of_quantized_weights(built):
    narrow, wide = built.metrics("int4"), built.metrics("int8")
    assert narrow["size_ratio"] < wide["size_ratio"] < 0.45
    assert narrow["kept_at_8_bits"] == ["model.embed_tokens.weight"] or narrow["kept_at_8_bits"] == [
        "lm_head.weight"
    ]
    assert 0 < wide["divergence"] < narrow["divergence"] / 20 and wide["tokens"] == 3 * 139
    ids = torch.tensor(np.load(built / "texts.npz")["input_ids"])
    loss = built.models["mistral"](input_ids=ids, labels=ids).loss
    assert wide["reference_perplexity"] == pytest.approx(loss.exp().item(), rel=1e-3)
    assert "max_divergence" in built.error("strict") and "perplexity rises" in built.error("strict")


def test_c_under_emulation_and_node_give_the_same_tokens(built, tmp_path):
    folder = shutil.copytree(built.output("raspberry-pi-5", "model.so").parent, tmp_path / "arm")
    shutil.copy(Path(__file__).with_name("generate.c"), folder)
    manifest = read_manifest(folder)
    program = programs.compile_program("generate", manifest, folder)
    printed = subprocess.check_output([*guest.launcher(manifest.device), program], cwd=folder, text=True)
    *lines, error = printed.splitlines()
    greedy, drawn = ([int(word) for word in line.split()] for line in lines)
    assert len(greedy) == 12 and greedy != drawn and "context is full" in error
    assert (
        greedy[0]
        == built.infer(
            "int4",
            input_ids=[PROMPT],
            **{
                f"past.{layer}.{part}": np.zeros((1, 2, 0, 16), "float32")
                for layer in (0, 1)
                for part in ("key", "value")
            },
        )["logits"].argmax()
    )

    script = f"""
        const model = await (await import("./model.mjs")).load();
        const request = {{ input_ids: {PROMPT}, max_new_tokens: 12, stop_tokens: [] }};
        const drawn = [...model.stream({{ ...request, temperature: 0.8, top_k: 5, seed: 7 }})];
        console.log(JSON.stringify([model.generate(request), drawn, model.reused_tokens]));
    """
    wasm = built.output("wasm", "model.mjs").parent
    assert json.loads(subprocess.check_output(["node", "--input-type=module", "-e", script], cwd=wasm)) == [
        greedy,
        drawn,
        4,
    ]


def test_run_prints_text_through_the_chat_template(built):
    expected = theirs(built, "mistral", {"input_ids": [[1, 5, 17, 42, 6]]}, 6)
    printed = built.run("run", "//:mistral", "--text", "w17 w42", "--max-new-tokens", 6).stdout
    assert printed.split() == [f"w{n}" for n in expected]


def test_run_takes_a_wav_file(built):
    sound = np.random.default_rng(0).integers(-9000, 9000, 12000, np.int16)
    with wave.open(str(built / "speech.wav"), "wb") as file:
        file.setparams((2, 2, 16000, 0, "NONE", ""))
        file.writeframes(sound.repeat(2).tobytes())
    extractor = transformers.AutoFeatureExtractor.from_pretrained(built / "whisper.files")
    features = extractor(sound / 2**15, sampling_rate=16000, return_tensors="np")["input_features"]
    printed = built.run("run", "//:whisper", "--input", "speech.wav", "--max-new-tokens", 5).stdout
    assert printed.split() == [f"w{n}" for n in theirs(built, "whisper", {"input_features": features}, 5)]


def test_a_bundle_has_the_tokenizer_and_tests_itself(built, tmp_path):
    with tarfile.open(next((built / "out/release").glob("*.tar.gz"))) as archive:
        archive.extractall(tmp_path, filter="data")
    (selftest,) = tmp_path.rglob("selftest")
    assert selftest.with_name("tokenizer.json").is_file()
    assert "self-test passed" in subprocess.check_output([selftest], text=True)
