"""What scheduled GPU kernels compute, found by running their threads one after another on the CPU."""

import random

import numpy as np
import onnxruntime
import pytest
import tvm
import tvm_ffi
from tvm import relax, tirx

from modelbuild_compiler.frontend.importer import import_model
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_compiler.gpu.source.lowering import can_launch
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
