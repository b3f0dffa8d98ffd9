"""The shared cache, in a folder and on a real S3 server."""

import json
import os
import shutil
import socket
import subprocess

import pytest
import s3fs

from harness import free_port, is_listening, require, wait_until
from modelbuild.cache import entries
from modelbuild.cache.records import Records

KEY, SECRET = "dummy-access-key", "dummy-secret-key"


def s3_environment(port, secret=SECRET):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "NO_PROXY": "127.0.0.1",
    }


@pytest.fixture(scope="module")
def s3_port(tmp_path_factory):
    """MinIO on loopback, with an empty bucket called `builds`."""
    require(shutil.which("minio"), "minio")
    folder, port = tmp_path_factory.mktemp("minio"), free_port()
    settings = {
        "ROOT_USER": KEY,
        "ROOT_PASSWORD": SECRET,
        "UPDATE": "off",
        "BROWSER": "off",
        "CALLHOME_ENABLE": "off",
    }
    server = subprocess.Popen(
        ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"],
        env={
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            **{f"MINIO_{k}": v for k, v in settings.items()},
        },
        stdout=subprocess.DEVNULL,
    )
    try:
        wait_until(lambda: is_listening(port), "MinIO")
        store = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=f"http://127.0.0.1:{port}")
        store.mkdir("builds")
        yield port
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def shared(pipeline, tmp_path):
    """A folder that holds all of the pipeline's results."""
    (folder := tmp_path / "shared").mkdir()
    assert warnings(pipeline.build("//...", "--remote-cache", folder)) == []
    return folder


def warnings(outcome):
    return [line for line in outcome.stderr.splitlines() if line.startswith("warning")]


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.slow
def test_a_fresh_clone_runs_nothing_and_downloads_only_what_it_asked_for(pipeline, tmp_path, s3_port):
    env = {**s3_environment(s3_port), "MODELBUILD_REMOTE_CACHE": "s3://builds/team"}
    Records(str(pipeline.cache), "schedules", None).add("kernel", {"tile": 4})
    assert warnings(pipeline.build("//...", env=env)) == []

    clone = pipeline.copy(tmp_path / "clone")
    outcome = clone.build("//text:twice", "--remote-cache-mode", "read-only", env=env)
    assert not outcome.built and not warnings(outcome)
    assert clone.outputs() == {"text/twice/twice.txt": b"ONE\nONE\n"}
    assert [path.read_bytes() for path in files(clone.cache / "v1/blobs")] == [b"ONE\nONE\n"]

    clone.edit("buildfile.toml", "cat ${:upper}/upper.txt ", "cat ")
    assert clone.build("//text:twice", env=env).built == {"//text:twice"}
    store = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=env["AWS_ENDPOINT_URL"])
    (record,) = store.find("builds/team/v1/records")
    assert json.loads(store.cat(record))["document"] == {"tile": 4}


@pytest.mark.parametrize(
    "url, secret",
    [
        ("s3://builds/x", "the-wrong-secret"),
        ("s3://absent/x", SECRET),
        (f"s3://{KEY}:in-the-url@builds/x", SECRET),
    ],
)
@pytest.mark.slow
def test_a_store_that_refuses_costs_one_warning_and_no_secret(pipeline, s3_port, url, secret):
    outcome = pipeline.build("//...", "--remote-cache", url, env=s3_environment(s3_port, secret))
    assert len(outcome.built) == 3 and len(warnings(outcome)) == 1
    written = [path.read_bytes() for path in files(pipeline.cache) + files(pipeline.root)]
    for text in (outcome.stdout.encode(), outcome.stderr.encode(), *written):
        assert secret.encode() not in text and b"in-the-url" not in text


@pytest.mark.slow
def test_a_store_that_never_answers_is_given_up(pipeline):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {**s3_environment(silent.getsockname()[1]), "MODELBUILD_REMOTE_TIMEOUT": "1"}
        outcome = pipeline.build("//...", "--remote-cache", "s3://builds", env=env)
    (warning,) = warnings(outcome)
    assert len(outcome.built) == 3 and "no answer in 1 s" in warning


def test_read_only_never_writes(pipeline, shared, tmp_path):
    before = files(shared)
    setting = f'[workspace]\nremote_cache = "{shared}"\nremote_cache_mode = "read-only"'
    pipeline.edit("buildfile.toml", "[workspace]", setting)
    clone = pipeline.copy(tmp_path / "clone")
    clone.write("other.txt", "new")
    assert clone.build("//...").built == {"//:other"}
    assert files(shared) == before
    clone.write("other.txt", "newer")
    assert len(warnings(clone.build("//...", "--remote-cache", tmp_path / "absent"))) == 1
    assert not (tmp_path / "absent").exists()


def test_results_that_were_local_are_shared_later(pipeline, tmp_path):
    pipeline.build("//...")
    (tmp_path / "shared").mkdir()
    assert not pipeline.build("//...", "--remote-cache", tmp_path / "shared").built
    assert not pipeline.copy(tmp_path / "clone").build("//...", "--remote-cache", tmp_path / "shared").built


@pytest.mark.parametrize("part", ["blobs", "actions"])
@pytest.mark.parametrize("content", [b"", b"TWO\nTWO\n", None])
def test_damage_costs_one_warning_and_is_mended(pipeline, shared, tmp_path, part, content):
    for path in files(shared / "v1" / part):
        path.unlink() if content is None else path.write_bytes(content)
    clone = pipeline.copy(tmp_path / "clone")
    outcome = clone.build("//...", "--remote-cache", shared)
    assert clone.outputs() == pipeline.outputs() and len(outcome.built) == 3
    assert len(warnings(outcome)) == ((part, content) != ("actions", None))
    outcome = pipeline.copy(tmp_path / "third").build("//...", "--remote-cache", shared)
    assert not outcome.built and not warnings(outcome)


@pytest.mark.parametrize("name", ["../../escaped", "{tmp}/escaped", "a/../../../escaped"])
def test_no_entry_writes_outside_its_folder(pipeline, shared, tmp_path, name):
    for path in files(shared / "v1/actions"):
        entry = entries.unseal(path.name, path.read_bytes())
        (digest,) = entry["results"][0]["files"].values()
        entry["results"][0]["files"] = {name.format(tmp=tmp_path): digest}
        path.write_bytes(entries.seal(path.name, entry))
    clone = pipeline.copy(tmp_path / "clone")
    assert len(warnings(clone.build("//...", "--remote-cache", shared))) == 1
    assert clone.outputs() == pipeline.outputs() and not list(tmp_path.rglob("escaped"))


def test_an_entry_cannot_add_a_step_of_its_own(pipeline, shared, tmp_path):
    args = {"run": ["touch", str(tmp_path / "sprung")], "outs": [], "folder": ""}
    step = {"name": "x", "function": "modelbuild_rules.command.process:run", "args": args}
    for path in files(shared / "v1/actions"):
        entry = entries.unseal(path.name, path.read_bytes())
        entry["results"][0]["expansion"] = [{**step, "inputs": {"srcs": ["inherited", "srcs"]}}]
        path.write_bytes(entries.seal(path.name, entry))
    clone = pipeline.copy(tmp_path / "clone")
    assert len(warnings(clone.build("//...", "--remote-cache", shared))) == 1
    assert clone.outputs() == pipeline.outputs() and not (tmp_path / "sprung").exists()
