"""Makes a device's library of what the compiler emits."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelbuild.runtime.api import STATIC_FILE, Device, required_bits
from modelbuild_compiler.emit.files import CUDA_FILE, KERNELS_FILE, SOURCE_FILE, Interfaces, exported_names
from modelbuild_rules.shared.toolchain import android, javascript, zig

if TYPE_CHECKING:
    from modelbuild_compiler.emit.library import LibraryCode

_OBJECTS = ("library.o", KERNELS_FILE)
_WASM_STACK_BYTES = 1 << 20


def link_library(code: "LibraryCode", device: Device, folder: Path, *, static: bool) -> None:
    """Writes the library, with its C interface, and the files that come with it."""
    bits = required_bits(device.architecture, device.instruction_sets)
    # TVM's virtual machine has no instances to keep state in.
    stock_tvm = device.target.has_tvm and not (static or code.plan.keeps_state or device.cuda)
    interfaces = Interfaces(bits, stock_tvm, static, code.more_functions)
    output = folder.absolute() / (STATIC_FILE if static else device.target.library)
    with tempfile.TemporaryDirectory() as scratch:
        objects = _compile(code, interfaces, device, Path(scratch))
        if device.cuda:
            shutil.copyfile(Path(scratch, CUDA_FILE), folder / CUDA_FILE)
        if static:
            zig.run(["ar", "rcsD", *_archive_format(device), output, *objects], Path(scratch))
        else:
            link_shared(objects, code.symbol, interfaces, device, Path(scratch), output)
    (folder / f"{code.symbol}.h").write_text(code.header, encoding="ascii")
    if javascript.MODULE_FILE in device.target.companions:
        (folder / javascript.MODULE_FILE).write_text(javascript.module_for(code), encoding="ascii")


def link_for_tvm(code: Any, device: Device, output: Path) -> None:
    """Writes a library that only TVM's virtual machine runs. A GPU's `code` is TVM's own executable."""
    with tempfile.TemporaryDirectory() as scratch:
        if device.cuda:

            def link(path: str, objects: Sequence[str]) -> None:
                zig.cc(["-shared", "-o", output.name, *objects], device, output.parent)

            code.export_library(str(output), fcompile=link, workspace_dir=scratch)
        else:
            interfaces = Interfaces(stock_tvm=True)
            objects = _compile(code, interfaces, device, Path(scratch))
            link_shared(objects, code.symbol, interfaces, device, Path(scratch), output.absolute())


def link_extension(
    code: "LibraryCode", earlier: Sequence[Path], device: Device, folder: Path
) -> tuple[Path, list[Path]]:
    """Links code whose plan extends others with their kernels. Gives the library, and all the kernels."""
    interfaces = Interfaces(
        required_bits(device.architecture, device.instruction_sets), more=code.more_functions
    )
    _compile(code, interfaces, device, folder)
    library, kernels = folder.absolute() / device.target.library, [*earlier, folder.absolute() / KERNELS_FILE]
    link_shared([_OBJECTS[0], *map(str, kernels)], code.symbol, interfaces, device, folder, library)
    return library, kernels


def link_shared(
    objects: Sequence[str], symbol: str, interfaces: Interfaces, device: Device, scratch: Path, output: Path
) -> None:
    """`objects` lie in `scratch`."""
    names, system = exported_names(symbol, interfaces), device.target.system
    (scratch / "exports").write_text(f"{{ global: {'; '.join(names)}; local: *; }};\n")
    if system == "Android":
        android.link(
            objects, ["--version-script=exports", "-soname", android.soname(symbol)], output, device, scratch
        )
        return
    if system == "WebAssembly":
        # With no start-up code it imports nothing, so any engine can run it.
        exports = [f"-Wl,--export={name}" for name in (*names, *javascript.NEEDED_EXPORTS)]
        flags = ["-mexec-model=reactor", f"-Wl,-z,stack-size={_WASM_STACK_BYTES}", *exports]
        zig.cc(["-o", output, *objects, *flags], device, scratch)
        output.chmod(0o644)
        return
    if system == "Windows":
        (scratch / "model.def").write_text("\n".join(["EXPORTS", *names, ""]))
        flags = ["model.def", f"-Wl,--out-implib,{output.stem}.lib"]
    elif system == "macOS":
        flags = [f"-Wl,-install_name,@rpath/{output.name}", "-Wl,-dead_strip"]
    else:
        flags = ["-Wl,--version-script=exports", "-Wl,--gc-sections", "-Wl,-z,defs"]
    zig.cc(["-shared", "-o", output.name, *objects, *flags], device, scratch)
    for name in (output.name, *device.target.companions):
        shutil.move(scratch / name, output.with_name(name))


def _compile(code: "LibraryCode", interfaces: Interfaces, device: Device, scratch: Path) -> Sequence[str]:
    """Gives the names of the object files. A GPU's kernels are data in the first."""
    flags = [
        *code.write(scratch, interfaces),
        *(android.C_FLAGS if device.target.system == "Android" else ()),
    ]
    flags += [] if device.architecture == "wasm32" else ["-fPIC"]
    zig.cc(["-c", "-Os", *flags, SOURCE_FILE, "-o", _OBJECTS[0]], device, scratch)
    return _OBJECTS[:1] if device.cuda else _OBJECTS


def _archive_format(device: Device) -> list[str]:
    return ["--format=darwin"] if device.target.system == "macOS" else []
