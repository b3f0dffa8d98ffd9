"""The command on other systems, file systems and locales."""

import json

import pytest

import pretend

ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


@pytest.mark.parametrize("platform, system", [("darwin", "macOS"), ("win32", "Windows")])
def test_another_system_is_told_where_to_build(pipeline, tmp_path, platform, system):
    env = pretend.system_is(tmp_path / "system", platform)
    outcome = pipeline.build("//...", env=env, code=3)
    (message,) = outcome.stderr.splitlines()
    assert all(word in message for word in (system, "WSL", "container"))
    assert json.loads(outcome.stdout)["error"] in message
    assert pipeline.run("--help", env=env, code=3).stderr == outcome.stderr
    assert pipeline.run("--version", env=env).stdout.startswith("modelbuild ")


@pytest.mark.parametrize("kind, unsafe", [("nfs4", True), ("fuse.sshfs", True), ("ext4", False)])
def test_a_cache_on_the_network_is_noticed(pipeline, tmp_path, kind, unsafe):
    env = pretend.mounted(tmp_path / "proc", kind, tmp_path)
    findings = json.loads(pipeline.run("doctor", "--json", env=env).stdout)["findings"]
    assert sum(f"({kind})" in each["problem"] and "local disk" in each["fix"] for each in findings) == unsafe
    assert not pipeline.cache.exists()
    assert pipeline.build("//...", env=env).stderr.count("network file system") == unsafe


def test_an_ascii_locale_gets_ascii_marks(pipeline):
    pipeline.command("all", "cat ${//text:twice}/* ${:other}/* ${//text:upper}/* > ${out}/result")
    tree = pipeline.run("graph", "//:all").stdout
    assert all(mark in tree for mark in ("├── ", "└── ", "│   "))
    plain = pipeline.run("graph", "//:all", env=ASCII).stdout
    assert plain == tree.replace("├──", "|--").replace("└──", "`--").replace("│", "|")

    pipeline.build("//:other")
    pipeline.edit("buildfile.toml", 'outs = ["copy.txt"]', 'outs = ["other.txt"]')
    assert '["copy.txt"] -> ["other.txt"]' in pipeline.run("explain", "//:other", env=ASCII).stdout
    assert "COMMAND [--help] ...\n" in pipeline.run("--help", env=ASCII).stdout


@pytest.mark.parametrize("form", ["dot", "mermaid"])
def test_graphs_for_programs_do_not_depend_on_the_locale(pipeline, form):
    pipeline.command('"größe"', "true")
    drawn = pipeline.run("graph", "--format", form).stdout
    assert pipeline.run("graph", "--format", form, env=ASCII).stdout == drawn
