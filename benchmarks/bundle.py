"""Size on disk and peak memory of the example's bundles, beside the same model on ONNX Runtime in Python.

    python benchmarks/bundle.py

Peak memory is the largest resident set of a process that has run the model many times. Linux only.
"""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from modelbuild_rules.shared.toolchain.program import emulator_command

from modelbuild.runtime.api import read_manifest

REPOSITORY = Path(__file__).resolve().parent.parent
DEVICES = ("raspberry-pi-5", "x86-64-v3")
TARGETS = """
[target.measured.library-{device}]
rule = "tvm_library"
model = "//model:int8"
device = "{device}"
dims = {{ batch = 1 }}

[target.measured.{device}]
rule = "bundle"
targets = [":library-{device}"]
"""
PEER = """
import sys, numpy, onnxruntime
onnxruntime.disable_telemetry_events()
session = onnxruntime.InferenceSession(sys.argv[1])
while image := sys.stdin.buffer.read(28 * 28 * 4):
    session.run(None, {"image": numpy.frombuffer(image, "float32").reshape(1, 1, 28, 28)})
"""
#: Far more than a pipe holds, so that most have been through the model when the write returns.
IMAGES = bytes(28 * 28 * 4 * 200)


def peak_bytes(command: Sequence[str | Path]) -> int:
    """Read while the process waits for more input, since `ru_maxrss` would include this one's memory."""
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        assert process.stdin
        process.stdin.write(IMAGES)
        process.stdin.flush()
        (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    if process.returncode:
        sys.exit(f"{command} failed")
    return int(peak) * 1024


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def build(root: Path) -> None:
    shutil.copytree(REPOSITORY / "examples/mnist", root / "examples/mnist")
    added = "".join(TARGETS.format(device=device) for device in DEVICES)
    (root / "buildfile.toml").write_text((REPOSITORY / "buildfile.toml").read_text() + added)
    command = [sys.executable, "-P", "-m", "modelbuild", "build", "//model:int8", "//measured/..."]
    subprocess.run([*command, "--cache-dir", root / "cache"], cwd=root, stdout=sys.stderr, check=True)


def row(root: Path, device: str) -> str:
    archive = root / f"out/measured/{device}/{device}.tar.gz"
    with tarfile.open(archive) as tar:
        tar.extractall(root / "unpacked", filter="data")
    folder = root / f"unpacked/{device}/measured/library-{device}"
    platform = read_manifest(folder).device
    emulator = emulator_command(platform) if platform.obstacle() else []
    peak = peak_bytes([*emulator, folder / "example", "/dev/stdin", os.devnull])
    library, note = folder / "model.so", ", with the emulator" if emulator else ""
    return (
        f"| {device} | {library.stat().st_size / 1e3:.0f} KB | {archive.stat().st_size / 1e6:.1f} MB "
        f"| {bytes_in(folder) / 1e6:.1f} MB | {peak / 1e6:.1f} MB{note} |"
    )


def peer_row(model: Path) -> str:
    files = (file for name in ("onnxruntime", "numpy") for file in metadata.files(name) or ())
    installed = sum(file.size or 0 for file in files)
    peak = peak_bytes([sys.executable, "-c", PEER, model])
    return (
        f"| ONNX Runtime in Python | {model.stat().st_size / 1e3:.0f} KB | "
        f"| {installed / 1e6:.0f} MB, with NumPy | {peak / 1e6:.1f} MB |"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        build(root)
        print("| device | model | archive | unpacked | peak memory |\n|---|---|---|---|---|")
        for device in DEVICES:
            print(row(root, device))
        print(peer_row(root / "out/model/int8/model.onnx"))


if __name__ == "__main__":
    main()
