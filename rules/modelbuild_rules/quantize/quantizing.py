"""The steps of `quantize`: one makes the int8 model, the other reads it back and compares it."""

from modelbuild.api import ActionError, Context
from modelbuild_rules.quantize import weights_only
from modelbuild_rules.quantize.arithmetic import arithmetic_for
from modelbuild_rules.quantize.calibration import METHODS
from modelbuild_rules.quantize.quantizer import Quantizer, Scheme
from modelbuild_rules.quantize.search import SchemeSearch
from modelbuild_rules.quantize.sensitivity import SENSITIVITY_SAMPLES, describe_sensitivity, rank_layers
from modelbuild_rules.quantize.split import SampleSplit
from modelbuild_rules.quantize.steps import QuantizeArguments, QuantizeResults, SearchResults
from modelbuild_rules.shared.checks.divergence import first_drift
from modelbuild_rules.shared.checks.judge import judge, judge_onnx_cost
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.samples import Feed
from modelbuild_rules.shared.checks.signature import signature_of
from modelbuild_rules.shared.checks.tolerance import TO_INT8
from modelbuild_rules.shared.checks.verdict import Comparison
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel, size_on_disk

_PER_CHANNEL_OPSET = 13


def quantize(context: Context) -> None:
    if weights_only.applies(context):
        return weights_only.quantize(context)
    args = QuantizeArguments.of(context)
    original = OnnxModel.read(context.input("model"))
    if (opset := walk.opset(original.proto)) < _PER_CHANNEL_OPSET:
        raise ActionError(f"int8 needs opset {_PER_CHANNEL_OPSET} or later, and the model has {opset}")
    split = SampleSplit(context, signature_of(original.proto))
    quantizer = _quantizer(context, original, split)
    starts = _starts(context, quantizer)
    scheme = starts[0]
    if args.mode == "auto":
        metric = context.load(args.check.metric) if args.check.metric else None
        search = SchemeSearch(quantizer, split, args.check, metric)
        scheme = search.choose(starts)
        SearchResults(candidates=len(search.trials), search_samples=len(search.samples)).report(context)
    quantizer.build(scheme).write(context.out)
    _report(context, quantizer, scheme)


def verify(context: Context) -> None:
    if weights_only.applies(context):
        return weights_only.verify(context)
    original, model = OnnxModel.read(context.input("model")), OnnxModel.read(context.input("quantized"))
    split = SampleSplit(context, signature_of(original.proto))
    samples = split.judged()
    if repeated := split.repeated.sum():
        context.warn(f"{repeated:,} calibration samples are in check.data too, which flatters the result")

    def locate(feed: Feed) -> str:
        quantizer = _quantizer(context, original, split)
        sensitivity = rank_layers(quantizer, Scheme.of(model.proto), split.judged(SENSITIVITY_SAMPLES))
        advice = 'Name layers in `exclude`, or let mode = "auto" choose them.'
        if QuantizeArguments.of(context).mode == "auto":
            advice = "It held on the search samples. Give the search more typical ones, or set `exclude`."
        parting = first_drift(quantizer.float_model, model, feed, TO_INT8)
        return "\n".join(filter(None, [parting, describe_sensitivity(sensitivity), advice]))

    expected, actual = (Reference(side).run(samples.feeds) for side in (original, model))
    judge(
        context, Comparison(("the float model", "the int8 model"), samples, expected, actual, TO_INT8), locate
    )
    judge_onnx_cost(context, model, samples)


def _quantizer(context: Context, original: OnnxModel, split: SampleSplit) -> Quantizer:
    args = QuantizeArguments.of(context)
    arithmetic = arithmetic_for(args.device, context.machine)
    return Quantizer(original, arithmetic, args.exclude, split.calibration, context.scratch)


def _starts(context: Context, quantizer: Quantizer) -> list[Scheme]:
    """The schemes that the attributes allow, the default first."""
    args = QuantizeArguments.of(context)
    methods: list[str | None] = [None]
    if args.method:
        methods = [args.method]
    elif context.has_input("calibration"):
        has_convolutions = any(layer.is_convolution for layer in quantizer.layers(Scheme(METHODS[0], True)))
        methods = [*METHODS] if has_convolutions else [*METHODS, None]
    granularities = [True, False] if args.per_channel is None else [args.per_channel]
    starts = [Scheme(method, per_channel) for per_channel in granularities for method in methods]
    if not quantizer.layers(starts[0]):
        raise ActionError(
            "the layers to quantize are all convolutions, which dynamic quantization leaves in float. "
            'Use mode = "static", with `calibration`.'
        )
    return starts


def _report(context: Context, quantizer: Quantizer, scheme: Scheme) -> None:
    quantized = quantizer.layers(scheme)
    floats = [layer for layer in quantizer.all_layers if layer not in quantized]
    ratio = size_on_disk(context.out) / size_on_disk(context.input("model"))
    QuantizeResults(
        mode=scheme.mode,
        method=scheme.method,
        activations=scheme.method and quantizer.arithmetic.activations,
        per_channel=scheme.per_channel,
        bounded_pairs=quantizer.arithmetic.bounded_pairs,
        int8_layers=len(quantized),
        float_layers=[layer.name for layer in floats],
        size_ratio=round(ratio, 4),
    ).report(context)
    is_mostly_float = sum(layer.size for layer in floats) > sum(layer.size for layer in quantized)
    if is_mostly_float and not QuantizeArguments.of(context).exclude:
        cause = (
            "check holds only so" if scheme.floats else "convolutions need static mode, with `calibration`"
        )
        context.warn(f"most weights stay float, and the model keeps {ratio:.0%} of its size: {cause}")
