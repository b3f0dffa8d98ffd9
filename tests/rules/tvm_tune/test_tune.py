"""`tvm_tune` with real measurements. The machine picks the winners, so only counts are asserted."""

import json
import shutil
import signal
import time

import pytest

from harness import Workspace, finish
from modelbuild.runtime.api import Device
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.tunable import tunable_kernels
from modelbuild_rules.shared.devices import probes
from modelbuild_rules.shared.devices.resolve import machine_for, resolve_device
from modelbuild_rules.tvm_tune.space import Space
from rules.tvm_tune.models import lay_out, two_layers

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


def with_a_record(first):
    """The tuned schedules, with one record that no measurement can beat."""
    document = json.loads((first[0] / "out/tune/schedules.json").read_text())
    machine = machine_for(resolve_device(Device("host"), {"cpu": probes.host()}))
    kernels = {k.id: k for k in tunable_kernels(split_model(two_layers()).graph, machine, {"batch": 32})}
    entry, other = document["devices"][0]["kernels"]
    decisions = Space(kernels[entry["kernel"]].decide).propose(1)[0]
    entry["record"] = {
        "decisions": decisions,
        "code": kernels[entry["kernel"]].code(decisions),
        "ratio": 0.001,
    }
    other["record"] = None
    return document


def test_the_budget_is_spent_once(first):
    workspace, _, outcome = first
    assert counts(outcome) == (KERNELS, 0, 4)
    curves = outcome.metrics("//:tune")["tuning_curves"].values()
    assert sum(curve[-1][0] for curve in curves) == 4
    assert all(curve[0][0] == 0 and curve[-1][1] <= curve[0][1] for curve in curves)
    again = workspace.build("//:tune")
    assert (again.built, counts(again)) == (set(), (KERNELS, KERNELS, 0))


def test_retraining_measures_nothing_and_keeps_the_records(first, tuned):
    outcome = lay_out(tuned, seed=1).build("//:library")
    assert counts(outcome) == (KERNELS, KERNELS, 0)
    assert outcome.targets["//:tune"]["files"] == first[2].targets["//:tune"]["files"]
    assert outcome.metrics("//:library")["kernels_tuned"] == outcome.metrics("//:tune")["kernels_improved"]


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
    assert "Tune again" in outcome.stderr
    assert (
        outcome.targets["//with:good"]["files"]["model.so"]
        != outcome.targets["//with:old"]["files"]["model.so"]
    )
