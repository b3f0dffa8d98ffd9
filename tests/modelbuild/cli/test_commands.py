"""`query`, `graph`, completion and the progress display."""

import os
import pty
import shutil
import subprocess
import sys

import pytest


def listed(workspace, *arguments):
    return set(workspace.run("query", *arguments).stdout.split())


def test_query_follows_edges_both_ways(pipeline):
    pipeline.command("last", "ls ${//text:twice}", [])
    assert listed(pipeline, "//text/...") == {"//text:upper", "//text:twice"}
    assert listed(pipeline, "--deps", "//:last") == {"//text:upper", "//text:twice"}
    assert listed(pipeline, "--rdeps", "//text:upper") == {"//text:twice", "//:last"}


def test_graph_in_three_forms(pipeline):
    tree = pipeline.run("graph", "//text:twice").stdout.splitlines()
    assert tree[0].startswith("//text:twice") and "//text:upper" in tree[1] and len(tree) == 2
    for form, arrow in (("mermaid", "-->"), ("dot", "->")):
        text = pipeline.run("graph", "--format", form).stdout
        assert text.count(arrow) == 1 and all(label in text for label in ("//text:upper", "//:other"))


@pytest.mark.parametrize(
    "line, words",
    [
        ("modelbuild bu", "build"),
        ("modelbuild build //text:u", "upper"),
        ("modelbuild build --keep", "--keep-going"),
    ],
)
def test_bash_completes(pipeline, line, words):
    script = pipeline.run("completion", "bash").stdout
    script += "\nCOMP_LINE=$1; COMP_POINT=${#1}; "
    script += '$(complete -p modelbuild | grep -o "_modelbuild\\w*"); echo "${COMPREPLY[@]}"'
    env = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-c", script, "bash", line], cwd=pipeline.root, env=env, capture_output=True, text=True
    )
    assert done.stdout.split() == [words], done.stderr


def test_progress_is_live_on_a_terminal_and_plain_elsewhere(pipeline):
    assert "\x1b" not in pipeline.build("//:other").stderr
    screen, terminal = pty.openpty()
    build = pipeline.start("build", "//text:twice", env={"CI": "", "TERM": "xterm"}, stderr=terminal)
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError), open(screen, "rb", buffering=0) as reader:
        while chunk := reader.read(4096):
            shown += chunk
    assert build.wait() == 0 and b"\x1b[" in shown and b"//text:twice built" in shown


def test_a_step_s_notes_are_shown_while_it_runs(workspace, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    noise = f"echo 'a.c: note: quiet'; printf '{'x' * 2000}note: quiet\\n'"
    workspace.command("slow", f"{noise}; echo 'note: wait'; cat {pipe}; echo 'note: over' >&2", outs=[])
    for _ in range(2):  # The first run's log is not heard again.
        build = workspace.start("build", "//:slow")
        assert next(line for line in build.stderr if "note" in line) == "note: //:slow: wait\n"
        pipe.write_text("")
        assert [line for line in build.stderr if "note" in line] == ["note: //:slow: over\n"]
        assert build.wait() == 0
        for part in (workspace.cache / "v1").glob("index*"):
            shutil.rmtree(part) if part.is_dir() else part.unlink()
