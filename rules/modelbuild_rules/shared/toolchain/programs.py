"""Builds small C programs against a library, for the library's own system."""

from pathlib import Path
from string import Template

from modelbuild.runtime.api import Manifest
from modelbuild_rules.shared.toolchain import zig

SOURCES = Path(__file__).with_name("c")


def source_for(template: str, manifest: Manifest) -> str:
    """A file of `c/`, with the library's prefix filled in."""
    assert manifest.symbol
    text = (SOURCES / template).read_text(encoding="ascii")
    return Template(text).substitute(symbol=manifest.symbol, SYMBOL=manifest.symbol.upper())


def program_file(name: str, manifest: Manifest) -> str:
    return name + ".exe" * (manifest.device.target.system == "Windows")


def compiler_arguments(name: str, manifest: Manifest) -> list[str]:
    """What a C compiler needs to build `name.c` in the library's folder, to run from there."""
    system, start = manifest.device.target.system, ["-o", program_file(name, manifest), f"{name}.c"]
    if manifest.static:
        needed = ["-lm", "-lpthread"] * system.startswith("Linux") + ["-ldl"] * bool(manifest.device.cuda)
        return [*start, manifest.library_file, *needed]
    if system == "Windows":
        return [*start, *manifest.device.target.companions]
    if system == "macOS":
        return [*start, manifest.library_file, "-Wl,-rpath,@executable_path"]
    return [*start, "-L.", f"-l:{manifest.library_file}", "-lm", "-Wl,-rpath,$ORIGIN"]


def compile_program(name: str, manifest: Manifest, folder: Path) -> Path:
    dynamic = ["-dynamic"] if "musl" in manifest.device.triple and not manifest.static else []
    zig.cc([*compiler_arguments(name, manifest), *dynamic], manifest.device, folder)
    return folder / program_file(name, manifest)
