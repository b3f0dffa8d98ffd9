"""`tvm_tune` with real measurements. The machine picks the winners, so only counts are asserted."""

import json
import shutil
import signal
import time

import pytest

from compiler.graphs import platform
from harness import Workspace, finish
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.tunable import tunable_kernels
from modelbuild_rules.shared.devices.resolve import machine_for
from modelbuild_rules.shared.schedules.entries import Entry, Record
from modelbuild_rules.shared.schedules.schedules_file import hardware_of, to_text
from modelbuild_rules.tvm_tune.search import give_the_rules_results
from modelbuild_rules.tvm_tune.space import Point, Space
from modelbuild_rules.tvm_tune.stopwatch import Stopwatch
from rules.support import Net
from rules.tvm_tune.models import BUILD_FILE, lay_out, two_layers

KERNELS = 2


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A workspace that has been tuned once, its shared cache, and that build's outcome."""
    top = tmp_path_factory.mktemp("first")
    workspace = lay_out(Workspace(top / "workspace", top / "cache"))
    return workspace, top / "remote", workspace.build("//:tune", "--remote-cache", top / "remote")


@pytest.fixture
def tuned(first, workspace):
    shutil.copytree(first[0].cache, workspace.cache)
    return lay_out(workspace)


def counts(outcome):
    metrics = outcome.metrics("//:tune")
    return metrics["kernels"], metrics["kernels_reused"], metrics["trials"]


def stored(workspace):
    (device,) = json.loads(workspace.run("schedules", "list", "--json").stdout)["devices"]
    return {entry["kernel"]: entry["spent"]["trials"] for entry in device["kernels"]}


def unbeatable(kernel):
    decisions = Space(kernel.decide).propose(1)[0]
    return {"decisions": decisions, "code": kernel.code(decisions), "ratio": 0.001}


def with_a_record(first):
    """The tuned schedules, with one record that no measurement can beat."""
    document = json.loads((first[0] / "out/tune/schedules.json").read_text())
    machine = machine_for(platform("host"))
    kernels = {k.id: k for k in tunable_kernels(split_model(two_layers()).graph, machine, {"batch": 32})}
    entry, other = document["devices"][0]["kernels"]
    entry["record"] = unbeatable(kernels[entry["kernel"]])
    other["record"] = None
    return document


def test_another_algorithm_is_found_to_give_the_rules_results(tmp_path):
    net, device = Net(x=[1, 16, 6, 6]), platform("host")
    net.conv("y", "x", 16, 16)
    kernels = tunable_kernels(split_model(net.model("y")).graph, machine_for(device), {})
    (kernel,) = (each for each in kernels if each.description.startswith("contraction"))
    direct, winograd = (Point.near(kernel.decide, {"winograd": tile}).decisions for tile in (0, 2))
    assert direct == Point.near(kernel.decide, {}).decisions != winograd
    assert give_the_rules_results([(kernel, winograd)], Stopwatch(device, None, tmp_path)) == [True]


def test_the_budget_is_spent_once(first):
    workspace, _, outcome = first
    assert counts(outcome) == (KERNELS, 0, 4)
    curves = outcome.metrics("//:tune")["tuning_curves"].values()
    assert sum(curve[-1][0] for curve in curves) == 4
    assert all(curve[0][0] == 0 and curve[-1][1] <= curve[0][1] for curve in curves)
    again = workspace.build("//:tune")
    assert (again.built, counts(again)) == (set(), (KERNELS, KERNELS, 0))


def test_retraining_measures_nothing_and_keeps_the_records(first, tuned):
    """Timings may leave no record, so the library's schedules come from a file that surely has one."""
    tuned.write("team.json", json.dumps(with_a_record(first)))
    lay_out(tuned, seed=1).edit("buildfile.toml", '":tune"', '"team.json"')
    outcome = tuned.build("//:tune", "//:library")
    assert counts(outcome) == (KERNELS, KERNELS, 0)
    assert outcome.targets["//:tune"]["files"] == first[2].targets["//:tune"]["files"]
    assert outcome.metrics("//:library")["kernels_tuned"] == 1


def test_a_library_uses_the_records_of_its_tuning_target(workspace):
    """This machine cannot time that device, so no race of the whole model can set the record aside."""
    name = "graviton3" if platform("host").architecture == "x86_64" else "x86-64-v3"
    device = platform(name)
    kernels = tunable_kernels(split_model(two_layers()).graph, machine_for(device), {"batch": 32})
    effort = {"trials": 4, "seconds": 1}
    shared = {"rule_seconds": 1, "trial_seconds": 1, "spent": effort, "settled": effort}
    entries = [Entry(name=k.description, kernel=k.id, rule=k.rule_code(), **shared) for k in kernels]
    entries[0] = entries[0].but(record=Record(**unbeatable(kernels[0])))
    lay_out(workspace).write("team.json", to_text({hardware_of(device): entries}))
    workspace.edit("buildfile.toml", '"host"', f'"{name}"')
    workspace.run("schedules", "import", "team.json")
    outcome = workspace.build("//:library")
    assert counts(outcome) == (KERNELS, KERNELS, 0)
    assert (
        outcome.metrics("//:library")["kernels_tuned"] == outcome.metrics("//:tune")["kernels_improved"] == 1
    )


def test_obsolete_records_are_explained_kept_and_exported(first, workspace):
    document = with_a_record(first)
    (section,) = document["devices"]
    recorded, other = section["kernels"]
    gone = {**other, "record": recorded["record"]}
    section["kernels"] = [
        {**recorded, "record": {**recorded["record"], "code": "other-code"}},
        {**gone, "rule": "other-rule"},
        {**gone, "kernel": "other-id"},
        {**gone, "kernel": "unrelated", "name": "of another model"},
    ]
    document["devices"].append({"device": {**section["device"], "tvm": "0.1"}, "kernels": [gone]})
    lay_out(workspace).write("old.json", json.dumps(document))
    workspace.edit("buildfile.toml", "trials = 4", "trials = 1")
    workspace.run("schedules", "import", "old.json")
    warning = workspace.build("//:tune").targets["//:tune"]["warnings"][0]
    assert warning.startswith("4 tuning records no longer apply")
    for reason in ("no longer generates the schedule", "generates other code", "another layout", "TVM 0.1"):
        assert reason in warning
    assert "other-code" not in (workspace / "out/tune/schedules.json").read_text()
    for command in (["list", "--json"], ["export"]):
        assert workspace.run("schedules", *command).stdout.count('"ratio": 0.001') == 5


def test_a_chain_is_tuned_as_one_and_its_members_records_are_explained(workspace):
    net, device = Net(x=[1, 16, 64 * platform("host").cores, 32]), platform("host")
    net.conv("wide", "x", 16, 64, size=1)
    net.node("MaxPool", "y", "wide", kernel_shape=[2, 2], strides=[2, 2])
    model = net.model("y")
    (chain,) = (k for k in tunable_kernels(split_model(model).graph, machine_for(device), {}) if k.members)
    effort, product = {"trials": 4, "seconds": 1}, chain.members[0]
    known = {"rule_seconds": 1, "trial_seconds": 1, "spent": effort, "settled": effort}
    entry = Entry(name=product.description, kernel=product.id, rule=product.rule_code(), **known)
    entry = entry.but(record=Record(**unbeatable(product)))
    lay_out(workspace).write("old.json", to_text({hardware_of(device): [entry]}))
    workspace.write("model.onnx", model.SerializeToString())
    workspace.edit("buildfile.toml", "dims = { batch = 32 }", "")
    workspace.run("schedules", "import", "old.json")
    assert "1 because the kernel is now fused" in workspace.build("//:tune").stderr
    assert stored(workspace)[chain.id] > 0


def test_a_changed_layer_is_tuned_alone(tuned):
    before = stored(tuned)
    kernels, reused, trials = counts(lay_out(tuned, classes=144).build("//:tune"))
    assert (kernels, reused) == (KERNELS, KERNELS - 1)
    after = stored(tuned)
    assert before.items() < after.items()
    assert sum(after.values()) - sum(before.values()) == trials > 0


def test_an_interrupted_larger_budget_resumes_and_adds_only_the_difference(tuned):
    def documents():
        return len(list(tuned.cache.glob("*/records/**/*.json")))

    tuned.edit("buildfile.toml", "trials = 4", "trials = 12")
    known, process = documents(), tuned.start("build", "//:tune")
    while documents() == known and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    finish(process, 130)
    spent = sum(stored(tuned).values())
    assert counts(tuned.build("//:tune"))[2] == 12 - spent
    assert sum(stored(tuned).values()) == 12


def test_a_fresh_clone_takes_schedules_from_the_shared_cache(first, workspace):
    shared = ("//:tune", "--remote-cache", first[1], "--remote-cache-mode", "read-only")
    assert lay_out(workspace).build(*shared).built == set()
    # No action of this budget is in any cache, so only the records can spare it the trials.
    workspace.edit("buildfile.toml", "trials = 4", "trials = 3")
    assert counts(workspace.build(*shared)) == (KERNELS, KERNELS, 0)


def test_an_export_spares_another_machine_the_trials(first, workspace):
    first[0].run("schedules", "export", "//:tune", "-o", lay_out(workspace) / "team.json")
    workspace.run("schedules", "import", "team.json")
    assert counts(workspace.build("//:tune")) == (KERNELS, KERNELS, 0)


def test_a_cached_target_notices_imports_and_removals(first, tuned):
    document = with_a_record(first)
    tuned.write("team.json", json.dumps(document))
    tuned.run("schedules", "import", "team.json")
    outcome = tuned.build("//:tune")
    assert (outcome.built, counts(outcome)) == ({"//:tune"}, (KERNELS, KERNELS, 0))
    assert "tuned_over_untuned" in outcome.metrics("//:tune")

    tuned.run("schedules", "remove", document["devices"][0]["kernels"][0]["kernel"])
    _, reused, trials = counts(tuned.build("//:tune"))
    assert reused == KERNELS - 1 and trials > 0
    assert "0.001}" not in (tuned / "out/tune/schedules.json").read_text()


def test_a_committed_record_applies_only_to_its_device_and_compiler(first, tuned):
    document = with_a_record(first)
    tuned.write("good.json", json.dumps(document))
    document["devices"][0]["kernels"][0]["rule"] = "another-rule"
    tuned.write("old.json", json.dumps(document))
    libraries = {"good": ("host", "good"), "old": ("host", "old"), "foreign": ("x86-64-v3", "good")}
    text = "".join(
        f'[target.with.{name}]\nrule = "tvm_library"\nmodel = "//:model"\ndims = {{ batch = 32 }}\n'
        f'device = "{device}"\nschedules = "{file}.json"\n'
        for name, (device, file) in libraries.items()
    )
    tuned.edit("buildfile.toml", "[target.model]", f"{text}[target.model]")
    outcome = tuned.build("//with/...")
    assert [outcome.metrics(f"//with:{name}")["kernels_tuned"] for name in libraries] == [1, 0, 0]
    assert "it was tuned for host" in outcome.stderr
    assert "1 tuning record no longer applies" in outcome.stderr
    assert (
        outcome.targets["//with:good"]["files"]["model.so"]
        != outcome.targets["//with:old"]["files"]["model.so"]
    )


def test_a_budget_of_time_ends_in_finals_and_is_spent_once(workspace):
    lay_out(workspace).write("buildfile.toml", BUILD_FILE.replace("trials = 4", "seconds = 50"))
    assert counts(workspace.build("//:tune", "//:library"))[2] > 0
    assert "finals, last stage" in workspace.run("log", "//:tune").stdout
    workspace.write("model.onnx", two_layers(seed=1).SerializeToString())
    assert counts(workspace.build("//:tune"))[2] == 0
