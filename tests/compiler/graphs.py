"""Builds ONNX graphs that hold many cases, so that one compilation checks them all against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from harness import require
from modelbuild.runtime.api import Device
from modelbuild.runtime.torchless import without_torch
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_rules.shared.devices import probes
from modelbuild_rules.shared.devices.table import BUILT_IN
from modelbuild_rules.shared.libraries.parts import write_parameters
from modelbuild_rules.tvm_library.compiling import Recipe
from modelbuild_rules.tvm_library.execution import runner_for, unrunnable

with without_torch():
    from modelbuild_compiler.compile import compile_model
    from modelbuild_compiler.emit.functions import generate
    from modelbuild_rules.shared.devices.resolve import machine_for, resolve_device

X86 = "x86_64-linux-gnu"
DEVICES = {
    **BUILT_IN,
    "sse2": Device("sse2", X86, "x86-64"),
    "avx-vnni": Device("avx-vnni", X86, "alderlake"),
    "avx512-vnni": Device("avx512-vnni", X86, "cascadelake"),
}


def platform(name):
    return resolve_device(DEVICES[name], {"cpu": probes.host()})


def build(model, folder, device="host", separate=False, schedules=None):
    """Writes a library, and returns its manifest and the compiler's warnings."""
    folder.mkdir(parents=True, exist_ok=True)
    parts = split_model(model)
    if separate:
        write_parameters(parts.values, folder)
    return Recipe(platform(device), {}, schedules).build(
        parts.graph, None if separate else parts.values, folder
    )


class Graph:
    def __init__(self, seed=0, opset=20):
        self.random = np.random.default_rng(seed)
        self.opset = opset
        self.nodes, self.stored, self.feed, self.cases = [], [], {}, {}

    def values(self, shape, dtype="float32", scale=1.0):
        if dtype == "bool":
            return self.random.random(shape) < 0.5
        if "float" in dtype:
            return np.asarray(self.random.standard_normal(shape) * scale, dtype)
        limits = np.iinfo(dtype)
        return self.random.integers(max(limits.min, -128), min(limits.max, 255), shape, dtype, endpoint=True)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def given(self, array):
        name = f"input.{len(self.feed)}"
        self.feed[name] = np.asarray(array)
        return name

    def input(self, *shape, dtype="float32", scale=1.0):
        return self.given(self.values(shape, dtype, scale))

    def parameter(self, array):
        self.stored.append(numpy_helper.from_array(np.asarray(array), f"layer.{len(self.stored)}.weight"))
        return self.stored[-1].name

    def weight(self, *shape, dtype="float32", scale=1.0):
        return self.parameter(self.values(shape, dtype, scale))

    def constant(self, value, dtype=None):
        return self.op("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def op(self, operator, *inputs, outputs=1, **attributes):
        """Inputs that are not names become constants."""
        inputs = [name if isinstance(name, str) else self.constant(name) for name in inputs]
        names = [f"{operator}.{len(self.nodes)}.{position}" for position in range(outputs)]
        self.nodes.append(helper.make_node(operator, inputs, names, f"node {len(self.nodes)}", **attributes))
        return names[0] if outputs == 1 else names

    def check(self, name, about="", relative=2e-5, absolute=0.0):
        """Makes a value an output. It may be off by `relative` of its largest element, plus `absolute`."""
        self.cases[name] = (about, relative, absolute)

    def model(self):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.feed.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.cases]
        graph = helper.make_graph(self.nodes, "cases", inputs, outputs, self.stored)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])
        return onnx.shape_inference.infer_shapes(model)

    def expected(self):
        """Unoptimized, because ONNX Runtime's fused int8 kernels saturate on some processors."""
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(self.model().SerializeToString(), options)
        return dict(zip(self.cases, session.run(None, self.feed), strict=True))

    def build(self, folder, device="host", separate=False, schedules=None):
        return build(self.model(), folder, device, separate, schedules)

    def assembly(self, device, dims=None):
        parts = split_model(self.model())
        plan = compile_model(parts.graph, machine_for(platform(device)), dims or {}, parts.values).code.plan
        return generate(plan.routines.functions, plan.target).inspect_source("asm")

    def compare(self, actual, expected=None):
        for name, wanted in (expected or self.expected()).items():
            about, relative, absolute = self.cases[name]
            found = actual[name]
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), f"{name} {about}"
            finite = np.abs(wanted[np.isfinite(wanted)].astype("float64"))
            limit = absolute + (relative * finite.max(initial=0) if wanted.dtype.kind == "f" else 0)
            np.testing.assert_allclose(found.astype("float64"), wanted, 0, limit, err_msg=f"{name} {about}")

    def run(self, folder, device="host"):
        """The outputs of the library that `build` wrote, under emulation if need be."""
        target = platform(device)
        require(not unrunnable(target), str(unrunnable(target)))
        return runner_for(target, None).run(folder, [self.feed])[0]

    def verify(self, folder, device="host", expected=None, **options):
        """Builds and runs the graph, and compares every case."""
        report = self.build(folder, device, **options)
        self.compare(self.run(folder, device), expected)
        return report
