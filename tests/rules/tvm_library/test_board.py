"""Checks on a board, which here is TVM's own RPC server on loopback."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import onnx
import pytest

from harness import Workspace
from modelbuild_rules.tvm_library import doctor
from rules.libraries import classifier, classify, feed_of, weights_for

SERVER = """
import os, sys
from modelbuild.runtime.api import without_torch
with without_torch():
    from tvm.rpc.server import PopenRPCServerState
print(PopenRPCServerState("127.0.0.1", port=int(sys.argv[1]), port_end=65536).port, flush=True)
os.read(0, 1)
"""

BUILD_FILE = """
[device.bench]
triple = "x86_64-linux-gnu"
cpu = "x86-64-v3"
cores = 1
rpc = "127.0.0.1:{port}"

[device.raspberry-pi-5]
cores = 1
rpc = "127.0.0.1:{port}"

[device.absent]
triple = "aarch64-linux-gnu"
rpc = "127.0.0.1:{closed}"

[target.model]
rule = "onnx_file"
path = "model.onnx"
"""
LIBRARY = """
[target.{name}]
rule = "tvm_library"
model = ":model"
device = "{device}"
dims = {{ batch = 2 }}
{more}
"""


@pytest.fixture(scope="module")
def closed_port():
    """Bound, so that nothing else takes it, but not listening."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture(scope="module")
def port(closed_port):
    with subprocess.Popen(
        [sys.executable, "-c", SERVER, str(closed_port)],
        env=os.environ | {"TVM_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as server:
        yield int(server.stdout.readline())
        os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def space(tmp_path_factory, port, closed_port):
    folder = tmp_path_factory.mktemp("board")
    space = Workspace(folder / "workspace", folder / "cache")
    libraries = [
        ("embedded", "bench", "check = { max_latency_ms = 10000 }"),
        ("separate", "bench", 'params = "separate"'),
        ("mistaken", "raspberry-pi-5", ""),
        ("unreachable", "absent", ""),
    ]
    tables = (LIBRARY.format(name=name, device=device, more=more) for name, device, more in libraries)
    space.write("buildfile.toml", BUILD_FILE.format(port=port, closed=closed_port) + "".join(tables))
    onnx.save(classifier(), space / "model.onnx")
    return space


@pytest.fixture(scope="module")
def outcome(space):
    return space.build("-k", "//...", code=3)


@pytest.mark.parametrize("label", ["//:embedded", "//:separate"])
def test_a_library_is_checked_on_its_board(outcome, label):
    assert outcome.metrics(label)["verified"] == "device"
    assert outcome.metrics(label)["max_abs_error"] < 1e-5


def test_latency_is_measured_there(outcome):
    assert outcome.metrics("//:embedded")["latency_ms"] > 0
    assert "measured on this machine" not in outcome.stderr


def test_a_board_that_is_absent_or_of_another_kind_is_not_replaced_by_the_emulator(outcome, closed_port):
    assert "cannot load a library for 'raspberry-pi-5'" in outcome.targets["//:mistaken"]["error"]
    assert f"127.0.0.1:{closed_port}" in outcome.targets["//:unreachable"]["error"]


def test_doctor_knocks_without_upsetting_the_server_and_run_uses_it(space, outcome, port, closed_port):
    assert doctor.check({"dims": {}, "device": {"name": "bench"}, "board": f"127.0.0.1:{port}"}) == []
    (finding,) = doctor.check({"dims": {}, "device": {"name": "absent"}, "board": f"127.0.0.1:{closed_port}"})
    assert finding.fatal
    assert "does not answer" in finding.problem

    feed = feed_of(5)
    np.savez(space / "x.npz", **feed)
    assert (
        "for bench: device" in space.run("run", "//:separate", "--input", "x.npz", "--output", "y.npz").stderr
    )
    np.testing.assert_allclose(np.load(space / "y.npz")["scores"], classify(feed, weights_for(0)), atol=1e-5)
