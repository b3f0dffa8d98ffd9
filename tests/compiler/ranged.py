"""Graphs whose inputs have named dimensions: one library, compared with ONNX Runtime at several sizes."""

import itertools

import numpy as np
import onnx
from onnx import helper

from compiler.graphs import Graph, platform
from harness import require
from modelbuild_compiler.dims import SizeRange
from modelbuild_compiler.frontend.parameters import split_model
from modelbuild_rules.shared.libraries.parts import write_parameters
from modelbuild_rules.tvm_library.compiling import Recipe
from modelbuild_rules.tvm_library.execution import runner_for, unrunnable


class RangedGraph(Graph):
    def __init__(self, seed=0, opset=20, **dims):
        """Each dimension is (min, max, typical), and perhaps multiple_of."""
        super().__init__(seed, opset)
        self.dims = {name: SizeRange(*sizes) for name, sizes in dims.items()}
        self.sources = {}

    def input(self, *shape, dtype="float32", scale=1.0, draw=None):
        """`draw` takes a shape, and gives values."""
        name = f"input.{len(self.sources)}"
        self.sources[name] = shape, draw or (lambda sizes: self.values(sizes, dtype, scale))
        self.feed = self.feed_at({name: sizes.typical for name, sizes in self.dims.items()})
        return name

    def feed_at(self, sizes):
        shapes = {name: tuple(sizes.get(n, n) for n in shape) for name, (shape, _) in self.sources.items()}
        return {name: np.asarray(draw(shapes[name])) for name, (_, draw) in self.sources.items()}

    def size(self, value, axis):
        """As a vector of one element."""
        return self.op("Gather", self.op("Shape", value), [axis])

    def model(self):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(self.feed[name].dtype), shape)
            for name, (shape, _) in self.sources.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.cases]
        graph = helper.make_graph(self.nodes, "cases", inputs, outputs, self.stored)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])
        return onnx.shape_inference.infer_shapes(model)

    def build(self, folder, device="host", separate=False, limits=None, schedules=None):
        folder.mkdir(parents=True, exist_ok=True)
        parts = split_model(self.model())
        if separate:
            write_parameters(parts.values, folder)
        recipe = Recipe(platform(device), self.dims | (limits or {}), schedules)
        return recipe.build(parts.graph, None if separate else parts.values, folder)

    def some_sizes(self, count):
        """Every corner of the ranges, the greatest first, and then drawn sizes, of which half are small."""
        ranges = [sizes.sizes for sizes in self.dims.values()]
        drawn = [[int(self.random.choice(r[: 20 if n % 2 else None])) for r in ranges] for n in range(count)]
        corners = itertools.product(*((r[-1], r[0]) for r in ranges))
        return [dict(zip(self.dims, sizes, strict=True)) for sizes in (*corners, *drawn)]

    def verify(self, folder, device="host", draws=12, **options):
        report, target = self.build(folder, device, **options), platform(device)
        require(not unrunnable(target), str(unrunnable(target)))
        sizes = self.some_sizes(draws)
        feeds = [self.feed_at(each) for each in sizes]
        for each, feed, actual in zip(sizes, feeds, runner_for(target, None).run(folder, feeds), strict=True):
            self.feed = feed
            try:
                self.compare(actual)
            except AssertionError as error:
                error.add_note(f"at {each}")
                raise
        return report
