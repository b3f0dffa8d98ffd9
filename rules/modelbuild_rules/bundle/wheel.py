"""Lays out a Python wheel: the targets' files, and a private copy of `modelbuild.runtime` that runs them."""

import base64
import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path
from string import Template

import modelbuild.runtime
from modelbuild.api import ActionError
from modelbuild.runtime.api import Device, Manifest
from modelbuild_compiler.errors import SOURCE_FORM, USE_A_CUBIN
from modelbuild_rules.bundle.steps import package_name
from modelbuild_rules.shared.sha256 import sha256_of
from modelbuild_rules.shared.toolchain import zig

_RUNTIME = Path(modelbuild.runtime.__file__).parent
#: Only rules, and libraries that need TVM, use these.
_LEFT_OUT = ("api.py", "torchless.py", "virtual_machine.py")


def lay_out(
    name: str, version: str, files: Mapping[str, Path], libraries: Mapping[str, Manifest], scratch: Path
) -> tuple[str, dict[str, Path]]:
    """The wheel's file name, and its members in order. `files` and `libraries` are by their places."""
    package, tag = package_name(name), f"py3-none-{_platform_of_all(libraries)}"
    info = f"{package}-{version}.dist-info"
    template = Template((Path(__file__).with_name("templates") / "package.py.in").read_text(encoding="ascii"))
    texts = {
        f"{package}/__init__.py": template.substitute(
            package=package, version=version, models=ascii(tuple(libraries))
        ),
        f"{package}/py.typed": "",
        **{
            f"{package}/_runtime/{path.name}": _relocated(path)
            for path in sorted(_RUNTIME.glob("*.py"))
            if path.name not in _LEFT_OUT
        },
        f"{info}/licenses/zig/LICENSE": zig.LICENSE.read_text(encoding="utf-8"),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n"
        "Summary: Compiled models that need only NumPy\n"
        "Requires-Python: >=3.11\nRequires-Dist: numpy>=1.24\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: modelbuild\nRoot-Is-Purelib: false\nTag: {tag}\n",
    }
    members = {f"{package}/{place}": files[place] for place in sorted(files)}
    for place in files:
        if f"{package}/{place}" in texts or place.partition("/")[0] in (
            "_runtime",
            "__init__.py",
            "py.typed",
        ):
            raise ActionError(
                f"'{place}' would take the place of a file of the wheel's own. Rename its target."
            )
    members |= {place: _written(text, scratch / place) for place, text in texts.items()}
    members[f"{info}/RECORD"] = _written(_record(members, f"{info}/RECORD"), scratch / info / "RECORD")
    return f"{package}-{version}-{tag}.whl", members


def platform_tag(device: Device) -> str | None:
    machine = {"armv7": "armv7l"}.get(device.architecture, device.architecture)
    return {
        "Linux": f"manylinux_{device.glibc.replace('.', '_')}_{machine}",
        "Linux with musl": f"musllinux_1_2_{machine}",
        "Android": "android_24_arm64_v8a",
        "macOS": "macosx_11_0_arm64",
        "Windows": "win_amd64",
    }.get(device.target.system)


def _platform_of_all(libraries: Mapping[str, Manifest]) -> str:
    if not libraries:
        raise ActionError("a wheel needs a tvm_library among its `targets`")
    for place, manifest in libraries.items():
        device = manifest.device
        if manifest.static:
            raise ActionError(
                f"Python cannot load the static library of '{place}'. Give it link = \"shared\"."
            )
        if manifest.as_source:
            raise ActionError(f"a wheel cannot hold '{place}', which is {SOURCE_FORM}. {USE_A_CUBIN}")
        if not platform_tag(device):
            raise ActionError(f"a wheel cannot hold '{place}', which is for '{device.name}'")
    if len({manifest.device.triple for manifest in libraries.values()}) > 1:
        listed = ", ".join(f"'{place}' is for {m.device.triple}" for place, m in libraries.items())
        raise ActionError(f"a wheel is for one platform, but {listed}. Give each a bundle of its own.")
    newest = max((manifest.device for manifest in libraries.values()), key=lambda device: device.glibc)
    return str(platform_tag(newest))


def _relocated(module: Path) -> str:
    """Its imports are made relative, so that wheels from different releases can be installed side by side."""
    text = module.read_text(encoding="utf-8")
    return re.sub(r"^( *)from modelbuild\.runtime\.?", r"\1from .", text, flags=re.MULTILINE)


def _written(text: str, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def _record(members: Mapping[str, Path], own_name: str) -> str:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for name, path in members.items():
        digest = base64.urlsafe_b64encode(bytes.fromhex(sha256_of(path))).rstrip(b"=")
        rows.writerow([name, f"sha256={digest.decode()}", path.stat().st_size])
    rows.writerow([own_name, "", ""])
    return text.getvalue()
