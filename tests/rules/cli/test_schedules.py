"""`modelbuild schedules`, on files that need no tuning to make."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import finish
from modelbuild_rules.shared.schedules.entries import Effort, Entry, Hardware, Record, merged
from modelbuild_rules.shared.schedules.schedules_file import to_text

PI = Hardware(
    name="pi", triple="aarch64-linux-gnu", cpu="cortex-a76", features=(), cores=4, cuda=None, tvm="1"
)
OTHER = PI.model_copy(update={"name": "other"})


def entry(number, ratio=None, trials=3):
    return Entry(
        name=f"conv {number}",
        kernel=f"{number:02x}" * 16,
        rule="r",
        rule_seconds=1e-3,
        trial_seconds=0.5,
        spent=Effort(trials=trials),
        record=ratio and Record(decisions={"rows": 6, "block": 2}, code="c", ratio=ratio),
    )


@pytest.fixture
def workspace(workspace):
    workspace.write("buildfile.toml", "[workspace]\n")
    return workspace


def exported(workspace, *args):
    return workspace.run("schedules", "export", *args).stdout


def test_import_keeps_the_best_of_each_kernel_and_export_is_stable(workspace):
    workspace.write("a.json", to_text({PI: [entry(1, 0.9, trials=9), entry(2)]}))
    workspace.write("b.json", to_text({OTHER: [entry(1, 0.5)], PI: [entry(1, 0.8)]}))
    assert "3 kernels (2 faster" in workspace.run("schedules", "import", "b.json", "a.json").stdout
    text = exported(workspace)
    assert text == to_text({OTHER: [entry(1, 0.5)], PI: [entry(2), entry(1, 0.8, trials=9)]})
    workspace.run("schedules", "import", "a.json")
    workspace.run("schedules", "export", "-o", "again.json")
    assert (workspace / "again.json").read_text() == text
    assert "other" not in exported(workspace, "--device", "pi")
    assert json.loads(workspace.run("schedules", "list", "--json").stdout) == json.loads(text)
    assert "01010101       9     1,000.0       800.0  conv 1" in workspace.run("schedules", "list").stdout


def test_processes_write_at_once(workspace):
    parts = [[entry(kernel, 0.9 - writer / 10) for kernel in range(20)] for writer in range(3)]
    names = [workspace.write(f"{n}.json", to_text({PI: part})) for n, part in enumerate(parts)]
    for process in [workspace.start("schedules", "import", name) for name in names]:
        finish(process)
    assert exported(workspace) == to_text({PI: parts[-1]})


def test_schedules_go_only_when_removed_by_name(workspace):
    workspace.write("a.json", to_text({PI: [entry(1, 0.9), entry(2), entry(3)], OTHER: [entry(1)]}))
    workspace.run("schedules", "import", "a.json")
    workspace.run("cache", "gc", "--max-size", "1 KB")
    assert "or give --all" in workspace.run("schedules", "remove", code=2).stderr
    assert "no kernel 'conv 7'" in workspace.run("schedules", "remove", "conv 2", "conv 7", code=2).stderr
    workspace.run("schedules", "remove", "01010101", "conv 3", "--device", "pi")
    assert exported(workspace) == to_text({PI: [entry(2)], OTHER: [entry(1)]})
    workspace.run("schedules", "remove", "--all")
    assert "no schedules to export" in workspace.run("schedules", "export", code=1).stderr


def test_a_file_as_an_editor_saved_it_is_the_same(workspace):
    text = to_text({PI: [entry(1, 0.9)]})
    workspace.write(
        "a.json", json.dumps(json.loads(text), indent=4).replace("\n", "\r\n").encode("utf-8-sig")
    )
    workspace.run("schedules", "import", "a.json")
    assert exported(workspace) == text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:100], "or is damaged"),
        (lambda text: "[]", "is not a file from"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "has version 2"),
        (lambda text: text.replace("0.9", "NaN"), "damaged at devices.0.kernels.0.record.ratio"),
        (lambda text: text.replace("\n", "\n<<<<<<< ours\n", 1), "merge conflict"),
    ],
)
def test_a_bad_file_is_named_and_nothing_is_imported(workspace, damage, message):
    text = to_text({PI: [entry(1, 0.9)]})
    workspace.write("good.json", text)
    workspace.write("bad.json", damage(text))
    error = workspace.run("schedules", "import", "good.json", "bad.json", code=2).stderr
    assert "bad.json" in error and message in error
    assert not list(workspace.cache.glob("*/records/**/*.json"))


entries = st.builds(entry, st.integers(0, 2), st.sampled_from([None, 0.5, 0.9]), st.integers(0, 5))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(entries, max_size=5), st.lists(entries, max_size=5))
def test_merging_ignores_order_grouping_and_repetition(ours, theirs):
    assert merged(ours + theirs) == merged(merged(theirs) + ours + merged(ours))
