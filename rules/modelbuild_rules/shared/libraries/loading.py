"""Loads any library that is for this machine into this process."""

import tempfile
from dataclasses import replace
from pathlib import Path

from modelbuild.runtime import Model, load
from modelbuild.runtime.api import PARAMETERS_FILE, read_manifest
from modelbuild_rules.shared.toolchain import zig


def load_here(library: Path, threads: int | None = None) -> Model:
    """A static library is linked into a shared one first, with nothing added."""
    manifest = read_manifest(library)
    if not manifest.static:
        return load(library, threads=threads)
    with tempfile.TemporaryDirectory() as scratch:
        folder, archive = Path(scratch), library.absolute() / manifest.library_file
        shared = folder / manifest.device.target.library
        whole = ["-Wl,--whole-archive", str(archive), "-Wl,--no-whole-archive"]
        zig.cc(["-shared", "-o", shared.name, *whole], manifest.device, folder)
        replace(manifest, link="shared", library_bytes=shared.stat().st_size).write(folder)
        (folder / PARAMETERS_FILE).symlink_to(library.absolute() / PARAMETERS_FILE)
        return load(folder, threads=threads)
