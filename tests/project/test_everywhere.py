"""The example on every system, and the snippets of docs/deploying, each run as its reader would."""

import functools
import http.server
import json
import os
import queue
import re
import shutil
import signal
import struct
import subprocess
import sys
import tarfile
import threading
import venv
from pathlib import Path

import numpy as np
import pytest

from harness import REPOSITORY, Workspace, require
from modelbuild.runtime.api import read_manifest
from modelbuild_rules.shared.libraries import guest

VERIFIED = {
    "alpine": "native",
    "android-arm64": "no",
    "apple-m1": "no",
    "armv7-linux": "emulated",
    "wasm": "emulated",
    "windows-x86-64": "emulated",
    "x86-64-v3": "native",
}
RUNNABLE = [device for device, verified in VERIFIED.items() if verified != "no"]
FUNCTIONS = {f"mnist_{name}" for name in ("open", "run", "close", "error", "input", "output")}
FUNCTIONS |= {"mnist_set_dim", "mnist_output_shape"}
DIGITS = np.load(REPOSITORY / "examples/mnist/test.npz")


def snippet(page, language):
    text = (REPOSITORY / "docs/deploying" / page).read_text()
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.decode().strip()


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    for program in ("qemu-arm", "wine", "node", "cc", "cmake", "readelf"):
        require(shutil.which(program), program)
    top = tmp_path_factory.mktemp("everywhere")
    workspace = Workspace(top / "workspace", top / "cache")
    shutil.copytree(REPOSITORY / "examples/mnist", workspace / "examples/mnist")
    shutil.copy(REPOSITORY / "buildfile.toml", workspace.root)
    workspace.first = workspace.build("//everywhere/...")
    return workspace


@pytest.fixture
def bundled(example, tmp_path):
    with tarfile.open(example / "out/everywhere/release/release.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "release/everywhere/library"


def run_program(folder, name, *arguments):
    device = read_manifest(folder).device
    (program,) = (path for path in folder.glob(f"{name}*") if path.suffix != ".c")
    command = [*guest.launcher(device), program, *arguments]
    # Wine's server would hold a pipe open.
    with open(folder / "log", "w+") as log:
        done = subprocess.run(command, cwd="/", env=guest.environment(), stdout=log, stderr=log, timeout=600)
        log.seek(0)
        return done.returncode, log.read()


@pytest.mark.parametrize("device", VERIFIED)
def test_each_library_reads_digits_and_says_how_it_was_checked(example, device):
    metrics = example.first.metrics(f"//everywhere/library:{device}")
    assert (metrics["verified"], metrics["samples"]) == (VERIFIED[device], 1000)
    assert metrics["accuracy"] > 0.96
    assert (f"library:{device}: model." in example.first.stderr) == (VERIFIED[device] == "no")


@pytest.mark.parametrize("device", RUNNABLE)
def test_a_standalone_bundle_tests_itself_and_reads_digits(bundled, tmp_path, device):
    code, said = run_program(bundled / device, "selftest")
    assert (code, said.splitlines()[-1]) == (0, "self-test passed")
    DIGITS["image"][:20].tofile(tmp_path / "images")
    assert run_program(bundled / device, "example", tmp_path / "images", tmp_path / "logits")[0] == 0
    read = np.fromfile(tmp_path / "logits", "float32").reshape(20, 10).argmax(1)
    assert (read == DIGITS["labels"][:20]).sum() >= 18

    golden = bundled / device / "golden/output0.bin"
    (-np.fromfile(golden, "float32")).tofile(golden)
    code, said = run_program(bundled / device, "selftest")
    assert code == 1 and "not the golden ones" in said


def test_a_standalone_bundle_holds_no_tvm(bundled):
    assert not [path for path in bundled.rglob("*") if re.search("tvm|loader", path.name)]


@pytest.mark.parametrize("device", ["alpine", "android-arm64", "armv7-linux", "x86-64-v3"])
def test_a_library_needs_only_libc_and_exports_only_its_own_names(bundled, device):
    text = output("readelf", "--wide", "--dynamic", "--dyn-syms", bundled / device / "model.so")
    assert {name.partition(".")[0] for name in re.findall(r"NEEDED.*\[(.*)\]", text)} <= {
        *("libc", "libm", "libdl", "libpthread")
    }
    exported = set(re.findall(r"(?:GLOBAL|WEAK) +DEFAULT +\d+ (\w+)", text))
    assert {name for name in exported if "tvm" not in name.lower()} == FUNCTIONS
    assert (exported == FUNCTIONS) == (device != "x86-64-v3")


def test_the_files_that_cannot_run_here_are_for_their_systems(bundled):
    segments = output("readelf", "--wide", "--segments", bundled / "android-arm64/model.so")
    assert set(re.findall(r"LOAD .* (0x\w+)$", segments, re.MULTILINE)) == {"0x4000"}
    dylib = (bundled / "apple-m1/model.dylib").read_bytes()
    magic, processor, _, kind = struct.unpack_from("<4I", dylib)
    assert (magic, processor, kind) == (0xFEEDFACF, 0x0100000C, 6)
    assert all(f"_{name}\0".encode() in dylib for name in FUNCTIONS)


@pytest.mark.parametrize("compiler", [["cc", "-std=c99"], ["c++", "-x", "c++", "-std=c++11"]])
def test_the_header_is_strict_c_and_cpp(bundled, compiler):
    (bundled / "x86-64-v3/digit.c").write_text(snippet("c.md", "c"))
    strict = ["-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"]
    assert output(*compiler, *strict, bundled / "x86-64-v3/digit.c") == ""


def test_the_c_page(bundled, tmp_path):
    folder, image = bundled / "x86-64-v3", DIGITS["image"][0].tobytes()
    (folder / "digit.c").write_text(snippet("c.md", "c"))
    output("sh", "-c", snippet("c.md", "sh"), cwd=folder)
    assert output(folder / "digit", input=image, cwd="/") == str(DIGITS["labels"][0])

    project = tmp_path / "a project"
    shutil.copytree(folder, project / "mnist")
    shutil.copy(folder / "digit.c", project)
    (project / "CMakeLists.txt").write_text(snippet("c.md", "cmake"))
    output("cmake", "-B", "build", "-DMODELBUILD_PROGRAMS=ON", cwd=project)
    output("cmake", "--build", "build", cwd=project)
    assert output(project / "build/digit", input=image, cwd="/") == str(DIGITS["labels"][0])
    assert output(shutil.copy(project / "build/mnist/mnist_selftest", folder)).endswith("passed")


def test_the_android_page_gives_the_app_a_library_under_its_own_soname(bundled, tmp_path):
    """Only configured: building needs the NDK."""
    shutil.copytree(bundled / "android-arm64", tmp_path / "mnist")
    (tmp_path / "digits.c").touch()
    start = "cmake_minimum_required(VERSION 3.16)\nproject(app C)\n"
    (tmp_path / "CMakeLists.txt").write_text(start + snippet("android.md", "cmake"))
    output("cmake", "-B", "build", cwd=tmp_path)
    assert "soname: [libmnist.so]" in output("readelf", "--dynamic", tmp_path / "build/mnist/libmnist.so")


def test_the_browser_page_in_node_and_its_errors(bundled):
    (bundled / "wasm/snippet.mjs").write_text(snippet("browser.md", "js"))
    assert output("node", bundled / "wasm/snippet.mjs", cwd="/") == "1"
    script = """
        const model = await (await import("./model.mjs")).load();
        for (const inputs of [{}, { imag: [] }, { image: new Float64Array(784) }, { image: [1, 2] }])
          try { model.run(inputs); } catch (error) { console.log(error.message); }
    """
    said = output("node", "--input-type=module", "-e", script, cwd=bundled / "wasm").splitlines()
    wanted = ["'image' is missing", "no input 'imag'", "must be a Float32Array", "must have 784 values"]
    assert all(words in line for words, line in zip(wanted, said, strict=True))


def test_the_wheel_installs_beside_numpy_alone(example, tmp_path):
    (wheel,) = (example / "out/everywhere/digits").glob("*.whl")
    assert wheel.name == "digits-0.1.0-py3-none-manylinux_2_28_x86_64.whl"
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for path in Path(np.__file__).parent.parent.glob("numpy*"):
        (packages / path.name).symlink_to(path)
    python = tmp_path / "env/bin/python"
    output(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", wheel)
    assert output(python, "-I", "-c", snippet("python.md", "python")) == "1"
    assert snippet("python.md", "toml") in (REPOSITORY / "buildfile.toml").read_text()


#: Draws on the page with pointer events, and posts what it shows for each figure.
DRAWING = """<!doctype html><iframe src="index.html" width="600" height="600"></iframe><script type="module">
const frame = document.querySelector("iframe"), find = (name) => frame.contentDocument.querySelector(name);
while ((find("#status")?.textContent ?? "Loading…") === "Loading…")
  await new Promise((go) => setTimeout(go, 20));
const ring = Array.from({ length: 33 }, (_, n) => [140 + 60 * Math.sin(n / 5), 140 + 90 * Math.cos(n / 5)]);
const shown = [find("#status").textContent];
for (const figure of [ring, [[140, 40], [138, 240]], [[60, 60], [200, 60], [120, 240]]]) {
  find("button").click();
  const { left, top } = find("canvas").getBoundingClientRect();
  [...figure, figure.at(-1)].forEach(([x, y], n) => {
    const type = n === 0 ? "pointerdown" : n < figure.length ? "pointermove" : "pointerup";
    const where = { clientX: left + x, clientY: top + y, bubbles: true };
    find("canvas").dispatchEvent(new PointerEvent(type, where));
  });
  shown.push(find("#digit").textContent);
}
await fetch("/", { method: "POST", body: JSON.stringify(shown) });
</script>"""


def test_chromium_reads_the_digits_that_are_drawn_on_the_page(example, tmp_path):
    require(shutil.which("chromium"), "chromium")
    site, posted = shutil.copytree(example / "out/everywhere/page", tmp_path / "site"), queue.Queue()
    (site / "draw.html").write_text('<meta charset="utf-8">' + DRAWING, encoding="utf-8")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            posted.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=site)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        quiet = "--disable-background-networking --disable-component-update --no-first-run --no-proxy-server"
        browser = subprocess.Popen(
            [
                *f"chromium --headless --no-sandbox --disable-gpu --disable-dev-shm-usage {quiet}".split(),
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
                f"--user-data-dir={tmp_path / 'profile'}",
                f"http://127.0.0.1:{server.server_port}/draw.html",
            ],
            start_new_session=True,
        )
        try:
            assert posted.get(timeout=180) == ["Ready", "0", "1", "7"]
        finally:
            os.killpg(browser.pid, signal.SIGKILL)
            browser.wait()
            server.shutdown()


def test_every_byte_is_reproduced(example):
    assert json.loads(example.run("reproduce", "--json", "//everywhere/...").stdout)["reproducible"]
