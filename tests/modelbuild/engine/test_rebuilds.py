"""What is rebuilt, what is not, and what `explain` says about it."""

import json
import os
import shutil
import subprocess
import sys

from modelbuild.inputs.files import FileDigests
from modelbuild.system.journal import Journal

ALL = {"//text:upper", "//text:twice", "//:other"}


def test_json_lists_what_the_request_needs(pipeline):
    targets = pipeline.build("//text:twice").targets
    assert {label: (t["status"], t["dir"]) for label, t in targets.items()} == {
        "//text:upper": ("built", None),
        "//text:twice": ("built", "out/text/twice"),
    }
    assert targets["//text:twice"]["files"]["twice.txt"].startswith("blake3:")
    assert pipeline.outputs() == {"text/twice/twice.txt": b"ONE\nONE\n"}


def test_content_decides(pipeline, tmp_path):
    assert pipeline.build("//...").built == ALL
    os.utime(pipeline / "words.txt")
    assert pipeline.build("//...").built == set()

    pipeline.write("words.txt", "# a comment\none\n")
    assert pipeline.build("//...").built == {"//text:upper"}
    pipeline.write("words.txt", "two\n")
    assert pipeline.build("//...").built == {"//text:upper", "//text:twice"}
    pipeline.write("words.txt", "one\n")
    assert pipeline.build("//...").built == set()
    assert pipeline.outputs()["text/twice/twice.txt"] == b"ONE\nONE\n"

    elsewhere = pipeline.copy(tmp_path / "another place", pipeline.cache)
    assert elsewhere.build("//...").built == set()
    assert elsewhere.outputs() == pipeline.outputs()


def test_an_edit_that_keeps_size_and_mtime_is_seen(pipeline):
    pipeline.build("//...")
    before = os.stat(pipeline / "words.txt")
    pipeline.write("words.txt", "two\n")
    os.utime(pipeline / "words.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    pipeline.build("//...")
    assert pipeline.outputs()["text/upper/upper.txt"] == b"TWO\n"


def test_edits_within_one_clock_tick_are_seen(tmp_path):
    files, seen = FileDigests(str(tmp_path), Journal(str(tmp_path / "journal"))), set()
    for number in range(30):
        (tmp_path / "file").write_text(f"{number:03}")
        seen.add(files.digest("file"))
    assert len(seen) == 30


def test_a_build_with_nothing_to_do_reads_no_source_and_imports_nothing_heavy(pipeline):
    pipeline.build("//...")
    spy = (
        "import sys; opened = []; sys.addaudithook(lambda e, a: e == 'open' and opened.append(str(a[0])))\n"
        "from modelbuild.cli.main import main\n"
        "sys.argv[1:] = ['build', '//...', '--cache-dir', sys.argv[1]]; assert main() == 0\n"
        "import json; print(json.dumps([list(sys.modules), opened]))"
    )
    done = subprocess.run(
        [sys.executable, "-P", "-c", spy, pipeline.cache], cwd=pipeline.root, capture_output=True
    )
    modules, opened = json.loads(done.stdout.splitlines()[-1])
    assert not {"torch", "tvm", "pydantic", "networkx", "numpy", "rich", "tomli"} & set(modules)
    assert any(path.endswith("digests") for path in opened)
    assert not [path for path in opened if path.endswith(".txt")]


def test_a_dry_run_changes_nothing(pipeline):
    pipeline.build("//...")
    before = pipeline.outputs()
    pipeline.write("words.txt", "two\n")
    statuses = pipeline.build("-n", "//...").statuses
    assert statuses == {"//text:upper": "stale", "//text:twice": "stale", "//:other": "cached"}
    assert pipeline.outputs() == before
    assert pipeline.build("//...").built == {"//text:upper", "//text:twice"}


def test_explain_speaks_of_files_and_attributes(pipeline):
    assert "had not been built" in pipeline.run("explain", "//:other").stdout
    pipeline.build("//...")
    pipeline.write("words.txt", "two\n")
    pipeline.edit("buildfile.toml", 'outs = ["twice.txt"]', 'outs = ["twice.txt"]\nenv = { MOOD = "calm" }')
    assert (
        "//text:upper would rebuild:\n  words.txt changed" in pipeline.run("explain", "//text:twice").stdout
    )
    pipeline.build("//...")
    pipeline.build("//...")
    explained = pipeline.run("explain", "--json", "//text:twice").targets
    assert explained["//text:upper"] == {"status": "cached", "reasons": ["words.txt changed"]}
    assert explained["//text:twice"]["reasons"] == ["//text:upper changed", "the variable MOOD changed"]


def test_a_failure_withdraws_outputs_and_keeps_its_log(pipeline):
    pipeline.build("//...")
    pipeline.edit("buildfile.toml", "grep -v", "echo no luck; exit 7; grep -v")
    pipeline.write("other.txt", "new\n")
    outcome = pipeline.build("-k", "//...", code=1)
    assert outcome.statuses == {"//text:upper": "failed", "//text:twice": "skipped", "//:other": "built"}
    assert "exited with code 7" in outcome.targets["//text:upper"]["error"]
    assert "no luck" in outcome.stderr and "no luck" in pipeline.run("log", "//text:upper").stdout
    assert pipeline.outputs() == {"other/copy.txt": b"new\n"}


def test_without_keep_going_nothing_starts_after_a_failure(workspace):
    for name in "abcd":
        workspace.command(name, f"exit 1 # {name}")
    assert sorted(workspace.build("-j1", "//...", code=1).statuses.values()) == ["failed"] + ["skipped"] * 3
    assert set(workspace.build("-j1", "-k", "//...", code=1).statuses.values()) == {"failed"}


def test_jobs_run_side_by_side_and_no_more_than_asked(workspace, tmp_path):
    for name, other in ("ab", "ba"):
        workspace.command(
            f"meet.{name}",
            f"touch {tmp_path}/{name}; until [ -e {tmp_path}/{other} ]; do sleep 0.01; done",
            outs=[],
            timeout=60,
        )
        workspace.command(
            f"alone.{name}", f"mkdir {tmp_path}/busy && sleep 0.2 && rmdir {tmp_path}/busy # {name}", outs=[]
        )
    assert len(workspace.build("-j2", "//meet/...").built) == 2
    assert len(workspace.build("-j1", "//alone/...").built) == 2


def test_published_dependencies_are_kept_current(pipeline):
    pipeline.build("//text:upper")
    pipeline.write("words.txt", "two\n")
    pipeline.build("//text:twice")
    assert pipeline.outputs()["text/upper/upper.txt"] == b"TWO\n"


def test_a_target_can_become_a_package_and_back(workspace):
    for name in ("a", "a.result", "a"):
        workspace.write("buildfile.toml", "")
        workspace.command(name, "echo 1 > ${out}/result")
        workspace.build("//...")
        assert workspace.outputs() == {f"{name.replace('.', '/')}/result": b"1\n"}


def test_clean_removes_only_what_was_written(pipeline):
    pipeline.build("//...")
    pipeline.run("report")
    pipeline.write("out/text/upper/notes.txt", "mine")
    pipeline.run("clean")
    assert pipeline.outputs() == {"text/upper/notes.txt": b"mine"}
    assert pipeline.build("//...").built == set()


def test_the_cache_comes_from_the_flag_then_the_variable_then_the_file(pipeline, tmp_path):
    pipeline.edit("buildfile.toml", "[workspace]", '[workspace]\ncache = "own"')

    def folder(*flags, **options):
        return json.loads(pipeline.run("cache", "stats", "--json", *flags, **options).stdout)["folder"]

    assert folder("--cache-dir", tmp_path / "flag") == str(tmp_path / "flag")
    assert folder() == str(pipeline.cache)
    assert folder(env={"MODELBUILD_CACHE_DIR": ""}) == str(pipeline / "own")


def test_losing_the_workspace_state_costs_no_action(pipeline):
    pipeline.build("//...")
    before = pipeline.outputs()
    shutil.rmtree(pipeline / ".modelbuild")
    assert pipeline.build("//...").built == set()
    assert pipeline.outputs() == before
