"""Libraries for 64-bit ARM beside ONNX Runtime's ARM build: by two models of speed, or on a board.

    python benchmarks/arm.py [MODEL...] [--device NAME] [--precision NAME] [--folder DIR]
    python benchmarks/arm.py [MODEL...] --device raspberry-pi-5 --board "ssh pi@raspberrypi"

Without a board nothing is timed. It counts the instructions of one inference under QEMU, and has llvm-mca
judge the inner loops that ran. That needs qemu-user, libstdc++6-arm64-cross and llvm-19, and exits with 1 if
the loops miss their bound. A board needs only Linux with glibc, libstdc++, `sh` and `tar`.
"""

import argparse
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import NamedTuple

from arm_tally import Tally
from libraries import MAIN, MODELS, Workspace, samples

from modelbuild.runtime.api import Device
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.tolerance import NOISE_MARGIN
from modelbuild_rules.shared.devices.resolve import resolve_device
from modelbuild_rules.shared.devices.table import BUILT_IN
from modelbuild_rules.shared.graphs.files import OnnxModel
from modelbuild_rules.shared.toolchain import emulator, programs
from modelbuild_rules.tvm_library.compiling import Recipe

PROGRAMS = Path(__file__).with_name("arm_programs")


class Core(NamedTuple):
    #: Its names in llvm-mca and in QEMU.
    modelled: str
    emulated: str
    #: As /proc/cpuinfo gives it.
    part: str


#: The N1 is the Cortex-A76's sibling.
CORES = {
    "raspberry-pi-4": Core("cortex-a72", "cortex-a72", "0xd08"),
    "raspberry-pi-5": Core("neoverse-n1", "cortex-a76", "0xd0b"),
    "graviton3": Core("neoverse-v1", "max,sve256=on,sme=off,pauth=off", "0xd40"),
}
#: The target that gives each precision's ONNX model.
SOURCES = {"fp32": "onnx", "fp16": "half", "int8": "quantized"}
#: How far an output may be off, unless ONNX Runtime's own rounding moves it about as far.
ERRORS = {"fp32": 1e-4, "fp16": 1e-2, "int8": 2e-2}
PEER = "libonnxruntime.so"
RUNTIMES = ("modelbuild", f"../{PEER}")
#: For fp32 and int8 on the Neoverse N1.
LEAST_OF_PEAK = 0.92
ROUNDS, SECONDS = 3, 1
UNPACK = """set -e; d=$(mktemp -d); trap 'rm -rf "$d"' EXIT; cd "$d"; tar xmf -; cd model"""


def fetch_peer(folder: Path) -> None:
    """The library in the ARM wheel of the ONNX Runtime that is installed here."""
    version = metadata.version("onnxruntime")
    flags = ["--quiet", "--no-deps", "--only-binary=:all:", "--platform=manylinux_2_28_aarch64"]
    subprocess.check_call(
        [sys.executable, "-m", "pip", "download", *flags, "-d", folder, f"onnxruntime=={version}"]
    )
    (wheel,) = folder.glob(f"onnxruntime-{version}-*.whl")
    (folder / PEER).write_bytes(zipfile.ZipFile(wheel).read(f"onnxruntime/capi/{PEER}.{version}"))


def prepare(workspace: Workspace, name: str, precision: str, device: Device, folder: Path) -> None:
    """Fills a folder for `infer.c`. That compares the outputs, so `tvm_library`'s check is spared."""
    workspace.build(f"//{name}:{SOURCES[precision]}")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    shutil.copyfile(workspace.root / "out" / name / SOURCES[precision] / "model.onnx", folder / "model.onnx")
    parts = split_model(folder / "model.onnx")
    manifest, _ = Recipe(device, {}).build(parts.graph, parts.values, folder)
    feed = {key: array[: MODELS[name].shape[0]] for key, array in samples(MODELS[name]).items()}
    for position, tensor in enumerate(manifest.inputs):
        feed[tensor.name].tofile(folder / f"input{position}.bin")
    Reference(OnnxModel.read(folder))(feed)[manifest.outputs[0].name].tofile(folder / "expected.bin")
    shutil.copy(PROGRAMS / "infer.c", folder)
    programs.compile_program("infer", manifest, folder)


def emulator_for(device: Device, folder: Path) -> list[str | Path]:
    """The start of a command. ONNX Runtime picks its kernels by files that would describe this machine."""
    plugin, root, core = folder / "tally.so", folder / "root", CORES[device.name]
    subprocess.check_call(["cc", "-O2", "-shared", "-fPIC", "-o", plugin, PROGRAMS / "tally.c"])
    if not (qemu := emulator.find(device.target)):
        sys.exit(f"QEMU is missing: {emulator.install_command(device.target)}")
    shutil.rmtree(root, ignore_errors=True)
    identity = f"CPU implementer: 0x41\nCPU architecture: 8\nCPU variant: 0x0\nCPU part: {core.part}"
    files = {f"sys/devices/system/cpu/{name}": "0" for name in ("online", "possible", "present")}
    files["proc/cpuinfo"] = f"processor: 0\nFeatures: fp asimd\n{identity}\nCPU revision: 0"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    (root / "lib").symlink_to(Path(qemu[-1] if "-L" in qemu else "/", "lib"))
    return [qemu[0], "-L", root, "-cpu", core.emulated, "-plugin", plugin]


def emulate(qemu: Sequence[str | Path], folder: Path, runtime: str) -> tuple[Tally, float]:
    """What one inference on one thread executes, and its error."""
    _, error = subprocess.check_output([*qemu, "./infer", runtime, "1", "0"], cwd=folder).split()
    return Tally(folder / "tally.txt"), float(error)


def peer_file(folder: Path, device: Device) -> Path:
    """Emulating ONNX Runtime takes minutes, so its figures are kept for as long as the model is the same."""
    digest = hashlib.sha256((folder / "model.onnx").read_bytes()).hexdigest()
    return folder.parent / f"peer-{metadata.version('onnxruntime')}-{device.name}-{digest}.json"


def errors(ours: float, theirs: float, limit: float) -> str:
    """A cell. The speed of a wrong result is worth nothing."""
    if not ours <= max(NOISE_MARGIN * theirs, limit):
        sys.exit(f"the library's output is off by {ours:.1e}, and ONNX Runtime's by {theirs:.1e}")
    return f"{ours:.0e}, {theirs:.0e}"


def modelled(folder: Path, device: Device, limit: float) -> tuple[list[str], float]:
    """The cells of a row, and the share of the peak at which our inner loops run."""
    qemu, core = emulator_for(device, folder.parent), CORES[device.name].modelled
    if not (kept := peer_file(folder, device)).exists():
        theirs, error = emulate(qemu, folder, RUNTIMES[1])
        kept.write_text(json.dumps([theirs.counts.total(), theirs.multiplier(), error]))
    their_count, their_multiplier, their_error = json.loads(kept.read_text())
    ours, error = emulate(qemu, folder, RUNTIMES[0])
    loops, count = list(ours.loops()), ours.counts.total()
    share = sum(loop.least_cycles(core) for loop in loops) / sum(loop.cycles(core) for loop in loops)
    inside = sum(loop.iterations * len(loop.lines) for loop in loops) / count
    return [
        f"{count / 1e6:.1f}, {their_count / 1e6:.1f}",
        f"{count / their_count:.2f}",
        f"`{ours.multiplier()}`, `{their_multiplier}`",
        f"{inside:.0%}",
        f"{share:.1%}",
        errors(error, their_error, limit),
    ], share


def timed(folder: Path, shell: Sequence[str], threads: int, limit: float) -> list[str]:
    """The cells of a row. The runtimes take turns, each in a new process, and the board is left as it was."""
    turns = [f"./infer {runtime} {threads} {SECONDS}" for runtime in RUNTIMES] * ROUNDS
    script = "; ".join([UNPACK, *turns])
    with tempfile.TemporaryFile() as archive:
        with tarfile.open(fileobj=archive, mode="w") as files:
            files.add(folder, "model")
            files.add(folder.parent / PEER, PEER)
        archive.seek(0)
        done = subprocess.run([*shell, script], stdin=archive, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"the board failed, with exit code {done.returncode}")
    results = [tuple(map(float, line.split())) for line in done.stdout.splitlines()[-len(turns) :]]
    ours, theirs = ([time for time, _ in results[side::2]] for side in (0, 1))
    ratio = median(own / other for own, other in zip(ours, theirs, strict=True))
    return [
        f"{median(ours):.2f}, {median(theirs):.2f}",
        f"{ratio:.2f}",
        errors(results[0][1], results[1][1], limit),
    ]


def prepared(options: argparse.Namespace, root: Path, device: Device) -> Iterator[tuple[str, str, Path]]:
    workspace = Workspace(root, device.name, 600)
    (root / "arm").mkdir(exist_ok=True)
    fetch_peer(root / "arm")
    for name in options.models:
        workspace.train(name, 0)
        for precision in options.precision or SOURCES:
            if precision != "int8" or MODELS[name].int8:
                prepare(workspace, name, precision, device, folder := root / "arm" / f"{name}-{precision}")
                yield MODELS[name].title, precision, folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MAIN, metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--device", choices=CORES, default="raspberry-pi-5")
    parser.add_argument("--precision", choices=SOURCES, action="append", help="the default is all three")
    parser.add_argument(
        "--board", type=shlex.split, metavar="COMMAND", help="it runs a shell script on the board"
    )
    parser.add_argument("--threads", type=int, help="on the board; the default is the device's cores")
    parser.add_argument("--folder", type=Path, help="keep the workspace and its cache here")
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")

    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")
    device, missed = resolve_device(BUILT_IN[options.device], {}), False
    columns = ["ms", "ratio", "error"]
    if not options.board:
        print(f"Models of speed, not times. The peak is that of llvm-mca's {CORES[device.name].modelled}.")
        columns = ["million instructions", "ratio", "multiplied by", "in inner loops", "of peak", "error"]
    print("Each pair is ours, then ONNX Runtime's.\n")
    print(f"| model | precision | {' | '.join(columns)} |\n|{'---|' * (2 + len(columns))}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        root = (options.folder or Path(scratch)).absolute()
        for title, precision, folder in prepared(options, root, device):
            if options.board:
                cells = timed(folder, options.board, options.threads or device.cores, ERRORS[precision])
            else:
                cells, share = modelled(folder, device, ERRORS[precision])
                is_bounded = CORES[device.name].modelled == "neoverse-n1" and precision != "fp16"
                missed |= is_bounded and share < LEAST_OF_PEAK
            print(f"| {title} | {precision} | {' | '.join(cells)} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
