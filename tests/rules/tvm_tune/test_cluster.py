"""Tuning and compiling on a real Dask scheduler with two workers."""

from harness import Workspace
from rules.tvm_tune.models import lay_out


def test_kernels_are_searched_apart_and_the_library_equals_a_local_one(cluster, workspace, tmp_path):
    outcome = lay_out(workspace).build("//:library", "//:tune", *cluster.flags)
    assert "locally" not in outcome.stderr
    assert outcome.metrics("//:tune")["trials"] == 4
    for worker in ("plain", "with-gpu"):
        assert list((cluster.folder / worker).glob("cache/*/records/**/*.json"))

    local = lay_out(Workspace(tmp_path / "local", tmp_path / "local-cache"))
    local.write("team.json", (workspace / "out/tune/schedules.json").read_bytes())
    local.edit("buildfile.toml", '":tune"', '"team.json"')
    assert local.build("//:library").targets["//:library"]["files"] == outcome.targets["//:library"]["files"]
