"""Lays out a library as it runs on a device without Python: beside TVM's runtime and C programs."""

import shutil
from pathlib import Path

from modelbuild.runtime.api import MANIFEST_FILE, Device, Manifest, read_manifest
from modelbuild_rules.shared.toolchain import zig
from modelbuild_rules.shared.toolchain.header import model_header
from modelbuild_rules.shared.toolchain.tvm_runtime import runtime_files

SOURCES = Path(__file__).with_name("c")


def lay_out(library: Path, folder: Path) -> Manifest:
    """Fills `folder` with links to the library's files and the runtime's, the C sources, and `example`."""
    manifest = read_manifest(library)
    files = runtime_files(manifest.device.architecture) | {
        name: library / name for name in (*manifest.weighed_files, MANIFEST_FILE)
    }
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
    zig.cc(compiler_arguments(name), device, folder)
