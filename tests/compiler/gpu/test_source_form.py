"""The source form: what its kernels compute when their threads run in order on the CPU, and their text."""

import random
import re

import numpy as np
import onnxruntime
import pytest
import tvm
import tvm_ffi
from tvm import relax, tirx

from compiler.graphs import Graph
from modelbuild_compiler.compile import compile_model
from modelbuild_compiler.errors import CompileError
from modelbuild_compiler.frontend.importer import import_model
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.gpu import nvrtc
from modelbuild_compiler.gpu.source.lowering import can_launch, thread_extents
from modelbuild_compiler.gpu.source.pipeline import schedule_module
from modelbuild_compiler.gpu.source.tunable import GpuKernel, gpu_kernels
from modelbuild_compiler.schedule.records import TuningResult
from modelbuild_compiler.target.machine import Machine
from rules.tvm_tune.models import parsed

MACHINE = Machine("x86_64-linux-gnu", "x86-64-v2", cuda_arch="sm_80")
MODEL = parsed(
    """net (float[2, 3, 9, 9] x) => (float[2, 35, 37] y) {
        convolved = Conv(x, filters)
        active = Relu(convolved)
        shape = Constant<value_ints = [2, 35, 7]>()
        rows = Reshape(active, shape)
        product = MatMul(rows, matrix)
        y = Softmax(product)
    }""",
    {"filters": (5, 3, 3, 3), "matrix": (7, 37)},
)


@pytest.fixture(scope="module")
def imported():
    parts = split_model(MODEL)
    model = import_model(parts.graph, {})
    return model.module, [parts.values[spec.name] for spec in model.parameters]


def on_the_cpu(module, arrays):
    def serial(loop):
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    module = module.clone()
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc):
            module[name] = tvm_ffi.structural_map(function, (tirx.For, serial))
    machine = relax.VirtualMachine(tvm.compile(module, tvm.target.Target("llvm")), tvm.cpu())
    return machine["main"](*map(tvm.runtime.tensor, arrays)).numpy()


def test_the_rules_schedules_and_recorded_ones_compute_the_model(imported):
    module, weights = imported
    generator, records = random.Random(0), {}
    for kernel in gpu_kernels(module, MACHINE):
        copy = GpuKernel.from_json(kernel.to_json(), MACHINE)
        other = copy.decide(
            lambda name, options, default: default if name == "method" else generator.choice(options)
        )
        assert can_launch(copy.schedule(other), MACHINE)
        records[copy.id] = [TuningResult(copy.description, copy.rule_code(), copy.code(other), other)]
    assert any(record.code != record.rule for (record,) in records.values())

    x = np.random.default_rng(0).standard_normal((2, 3, 9, 9), np.float32) * 8
    (expected,) = onnxruntime.InferenceSession(MODEL.SerializeToString()).run(None, {"x": x})
    for schedules in ({}, records):
        scheduled, _, tuned, _ = schedule_module(module, MACHINE, schedules)
        assert tuned == len(schedules)
        np.testing.assert_allclose(on_the_cpu(scheduled, [x, *weights]), expected, atol=1e-5)


def scheduled(graph):
    parts = split_model(graph.model())
    return schedule_module(import_model(parts.graph, {}, as_source=True).module, MACHINE, {})


def test_a_running_sum_has_a_thread_for_each_row():
    graph = Graph()
    graph.check(graph.op("CumSum", graph.input(300, 7), 1))
    module, _, _, warnings = scheduled(graph)
    assert len(warnings) == 1
    assert sorted(int(n) for _, n in thread_extents(module["cumsum"])) == [2, 256]
    graph.compare(dict.fromkeys(graph.cases, on_the_cpu(module, graph.feed.values())))


def test_a_grid_is_never_higher_than_cuda_allows():
    graph = Graph()
    graph.check(graph.op("MatMul", graph.input(70_000, 4, 4), graph.input(70_000, 4, 4)))
    functions = [each for each in scheduled(graph)[0].functions.values() if isinstance(each, tirx.PrimFunc)]
    extents = [(tag, int(n)) for function in functions for tag, n in thread_extents(function)]
    assert extents
    assert all(n <= 65_535 for tag, n in extents if tag != "blockIdx.x")


def test_the_source_compiles_and_is_proof_against_fast_math(monkeypatch):
    graph = Graph()
    x = graph.op("Sin", graph.op("Pow", graph.input(3, 8), graph.input(1)))
    graph.check(graph.op("ScatterElements", x, graph.given(np.zeros((1, 8), "int64")), graph.input(1, 8)))
    code = compile_model(split_model(graph.model()).graph, MACHINE, {}, {}, as_source=True).code
    source = code.mod.imports[0].imports[0].inspect_source()
    # NVRTC's wheel has no headers, and these kernels need nothing of them but a type.
    source = "using int64_t = long long;" + re.sub(
        r"(?s)#ifdef __CUDACC_RTC__.*?\n#endif", "", source, count=1
    )
    monkeypatch.setattr(nvrtc, "_FLAGS", (*nvrtc._FLAGS, "--use_fast_math"))
    plain = re.sub(r"(?<!float )__nv_", "", source)
    ours, theirs = (nvrtc.compile_source(text, "sm_80").ptx for text in (source, plain))
    assert b"scatter_elements" in ours
    for shortcut in (b"lg2.approx", b"sin.approx"):
        assert shortcut in theirs
        assert shortcut not in ours


def test_what_only_a_cubin_can_have_is_refused_by_name():
    graph = Graph()
    graph.check(graph.op("NonZero", graph.input(3)))
    with pytest.raises(CompileError, match=r"(?s)source form cannot have.*NonZero: node 0") as refusal:
        scheduled(graph)
    assert "the extra `cuda`" in refusal.value.advice

    for operator, operands, words in [
        ("ReduceMax", lambda graph: [graph.input(3, dtype="bool")], "source form cannot have max of .*bool"),
        ("Range", lambda graph: [0, graph.given(5), 1], r"node \d \(Range\): .*source form has no"),
        (
            "RMSNormalization",
            lambda graph: [graph.input(4), graph.weight(4)],
            "source form cannot have rms_norm",
        ),
    ]:
        graph = Graph(opset=23)
        graph.check(graph.op(operator, *operands(graph)))
        with pytest.raises(CompileError, match=words):
            scheduled(graph)
