"""Lays out a library as it runs on a device without Python: beside TVM's runtime and C programs."""

import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from modelbuild.api import ActionError, MachineError
from modelbuild.runtime.api import Device, Manifest, read_manifest
from modelbuild_rules.shared.toolchain import emulator, zig
from modelbuild_rules.shared.toolchain.header import model_header
from modelbuild_rules.shared.toolchain.tvm_runtime import runtime_files

SOURCES = Path(__file__).with_name("c")

Arrays = Mapping[str, np.ndarray]


def lay_out(library: Path, folder: Path) -> Manifest:
    """Fills `folder` with links to the library's files and the runtime's, the C sources, and `example`."""
    manifest = read_manifest(library)
    files = runtime_files(manifest.device.architecture) | {name: library / name for name in manifest.files}
    for place, source in files.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (folder / place).symlink_to(source.absolute())
    for name in ("loader.h", "loader.c", "example.c"):
        shutil.copyfile(SOURCES / name, folder / name)
    (folder / "model.h").write_text(model_header(manifest, library), encoding="ascii")
    compile_program("example", manifest.device, folder)
    return manifest


def compiler_arguments(name: str) -> list[str]:
    """What any C compiler needs to build `name.c` in a folder that `lay_out` filled."""
    libraries = ["-Llib", "-ltvm_ffi", "-ldl", "-lm", "-Wl,-rpath,$ORIGIN/lib"]
    return ["-o", name, f"{name}.c", "loader.c", "-Iinclude", *libraries]


def compile_program(name: str, device: Device, folder: Path) -> None:
    zig.cc(compiler_arguments(name), triple=device.triple, glibc=device.glibc, folder=folder)


def emulator_command(device: Device) -> list[str]:
    """qemu, as the device's very processor where it models that one, so that a stray instruction traps."""
    qemu = emulator.find(device.architecture)
    if qemu is None:
        raise MachineError(f"no emulator was found. Run: {emulator.install_command(device.architecture)}")
    modelled = subprocess.run([qemu[0], "-cpu", "help"], capture_output=True, text=True).stdout.split()
    return [*qemu, "-cpu", device.cpu if device.cpu in modelled and not device.features else "max"]


def run_emulated(library: Path, batches: Sequence[Arrays], scratch: Path) -> list[dict[str, np.ndarray]]:
    """Runs the library in the folder `library` once for each batch of named inputs. `scratch` must be new."""
    manifest = lay_out(library, scratch)
    inputs = [scratch / f"input{index}.bin" for index in range(len(manifest.inputs))]
    outputs = [scratch / f"output{index}.bin" for index in range(len(manifest.outputs))]
    for tensor, path in zip(manifest.inputs, inputs, strict=True):
        with path.open("wb") as file:
            file.writelines(tensor.accept(batch[tensor.name], "input").tobytes() for batch in batches)

    command = [*emulator_command(manifest.device), *map(str, [scratch / "example", *inputs, *outputs])]
    # The host's loader settings mean nothing to the guest, and emulated spinning only steals time.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LD_")}
    environment["TVM_THREAD_POOL_SPIN_COUNT"] = "0"
    done = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True)
    if done.returncode:
        how = signal.strsignal(-done.returncode) if done.returncode < 0 else f"exit code {done.returncode}"
        raise ActionError(f"model.so failed under emulation ({how}):\n{done.stderr.strip()}")

    runs = len(batches) if manifest.inputs else 1
    results = {
        tensor.name: np.fromfile(path, tensor.dtype).reshape(runs, *tensor.shape)
        for tensor, path in zip(manifest.outputs, outputs, strict=True)
    }
    return [{name: values[n % runs, ...] for name, values in results.items()} for n in range(len(batches))]
