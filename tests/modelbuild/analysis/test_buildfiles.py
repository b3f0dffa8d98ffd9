"""Packages, labels, limits, and the messages for a wrong build file."""

import json

import jsonschema
import pytest
import tomli

from harness import REPOSITORY

GOOD = '[target.good]\nrule = "command"\nrun = ["true"]\nouts = []\n'
COMMAND = '[target.bad]\nrule = "command"\n'
RUNS = f'{COMMAND}run = ["true"]\nouts = []\n'

#: What follows GOOD's four lines; the line to blame; what the message must hold.
MISTAKES = {
    "rule": ('[target.bad]\nrule = "comand"', 6, "Did you mean 'command'?"),
    "no rule": ('[target.bad]\nRule = "command"', 5, "Did you mean 'rule'"),
    "attribute": (f'{COMMAND}run = ["true"]\nout = []', 8, "unknown attribute 'out'. Did you mean 'outs'?"),
    "nested attribute": (
        '[target.bad]\nrule = "quantize"\nmodel = ":good"\n[target.bad.check]\natoll = 1',
        9,
        "Did you mean 'atol'?",
    ),
    "required": (f"{COMMAND}outs = []", 5, "'run' is required"),
    "type": (f'{COMMAND}outs = []\nrun = "true"', 8, 'Did you mean ["true"]?'),
    "choice": (
        '[target.bad]\nrule = "quantize"\nmodel = ":good"\nmode = "dinamic"',
        8,
        "Did you mean 'dynamic'?",
    ),
    "label": (f'{COMMAND}outs = []\nrun = [\n"cat",\n"${{:god}}"]', 8, "Did you mean '//:good'?"),
    "kind": (
        '[target.bad]\nrule = "weights"\ncheckpoint = ":good"',
        7,
        "needs a target of the rule checkpoint",
    ),
    "device": (
        '[target.m]\nrule = "onnx_file"\npath = "data.txt"\n'
        '[target.bad]\nrule = "tvm_library"\nmodel = ":m"\ndevice = "rasberry-pi-5"',
        11,
        "Did you mean 'raspberry-pi-5'?",
    ),
    "cycle": (
        f'{COMMAND}outs = []\nrun = ["ls", "${{:b}}"]\n'
        f'[target.b]\nrule = "command"\nouts = []\nrun = ["ls", "${{:bad}}"]',
        12,
        "//:bad -> //:b -> //:bad",
    ),
    "file": (f'{RUNS}srcs = ["dta.txt"]', 9, "Did you mean 'data.txt'?"),
    "glob": (f'{RUNS}srcs = ["*.csv"]', 9, "no file matches"),
    "placeholder": (f'{COMMAND}outs = []\nrun = ["echo", "${{HOME}}"]', 8, "$${HOME}"),
    "escaping output": (f'{COMMAND}run = ["true"]\nouts = ["a/../../x"]', 8, "stays inside"),
    "escaping source": (f'{RUNS}srcs = [".."]', 9, "outside the workspace"),
    "escaping name": ('[target."..".x]\nrule = "command"', 5, "invalid name"),
    "table": ('[targets.bad]\nrule = "command"', 5, "[target.NAME]"),
    "setting": ('[workspace]\ncahce = "x"', 6, "Did you mean 'cache'?"),
    "syntax": ("[target.bad]\nrule = “command”", 6, "curly quotes"),
    "depth": (f"{RUNS}env = {'[' * 40}{']' * 40}", 9, "limit of 32"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_shown_with_its_line_and_a_way_out(workspace, name):
    text, line, advice = MISTAKES[name]
    workspace.write("data.txt", "")
    workspace.write("buildfile.toml", GOOD + text)
    outcome = workspace.build("//:bad", code=2)
    assert f"buildfile.toml:{line}: " in outcome.stderr
    assert advice in outcome.stderr
    assert advice in json.loads(outcome.stdout)["error"]


def test_bad_usage_exits_2(pipeline):
    for arguments, advice in [
        (["build", "//text:uper"], "Did you mean '//text:upper'?"),
        (["build", "text:upper"], "Did you mean '//text:upper'?"),
        (["build", "//../x:y"], "invalid name"),
        (["build", "//nowhere/..."], "matches no target"),
        (["build", "-j0", "//..."], "from 1 to"),
        (["biuld"], "Did you mean 'build'?"),
    ]:
        assert advice in pipeline.run(*arguments, code=2).stderr
    assert "modelbuild init" in pipeline.run("build", "//...", cwd="..", code=2).stderr


def test_packages_join_folders_and_tables(workspace):
    workspace.write("buildfile.toml", "[workspace]\n")
    workspace.command("a.b.one", "true", [])
    workspace.command("b.two", "ls ${:one} ${//a/b:three}", [], "a/buildfile.toml")
    workspace.command("three", "true", [], "a/b/buildfile.toml")
    workspace.write("a/own/buildfile.toml", "[workspace]\n" + GOOD)
    assert set(workspace.build("//a/...", cwd="a/b").targets) == {"//a/b:one", "//a/b:two", "//a/b:three"}
    assert "workspace of its own" in workspace.build("//a/own:good", code=2).stderr
    assert set(workspace.build("//...", cwd="a/own").targets) == {"//:good"}

    workspace.command("four", "true", [], "a/c/buildfile.toml")
    assert "//a/c:four" in workspace.build("//a/...").targets
    workspace.command("one", "true", [], "a/b/buildfile.toml")
    assert "declared twice" in workspace.build("//a/b:one", code=2).stderr
    workspace.command("a.c", "true", [])
    assert "would be nested" in workspace.build("//a/c:four", code=2).stderr


def test_a_source_that_goes_missing_is_blamed_on_its_line(pipeline):
    pipeline.build("//...")
    (pipeline / "words.txt").unlink()
    assert "buildfile.toml:7: " in pipeline.build("//...", code=2).stderr


@pytest.mark.slow
def test_limits_are_refused(workspace):
    workspace.write("buildfile.toml", b"#" * 16_000_001)
    assert "limit of 16 MB" in workspace.build("//...", code=2).stderr
    workspace.write("buildfile.toml", "a = " + "[" * 100_000)
    assert "limit of 32" in workspace.build("//...", code=2).stderr
    workspace.write(
        "buildfile.toml", "[target]\n" + "".join(f't{i}.rule = "command"\n' for i in range(100_001))
    )
    assert "limit of 100,000" in workspace.build("//...", code=2).stderr
    workspace.write("buildfile.toml", GOOD.encode("utf-16"))
    assert "not UTF-8" in workspace.build("//...", code=2).stderr


@pytest.mark.slow
def test_a_chain_ten_thousand_deep_builds(workspace):
    # The links have equal keys, so this costs two runs and not 10,000.
    workspace.write("f", "x")
    workspace.write(
        "rules.py",
        """
        from typing import Annotated
        from modelbuild.api import Dep, Needs, Rule, Step

        class Alias(Rule):
            rule = "alias"
            actual: Annotated[Dep, Needs()]

            def steps(self, planning):
                return [Step("pass", "rules.py:nothing", inputs={"actual": self.actual}, forward=["actual"])]

        def nothing(context):
            pass
    """,
    )
    head = '[workspace]\nrules = ["rules.py"]\n[target.t0]\nrule = "checkpoint"\npath = "f"\n'
    link = '[target.t{0}]\nrule = "alias"\nactual = ":t{1}"\n'
    workspace.write("buildfile.toml", head + "".join(link.format(i, i - 1) for i in range(1, 10_001)))
    assert len(workspace.build("//:t10000").targets) == 10_001
    assert workspace.outputs() == {"t10000/f": b"x"}
    assert len(workspace.run("graph", "//:t10000").stdout.splitlines()) == 10_001


def test_the_schema_accepts_the_examples_and_refuses_mistakes(workspace):
    validator = jsonschema.Draft202012Validator(json.loads(workspace.run("schema").stdout))
    for path in [REPOSITORY / "buildfile.toml", *REPOSITORY.glob("examples/*/buildfile.toml")]:
        validator.validate(tomli.loads(path.read_text()))
    for name in ("rule", "attribute", "nested attribute", "required", "type", "choice", "table", "setting"):
        assert not validator.is_valid(tomli.loads(GOOD + MISTAKES[name][0])), name
