"""Users' own rules, and what is discovered while their Python runs."""

import os
import re
import sys

import pytest

from discovery_cases import CALL, RULES
from harness import REPOSITORY


@pytest.fixture
def calls(workspace):
    """//:t writes what code.py's `value` returns."""
    workspace.write("rules.py", RULES)
    workspace.write(
        "buildfile.toml", '[workspace]\nrules = ["rules.py"]\n' + CALL.format("t", "code/main.py:value")
    )
    return workspace


def result(workspace, **options):
    """The value, and whether anything ran for it."""
    ran = bool(workspace.build("//:t", **options).built)
    return (workspace / "out/t/result").read_text(), ran


def test_imports_and_reads_join_the_key(calls, tmp_path):
    calls.write(
        "code/main.py",
        """
        import os, pathlib
        def value():
            import helper
            here = pathlib.Path(__file__).parent
            extra = "+" if (here / "optional").exists() else ""
            config, count = (here / "config.txt").read_text(), len(os.listdir(here / "data"))
            return f"{helper.WORD} {config}{extra} {count} {os.getenv('MOOD')}"
    """,
    )
    calls.write("helper.py", "WORD = 'aa'")
    calls.write("code/config.txt", "1")
    calls.write("code/data/x", "")
    assert result(calls) == ("aa 1 1 None", True)

    before = os.stat(calls / "helper.py")
    calls.write("helper.py", "WORD = 'bb'")
    os.utime(calls / "helper.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "helper.py changed" in calls.run("explain", "//:t").stdout
    assert result(calls) == ("bb 1 1 None", True)
    for name, text, expected in [
        ("code/config.txt", "2", ("bb 2 1 None", True)),
        ("code/unrelated.py", "", ("bb 2 1 None", False)),
        ("code/config.txt", "1", ("bb 1 1 None", False)),
        ("code/optional", "", ("bb 1+ 1 None", True)),
        ("code/data/y", "", ("bb 1+ 2 None", True)),
        ("code/helper.py", "WORD = 'nearer'", ("nearer 1+ 2 None", True)),
    ]:
        calls.write(name, text)
        assert result(calls) == expected, name
    assert result(calls, env={"MOOD": "calm"}) == ("nearer 1+ 2 calm", True)
    assert result(calls.copy(tmp_path / "moved", calls.cache)) == ("nearer 1+ 2 None", False)
    assert not list(calls.root.rglob("*.pyc"))


def test_an_installed_package_s_version_joins_the_key(calls, tmp_path):
    site = tmp_path / "site-packages"
    calls.write("code/main.py", "import greeting\nvalue = lambda: greeting.WORD")
    calls.write(site / "greeting.py", "WORD = 'old'")
    calls.write(site / "greeting-1.0.dist-info/RECORD", "greeting.py,,")
    env = {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    assert result(calls, env=env) == ("old", True)
    calls.run("lock", env=env)
    calls.build("--locked", "//:t", env=env)

    calls.write(site / "greeting.py", "WORD = 'newer'")
    (site / "greeting-1.0.dist-info").rename(site / "greeting-2.0.dist-info")
    assert "greeting 1.0 → 2.0" in calls.run("explain", "//:t", env=env).stdout
    assert "greeting: locked 1.0, installed 2.0" in calls.build("--locked", "//:t", env=env, code=3).stderr
    assert result(calls, env=env) == ("newer", True)
    assert "greeting: 1.0 → 2.0" in calls.run("lock", env=env).stdout
    calls.build("--locked", "//:t", env=env)


def test_where_packages_are_installed_stays_out_of_the_key(calls, tmp_path):
    calls.write("code/main.py", "import os, here\nvalue = lambda: os.path.realpath(here.__file__)[-7:]")
    other = calls.copy(tmp_path / "other", calls.cache)
    for workspace, environment, runs in [(calls, calls / ".venv", True), (other, tmp_path / "venv", False)]:
        site = environment / "lib/site-packages"
        workspace.write(site / "here.py", "")
        workspace.write(site / "here-1.0.dist-info/RECORD", "here.py,,")
        env = {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
        assert result(workspace, env=env) == ("here.py", runs)


def test_srcs_join_the_key_even_if_nothing_is_seen_to_read_them(calls):
    calls.write("code/main.py", "value = lambda: 1")
    calls.edit("buildfile.toml", 'rule = "call"', 'rule = "call"\nsrcs = ["hidden.txt"]')
    for text in ("one", "two"):
        calls.write("hidden.txt", text)
        assert result(calls) == ("1", True)


def test_the_rule_s_own_code_joins_the_key(calls):
    calls.write("code/main.py", "value = lambda: 1")
    assert result(calls) == ("1", True)
    calls.edit("rules.py", 'write_text(f"', 'write_text(f"=')
    assert result(calls) == ("=1", True)
    calls.edit("rules.py", "class Call", "1 / 0\nclass Call")
    assert "rules.py:4: ZeroDivisionError" in calls.build("//:t", code=2).stderr


def test_modules_do_not_leak_and_a_crash_fails_only_its_target(calls):
    text = '[workspace]\nrules = ["rules.py"]\n'
    for name in "abc":
        calls.write(
            f"{name}/main.py",
            "import builtins, helper\nbuiltins.n = getattr(builtins, 'n', 0) + 1\n"
            "value = lambda: f'{helper.WORD}{builtins.n}'",
        )
        calls.write(f"{name}/helper.py", f"WORD = '{name}'")
        text += CALL.format(name, f"{name}/main.py:value")
    calls.write("b/main.py", "import ctypes\nprint('last words')\nctypes.string_at(0)")
    calls.write("buildfile.toml", text)
    error = calls.build("-j1", "-k", "//...", code=1).targets["//:b"]["error"]
    assert "SIGSEGV" in error and "last words" in error
    assert calls.outputs() == {"a/result": b"a1", "c/result": b"c1"}


def test_one_table_fans_out_over_devices(calls):
    calls.write("code/main.py", "value = lambda: 'for '")
    calls.edit("buildfile.toml", 'rule = "call"', 'rule = "call"\ndevice = ["x", "y"]')
    assert calls.build("//:t").built == {"//t:x", "//t:y"}
    assert calls.outputs() == {"t/x/result": b"for x", "t/y/result": b"for y"}
    calls.edit("buildfile.toml", '"y"]', '"y", "z"]')
    assert calls.build("//:t").built == {"//t:z"}
    calls.command("use", "ls ${:t}")
    assert "Name one: //t:x" in calls.build("//:use", code=2).stderr


def test_rules_come_from_entry_points_too(workspace, tmp_path):
    site = tmp_path / "site"
    workspace.write(site / "my_rules.py", RULES)
    workspace.write(site / "my_rules-1.0.dist-info/METADATA", "Name: my-rules\nVersion: 1.0\n")
    workspace.write(site / "my_rules-1.0.dist-info/entry_points.txt", "[modelbuild.rules]\nmine = my_rules\n")
    workspace.write("main.py", "value = lambda: 1")
    workspace.write("buildfile.toml", CALL.format("t", "main.py:value"))
    env = {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    assert result(workspace, env=env) == ("1", True)
    workspace.edit(site / "my_rules.py", 'write_text(f"', 'write_text(f"=')
    assert result(workspace, env=env) == ("=1", True)


def test_the_documented_rule_works(workspace):
    page = (REPOSITORY / "docs/own-rules.md").read_text()
    workspace.write("rules.py", re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    workspace.write("buildfile.toml", re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    workspace.command("model.files", "head -c 5000 /dev/zero > ${out}/result")
    assert workspace.build("//model:packed").metrics("//model:packed")["bytes"] < 200
    assert list(workspace.outputs()) == ["model/packed/result.xz"]
