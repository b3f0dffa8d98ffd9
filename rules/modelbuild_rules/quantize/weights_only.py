"""The steps of `quantize` for weights in groups: one makes the model, the other compares it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from modelbuild.api import ActionError, Context
from modelbuild_compiler.feedback import Feedback
from modelbuild_rules.quantize import language
from modelbuild_rules.quantize.groups import Rounded, rounded
from modelbuild_rules.quantize.matrices import GROUPS_OPSET, Matrix, find_matrices, with_groups, without
from modelbuild_rules.quantize.split import SampleSplit
from modelbuild_rules.quantize.steps import QuantizeArguments, WeightsResults
from modelbuild_rules.shared.checks.judge import judge, judge_onnx_cost, judge_size
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.samples import Feed, dataset_samples, read_dataset, seeded_samples, spread
from modelbuild_rules.shared.checks.signature import signature_of
from modelbuild_rules.shared.checks.steps import Limits
from modelbuild_rules.shared.checks.tolerance import TO_INT8, Difference
from modelbuild_rules.shared.checks.verdict import Comparison
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel, size_on_disk
from modelbuild_rules.shared.graphs.upgrade import CONVERSION_ERRORS

_BITS, _GROUP = 4, 32
#: Of the calibration samples, how many give the columns' importance, and how many the layers' sensitivity.
_CALIBRATION_SAMPLES, _SENSITIVITY_SAMPLES, _SENSITIVITY_TOKENS = 128, 8, 64
_ADVICE = (
    'Add `calibration`, use a smaller `group` or bits = 8, or let mode = "auto" keep some layers at 8 bits.'
)


def applies(context: Context) -> bool:
    args = QuantizeArguments.of(context)
    if args.bits or args.group or args.mode == "weights":
        return True
    generates = bool(Feedback.of(OnnxModel.read(context.input("model")).proto).generation)
    if generates and args.mode != "auto":
        raise ActionError('a generator is quantized with mode = "weights", and bits = 4 or 8')
    if args.check.of_language and not generates:
        raise ActionError(f'check.{args.check.of_language[0]} is for a model with task = "generate"')
    return generates


def quantize(context: Context) -> None:
    args = QuantizeArguments.of(context)
    bits, group = args.bits or _BITS, args.group or _GROUP
    if args.mode == "auto" and not args.check.max_bytes:
        raise ActionError(
            'mode = "auto" keeps layers at 8 bits as far as there is room, so it needs check.max_bytes'
        )
    model = _with_blocks(OnnxModel.read(context.input("model")).spilled(context.scratch / "float"))
    matrices = without(every := find_matrices(model.proto.graph), args.exclude)
    if not matrices:
        raise ActionError(
            'no float32 matrix is left to quantize. mode = "weights" takes linear layers and embeddings; '
            'for convolutions use mode = "static".'
        )
    importance = _importance(context, model, matrices) if context.has_input("calibration") else {}

    def at(bits: int, matrix: Matrix) -> Rounded:
        return rounded(matrix.rows(model), bits, group, importance.get(matrix))

    wide = _embeddings(model, matrices) if args.mode == "weights" else []
    chosen = {matrix: at(8 if matrix in wide else bits, matrix) for matrix in matrices}
    if args.mode == "auto":
        chosen |= _promoted(context, model, chosen, {matrix: at(8, matrix) for matrix in matrices})
    with_groups(model, chosen).write(context.out)
    ratio = size_on_disk(context.out) / size_on_disk(context.input("model"))
    WeightsResults(
        mode="weights",
        bits=bits,
        group=group,
        int4_layers=sum(each.bits == 4 for each in chosen.values()),
        int8_layers=sum(each.bits == 8 for each in chosen.values()),
        kept_at_8_bits=[m.name for m, each in chosen.items() if each.bits > bits] or None,
        float_layers=[matrix.name for matrix in every if matrix not in chosen],
        size_ratio=round(ratio, 4),
    ).report(context)
    if 8 * sum(matrix.size for matrix in chosen) < size_on_disk(context.input("model")) and not args.exclude:
        context.warn(
            f"most weights stay float, and the model keeps {ratio:.0%} of its size: they are not matrices"
        )


def verify(context: Context) -> None:
    limits = QuantizeArguments.of(context).check
    original = OnnxModel.read(context.input("model")).spilled(context.scratch / "float")
    model = OnnxModel.read(context.input("quantized"))
    if not Feedback.of(original.proto).generation:
        if limits.of_language:
            raise ActionError(f'check.{limits.of_language[0]} is for a model with task = "generate"')
        samples = SampleSplit(context, signature_of(original.proto)).judged()
        expected, actual = (Reference(side, folded=True).run(samples.feeds) for side in (original, model))
        sides = ("the float model", "the quantized model")
        judge(context, Comparison(sides, samples, expected, actual, TO_INT8), lambda _: _ADVICE)
        judge_onnx_cost(context, model, samples)
        return
    for name, value in vars(limits).items():
        if value is not None and name not in ("max_bytes", *limits.of_language):
            advice = "Use max_perplexity_rise, max_divergence or min_top_agreement."
            raise ActionError(f"check.{name} does not apply to a generator. {advice}")
    judge_size(context, size_on_disk(context.input("quantized")))
    given = language.texts_for(context, original, "check.data")
    found = language.compared(given, *(language.Predictor(side).each(given) for side in (original, model)))
    found.report(context)
    if problems := list(language.problems(found, limits)):
        heading = f"the quantized model does not match the float one on {found.tokens:,} tokens:"
        raise ActionError("\n".join([heading, *(f"  {problem}" for problem in problems), _ADVICE]))


def _with_blocks(model: OnnxModel) -> OnnxModel:
    if walk.opset(model.proto) >= GROUPS_OPSET:
        return model
    try:
        return OnnxModel(onnx.version_converter.convert_version(model.proto, GROUPS_OPSET), model.folder)
    except CONVERSION_ERRORS as error:
        reason = str(error).splitlines()[0]
        raise ActionError(
            f"groups need opset {GROUPS_OPSET}, and the model cannot be converted: {reason}"
        ) from None


def _embeddings(model: OnnxModel, matrices: Sequence[Matrix]) -> list[Matrix]:
    """A generator's tables and its last product, which suffer most from 4 bits."""
    if not Feedback.of(model.proto).generation:
        return []
    order = {node.output[0]: position for position, node in enumerate(model.proto.graph.node)}
    last = max(matrices, key=lambda matrix: max((order[result] for _, result in matrix.products), default=0))
    return [matrix for matrix in matrices if matrix.is_table or matrix == last]


def _runner(
    context: Context, model: OnnxModel, limit: int, tokens: int | None = None
) -> Callable[[OnnxModel], Callable[[Feed], Iterator[Feed]]]:
    """Opens a variant of the model, to run on calibration or seeded samples with any further inputs."""
    if Feedback.of(model.proto).generation:
        given = language.texts_for(context, model, "calibration", limit, seed=100)
        given = [replace(text, tokens=text.tokens[:, :tokens]) for text in given[: 2 if tokens else None]]

        def opened(variant: OnnxModel) -> Callable[[Feed], Iterator[Feed]]:
            predictor = language.Predictor(variant)
            return lambda more: predictor.each(given, more)

    else:
        signature = signature_of(model.proto)
        samples = seeded_samples(signature, seed=100)
        if context.has_input("calibration"):
            samples = dataset_samples(
                spread(read_dataset(context.input("calibration")), limit), signature, "calibration"
            )

        def opened(variant: OnnxModel) -> Callable[[Feed], Iterator[Feed]]:
            reference = Reference(variant, folded=True)
            return lambda more: (reference({**feed, **more}) for feed in samples.feeds)

    return opened


def _importance(context: Context, model: OnnxModel, matrices: Sequence[Matrix]) -> dict[Matrix, np.ndarray]:
    """For each column of a matrix, the sum of the squares of what it multiplies."""
    probe = model.copy()
    graph = probe.proto.graph
    names, sums = walk.Names(graph), {}
    graph.initializer.append(numpy_helper.from_array(np.array([0]), first := names.fresh("first_axis")))
    for data in dict.fromkeys(data for matrix in matrices for data, _ in matrix.products):
        rows, sums[data] = names.fresh(f"{data}_rows"), names.fresh(f"{data}_squares")
        graph.node.append(helper.make_node("Flatten", [data], [rows], axis=-1))
        graph.node.append(helper.make_node("ReduceSumSquare", [rows, first], [sums[data]], keepdims=0))
        graph.output.append(onnx.ValueInfoProto(name=sums[data]))
    totals = dict.fromkeys(sums, np.zeros(1))
    for results in _runner(context, model, _CALIBRATION_SAMPLES)(probe)({}):
        totals = {data: total + results[sums[data]] for data, total in totals.items()}
    if not all(np.isfinite(total).all() for total in totals.values()):
        raise ActionError("the model gives NaN or infinity on the calibration samples")
    return {m: np.sum([totals[data] for data, _ in m.products], 0) for m in matrices if m.products}


def _promoted(
    context: Context, model: OnnxModel, narrow: dict[Matrix, Rounded], wide: dict[Matrix, Rounded]
) -> dict[Matrix, Rounded]:
    """The matrices to keep at 8 bits: those that gain most for each byte, as far as `max_bytes` has room."""
    limits: Limits = QuantizeArguments.of(context).check
    room = (limits.max_bytes or 0) - with_groups(model, narrow).size()
    if room < 0:
        raise ActionError(f"with every layer at 4 bits the model is {-room:,} bytes above check.max_bytes")
    # An initializer that is also an input can be replaced in a call, so one session serves every trial.
    probe = model.copy()
    names = {matrix.name for matrix in narrow}
    stored = [tensor for tensor in probe.proto.graph.initializer if tensor.name in names]
    walk.keep(probe.proto.graph.input, lambda value: value.name not in names)
    probe.proto.graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in stored)
    run = _runner(context, model, _SENSITIVITY_SAMPLES, _SENSITIVITY_TOKENS)(probe)
    expected, generates = list(run({})), bool(Feedback.of(model.proto).generation)

    def gain(matrix: Matrix) -> float:
        trial = run({matrix.name: np.ascontiguousarray(np.moveaxis(narrow[matrix].values(), 1, matrix.axis))})
        pairs = [(want[name], got[name]) for want, got in zip(expected, trial, strict=True) for name in want]
        errors = (
            language.divergence(*pair).sum() if generates else Difference(*pair).relative ** 2
            for pair in pairs
        )
        return float(sum(errors)) / max(1, wide[matrix].nbytes - narrow[matrix].nbytes)

    promoted = {}
    for matrix in sorted(narrow, key=gain, reverse=True):
        # A longer tensor may need a byte or two more to say its length.
        if (cost := wide[matrix].nbytes - narrow[matrix].nbytes + 4) <= room:
            promoted[matrix], room = wide[matrix], room - cost
    return promoted
