"""The step that exports a model, and records PyTorch's results on the seeded samples for the check."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch

from modelbuild.api import ActionError, Context
from modelbuild_rules.onnx.cleanup import clean_up, inline_constants
from modelbuild_rules.onnx.declared import PREFIX, DeclaredModel
from modelbuild_rules.onnx.expected import write_expected
from modelbuild_rules.onnx.failures import export_failure
from modelbuild_rules.onnx.learned_scales import has_quantizers, to_integers
from modelbuild_rules.onnx.opsets import OLDEST_EXPORTED, at_opset, graph_of
from modelbuild_rules.onnx.state import CarriedState
from modelbuild_rules.onnx.stateful import StatefulModel
from modelbuild_rules.onnx.steps import ExportArguments, ExportResults, LoadingResults
from modelbuild_rules.onnx.stored import model_of
from modelbuild_rules.onnx.translations import traceable, translations
from modelbuild_rules.shared.checks.edge_cases import edge_cases
from modelbuild_rules.shared.checks.samples import Feed, seeded_samples
from modelbuild_rules.shared.checks.signature import (
    InputSpec,
    Signature,
    default_sizes,
    leave_hints,
    signature_of,
)
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel

_LARGEST_PROBED = 1025
# Limits beyond this come from the width of PyTorch's indices, not from the model.
_LARGEST_REPORTED = 2**20


def export(context: Context) -> None:
    args = ExportArguments.of(context)
    model, notes = model_of(context)
    if notes:
        report_loading(context, notes)

    inputs = tuple(InputSpec(spec.name, np.dtype(spec.dtype), spec.shape, spec.range) for spec in args.inputs)
    if held := _export(context, args, model, inputs):
        # Finding its state has changed that.
        stateful = StatefulModel(model_of(context)[0], held)
        _export(context, args, stateful, inputs + stateful.state_inputs())


def _export(
    context: Context, args: ExportArguments, model: DeclaredModel, inputs: tuple[InputSpec, ...]
) -> list[str]:
    """Writes the outputs, or else names the tensors that the model carries from call to call."""
    sizes = default_sizes(inputs)
    # The tracer takes a size of 1 for a constant.
    first = {dim: max(2, args.dims.get(dim, usual[0])) for dim, usual in sizes.items()}
    example = _feed(inputs, first)
    results = _first_run(model, example, [dim for dim in first if dim not in args.dims])
    state = CarriedState(model, example, results, _feed(inputs, first, seed=1))
    sizes = {dim: _sizes_to_check(model, inputs, first, dim, usual) for dim, usual in sizes.items()}

    program = trace(model, model.tensors(example), inputs, args.opset)
    _refuse_fixed(program, inputs)
    for dim, size in _sizes_past_guards(program, inputs):
        # Where PyTorch goes on past the trace's limit, it may take a branch that the graph lacks.
        if size <= max(_LARGEST_PROBED, 2 * first[dim]):
            sizes[dim] += (size,) * _runs(model, inputs, {**first, dim: size})
        elif size <= _LARGEST_REPORTED and 1 not in sizes[dim]:
            context.warn(f"the export is known to follow the model only while '{dim}' is below {size}")
    signature = Signature(inputs, sizes)

    proto = graph_of(program, args.opset)
    context.origins(clean_up(proto, inputs, list(results), PREFIX))
    if held := state.judge(context, proto.graph):
        return held
    inline_constants(proto.graph, model.model.state_dict().keys())
    if has_quantizers(proto.graph):
        to_integers(OnnxModel(proto, context.scratch)).report(context)
    proto = at_opset(proto, args.opset)
    leave_hints(proto, signature)
    if isinstance(model, StatefulModel):
        model.feedback.store(proto)
    ExportResults(opset=walk.opset(proto)).report(context)
    signature = signature_of(proto)
    feeds = seeded_samples(signature).feeds + [case.feed for case in edge_cases(proto.graph, signature)]
    OnnxModel(proto, context.scratch).write(context.out)
    expected = {}
    for number, feed in enumerate(feeds):
        # Random inputs may not suit the model. That is for the check to report, unless it has a dataset.
        with contextlib.suppress(ActionError):
            expected[number] = model.run(feed)
    write_expected(context.out, expected)
    return []


def report_loading(context: Context, notes: LoadingResults) -> None:
    notes.report(context)
    if removed := notes.prefix_removed:
        context.warn(f"the weights fit the model once the prefix '{removed}' is removed from every key")
    if (added := notes.prefix_added) not in (None, "module."):
        context.warn(f"the weights fit the model once the prefix '{added}' is added to every key")


def _feed(inputs: tuple[InputSpec, ...], dims: dict[str, int], seed: int = 0) -> Feed:
    signature = Signature(inputs, {dim: (size,) for dim, size in dims.items()})
    return seeded_samples(signature, limit=1, seed=seed).feeds[0]


def _runs(model: DeclaredModel, inputs: tuple[InputSpec, ...], dims: dict[str, int]) -> bool:
    try:
        return bool(model.run(_feed(inputs, dims)))
    except ActionError:
        return False


def _first_run(model: DeclaredModel, example: Feed, guessed: list[str]) -> Feed:
    try:
        return model.run(example)
    except ActionError as error:
        if guessed and "fails in PyTorch" in str(error):
            advice = f"Check `inputs`. `dims` sets the size to use for {', '.join(guessed)}."
            raise ActionError(f"{error}\n{advice}") from None
        raise


def _sizes_to_check(
    model: DeclaredModel,
    inputs: tuple[InputSpec, ...],
    first: dict[str, int],
    dim: str,
    usual: tuple[int, ...],
) -> tuple[int, ...]:
    """The traced size, then others that PyTorch accepts. Only a batch is taken to accept any."""
    size = first[dim]
    if 1 in usual:
        return (size, *(other for other in usual if other != size))[:3]
    step = usual[1] - usual[0]
    # Round sizes skip the code that pads, and equal ones hide a height that is taken for a width.
    odd = (size + 1 + 2 * list(first).index(dim)) | 1
    errors = []
    for other in (size + step, size - step, size // 2, size * 2, size + 1):
        try:
            if other > 0 and model.run(_feed(inputs, {**first, dim: other})):
                return (size, other, odd) if _runs(model, inputs, {**first, dim: odd}) else (size, other)
        except ActionError as error:
            errors.append(error)
    raise ActionError(
        f"'{dim}' is declared dynamic, but the model ran only at {dim} = {size}. "
        f"Write that size in `inputs`, or mend the model.\n{errors[0]}"
    )


def trace(
    model: torch.nn.Module, example: tuple[torch.Tensor, ...], inputs: tuple[InputSpec, ...], opset: int
) -> torch.onnx.ONNXProgram:
    if opset > (newest := onnx.defs.onnx_opset_version()):
        raise ActionError(f"opset {opset} does not exist; the newest is {newest}")
    dynamic = tuple(
        {axis: torch.export.Dim.AUTO for axis, dim in enumerate(spec.shape) if isinstance(dim, str)}
        for spec in inputs
    )
    try:
        with traceable():
            return torch.onnx.export(
                model,
                example,
                dynamic_shapes=(dynamic,) if any(dynamic) else None,
                opset_version=max(opset, OLDEST_EXPORTED),
                custom_translation_table=translations(opset),
                # The optimizer would fold and rename initializers, by their values.
                optimize=False,
                verbose=False,
            )
    except Exception as error:
        raise export_failure(error) from None


def traced_sizes(program: torch.onnx.ONNXProgram, inputs: tuple[InputSpec, ...]) -> Iterator[tuple[str, Any]]:
    """Each dynamic axis of the inputs, with what the trace took it for."""
    traced = program.exported_program
    names = traced.graph_signature.user_inputs
    examples = [
        node.meta["val"] for node in traced.graph.nodes if node.op == "placeholder" and node.name in names
    ]
    for spec, example in zip(inputs, examples, strict=True):
        pairs = zip(spec.shape, example.shape, strict=True)
        yield from ((dim, size) for dim, size in pairs if isinstance(dim, str))


def _refuse_fixed(program: torch.onnx.ONNXProgram, inputs: tuple[InputSpec, ...]) -> None:
    for dim, size in traced_sizes(program, inputs):
        is_symbol = isinstance(size, torch.SymInt) and not size.node.expr.is_number
        valid = program.exported_program.range_constraints.get(size.node.expr) if is_symbol else None
        if not is_symbol or (valid and valid.lower == valid.upper):
            raise ActionError(
                f"'{dim}' is declared dynamic, but the export fixed it at {valid.lower if valid else size}. "
                "The model makes a Python number of it, as int(), range() and a loop over a tensor do. "
                "Compute with the size itself, or write one size in `inputs`."
            )


def _sizes_past_guards(
    program: torch.onnx.ONNXProgram, inputs: tuple[InputSpec, ...]
) -> Iterator[tuple[str, int]]:
    """For each dynamic dimension, the sizes just outside those for which the trace is known to hold."""
    found = set()
    for dim, size in traced_sizes(program, inputs):
        if valid := program.exported_program.range_constraints.get(size.node.expr):
            found |= {(dim, int(valid.lower) - 1)} if valid.lower > 2 else set()
            found |= {(dim, int(valid.upper) + 1)} if valid.upper < _LARGEST_REPORTED else set()
    yield from sorted(found)
