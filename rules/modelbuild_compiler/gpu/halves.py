"""Keeps an fp16 model's activations in fp16, where the importer would widen them once and for all.

`rounded` marks the values to round, in the graph. `narrow` then stores as halves whatever holds nothing else,
which changes no result. A product of two such buffers runs on tensor cores.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper

from modelbuild_compiler.ir.formula import Formula
from modelbuild_compiler.ir.kernel import Assembly, Kernel, Pointwise, Step
from modelbuild_compiler.ir.program import Program
from modelbuild_compiler.ir.view import Buffer, View

#: How many of each one's first inputs it multiplies.
_PRODUCTS = {
    "Attention": 3,
    "Conv": 2,
    "ConvTranspose": 2,
    "Einsum": 2,
    "FusedMatMul": 2,
    "Gemm": 2,
    "MatMul": 2,
}
#: What may stand between the two products of attention, beside the softmax.
_AROUND_SOFTMAX = ("Add", "Cast", "Div", "Identity", "IsNaN", "Mul", "Where")


def rounded(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with a cast after each fp16 activation that is multiplied, or that a cast widens.

    Attention's scores and weights are not rounded, even where the model does so, and so it stays whole.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph, halves, inner = result.graph, _halves(model), _within_attention(model.graph)
    varying, wanted, exempt = {value.name for value in graph.input}, set[str](), set(inner)
    for node in graph.node:
        operands = node.input[: _PRODUCTS.get(node.op_type, int(node.op_type == "Cast"))]
        wanted.update(operands if halves.intersection(operands) else ())
        exempt.update(node.output if node.op_type == "Cast" else ())
        varying.update(node.output if varying.intersection(node.input) else ())
    wanted = (wanted & varying) - exempt
    taken = {name for node in graph.node for name in (*node.input, *node.output)}
    del graph.node[:]
    for given in model.graph.node:
        graph.node.append(given)
        node = graph.node[-1]
        if node.op_type == "Cast" and node.output[0] in inner & halves and node.input[0] in inner:
            next(attribute for attribute in node.attribute if attribute.name == "to").i = TensorProto.FLOAT
        for position, name in enumerate(given.output):
            if name in wanted:
                while node.output[position] in taken:
                    node.output[position] += "'"
                taken.add(node.output[position])
                graph.node.append(
                    helper.make_node("Cast", [node.output[position]], [name], to=TensorProto.FLOAT16)
                )
    return result


def _halves(model: onnx.ModelProto) -> set[str]:
    """The values that are known to be float16. ONNX passes over a node only if its domain is imported."""
    domains = {node.domain for node in model.graph.node} - {opset.domain for opset in model.opset_import}
    complete = onnx.ModelProto()
    complete.CopyFrom(model)
    complete.opset_import.extend(helper.make_opsetid(domain, 1) for domain in domains)
    graph = onnx.shape_inference.infer_shapes(complete).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return {name for name, kind in types.items() if kind == TensorProto.FLOAT16}


def _within_attention(graph: onnx.GraphProto) -> set[str]:
    """The values on a way from a product through a softmax to another product."""
    scores, weights = set[str](), set[str]()
    for node in graph.node:
        passes = node.op_type in _AROUND_SOFTMAX
        if (passes and weights.intersection(node.input)) or (
            node.op_type == "Softmax" and node.input[0] in scores
        ):
            weights.update(node.output)
        elif node.op_type == "MatMul" or (passes and scores.intersection(node.input)):
            scores.update(node.output)
    found = {node.input[0] for node in graph.node if node.op_type == "MatMul"} & weights
    for node in reversed(graph.node):
        if node.op_type != "MatMul" and found.intersection(node.output):
            found |= (scores | weights).intersection(node.input)
    return found


def narrow(program: Program) -> None:
    """Retypes buffers, and drops the copies that did nothing but widen one."""
    writers = Counter(buffer for step in program.kernels for buffer in step.writes)
    fixed = {view.buffer for view in program.results} | {buffer for buffer, n in writers.items() if n > 1}
    fixed |= {
        b for step in program.kernels if not isinstance(step, Kernel) for b in (*step.reads, *step.writes)
    }
    moved: dict[Buffer, Buffer] = {}
    kernels: list[Step] = []
    for step in program.kernels:
        if isinstance(step, Kernel):
            out, step = step.out.buffer, step.with_buffers(lambda buffer: moved.get(buffer, buffer))
            if (
                out.dtype == "float32"
                and not out.static
                and out not in fixed
                and _gives_halves(program, step)
            ):
                source = _copied(step)
                if source and writers[source] <= 1:
                    moved[out] = source
                    continue
                moved[out] = replace(out, dtype="float16")
                step = replace(step, out=replace(step.out, buffer=moved[out]))
        kernels.append(step)
    program.restart(kernels)


def _gives_halves(program: Program, kernel: Kernel) -> bool:
    def holds_halves(view: View) -> bool:
        number = program.known(view)
        return view.dtype == "float16" or (number is not None and (number == 0 or np.isinf(number)))

    if isinstance(kernel.core, Assembly):
        return all(map(holds_halves, kernel.inputs))
    return _is_half(kernel.formula, len(kernel.formula) - 1)


def _is_half(formula: Formula, position: int) -> bool:
    term = formula[position]
    if term.dtype == "float16" or (
        term.op in ("load", "take") and term.view and term.view.dtype == "float16"
    ):
        return True
    return term.op == "cast" and term.dtype == "float32" and _is_half(formula, term.args[0])


def _copied(kernel: Kernel) -> Buffer | None:
    """The buffer of halves that the kernel's result equals, element for element."""
    first, *rest = kernel.formula
    if not isinstance(kernel.core, Pointwise) or first.op != "load" or not first.view:
        return None
    is_copy = all(term.op == "cast" and "float" in term.dtype for term in rest)
    same = replace(kernel.out, buffer=first.view.buffer) == first.view and first.view.is_whole()
    return first.view.buffer if is_copy and same and first.view.dtype == "float16" else None
