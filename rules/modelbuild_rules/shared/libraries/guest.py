"""Runs a library that this process cannot load, in a small program of its own system."""

import json
import math
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from modelbuild.api import ActionError
from modelbuild.runtime.api import Device, Manifest, linux_on, read_manifest, sizes_of
from modelbuild_rules.shared.toolchain import android, emulator, javascript, programs
from modelbuild_rules.shared.toolchain.folder import writable_tools_folder

Arrays = Mapping[str, np.ndarray]

#: Android's libraries, and those of glibc that stand in for them.
_GLIBC_NAMES = {"libc.so": "libc.so.6", "libm.so": "libm.so.6", "libdl.so": "libdl.so.2"}


def guest_of(device: Device) -> Device:
    """The device that the program is built for. An Android library uses nothing that glibc lacks."""
    return (
        replace(device, triple=linux_on(device.architecture).name)
        if device.target.system == "Android"
        else device
    )


def needs_emulator(device: Device) -> bool:
    return not emulator.runs_natively(device.target) or bool(device.lacking_instructions())


def launcher(device: Device) -> list[str]:
    """The start of a command that runs a program for the device, which this machine must be able to."""
    if not needs_emulator(device):
        return []
    command = emulator.find(device.target)
    assert command
    if not device.target.system.startswith("Linux"):
        return command
    # As the device's very processor where qemu models that one, so that a stray instruction traps.
    modelled = subprocess.run([command[0], "-cpu", "help"], capture_output=True, text=True).stdout.split()
    oldest = {"aarch64": "cortex-a53", "armv7": "cortex-a9"}.get(device.architecture)
    cpu = oldest if device.cpu == "generic" and device.instruction_sets == ("neon",) else device.cpu
    is_exact = cpu in modelled and (cpu == oldest or not device.features)
    return [*command, "-cpu", cpu if cpu and is_exact else "max"]


def environment() -> dict[str, str]:
    """Our loader's settings mean nothing to a guest, and Wine must fetch nothing and show nothing."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("LD_", "WINE", "DISPLAY", "WAYLAND"))
    }
    wine = {"WINEDEBUG": "-all", "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe="}
    return kept | wine | {"WINEPREFIX": str(writable_tools_folder() / "wine")}


def run_as_guest(library: Path, feeds: Sequence[Arrays]) -> list[dict[str, np.ndarray]]:
    """Runs the library in the folder `library` once for each feed."""
    manifest = read_manifest(library)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in manifest.files:
            (folder / name).symlink_to((library / name).absolute())
        inputs = [f"input{index}.bin" for index in range(len(manifest.inputs))]
        outputs = [f"output{index}.bin" for index in range(len(manifest.outputs))]
        accepted = [
            [tensor.accept(feed[tensor.name], "input") for tensor in manifest.inputs] for feed in feeds
        ]
        for position, name in enumerate(inputs):
            with (folder / name).open("wb") as file:
                file.writelines(arrays[position].tobytes() for arrays in accepted)
        lines = (" ".join(map(str, sizes_of(manifest.dims, manifest.inputs, arrays))) for arrays in accepted)
        (folder / "sizes").write_text("\n".join(lines) + "\n", encoding="ascii")
        arguments = [*["sizes"] * bool(manifest.dims), *inputs, *outputs]
        printed = _run([*_command(manifest, folder), *arguments], manifest, folder)
        runs = [[json.loads(shape) for shape in line.split()] for line in printed.splitlines()]
        results: list[dict[str, np.ndarray]] = [{} for _ in runs]
        for position, (tensor, name) in enumerate(zip(manifest.outputs, outputs, strict=True)):
            with (folder / name).open("rb") as file:
                for result, shapes in zip(results, runs, strict=True):
                    values = np.fromfile(file, tensor.dtype, math.prod(shapes[position]))
                    result[tensor.name] = values.reshape(shapes[position])
    # A model whose inputs have no bytes runs once.
    return results * len(feeds) if len(results) == 1 else results


def _command(manifest: Manifest, folder: Path) -> list[str]:
    guest = guest_of(manifest.device)
    start = launcher(guest)
    if guest.architecture == "wasm32":
        # Node would follow a link, and then look for the module beside its target.
        return [*start, "--preserve-symlinks", str(shutil.copy(javascript.RUN_FILES, folder))]
    (folder / "run.c").write_text(programs.source_for("run_files.c.in", manifest), encoding="ascii")
    program = programs.compile_program("run", replace(manifest, device=guest), folder)
    if guest != manifest.device and manifest.symbol and not manifest.static:
        (folder / android.soname(manifest.symbol)).symlink_to(manifest.library_file)
        root = Path(start[start.index("-L") + 1] if "-L" in start else "/")
        for name, real in _GLIBC_NAMES.items():
            places = (root / place / real for place in (f"lib/{guest.triple}", "lib", "lib64", "usr/lib64"))
            (folder / name).symlink_to(next((place for place in places if place.exists()), real))
        # The program's own search path does not hold for what the library needs.
        start = [*start, "-E", f"LD_LIBRARY_PATH={folder}"] if start else ["env", f"LD_LIBRARY_PATH={folder}"]
    return [*start, str(program)]


def _run(command: Sequence[str], manifest: Manifest, folder: Path) -> str:
    """What it prints."""
    # Wine's server outlives the program by seconds, and would hold a pipe open.
    with tempfile.TemporaryFile("w+", errors="replace") as log, (folder / "shapes").open("wb") as shapes:
        code = subprocess.run(
            command, cwd=folder, env=environment(), stdin=subprocess.DEVNULL, stdout=shapes, stderr=log
        ).returncode
        log.seek(0)
        if code:
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise ActionError(
                f"{manifest.library_file} failed under emulation ({how}):\n{log.read().strip()}"
            )
    return (folder / "shapes").read_text(encoding="ascii")
