"""Turns a library's outputs into a folder that runs, and tests itself, on a device without Python."""

import shlex
import shutil
from pathlib import Path

from modelbuild.api import ActionError
from modelbuild.runtime.api import Manifest, read_manifest
from modelbuild_compiler.errors import SOURCE_FORM, USE_A_CUBIN
from modelbuild_rules.bundle import cmake, selftest
from modelbuild_rules.bundle.tvm import loader
from modelbuild_rules.shared.libraries.golden import Terms
from modelbuild_rules.shared.toolchain import javascript, programs, zig

_PROGRAMS = ("example", "selftest")

_README = """\
A model for {triple} ({cpu}). It needs {needs}, and nothing else.

{usage}

manifest.json describes the model.
{licenses}
"""
_COMMANDS = """\
    {selftest:<32}checks the files, and the outputs for the inputs in golden/
    {example:<32}lists the inputs and outputs
    {example} INPUT... OUTPUT...    runs the model on files of raw values
"""
_FROM_C = """\
To use it in a program, include {header} and call the functions of {functions}, as example.c does:

    {command}

With CMake, add this folder as a subdirectory, link to modelbuild::{symbol} and include {symbol}.h."""
_FROM_ANDROID = """\
Add this folder to your app's CMakeLists.txt as a subdirectory, link to modelbuild::{symbol} and call the
functions of {symbol}.h, as example.c does. The NDK builds example.c and selftest.c too, with
-DMODELBUILD_PROGRAMS=ON."""
_FROM_JAVASCRIPT = """\
To use it in a page or in Node:

    import { load } from "./model.mjs";
    const outputs = (await load()).run(inputs);"""


def lay_out(library: Path, golden: Path, terms: Terms, folder: Path, *, standalone: bool) -> list[str]:
    """Fills `folder`, and returns the names of the programs in it."""
    manifest = read_manifest(library)
    device = manifest.device
    if manifest.as_source:
        raise ActionError(
            f"a bundle cannot hold {SOURCE_FORM}, as that for '{device.name}' is. {USE_A_CUBIN}"
        )
    folder.mkdir(parents=True)
    for name in manifest.files:
        (folder / name).symlink_to((library / name).absolute())
    # Start-up code, and for some systems parts of the C library, come from zig.
    (folder / "licenses/zig").mkdir(parents=True)
    shutil.copyfile(zig.LICENSE, folder / "licenses/zig/LICENSE")
    selftest.copy_golden(golden, folder)

    if device.target.system == "WebAssembly":
        shutil.copyfile(javascript.RUN_FILES, folder / "example.mjs")
        selftest.write_javascript(folder, manifest, terms)
        commands = _COMMANDS.format(selftest="node selftest.mjs", example="node example.mjs")
        _write_readme(folder, manifest, f"{commands}\n{_FROM_JAVASCRIPT}", with_tvm=False)
        return []

    cmake.write(folder, manifest)
    is_plain = not (manifest.static or manifest.is_ranged or manifest.stateful or device.cuda)
    with_tvm = not standalone and device.target.has_tvm and is_plain
    if with_tvm:
        loader.add_to(folder, manifest)
        selftest.write_c(folder, manifest, terms, loader.RUN_MODEL, [loader.RUNTIME_FILE])
    else:
        (folder / "example.c").write_text(programs.source_for("run_files.c.in", manifest), encoding="ascii")
        selftest.write_c(folder, manifest, terms, selftest.through_interface(manifest, terms), [])
    if device.target.system == "Android":  # A program needs Bionic's start-up code, which only the NDK has.
        _write_readme(folder, manifest, _FROM_ANDROID.format(symbol=manifest.symbol), with_tvm=False)
        return []

    for name in _PROGRAMS:
        if with_tvm:
            zig.cc(loader.compiler_arguments(name), device, folder)
        else:
            programs.compile_program(name, manifest, folder)
    _write_readme(folder, manifest, _usage_from_c(manifest, with_tvm), with_tvm=with_tvm)
    return [programs.program_file(name, manifest) for name in _PROGRAMS]


def _usage_from_c(manifest: Manifest, with_tvm: bool) -> str:
    here = "" if manifest.device.target.system == "Windows" else "./"
    commands = _COMMANDS.format(selftest=f"{here}selftest", example=f"{here}example")
    arguments = (
        loader.compiler_arguments("example") if with_tvm else programs.compiler_arguments("example", manifest)
    )
    from_c = _FROM_C.format(
        header="model.h" if with_tvm else manifest.header_file,
        functions="loader.h" if with_tvm else "that header",
        command=shlex.join(["cc", *arguments]),
        symbol=manifest.symbol,
    )
    return f"{commands}\n{from_c}"


def _write_readme(folder: Path, manifest: Manifest, usage: str, *, with_tvm: bool) -> None:
    device = manifest.device
    needs = {
        "Linux": f"Linux with glibc {device.glibc} or later" + " and libstdc++" * with_tvm,
        "Android": "Android 7 (API 24) or later",
        "macOS": "macOS 11 or later",
        "Windows": "Windows 10 or later",
        "WebAssembly": "a browser or Node with WebAssembly SIMD",
    }.get(device.target.system, device.target.system)
    needs += f", an NVIDIA GPU of {device.cuda} or later, its driver for CUDA 12 or later" * bool(device.cuda)
    licenses = "lib/ holds Apache TVM's runtime, and licenses/" if with_tvm else "licenses/ holds"
    text = _README.format(
        triple=device.triple,
        cpu=device.cpu,
        needs=needs,
        usage=usage,
        licenses=f"{licenses} the terms of what is not yours.",
    )
    (folder / "README.txt").write_text(text, encoding="ascii")
