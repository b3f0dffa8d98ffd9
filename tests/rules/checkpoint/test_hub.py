"""Hub checkpoints, through the command line and the real client, against a hub on loopback."""

import hashlib
import json
import re
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import onnx
import pytest
import safetensors.numpy
import transformers

FIRST, SECOND = "1" * 40, "2" * 40


def tensors(**values):
    return safetensors.numpy.save({f"{k}.weight": np.full(2, v, np.float32) for k, v in values.items()})


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        #: Files by model and commit.
        self.commits = {
            ("acme/net", FIRST): {
                "model.safetensors": tensors(fc=1),
                "pytorch_model.bin": b"the same weights in another format",
                "config.json": b"{}",
                "tokenizer.json": b"{}",
                "modeling_net.py": b"raise SystemExit",
            },
            ("acme/net", SECOND): {"model.safetensors": tensors(fc=2)},
        }
        self.main = FIRST
        self.corrupts = False
        self.requests = []
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_TOKEN": "hf_dummy",
            "no_proxy": "127.0.0.1",
        }

    def downloaded(self):
        return {path.rpartition("/")[2] for path in self.requests if "/resolve/" in path}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        info = re.fullmatch(r"/api/models/(.+?)/revision/(.+)", path)
        found = info or re.fullmatch(r"/(.+?)/resolve/(\w+)/(.+)", path)
        if not found:
            return self.answer(404)
        model, commit = found[1], hub.main if found[2] == "main" else found[2]
        if model == "acme/gated":
            return self.answer(403, **{"X-Error-Code": "GatedRepo"})
        if not any(model == known for known, _ in hub.commits):
            return self.answer(404, **{"X-Error-Code": "RepoNotFound"})
        if (files := hub.commits.get((model, commit))) is None:
            return self.answer(404, **{"X-Error-Code": "RevisionNotFound"})
        if info:
            siblings = [
                {"rfilename": name, "lfs": {"sha256": sha256(data), "size": len(data), "pointerSize": 1}}
                for name, data in files.items()
            ]
            return self.answer(200, json.dumps({"id": model, "sha": commit, "siblings": siblings}).encode())
        if (data := files.get(found[3])) is None:
            return self.answer(404, **{"X-Error-Code": "EntryNotFound"})
        headers = {"ETag": f'"{sha256(data)}"', "X-Repo-Commit": commit}
        return self.answer(200, data[::-1] if hub.corrupts else data, **headers)

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub-home") as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def declare(workspace, extra=""):
    workspace.write(
        "buildfile.toml",
        f"""
        [target.checkpoint]
        rule = "checkpoint"
        hub = "acme/net"
        {extra}

        [target.weights]
        rule = "weights"
        checkpoint = ":checkpoint"
        """,
    )


def value(workspace):
    return safetensors.numpy.load_file(workspace / "out/weights/weights.safetensors")["fc.weight"][0]


def test_a_branch_is_resolved_once_and_then_the_hub_is_not_needed(workspace, hub):
    declare(workspace)
    assert workspace.build("//...", env=hub.env).metrics("//:checkpoint")["commit"] == FIRST
    assert hub.downloaded() == {"model.safetensors", "config.json", "tokenizer.json"}
    assert {path.name for path in (workspace / "out/checkpoint").iterdir()} == hub.downloaded()
    assert value(workspace) == 1

    hub.main = SECOND
    hub.requests.clear()
    again = workspace.build("//...", env=hub.env)
    assert not again.built and again.metrics("//:checkpoint")["commit"] == FIRST
    # Neither pinning what was resolved, nor declaring its digest, fetches anything.
    declare(workspace, f'sha256 = "{sha256(tensors(fc=1))}"')
    workspace.build("//...", env=hub.env)
    declare(workspace, f'revision = "{FIRST}"')
    assert "//:weights" not in workspace.build("//...", env=hub.env).built
    assert not hub.requests

    declare(workspace, f'revision = "{SECOND}"')
    workspace.build("//...", env=hub.env)
    assert value(workspace) == 2


def test_shards_are_fetched_by_their_index(workspace, hub):
    shards = {
        "model-00001-of-00002.safetensors": tensors(fc=3),
        "model-00002-of-00002.safetensors": tensors(b=4),
    }
    index = json.dumps({"weight_map": dict(zip(["fc.weight", "b.weight"], shards, strict=True))}).encode()
    wanted = {**shards, "model.safetensors.index.json": index}
    hub.commits["acme/net", FIRST] = {**wanted, "consolidated.safetensors": tensors(fc=9)}
    lines = "".join(f"{sha256(content)}  {name}\n" for name, content in sorted(wanted.items()))
    hub.commits["acme/net", FIRST]["tokenizer.json"] = wanted["tokenizer.json"] = b"{}"
    declare(workspace, f'sha256 = "{sha256(lines.encode())}"')
    assert workspace.build("//:weights", env=hub.env).metrics("//:weights")["tensors"] == 2
    assert hub.downloaded() == wanted.keys() and value(workspace) == 3


def test_each_refusal_is_named(workspace, hub):
    index = {"model.safetensors.index.json": b'{"weight_map": {"w": "gone.safetensors"}}'}
    hub.commits |= {("acme/holed", FIRST): index, ("acme/empty", FIRST): {"README.md": b"", "a.onnx": b""}}
    cases = {
        'hub = "acme/typo"': "the hub has no model acme/typo",
        'hub = "acme/gated"': "is gated",
        'hub = "acme/net"\nrevision = "v9"': "no revision 'v9'",
        'hub = "acme/holed"': "missing shard",
        'hub = "acme/empty"': "no checkpoint at the top level",
        f'hub = "acme/net"\nsha256 = "{"0" * 64}"': sha256(tensors(fc=1)),
    }
    tables = (f'[target.t{n}]\nrule = "checkpoint"\n{text}\n' for n, text in enumerate(cases))
    workspace.write("buildfile.toml", "".join(tables))
    outcome = workspace.build("-k", "//...", env=hub.env, code=1)
    for number, words in enumerate(cases.values()):
        assert words in outcome.targets[f"//:t{number}"]["error"]
    assert "hf_dummy" not in outcome.stdout + outcome.stderr


def test_a_failed_download_is_not_remembered(workspace, hub):
    declare(workspace)
    offline = workspace.build("//:weights", env=hub.env | {"HF_HUB_OFFLINE": "1"}, code=3)
    assert "first build needs the network" in offline.stderr
    hub.corrupts = True
    assert "does not match the digest" in workspace.build("//:weights", env=hub.env, code=1).stderr
    hub.corrupts = False
    workspace.build("//:weights", env=hub.env)
    assert value(workspace) == 1


def test_init_from_a_hub_id_builds(workspace, hub, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=50, max_position_embeddings=32, **sizes)
    transformers.BertForPreTraining(config).save_pretrained(tmp_path / "bert")
    files = {path.name: path.read_bytes() for path in (tmp_path / "bert").iterdir()}
    # As on the hub, the class that is named has fewer heads than the one that was saved.
    files["config.json"] = files["config.json"].replace(b"BertForPreTraining", b"BertForMaskedLM")
    hub.commits["acme/bert", FIRST] = files

    workspace.run("init", "acme/bert", env=hub.env)
    model = tomllib.loads((workspace / "buildfile.toml").read_text())["target"]["model"]
    assert model["checkpoint"]["revision"] == FIRST
    assert model["weights"]["drop"] == ["bert.pooler", "cls.seq_relationship"]
    workspace.build("//model:onnx", env=hub.env)
    graph = onnx.load(workspace / "out/model/onnx/model.onnx").graph
    assert [value.name for value in graph.input] == ["input_ids", "attention_mask", "token_type_ids"]
    assert [value.name for value in graph.output] == ["logits"]
