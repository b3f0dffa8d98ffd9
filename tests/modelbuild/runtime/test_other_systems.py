"""The runtime in containers, and on systems other than Linux."""

import os
import subprocess
import sys

import pytest

import pretend

V1 = "30 1 0:33 {root} {top}/cpu\\040,cpuacct rw,relatime shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
V2 = "31 1 0:34 {root} {top}/unified rw,relatime - cgroup2 cgroup2 rw,nsdelegate\n"
CPUSET = "32 1 0:35 {root} {top}/cpuset rw - cgroup cgroup rw,cpuset\n"
#: The mounts, the group that they show, /proc/self/cgroup, each group's quota in CPUs, and the cores of 64.
CONTAINERS = {
    "v2 in a namespace": (V2, "/", "0::/", {"unified": 3}, 3),
    "v2 without a limit": (V2, "/", "0::/a", {"unified/a": "max"}, 64),
    "v2 limited above": (V2, "/", "0::/a/b/c", {"unified/a": 4, "unified/a/b": 8, "unified/a/b/c": "max"}, 4),
    "v2 limited below": (V2, "/", "0::/a/b:c", {"unified/a": 8, "unified/a/b:c": 2.5, "unified/d": 1}, 2),
    "v2 with part of a core": (V2, "/", "0::/", {"unified": 0.2}, 1),
    "v2 with more than there is": (V2, "/", "0::/", {"unified": 100}, 64),
    "v2 outside its namespace": (V2, "/", "0::/../other", {"unified": 3}, 64),
    "v1 in Docker": (V1, "/docker/id", "4:cpu,cpuacct:/docker/id", {"cpu ,cpuacct": 6}, 6),
    "v1 nested in Docker": (V1, "/docker/id", "4:cpu,cpuacct:/docker/id/a", {"cpu ,cpuacct/a": 5}, 5),
    "v1 beside another group": (V1, "/docker/id", "4:cpu,cpuacct:/docker/id2", {"cpu ,cpuacct": 6}, 64),
    "v1 without a limit": (V1, "/", "4:cpu,cpuacct:/", {"cpu ,cpuacct": -1}, 64),
    "both": (CPUSET + V1 + V2, "/", "4:cpu,cpuacct:/a\n3:cpuset:/b\n0::/c", {"cpu ,cpuacct/a": 7}, 7),
    "none": ("", "/", "", {}, 64),
}


def python(code, env):
    return subprocess.check_output([sys.executable, "-P", "-c", code], env={**os.environ, **env}, text=True)


@pytest.mark.parametrize("case", CONTAINERS)
def test_cores_stay_within_the_quota(tmp_path, case):
    mounts, root, groups, quotas, expected = CONTAINERS[case]
    for name, cpus in quotas.items():
        (group := tmp_path / name).mkdir(parents=True)
        quota = cpus if cpus in ("max", -1) else int(cpus * 50_000)
        if name.startswith("unified"):
            (group / "cpu.max").write_text(f"{quota} 50000\n")
        else:
            (group / "cpu.cfs_quota_us").write_text(f"{quota}\n")
            (group / "cpu.cfs_period_us").write_text("50000\n")
    env = pretend.kernel_says(
        tmp_path / "proc", cgroup=groups, mountinfo=mounts.format(root=root, top=tmp_path)
    )
    code = """
import os
os.sched_getaffinity = lambda _: range(64)
from modelbuild.cli.session import Session, Settings
from modelbuild.runtime.api import processor
print(processor.cores(), Session(Settings(), None).at(".").options().jobs)
"""
    assert python(code, env).split() == [str(expected)] * 2


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_it_imports_and_counts_cores_elsewhere(tmp_path, platform):
    code = "import modelbuild.runtime.api as api; print(api.processor.cores())"
    assert int(python(code, pretend.system_is(tmp_path, platform))) == os.cpu_count()


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_its_public_names_import_elsewhere(tmp_path, platform):
    code = "from modelbuild.runtime import *; print(load.__name__, Model.__name__, ModelError.__name__)"
    assert python(code, pretend.system_is(tmp_path, platform)).split() == ["load", "Model", "ModelError"]
