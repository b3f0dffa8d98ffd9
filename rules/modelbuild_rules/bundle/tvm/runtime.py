"""TVM's runtime libraries for an architecture, with their licences.

This machine's come from the installed packages. Another's are taken once from the projects' own wheels,
which pip fetches and checks against the hashes below.
"""

import fcntl
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from modelbuild.api import MachineError
from modelbuild.runtime.api import processor
from modelbuild_rules.shared.toolchain.folder import tools_folder, writable_tools_folder

VERSIONS = {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": "0.1.14.post1"}
_WHEELS_PYTHON = "3.11"
_WHEEL_HASHES = {
    "aarch64": {
        "apache-tvm": "4acfdb7653e4e1ba7a707bdf2833db72eb8fda7d04d99141f2a4e1da43171fb7",
        "apache-tvm-ffi": "c7a759781d4fbf2b99fa12f2741f250b882b06acc2747bb02831d491d1ac7d3c",
    },
    "x86_64": {
        "apache-tvm": "f503fc903b6e16fda5daacac6698ecb8bc38937f57da7aa29f6c7ab169d08657",
        "apache-tvm-ffi": "4b01a5a3fa07ed3315d5ef1e05d3542dae57a119ef7e77c54bc062414e242f65",
    },
}
_TVM_INFO = f"apache_tvm-{VERSIONS['apache-tvm']}.dist-info"
_FFI_INFO = f"apache_tvm_ffi-{VERSIONS['apache-tvm-ffi']}.dist-info"

#: By distribution: where each file goes, and where it is in the wheel.
_LIBRARIES = {
    "apache-tvm": {"lib/libtvm_runtime.so": "tvm/lib/libtvm_runtime.so"},
    "apache-tvm-ffi": {"lib/libtvm_ffi.so": "tvm_ffi/lib/libtvm_ffi.so"},
}
_TEXTS = {
    "apache-tvm": {
        "licenses/tvm/LICENSE": f"{_TVM_INFO}/licenses/LICENSE",
        "licenses/tvm/NOTICE": "tvm/NOTICE",
        "licenses/tvm/LICENSE.builtin_fp16.txt": "tvm/licenses/LICENSE.builtin_fp16.txt",
    },
    "apache-tvm-ffi": {
        "licenses/tvm-ffi/LICENSE": f"{_FFI_INFO}/licenses/LICENSE",
        "licenses/tvm-ffi/NOTICE": f"{_FFI_INFO}/licenses/NOTICE",
        "licenses/libbacktrace/LICENSE": "tvm_ffi/3rdparty/libbacktrace/LICENSE",
        "include/tvm/ffi/c_api.h": "tvm_ffi/include/tvm/ffi/c_api.h",
        "include/dlpack/dlpack.h": "tvm_ffi/include/dlpack/dlpack.h",
    },
}


def runtime_files(architecture: str) -> dict[str, Path]:
    """The libraries, headers and licences, by their place beside a model."""
    files = _installed(_TEXTS)
    if architecture == processor.architecture():
        return files | _installed(_LIBRARIES)
    if not is_fetched(architecture):
        _fetch(architecture)
    return files | {place: _home(architecture) / place for wheel in _LIBRARIES.values() for place in wheel}


def is_fetched(architecture: str) -> bool:
    places = (place for wheel in _LIBRARIES.values() for place in wheel)
    return all((_home(architecture) / place).is_file() for place in places)


def _installed(table: dict[str, dict[str, str]]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for name, members in table.items():
        distribution = metadata.distribution(name)
        if distribution.version != VERSIONS[name]:
            raise MachineError(
                f"{name} is {distribution.version}, but devices get the runtime of {VERSIONS[name]}. "
                f"Run: pip install {name}=={VERSIONS[name]}"
            )
        files |= {place: Path(str(distribution.locate_file(member))) for place, member in members.items()}
    return files


def _home(architecture: str) -> Path:
    pins = "-".join(digest[:12] for digest in _WHEEL_HASHES[architecture].values())
    return tools_folder() / f"tvm-runtime-{architecture}-{pins}"


def _fetch(architecture: str) -> None:
    tools = writable_tools_folder()
    with open(tools / "fetch.lock", "w") as lock, tempfile.TemporaryDirectory(dir=tools) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_fetched(architecture):
            return
        _download(architecture, Path(scratch))
        for name, members in _LIBRARIES.items():
            (wheel,) = Path(scratch).glob(f"{name.replace('-', '_')}-*.whl")
            with zipfile.ZipFile(wheel) as archive:
                for place, member in members.items():
                    destination = _home(architecture) / place
                    destination.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(archive.extract(member, scratch), destination)


def _download(architecture: str, folder: Path) -> None:
    requirements = folder / "requirements.txt"
    hashes = _WHEEL_HASHES[architecture]
    requirements.write_text("".join(f"{n}=={v} --hash=sha256:{hashes[n]}\n" for n, v in VERSIONS.items()))
    print(f"fetching TVM's runtime for {architecture} (100 MB, once)", flush=True)
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-input", "--no-cache-dir"]
    command += ["--disable-pip-version-check", "--no-deps", "--only-binary=:all:", "--require-hashes"]
    command += [f"--platform=manylinux_2_28_{architecture}", f"--python-version={_WHEELS_PYTHON}"]
    done = subprocess.run([*command, "-r", requirements, "-d", folder], capture_output=True, text=True)
    if done.returncode:
        errors = done.stderr[max(0, done.stderr.find("ERROR")) :].strip()
        raise MachineError(
            f"pip could not fetch TVM's runtime for {architecture}:\n{errors}\n"
            "Build once with a package index in reach, "
            f"or copy {_home(architecture)} from a machine that has."
        )
