"""What `init` writes for models as their libraries save them builds into the function that they meant."""

import argparse
import contextlib
import io
import json
import pkgutil
import re
import tomllib
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

from modelbuild.api import UsageError
from modelbuild_rules.cli.init import command
from rules.generation import architectures
from rules.support import Project, normal

TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TEXTS = ["w7 w8 w9 w10 w11", "w12"]

VOICE_ACTIVITY = """
<ir_version: 9, opset_import: ["": 17]>
vad (float[batch, samples] input, float[2, batch, 4] state, int64 sr) => (float[batch, 1] output, float[2, batch, 4] stateN) {
    rate = Cast <to = 1> (sr)
    mean = ReduceMean <axes = [1]> (input)
    output = Mul(mean, rate)
    stateN = Add(state, mean)
}
"""  # noqa: E501


def init(folder, *arguments):
    """The command with its trial in this process, which saves importing torch for each model."""

    def perform(step):
        metrics = {}
        (scratch := folder / "scratch").mkdir(exist_ok=True)
        context = SimpleNamespace(
            args=json.loads(json.dumps(step.args)),
            scratch=scratch,
            load=pkgutil.resolve_name,
            metric=metrics.__setitem__,
        )
        pkgutil.resolve_name(step.function)(context)
        return metrics

    command.add_arguments(parser := argparse.ArgumentParser())
    session = SimpleNamespace(at=lambda _: SimpleNamespace(perform=perform))
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        command.run(parser.parse_args(arguments), session)
    return taken(folder, printed.getvalue())


def taken(folder, printed):
    text = (folder / "buildfile.toml").read_text()
    (folder / "buildfile.toml").unlink()
    return SimpleNamespace(text=text, printed=printed, **tomllib.loads(text)["target"])


def adopt(project, case, written):
    """Its targets as CASE_PACKAGE_NAME, so that one command builds every model."""
    text = re.sub(r'"//(\w+):', rf'":{case}_\1_', written.text.replace('":', '"//model:'))
    for package, targets in tomllib.loads(text)["target"].items():
        project.targets |= {f"{case}_{package}_{name}": table for name, table in targets.items()}
    project.written[case] = written


def save_sentence_encoder(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    config = transformers.BertConfig(vocab_size=architectures.VOCABULARY, initializer_range=0.5, **TINY)
    transformers.BertModel(config).save_pretrained(folder)
    architectures.add_tokenizer(folder, pad_token="w0", tokenizer_class="PreTrainedTokenizerFast")
    encoder = modules.Transformer(str(folder), max_seq_length=40)
    stages = [modules.Pooling(8, ("cls", "max", "mean")), modules.Dense(24, 5), modules.Normalize()]
    model = SentenceTransformer(modules=[encoder, *stages], prompts={"query": "w3 "}, device="cpu")
    model.save(str(folder), create_model_card=False)
    return model


def save_classifier(folder):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=5)
    model = transformers.ResNetForImageClassification(config).eval()
    settings = {"size": {"shortest_edge": 32}, "crop_pct": 0.875, "image_mean": [0.1, 0.5, 0.9]}
    processor = transformers.ConvNextImageProcessorPil(**settings)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return lambda photo: model(**processor(images=photo, return_tensors="pt")).logits.detach().numpy()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("init"))
    project.written = {}
    torch.manual_seed(0)
    layer, example = nn.Sequential(nn.Linear(5, 3), nn.Tanh()), (torch.ones(2, 5),)
    rows = ({0: torch.export.Dim("rows", max=9)},)
    torch.export.save(torch.export.export(layer, example, dynamic_shapes=rows), project / "net.pt2")
    torch.jit.trace(layer, example).save(project / "net.jit")
    project.models = {
        "layer": layer,
        "sentences": save_sentence_encoder(project / "sentences"),
        "classifier": save_classifier(project / "classifier"),
        **{name: architectures.save(name, project / name)[0] for name in ("bloom", "t5", "whisper")},
    }
    architectures.add_tokenizer(project / "bloom", chat_template="w5 {{ messages[0].content }}")
    architectures.add_tokenizer(project / "whisper")
    onnx.save(onnx.parser.parse_model(VOICE_ACTIVITY), project / "vad.onnx")

    for source in ("sentences", "classifier", "t5", "net.pt2", "net.jit", "vad.onnx"):
        adopt(project, source.rpartition(".")[2], init(project.root, source))
    printed = project.run("init", "bloom", "--task", "generate", "--dim", "context=24").stdout
    adopt(project, "chat", taken(project.root, printed))
    graphs = [f"{case}_model_onnx" for case in ("sentences", "t5", "pt2", "jit", "onnx")]
    return project.make(*graphs, "classifier_photo_onnx", "chat_deploy_host")


def test_a_sentence_encoder_gives_what_encode_does(built):
    model, written = built.models["sentences"], built.written["sentences"]
    tokens = model.tokenizer(TEXTS, padding=True, return_token_type_ids=True, return_tensors="np")
    outputs = built.infer("sentences_model_onnx", **tokens)
    assert list(outputs) == ["last_hidden_state", "pooler_output", "sentence_embedding"]
    np.testing.assert_allclose(outputs["sentence_embedding"], model.encode(TEXTS), atol=1e-5)
    assert written.deploy["host"]["dims"]["sequence"]["max"] == 40
    assert "prompts" in written.printed and "'w3 '" in written.printed


def test_a_module_that_cannot_be_built_in_is_named(built):
    listed = json.loads(original := (built / "sentences/modules.json").read_text())
    listed[2]["type"] = "their_code.Whitening"
    built.write("sentences/modules.json", json.dumps(listed))
    written = init(built.root, "sentences")
    built.write("sentences/modules.json", original)
    assert written.model["onnx"]["model"] == "transformers:BertModel"
    assert "their_code.Whitening cannot be built in" in written.printed


def test_the_offered_preprocess_does_what_the_image_processor_does(built):
    blotches = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8))
    for size in (75, 50), (50, 77):
        photo = blotches.resize(size, Image.Resampling.NEAREST)
        logits = built.infer("classifier_photo_onnx", pixel_values=np.asarray(photo))["logits"]
        np.testing.assert_allclose(logits, built.models["classifier"](photo), atol=1e-4)
    assert built.written["classifier"].photo["host"]["dims"].keys() == {"height", "width"}


def test_no_preprocess_is_offered_for_a_processor_that_does_more(built):
    built.edit("classifier/preprocessor_config.json", '"do_rescale": true', '"do_rescale": false')
    written = init(built.root, "classifier")
    assert "preprocess" not in written.text and "and not the photo" in written.printed


def test_an_encoder_decoder_is_one_pass_with_both_lengths_free(built):
    feed = {"input_ids": [[5, 6, 7, 8]], "attention_mask": [[1, 1, 1, 0]], "decoder_input_ids": [[0, 9]]}
    wanted = built.models["t5"](**{name: torch.tensor(ids) for name, ids in feed.items()}).logits
    logits = built.infer("t5_model_onnx", **{name: np.array(ids) for name, ids in feed.items()})["logits"]
    np.testing.assert_allclose(logits, wanted.detach(), atol=1e-4)
    written = built.written["t5"]
    assert written.deploy["host"]["dims"]["decoder_sequence"] == {"max": 512, "typical": 32}
    assert "add --task generate" in written.printed


@pytest.mark.parametrize(("case", "batch"), [("pt2", {"max": 9, "typical": 2}), ("jit", 1)])
def test_a_stored_model_needs_no_class(built, case, batch):
    rows, written = normal(3, 5), built.written[case]
    (output,) = built.infer(f"{case}_model_onnx", input=rows).values()
    np.testing.assert_allclose(output, built.models["layer"](torch.tensor(rows)).detach(), atol=1e-6)
    assert written.deploy["host"]["dims"] == {"batch": batch} and "can run code" in written.printed


def test_a_sample_rate_becomes_a_constant(built):
    feed = {"input": np.full((1, 8), 0.5, np.float32), "state": normal(2, 1, 4)}
    assert built.infer("onnx_model_onnx", **feed)["output"].tolist() == [[8000]]
    assert "'sr' is the constant 16000" in built.written["onnx"].printed
    assert "'state' looks like state" in built.written["onnx"].printed


def test_a_generator_answers_as_transformers_does(built):
    assert 'modelbuild run //deploy:host --text "..."' in built.written["chat"].printed
    built.save()
    answer = built.run("run", "//:chat_deploy_host", "--text", "w17 w42", "--max-new-tokens", 8).stdout
    wanted = built.models["bloom"].generate(torch.tensor([[5, 17, 42]]), max_new_tokens=8)[0, 3:]
    assert answer.split() == [f"w{token}" for token in wanted.tolist()]


def test_generators_with_an_encoder(built):
    text = init(built.root, "t5", "--task", "generate", "--bits", "8", "--dim", "source=70")
    assert text.deploy["host"]["dims"] == {"context": 512, "source": 70}
    assert text.deploy["host"]["model"] == "//model:int8" and text.model["int8"]["bits"] == 8
    assert "no tokenizer.json" in text.printed and "modelbuild run" not in text.printed
    speech = init(built.root, "whisper", "--task", "generate")
    assert speech.deploy["host"]["dims"] == {"context": 64} and "--audio" in speech.printed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["classifier"], "ResNetForImageClassification does not generate"),
        (["bloom", "--dim", "contxt=9"], "Did you mean 'context'"),
        (["bloom", "--input", "x=1"], "takes no --input"),
        (["vad.onnx"], "vad.onnx is neither"),
    ],
)
def test_what_cannot_generate_is_refused(built, arguments, words):
    with pytest.raises(UsageError, match=words):
        init(built.root, *arguments, "--task", "generate")


@pytest.fixture(autouse=True)
def without_a_build_file(built):
    (built / "buildfile.toml").unlink(missing_ok=True)
