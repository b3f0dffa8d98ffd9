"""Small ONNX graphs, and build files with many targets, so that one command serves many tests."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from also_cuda import compile_for_cuda
from harness import Workspace
from modelbuild_compiler.feedback import Feedback
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_rules.shared.libraries.dims import Range, resolved_dims


class Project(Workspace):
    """A workspace whose root build file is written from `targets`."""

    def __init__(self, folder):
        super().__init__(folder / "workspace", folder / "cache")
        self.targets = {}
        self.tables = ""
        self.outcome = None

    def add(self, name, rule, **attributes):
        self.targets[name] = {"rule": rule, **{k: v for k, v in attributes.items() if v is not None}}
        return f":{name}"

    def add_dataset(self, name, **arrays):
        np.savez(self / f"{name}.npz", **arrays)
        return self.add(name, "dataset", path=f"{name}.npz")

    def add_graph(self, name, proto, **attributes):
        onnx.save(proto, self / f"{name}.onnx")
        return self.add(name, "onnx_file", path=f"{name}.onnx", **attributes)

    def save(self):
        lines = ["[workspace]", self.tables]
        for name, table in self.targets.items():
            lines += [f"[target.{name}]", *(f"{key} = {_toml(value)}" for key, value in table.items())]
        self.write("buildfile.toml", "\n".join(lines))

    def make(self, *names, **options):
        """Builds these targets, or all, past any failure."""
        self.save()
        self.outcome = self.build("-k", *([f"//:{n}" for n in names] or ["//..."]), code=None, **options)
        assert self.outcome.code in (0, 1), self.outcome.stderr
        for name, table in self.targets.items():
            if table["rule"] == "tvm_library" and (self / "out" / name / "manifest.json").exists():
                self._compile_for_cuda(table)
        return self

    def _compile_for_cuda(self, library):
        if not (model := self / "out" / library["model"].lstrip(":") / "model.onnx").exists():
            return
        dims = {n: Range(**d) if isinstance(d, dict) else d for n, d in library.get("dims", {}).items()}
        graph = split_model(model).graph
        Feedback.of(graph).with_state(library.get("state", {})).store(graph)
        compile_for_cuda(graph, resolved_dims(dims))

    def ran(self, name, step):
        return f"//:{name}: {step}\n" in self.outcome.stderr

    def report(self, name):
        return self.outcome.targets[f"//:{name}"]

    def metrics(self, name):
        assert self.report(name)["status"] in ("built", "cached"), self.report(name)
        return self.report(name)["metrics"]

    def error(self, name):
        assert self.report(name)["status"] == "failed", self.report(name)
        assert "Traceback" not in self.report(name)["error"]
        assert not list((self / "out" / name).glob("*"))
        return self.report(name)["error"]

    def output(self, name, file="model.onnx"):
        self.metrics(name)
        return self / "out" / name / file

    def graph(self, name):
        onnx.checker.check_model(self.output(name), full_check=True)
        return onnx.load(self.output(name)).graph

    def infer(self, name, **feed):
        return infer(self.output(name), feed)


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def infer(path, feed):
    onnxruntime.disable_telemetry_events()
    # Fused into this machine's integer kernels, a model made for another device may saturate.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feed), strict=True))


def stored(graph):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def relative_error(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(np.float64(expected))


class Net:
    """Builds a graph with seeded weights. Each node's result is named after it."""

    def __init__(self, seed=0, **inputs):
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights = [], {}
        kinds = {name: onnx.TensorProto.INT64 if name == "ids" else onnx.TensorProto.FLOAT for name in inputs}
        self.inputs = [helper.make_tensor_value_info(n, kinds[n], shape) for n, shape in inputs.items()]

    def weight(self, name, *shape, fan_in=1):
        self.weights[name] = (self.random.standard_normal(shape) / fan_in**0.5).astype(np.float32)
        return name

    def node(self, operator, name, *inputs, **attributes):
        self.nodes.append(helper.make_node(operator, inputs, [name], f"{name}/{operator}", **attributes))
        return name

    def conv(self, name, source, before, after, size=3, group=1, **attributes):
        weight = self.weight(
            f"{name}.weight", after, before // group, size, size, fan_in=before * size**2 / group
        )
        bias = self.weight(f"{name}.bias", after, fan_in=100)
        return self.node("Conv", name, source, weight, bias, pads=[size // 2] * 4, group=group, **attributes)

    def norm(self, name, source, channels):
        parts = [
            self.weight(f"{name}.{part}", channels, fan_in=25) for part in ("weight", "bias", "mean", "var")
        ]
        self.weights[parts[0]] += 1
        self.weights[parts[3]] = np.abs(self.weights[parts[3]]) + 0.5
        return self.node("BatchNormalization", name, source, *parts)

    def linear(self, name, source, before, after):
        weight = self.weight(f"{name}.weight", after, before, fan_in=before)
        return self.node(
            "Gemm", name, source, weight, self.weight(f"{name}.bias", after, fan_in=100), transB=1
        )

    def model(self, *outputs, opset=17):
        tensors = [numpy_helper.from_array(array, name) for name, array in self.weights.items()]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, results, tensors)
        proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
        return onnx.shape_inference.infer_shapes(proto)


def residual_net(seed=0):
    net = Net(seed, x=["batch", 3, 8, 8])
    stem = net.node("Relu", "stem_relu", net.norm("stem_norm", net.conv("stem", "x", 3, 16), 16))
    pool = net.node("MaxPool", "pool", stem, kernel_shape=[2, 2], strides=[2, 2])
    inner = net.node("Relu", "inner", net.conv("block.1", pool, 16, 16))
    joined = net.node("Relu", "joined", net.node("Add", "sum", net.conv("block.10", inner, 16, 16), pool))
    net.linear("logits", net.node("Flatten", "flat", joined), 256, 10)
    return net


def perceptron(seed=0):
    net = Net(seed, x=["batch", 32])
    hidden = net.node("Relu", "relu1", net.linear("fc1", "x", 32, 64))
    net.linear("logits", net.node("Relu", "relu2", net.linear("fc2", hidden, 64, 64)), 64, 10)
    return net
