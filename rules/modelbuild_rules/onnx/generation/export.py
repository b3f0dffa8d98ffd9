"""The step that exports a generator: one graph for its prompt, its later tokens and any encoder."""

import numpy as np
import torch

from modelbuild.api import ActionError, Context
from modelbuild_compiler.feedback import PAST, SOURCE, TOKENS, Feedback
from modelbuild_rules.onnx.cleanup import clean_up, inline_constants
from modelbuild_rules.onnx.construct import with_weights
from modelbuild_rules.onnx.declared import PREFIX
from modelbuild_rules.onnx.export import report_loading, trace
from modelbuild_rules.onnx.generation.decoder import EAGER, FUSED, Decoder
from modelbuild_rules.onnx.generation.guards import within_guards
from modelbuild_rules.onnx.generation.settings import generation_of
from modelbuild_rules.onnx.steps import ExportArguments, ExportResults
from modelbuild_rules.shared.checks.signature import InputSpec
from modelbuild_rules.shared.checks.user_errors import users_code
from modelbuild_rules.shared.graphs import generators, walk
from modelbuild_rules.shared.graphs.files import OnnxModel

#: The sizes that are traced. They differ, so that none is taken for another.
_EXAMPLE = {TOKENS: 3, PAST: 5, SOURCE: 7}


def export(context: Context) -> None:
    args = ExportArguments.of(context)
    model, notes = with_weights(context)
    report_loading(context, notes)
    decoder = Decoder(model).eval()
    inputs = _given_inputs(decoder)
    example = [_example(spec) for spec in inputs]
    with users_code("the model fails in PyTorch"), torch.no_grad():
        logits, *past = decoder(*example[:-1], torch.ones(1, _EXAMPLE[PAST], dtype=torch.int64))
        _choose_attention(decoder, [*example, *past])
    names = [f"{layer // 2}.{('key', 'value')[layer % 2]}" for layer in range(len(past))]
    state = {f"past.{name}": f"present.{name}" for name in names}
    inputs += [
        InputSpec(name, np.dtype("float32"), (*cache.shape[:2], PAST, cache.shape[3]))
        for name, cache in zip(state, past, strict=True)
    ]

    program = trace(decoder, (*example, *(cache.contiguous() for cache in past)), tuple(inputs), args.opset)
    folder = context.input("companions")
    generation = generation_of(context, decoder, logits.shape[-1], folder)
    generation, proto = within_guards(context, generation, program, tuple(inputs)), program.model_proto
    del program
    context.origins(clean_up(proto, inputs, ["logits", *state.values()], PREFIX))
    inline_constants(proto.graph, decoder.model.state_dict().keys())
    Feedback(state, generation).store(proto)
    generators.store_files(proto, folder)
    ExportResults(opset=walk.opset(proto)).report(context)
    OnnxModel(proto, context.scratch).write(context.out)


def _given_inputs(decoder: Decoder) -> list[InputSpec]:
    tokens, config = InputSpec(decoder.tokens, np.dtype("int64"), (1, TOKENS)), decoder.model.config
    if decoder.source is None:
        return [tokens]
    if decoder.source == "input_ids":
        return [InputSpec(decoder.source, np.dtype("int64"), (1, SOURCE)), tokens]
    encoder = decoder.model.get_encoder()
    shape: tuple[int, ...]
    if decoder.source == "input_features" and hasattr(config, "num_mel_bins"):
        strides = [layer.stride[0] for layer in encoder.children() if isinstance(layer, torch.nn.Conv1d)]
        shape = (1, config.num_mel_bins, config.max_source_positions * int(np.prod(strides)))
    elif decoder.source == "pixel_values" and isinstance(
        side := getattr(encoder.config, "image_size", 0), int
    ):
        shape = (1, encoder.config.num_channels, side, side)
    else:
        raise ActionError(f"the model's configuration does not tell the shape of its input, {decoder.source}")
    return [InputSpec(decoder.source, np.dtype("float32"), shape), tokens]


def _example(spec: InputSpec) -> torch.Tensor:
    shape = [_EXAMPLE[n] if isinstance(n, str) else n for n in spec.shape]
    generator = torch.Generator().manual_seed(0)
    if spec.dtype.kind == "f":
        return torch.randn(shape, generator=generator)
    return torch.randint(2, 8, shape, generator=generator)


def _choose_attention(decoder: Decoder, example: list[torch.Tensor]) -> None:
    """The one operator, unless the model's own attention does something that it cannot."""
    expected = decoder(*example)[0]
    decoder.use_attention(FUSED)
    try:
        agrees = bool(torch.dist(decoder(*example)[0], expected) <= 1e-4 * expected.norm())
    except (RuntimeError, TypeError, ValueError, KeyError):
        agrees = False
    decoder.use_attention(FUSED if agrees else EAGER)
