"""Tuning on a board, with a real TVM RPC server on loopback in its place."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from modelbuild.runtime.api import processor
from rules.tvm_tune.models import lay_out

SERVER = """
from modelbuild.runtime.api import without_torch
with without_torch():
    from tvm.rpc.server import PopenRPCServerState
print(PopenRPCServerState("127.0.0.1", 19290, 19390).port, flush=True)
"""
FOREIGN = "x86_64" if processor.architecture() == "aarch64" else "aarch64"


@pytest.fixture
def server(tmp_path):
    """Its port and its log."""
    log = tmp_path / "server.log"
    with log.open("w") as errors:
        process = subprocess.Popen(
            [sys.executable, "-c", SERVER],
            env={**os.environ, "TVM_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        )
    try:
        yield int(process.stdout.readline()), log
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def target(name, port=None, architecture=None, cores=1):
    rpc = f'rpc = "127.0.0.1:{port}"\n' if port else ""
    return (
        f'[device.{name}]\ntriple = "{architecture or processor.architecture()}-linux-gnu"\n'
        f"cores = {cores}\n{rpc}"
        f'[target.on.{name}]\nrule = "tvm_tune"\nmodel = "//:model"\ndevice = "{name}"\n'
        "dims = { batch = 32 }\ntrials = 2\n"
    )


def test_boards(workspace, server):
    port, log = server
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        closed = unserved.getsockname()[1]
        text = target("good", port) + target("absent", closed) + target("none", architecture=FOREIGN)
        lay_out(workspace).edit("buildfile.toml", "[target.model]", f"{text}[target.model]")
        outcome = workspace.build("//on/...", "-k", code=3)
        assert outcome.metrics("//on:good")["trials"] == 2
        assert log.read_text().count("load_module") > 4
        assert (
            f"cannot reach the board of 'absent' at 127.0.0.1:{closed}"
            in outcome.targets["//on:absent"]["error"]
        )
        assert "emulated ones say nothing" in outcome.targets["//on:none"]["error"]
        (tuned,) = json.loads(workspace.run("schedules", "list", "--json").stdout)["devices"]
        assert tuned["device"]["name"] == "good"

        # With its schedules stored, a board may be away.
        workspace.edit("buildfile.toml", f":{port}", f":{closed}")
        assert workspace.build("//on:good").metrics("//on:good")["trials"] == 0


def test_a_board_that_is_not_the_device_is_refused(workspace, server):
    text = target("other", server[0], FOREIGN) + target("larger", server[0], cores=4)
    lay_out(workspace).edit("buildfile.toml", "[target.model]", f"{text}[target.model]")
    outcome = workspace.build("//on/...", "-k", code=3)
    assert "the board cannot load a library for 'other'" in outcome.targets["//on:other"]["error"]
    assert "TVM_NUM_THREADS=4" in outcome.targets["//on:larger"]["error"]
