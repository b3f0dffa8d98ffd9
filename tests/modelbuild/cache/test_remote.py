"""The shared cache, in a folder and on a real S3 server."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import botocore.session
import fsspec
import pytest
import s3fs

from harness import free_port, is_listening, require, wait_until
from modelbuild.cache import entries, hashing
from modelbuild.cache.records import Records
from modelbuild.cache.remote import Remote

KEY, SECRET = "dummy-access-key", "dummy-secret-key"


def s3_environment(port, secret=SECRET):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }


def bucket_on(port):
    address = f"http://127.0.0.1:{port}"
    return s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=address, use_listings_cache=False)


def allowed_only(port, *actions):
    """The environment of somebody whose policy on the server allows these actions on objects."""
    env = s3_environment(port)
    tokens = botocore.session.get_session().create_client(
        "sts",
        "us-east-1",
        endpoint_url=env["AWS_ENDPOINT_URL"],
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
    )
    statement = {"Effect": "Allow", "Action": actions, "Resource": ["arn:aws:s3:::builds/*"]}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    given = tokens.assume_role(RoleArn="arn:aws:iam::0:role/ignored", RoleSessionName="test", Policy=policy)
    return env | {
        "AWS_ACCESS_KEY_ID": given["Credentials"]["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": given["Credentials"]["SecretAccessKey"],
        "AWS_SESSION_TOKEN": given["Credentials"]["SessionToken"],
    }


@contextlib.contextmanager
def failing_once(port, marker):
    """A proxy that refuses the first request with `marker` in its address. Yields its port."""
    refused = []

    class Proxy(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if marker in self.path and not refused:
                refused.append(self.path)
                status, headers = 400, {}
                data = b"<Error><Code>IncompleteBody</Code><Message>cut off</Message></Error>"
            else:
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
                    server.request(self.command, self.path, body, dict(self.headers))
                    answer = server.getresponse()
                    status, headers, data = answer.status, dict(answer.getheaders()), answer.read()
            headers.pop("Transfer-Encoding", None)
            self.send_response_only(status)
            for name, value in {"Content-Length": len(data), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield proxy.server_port
        proxy.shutdown()
    assert refused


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
        bucket_on(port).mkdir("builds")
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
    store = bucket_on(s3_port)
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
def test_credentials_that_may_not_list_survive_a_miss(pipeline, tmp_path, s3_port):
    cache = ["--remote-cache", "s3://builds/unlisted"]
    writer = allowed_only(s3_port, "s3:GetObject", "s3:PutObject")
    assert warnings(pipeline.build("//...", *cache, env=writer)) == []

    # The first step is a miss. It gives the same output, so the next can only be found after it.
    clone, reader = pipeline.copy(tmp_path / "clone"), allowed_only(s3_port, "s3:GetObject")
    clone.write("words.txt", "# a comment\none\n")
    outcome = clone.build("//...", *cache, "--remote-cache-mode", "read-only", env=reader)
    assert (outcome.built, warnings(outcome)) == ({"//text:upper"}, [])
    assert clone.outputs() == pipeline.outputs()
    assert "fix: grant s3:ListBucket" in clone.run("doctor", *cache, env=reader).stdout

    Records(str(clone.cache), "schedules", None).add("kernel", {"tile": 4})
    (warning,) = warnings(clone.build("//...", *cache, env=writer))
    assert "tuned schedules" in warning and "s3:ListBucket" in warning


@pytest.mark.parametrize("who, advice", [("nobody", "grant s3:GetObject"), ("an impostor", "signature")])
def test_a_reader_who_is_refused_everything_is_told(pipeline, s3_port, who, advice):
    env = (
        allowed_only(s3_port, "s3:PutObject") if who == "nobody" else s3_environment(s3_port, "wrong-secret")
    )
    outcome = pipeline.build(
        "//...", "--remote-cache", "s3://builds", "--remote-cache-mode", "read-only", env=env
    )
    (warning,) = warnings(outcome)
    assert len(outcome.built) == 3 and advice in warning


def test_an_upload_that_is_cut_off_leaves_nothing(workspace, s3_port):
    size, store, cache = 20_000_000, bucket_on(s3_port), ["--remote-cache", "s3://builds/cut"]
    workspace.command("large", f"head -c {size} /dev/zero > ${{out}}/result")
    with failing_once(s3_port, "partNumber=2") as port:
        (warning,) = warnings(workspace.build("//:large", *cache, env=s3_environment(port)))
    assert "cut off" in warning
    assert store.find("builds/cut/v1/blobs") == store.find("builds/cut/v1/actions") == []
    assert store.list_multipart_uploads("builds") == []

    assert warnings(workspace.build("//:large", *cache, env=s3_environment(s3_port))) == []
    assert list(store.du("builds/cut/v1/blobs", total=False).values()) == [size]


@pytest.mark.parametrize("url", ["{tmp}/shared", "memory://{tmp}", "s3://builds/changed"])
def test_only_the_whole_and_right_bytes_stay_under_a_digest(tmp_path, request, monkeypatch, url):
    if url.startswith("s3"):
        for name, value in s3_environment(request.getfixturevalue("s3_port")).items():
            monkeypatch.setenv(name, value)
    store, root = fsspec.core.url_to_fs(url := url.format(tmp=tmp_path), use_listings_cache=False)
    remote, source = Remote({"url": url, "writable": True, "timeout": 60}, print), tmp_path / "source"
    source.write_text("as it was hashed")
    digest = hashing.of_file(source)
    source.write_text("edited meanwhile")
    assert not remote.put_file(digest, source)
    assert store.find(f"{root}/v1/blobs") == []

    source.write_text("as it was hashed")
    assert remote.put_file(digest, source)
    (blob,) = store.find(f"{root}/v1/blobs")
    store.pipe(blob, b"as it")
    assert remote.put_file(digest, source)
    assert store.cat(blob) == b"as it was hashed"


def test_one_expired_file_is_one_miss(pipeline, shared, tmp_path):
    (expired,) = (path for path in files(shared / "v1/blobs") if path.read_bytes() == b"ONE\n")
    expired.unlink()
    clone = pipeline.copy(tmp_path / "clone")
    outcome = clone.build("//text/...", "--remote-cache", shared)
    assert (outcome.built, len(warnings(outcome))) == ({"//text:upper"}, 1)
    assert expired.exists()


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
