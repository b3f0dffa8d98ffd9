"""`query`, `graph`, `report`, `reproduce`, completion and the progress display."""

import json
import os
import pty
import subprocess
import sys
from html.parser import HTMLParser

import pytest


def listed(workspace, *arguments):
    return set(workspace.run("query", *arguments).stdout.split())


def git(workspace, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *arguments], cwd=workspace.root, check=True, capture_output=True)


def test_query_follows_edges_both_ways(pipeline):
    pipeline.command("last", "ls ${//text:twice}", [])
    assert listed(pipeline, "//text/...") == {"//text:upper", "//text:twice"}
    assert listed(pipeline, "--deps", "//:last") == {"//text:upper", "//text:twice"}
    assert listed(pipeline, "--rdeps", "//text:upper") == {"//text:twice", "//:last"}


def test_affected_since_a_commit(pipeline):
    pipeline.write(".gitignore", "out\n")
    pipeline.write("data/a.txt", "a")
    pipeline.write("data/b.txt", "b")
    pipeline.command("glob", "true", [], srcs=["data/*.txt"])
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(pipeline, *arguments)
    for change, affected in [
        (lambda: pipeline.write("README.md", "words"), set()),
        (lambda: pipeline.write("words.txt", "two"), {"//text:upper", "//text:twice"}),
        (lambda: pipeline.edit("buildfile.toml", '"cp",', '"cp", "-v",'), {"//:other"}),
        (lambda: pipeline.edit("buildfile.toml", "[workspace]", "# Why.\n[workspace]"), set()),
        ((pipeline / "data/b.txt").unlink, {"//:glob"}),
    ]:
        change()
        assert listed(pipeline, "--affected-since", "HEAD") == affected
        git(pipeline, "add", ".")
        git(pipeline, "commit", "-m", "Change")
    assert len(listed(pipeline, "--affected-since", "HEAD~5")) == 4
    assert "failed" in pipeline.run("query", "--affected-since=--output=x", code=2).stderr


def test_graph_in_three_forms(pipeline):
    tree = pipeline.run("graph", "//text:twice").stdout.splitlines()
    assert tree[0].startswith("//text:twice") and "//text:upper" in tree[1] and len(tree) == 2
    for form, arrow in (("mermaid", "-->"), ("dot", "->")):
        text = pipeline.run("graph", "--format", form).stdout
        assert text.count(arrow) == 1 and all(label in text for label in ("//text:upper", "//:other"))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_says_what_ran_and_keeps_text_as_text(pipeline):
    pipeline.build("//...")
    pipeline.write("words.txt", "two\n")
    pipeline.command("bad", "exit 1 # <script>alert(1)</script> | *x*")
    pipeline.build("-k", "//...", code=1)
    pipeline.run("report")
    page = Page((pipeline / "out/report.html").read_text())
    assert "svg" in page.tags and "script" not in page.tags
    assert all(link.startswith(("#", "data:")) for link in page.links)
    for words in ("words.txt changed", "critical path", "<script>alert(1)</script>"):
        assert words in page.text
    markdown = pipeline.run("report", "--format", "markdown").stdout
    assert "words.txt changed" in markdown.replace("\\", "") and "<script>" not in markdown.split("```")[0]


def test_reproduce_names_the_first_target_that_differs(pipeline):
    assert "3 targets are identical" in pipeline.run("reproduce", "//...").stdout
    pipeline.command("dice", "head -c 16 /dev/urandom > ${out}/result")
    pipeline.command("after", "cp ${:dice}/result ${out}")
    verdict = json.loads(pipeline.run("reproduce", "--json", "//...", code=1).stdout)
    assert verdict["first_difference"] == "//:dice" and set(verdict["differences"]) == {"//:dice", "//:after"}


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
