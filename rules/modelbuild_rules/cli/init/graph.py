"""The step that tries an ONNX file at the sizes that its libraries will have."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from modelbuild.api import Context
from modelbuild_compiler.dims import SizeRange
from modelbuild_rules.cli.init import conventions
from modelbuild_rules.cli.init.sizes import choose_dims, feed_at
from modelbuild_rules.cli.init.steps import GraphArguments, GraphResults
from modelbuild_rules.cli.inspect.onnx import read_graph
from modelbuild_rules.onnx_file.draws import seed_draws
from modelbuild_rules.onnx_file.fixing import fix_inputs
from modelbuild_rules.onnx_file.reading import with_external_data
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.samples import SAMPLE_RATE, is_sample_rate
from modelbuild_rules.shared.checks.signature import InputSpec, signature_of
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel
from modelbuild_rules.shared.graphs.upgrade import modernize

_STATE = re.compile(r"(\w+_)?(?<!hidden_)states?(_\w+|\d*)|[hc]_?(0|in)?", re.I)
#: Most networks that take any size halve it five times.
_SIDES = SizeRange(32, 1280, 224, 32)
#: A count has this many times the room that a seeded sample of the greatest size needs.
_HEADROOM = 2


def probe(context: Context) -> None:
    args = GraphArguments.of(context)
    path = Path(args.path)
    model = with_external_data(modernize(read_graph(path)), path, path, context.scratch)
    fix, notes = _constants(signature_of(model.proto).inputs, args.voice)
    fix_inputs(model.proto.graph, fix)
    if draws := seed_draws(model.proto, 0):
        notes.append("The model draws random numbers. With `seed`, they are the same in every call.")
    inputs = signature_of(model.proto).inputs
    notes += [
        f"{spec.name!r} looks like state, which the caller feeds back. With `state`, a library does so."
        for spec in _state(inputs)
    ]
    usual, stated = _expected_sizes(inputs, args.config, args.preprocessor)
    sizes = choose_dims(args.dims, inputs, Reference(model), stated, usual)
    counts = _counts(model, inputs, sizes.dims)
    notes += [
        f"Values decide the length of {name!r}. A run fails beyond {n['max']}." for name, n in counts.items()
    ]
    GraphResults(
        dims=sizes.dims | counts,
        sample_dims=sizes.sample_dims,
        notes=notes + sizes.notes,
        fix=fix,
        seed=0 if draws else None,
        inputs=[spec.name for spec in inputs],
        outputs=[value.name for value in model.proto.graph.output],
    ).report(context)


def _constants(inputs: Sequence[InputSpec], voice: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Inputs that are settings. A graph may choose whole networks by them, and random ones mean nothing."""
    fix: dict[str, Any] = {spec.name: SAMPLE_RATE for spec in inputs if is_sample_rate(spec)}
    scales = [voice.get(key) for key in ("noise_scale", "length_scale", "noise_w")]
    if None not in scales and any((spec.name, spec.shape) == ("scales", (3,)) for spec in inputs):
        fix["scales"] = scales
    fix = fix if len(fix) < len(inputs) else {}
    return fix, [
        f"{name!r} is the constant {value}, and no input. To change that, edit `fix`."
        for name, value in fix.items()
    ]


def _state(inputs: Sequence[InputSpec]) -> list[InputSpec]:
    return [spec for spec in inputs[1:] if spec.dtype.kind == "f" and _STATE.fullmatch(spec.name)]


def _expected_sizes(
    inputs: Sequence[InputSpec], config: Mapping[str, Any], preprocessor: Mapping[str, Any]
) -> tuple[dict[str, int], dict[str, SizeRange]]:
    """The sizes and the ranges that the inputs' types and names suggest."""
    usual: dict[Any, int] = {}
    stated: dict[Any, SizeRange] = {}
    for spec in inputs:
        shape = spec.shape
        if spec in _state(inputs):
            usual |= dict.fromkeys(shape[:-1], 1)
        elif len(shape) == 2 and spec.dtype.kind == "i" and spec.dtype.itemsize > 2:
            stated[shape[1]] = conventions.token_range(config)
        elif len(shape) == 2 and spec.name == "input_values":
            stated[shape[1]] = conventions.audio_range(preprocessor)
        elif len(shape) == 4 and "past" not in spec.name:
            channels, *sides = (shape[3], *shape[1:3]) if shape[3] in (1, 3, 4) else shape[1:]
            usual[channels] = config.get("num_channels", 3)
            if trained := conventions.image_size(config, preprocessor):
                usual |= zip(sides, trained, strict=True)
            else:
                is_strip = not all(isinstance(side, str) for side in sides)
                stated |= dict.fromkeys(sides, replace(_SIDES, multiple_of=1) if is_strip else _SIDES)
    return usual, stated


def _counts(model: OnnxModel, inputs: Sequence[InputSpec], dims: Mapping[str, Any]) -> dict[str, Any]:
    """Bounds for the lengths that values decide and nothing limits, such as that of a voice's speech."""
    graph: onnx.GraphProto = model.proto.graph
    varying = walk.activations(graph)
    names = [node.output[0] for node in graph.node if node.op_type == "Range" and node.output[0] in varying]
    if not names:
        return {}
    greatest = {name: size["max"] if isinstance(size, dict) else size for name, size in dims.items()}
    found = Reference(model, names)(feed_at(inputs, greatest))
    return {name: {"max": 1 << (_HEADROOM * max(1, found[name].size) - 1).bit_length()} for name in names}
