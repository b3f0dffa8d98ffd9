"""Builds on a Dask cluster."""

import os
import shutil

import pytest

from harness import finish, wait_until

pytestmark = pytest.mark.slow

RULES = """
    from modelbuild.api import Rule, Sources, Step

    class Where(Rule):
        rule = "where"
        def run(self, context):
            (context.out / "result").write_text(str(context.scratch))

    class OnGpu(Rule):
        rule = "on_gpu"
        number: int
        def steps(self, planning):
            run = ["sh", "-c", f"pwd > ${{out}}/result # {self.number}"]
            args = {"run": run, "outs": ["result"], "folder": ""}
            function = "modelbuild_rules.command.process:run"
            return [Step("run", function, args=args, inputs={"srcs": Sources(())}, resources=["gpu"])]
"""


def places(cluster, workspace):
    return {
        name.partition("/")[0]: cluster.worker_of(data.decode()) for name, data in workspace.outputs().items()
    }


def test_work_goes_only_where_it_fits(cluster, workspace, tmp_path):
    workspace.write("rules.py", RULES)
    tables = [f'[target.gpu{i}]\nrule = "on_gpu"\nnumber = {i}\n' for i in range(4)]
    workspace.write(
        "buildfile.toml",
        '[workspace]\nrules = ["rules.py"]\n[target.own]\nrule = "where"\n' + "".join(tables),
    )
    tool = '#!/bin/sh\npwd > "$1"\n'
    for folder, name, text in [
        (tmp_path, "same", tool),
        (tmp_path, "rare", tool),
        (cluster.folder / "plain", "same", tool),
        (cluster.folder / "with-gpu", "same", f"{tool}# Another version.\n"),
    ]:
        workspace.write(folder / "bin" / name, text).chmod(0o755)
    for name in ("same0", "same1", "same2", "rare0"):
        workspace.command(name, "", run=[name[:-1], "${out}/result", name])
    outcome = workspace.build("//...", *cluster.flags, env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"})
    assert places(cluster, workspace) == {
        **{f"gpu{i}": "with-gpu" for i in range(4)},
        **{f"same{i}": "plain" for i in range(3)},
        "own": None,
        "rare0": None,
    }
    assert outcome.stderr.count("no cluster worker fits") == 1


def test_a_failure_comes_back_with_its_log(cluster, workspace):
    workspace.command("bad", "pwd; exit 3")
    error = workspace.build("//:bad", *cluster.flags, code=1).targets["//:bad"]["error"]
    assert "exited with code 3" in error and f"{cluster.folder}/" in error


def test_a_worker_killed_mid_build_changes_no_byte(cluster, pipeline, tmp_path):
    cluster.add_worker("doomed")
    cluster.wait_for(3)
    runs = tmp_path / "runs"
    for number in range(6):
        wait = f"pwd >> {runs}; until [ -e {tmp_path}/go ]; do sleep 0.01; done"
        pipeline.command(
            f"t{number}", f"{wait}; cat ${{//text:twice}}/twice.txt > ${{out}}/result # {number}"
        )
    build = pipeline.start("build", "--json", "//...", *cluster.flags)
    wait_until(lambda: runs.exists() and "/doomed/" in runs.read_text(), "an action on the third worker")
    cluster.processes["doomed"].kill()
    (tmp_path / "go").touch()
    assert len(finish(build).built) == 9
    assert all(cluster.worker_of(line) for line in runs.read_text().splitlines())
    local = pipeline.copy(tmp_path / "local")
    local.build("//...")
    assert pipeline.outputs() == local.outputs()


CHANGES = {
    "a program, between steps": ("first", "echo '# version 2' >> bin/tool"),
    "a program, under a step": ("second", "echo '# version 2' >> bin/tool"),
    "a package, between steps": ("first", "mv packages/fake-1.dist-info packages/fake-2.dist-info"),
    "a package, under a step and back": ("second", "touch packages/fake-1.dist-info"),
}
WITH_TOOLS = """
    from dataclasses import replace
    from modelbuild_rules.command import rule as command

    class WithTools(command.Command):
        rule = "with_tools"
        def steps(self, planning):
            return [replace(step, tools=["fake"], programs=["tool"]) for step in super().steps(planning)]
"""


@pytest.mark.parametrize("case", CHANGES)
def test_a_worker_that_changes_stores_nothing_under_the_old_key(cluster, workspace, tmp_path, case):
    """It is described for `//:zeroth`, and changed by `//:first`, which runs here, or by `//:second`."""
    (when, change), home = CHANGES[case], cluster.folder / "plain"
    for folder in (tmp_path, home):
        workspace.write(folder / "bin/tool", "#!/bin/sh\n").chmod(0o755)
        shutil.rmtree(folder / "packages/fake-2.dist-info", ignore_errors=True)
        (folder / "packages/fake-1.dist-info").mkdir(parents=True, exist_ok=True)
    workspace.write(tmp_path / "bin/local", '#!/bin/sh\nexec sh "$@"\n').chmod(0o755)
    workspace.write("rules.py", WITH_TOOLS)
    workspace.write("buildfile.toml", '[workspace]\nrules = ["rules.py"]\n')
    scripts = dict.fromkeys(("first", "second"), f": {case}; pwd > ${{out}}/result")
    scripts[when] += f"; cd {home}; {change}"
    workspace.command("zeroth", f"pwd > ${{out}}/result # {case}", rule="with_tools")
    workspace.command("first", "", run=["local", "-c", f"{scripts['first']} # ${{:zeroth}}"])
    workspace.command("second", f"{scripts['second']} # ${{:first}}", rule="with_tools")
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PYTHONPATH": str(tmp_path / "packages")}
    outcome = workspace.build("//...", *cluster.flags, env=env)
    assert places(cluster, workspace) == {"zeroth": "plain", "first": None, "second": None}
    assert outcome.stderr.count("has changed") == 1


def test_a_cluster_needs_a_shared_cache(pipeline, cluster):
    assert "--remote-cache" in pipeline.build("//...", "--executor", cluster.address, code=2).stderr
