"""Devices as LLVM sees them, generated C, and fetching TVM's runtime."""

import random
import subprocess
import zipfile

import pytest

from modelbuild.api import MachineError, UsageError
from modelbuild_compiler.emit.c_text import identifiers, literal
from modelbuild_rules.bundle.tvm import runtime as tvm_runtime
from modelbuild_rules.shared.devices.table import BUILT_IN
from modelbuild_rules.shared.toolchain import zig
from modelbuild_rules.tvm_library import doctor
from rules.libraries import device_of


def test_built_in_devices_have_the_instructions_that_set_them_apart():
    sets = {name: set(device_of(name).instruction_sets) for name in BUILT_IN}
    assert sets["raspberry-pi-4"] == {"neon"}
    assert "dotprod" in sets["raspberry-pi-5"] - sets["raspberry-pi-4"]
    assert {"i8mm", "sve"} <= sets["graviton3"] - sets["raspberry-pi-5"]
    assert "avx2" in sets["x86-64-v3"]
    assert "avx512f" in sets["x86-64-v4"] - sets["x86-64-v3"]
    assert "sve" not in device_of("graviton3", features=("-sve",)).instruction_sets
    assert device_of("host").obstacle() is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cpu": "cortex_a76"}, "Did you mean 'cortex-a76'"),
        ({"features": ("+dotprd",)}, "Did you mean 'dotprod'"),
    ],
)
def test_what_llvm_would_ignore_is_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        device_of("raspberry-pi-5", **changes)


def test_any_name_stays_text_in_c(tmp_path):
    pieces = ['"', "\\", "??/", "*/", "//", "\n", "%s", "é", "名", "1", "a", "A", ".", "_", "_2", " ", "#"]
    generator = random.Random(0)
    names = sorted({"".join(generator.choices(pieces, k=generator.randint(1, 4))) for _ in range(400)})
    constants = identifiers("MODEL_INPUT", names)
    rows = ", ".join(
        f"[{constant}] = {literal(name)}" for constant, name in zip(constants, names, strict=True)
    )
    (tmp_path / "names.c").write_text(
        f"#include <stdio.h>\nenum {{ {', '.join(constants)}, COUNT }};\n"
        f"const char *names[] = {{ {rows} }};\n"
        'int main(void) { for (int i = 0; i < COUNT; i++) printf("%s%c", names[i], 0); }'
    )
    zig.cc(["-std=c11", "-o", "names", "names.c"], device_of("host"), tmp_path)
    assert subprocess.check_output(tmp_path / "names").decode().split("\0")[:-1] == names


def test_a_wheel_with_another_hash_is_not_used(tmp_path, monkeypatch):
    for name, version in tvm_runtime.VERSIONS.items():
        stem = f"{name.replace('-', '_')}-{version}"
        with zipfile.ZipFile(tmp_path / f"{stem}-py3-none-manylinux_2_28_aarch64.whl", "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")
            wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(MachineError, match=r"(?i)do not match the hashes"):
        tvm_runtime.runtime_files("aarch64")


@pytest.mark.parametrize("variable", ["PATH", "QEMU_LD_PREFIX"])
def test_doctor_gives_the_install_command_when_either_half_of_the_emulator_is_absent(
    tmp_path, monkeypatch, variable
):
    monkeypatch.setenv(variable, str(tmp_path))
    (finding,) = doctor.check({"dims": {}, "device": {"name": "pi", "triple": "aarch64-linux-gnu"}})
    assert finding.fix == "sudo apt-get install qemu-user libc6-arm64-cross"
    assert not finding.fatal
    assert doctor.check({"dims": {}, "device": {"name": "host"}}) == []
