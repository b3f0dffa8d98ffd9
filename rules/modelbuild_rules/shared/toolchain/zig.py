"""Compiles and links for any device with the pinned zig, to the same bytes on every machine."""

import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

import ziglang

from modelbuild.api import ActionError
from modelbuild.runtime.api import Device
from modelbuild_rules.shared.toolchain.folder import writable_tools_folder

LICENSE = Path(ziglang.__file__).with_name("LICENSE")

#: Anything but building a C library is over sooner.
_QUIET_SECONDS = 10


def cc(arguments: Sequence[str | Path], device: Device, folder: Path) -> None:
    """Runs the C compiler in `folder`, for the baseline processor. The result is stripped of every path."""
    target = device.target.zig + (f".{device.glibc}" if "linux-gnu" in device.target.zig else "")
    note = f"note: zig is building its C library for {target}, which happens once and can take minutes"
    notice = threading.Timer(_QUIET_SECONDS, print, [note], {"flush": True})
    linked_before = writable_tools_folder() / "zig" / f"linked-{target}"
    if not linked_before.exists():
        notice.start()
    try:
        run(["cc", "-target", target, "-O2", "-s", *arguments], folder)
    finally:
        notice.cancel()
    if "-c" not in arguments:
        linked_before.touch()


def run(arguments: Sequence[str | Path], folder: Path) -> None:
    """Runs one of zig's tools in `folder`."""
    with tempfile.TemporaryDirectory() as local_cache:
        # Nothing is inherited: CPATH, LIBRARY_PATH and their like would change the output.
        environment = {
            "ZIG_GLOBAL_CACHE_DIR": str(writable_tools_folder() / "zig"),
            "ZIG_LOCAL_CACHE_DIR": local_cache,
            "TMPDIR": local_cache,
        }
        command = [Path(ziglang.__file__).with_name("zig"), *arguments]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ActionError(f"zig {' '.join(map(str, arguments[:3]))} failed:\n{done.stderr.strip()}")
