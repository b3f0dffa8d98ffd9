"""The steps of tvm_library, in-process, so that faults can be planted in the compiler and the machine."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from modelbuild.api import ActionError, Context
from modelbuild.runtime import load, processor
from modelbuild_rules.shared.contracts import to_json
from modelbuild_rules.shared.devices import probes
from modelbuild_rules.shared.devices.table import BUILT_IN
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.tvm_library import checking, compiling
from rules.libraries import FLOAT, classifier, classify, feed_of, require_emulator, weights_for


@pytest.fixture
def steps(tmp_path, tmp_path_factory):
    """Compiles the classifier and checks it; returns what the two steps reported."""

    def run(function, args, inputs):
        job = {"step": {"args": args}, "manifest": {"machine": {"cpu": probes.host()}}, "env": {}}
        out, scratch = (tmp_path_factory.mktemp(name) for name in ("out", "scratch"))
        context = Context(job, inputs, out, scratch)
        function(context)
        return out, context._result

    def compile_and_check(device, params=None):
        onnx.save(classifier(), tmp_path / "model.onnx")
        args = {"device": to_json(BUILT_IN[device]), "dims": {"batch": 2}}
        library, compiled = run(
            compiling.compile_library,
            args | {"params": params, "symbol": "model", "link": "shared"},
            {"model": tmp_path},
        )
        _, checked = run(checking.check, args | {"check": {}}, {"model": tmp_path, "library": library})
        return library, checked["metrics"], compiled.get("warnings", []) + checked.get("warnings", [])

    return compile_and_check


def miscompile(monkeypatch, triple):
    """Makes the compiler take Sigmoid for Tanh, for one architecture only."""
    honest = compiling.compile_model

    def faulty(graph, machine, *rest):
        graph = onnx.ModelProto.FromString(graph.SerializeToString())
        for node in graph.graph.node:
            if node.op_type == "Sigmoid" and machine.triple.startswith(triple):
                node.op_type = "Tanh"
        return honest(graph, machine, *rest)

    monkeypatch.setattr(compiling, "compile_model", faulty)


@pytest.mark.parametrize(("device", "triple"), [("host", "x86_64"), ("raspberry-pi-5", "aarch64")])
def test_a_miscompiled_node_fails_the_check_and_is_named(steps, monkeypatch, device, triple):
    require_emulator(device != "host")
    miscompile(monkeypatch, triple)
    with pytest.raises(
        ActionError, match=r"(?s)TVM does not match ONNX Runtime.*first part at node .*squash"
    ):
        steps(device)


def test_the_stand_in_check_can_fail_too(steps, monkeypatch):
    monkeypatch.setenv("PATH", "")
    miscompile(monkeypatch, "x86_64")
    with pytest.raises(ActionError, match=r"first part at node .*squash"):
        steps("raspberry-pi-5")


def test_an_instruction_that_the_device_lacks_traps_under_emulation(steps, monkeypatch):
    def with_a_stray_sdot(objects, symbol, interfaces, device, scratch, output):
        source = '__attribute__((constructor)) void stray(void) { __asm__(".inst 0x4e809400"); }'
        (scratch / "stray.c").write_text(source)
        link([*objects, "stray.c"], symbol, interfaces, device, scratch, output)

    require_emulator()
    link = compiling.linking.link_shared
    monkeypatch.setattr(compiling.linking, "link_shared", with_a_stray_sdot)
    with pytest.raises(ActionError, match=r"failed under emulation \(Illegal instruction\)"):
        steps("raspberry-pi-4")


@pytest.mark.parametrize(("device", "verified"), [("x86-64-v3", "emulated"), ("x86-64-v4", "no")])
def test_a_device_with_instructions_that_this_processor_lacks_is_not_run_on_it(
    steps, monkeypatch, device, verified
):
    require_emulator(verified == "emulated")
    monkeypatch.setattr(processor, "features", lambda: {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"})
    _, metrics, warnings = steps(device)
    assert metrics["verified"] == verified
    assert any("avx512f" in warning for warning in warnings) == (verified == "no")


def test_parameters_too_large_to_embed_go_beside_the_library(steps, monkeypatch):
    monkeypatch.setattr(compiling, "EMBEDDING_LIMIT", 100)
    with pytest.raises(ActionError, match=r'180 bytes.*params = "separate"'):
        steps("host", "embedded")
    library, metrics, warnings = steps("host")
    assert metrics["verified"] == "native"
    assert any("go beside it" in warning for warning in warnings)
    assert json.loads((library / "manifest.json").read_text())["params"] == "separate"
    feed = feed_of(2)
    np.testing.assert_allclose(load(library)(**feed)["scores"], classify(feed, weights_for(0)), atol=1e-5)


def test_a_library_far_slower_than_onnx_runtime_passes_only_with_a_warning(steps, monkeypatch):
    _, _, warnings = steps("host")
    assert warnings == []

    def wasteful(graph, *rest):
        """Adds nothing to the scores, at the cost of many tangents."""
        graph = onnx.ModelProto.FromString(graph.SerializeToString())
        many = np.linspace(0, 1, 20_000, dtype="float32").reshape(-1, 1, 1)
        graph.graph.initializer.append(numpy_helper.from_array(many, "many"))
        nodes = [
            helper.make_node("Mul", ["many", "input.0"], ["copies"]),
            helper.make_node("Tan", ["copies"], ["tangents"]),
            helper.make_node("ArgMax", ["tangents"], ["first"], axis=0, keepdims=0),
            helper.make_node("Cast", ["first"], ["position"], to=FLOAT),
            helper.make_node("Sub", ["position", "position"], ["zeros"]),
            helper.make_node("Add", ["input.0", "zeros"], ["same"]),
        ]
        graph.graph.node[0].input[1] = "same"
        walk.set_nodes(graph.graph, [*nodes, *graph.graph.node])
        return honest(graph, *rest)

    honest = compiling.compile_model
    monkeypatch.setattr(compiling, "compile_model", wasteful)
    _, metrics, warnings = steps("host")
    assert metrics["verified"] == "native"
    assert "times slower than ONNX Runtime" in warnings[-1]
