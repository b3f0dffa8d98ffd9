"""Links and compiles for any device with the pinned zig, to the same bytes on every machine."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import ziglang

from modelbuild.api import ActionError
from modelbuild_rules.shared.toolchain.folder import writable_tools_folder

LICENSE = Path(ziglang.__file__).with_name("LICENSE")


def cc(arguments: Sequence[str | Path], *, triple: str, glibc: str, folder: Path) -> None:
    """Runs the C compiler in `folder`. The result is stripped, so it holds no path."""
    zig = Path(ziglang.__file__).with_name("zig")
    with tempfile.TemporaryDirectory() as local_cache:
        # Nothing is inherited: CPATH, LIBRARY_PATH and their like would change the output.
        environment = {
            "ZIG_GLOBAL_CACHE_DIR": str(writable_tools_folder() / "zig"),
            "ZIG_LOCAL_CACHE_DIR": local_cache,
            "TMPDIR": local_cache,
        }
        command = [zig, "cc", "-target", f"{triple}.{glibc}", "-O2", "-s", *arguments]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ActionError(f"zig could not link for {triple} with glibc {glibc}:\n{done.stderr.strip()}")


def link_library(output: str | Path, objects: Sequence[str | Path], *, triple: str, glibc: str) -> None:
    """Links object files into a shared library. With the keywords bound, it is an `fcompile` for TVM."""
    output = Path(output).absolute()
    arguments = ["-shared", "-o", output.name, *map(os.path.abspath, objects)]
    cc(arguments, triple=triple, glibc=glibc, folder=output.parent)
