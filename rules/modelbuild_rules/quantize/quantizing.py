"""The steps of `quantize`: one makes the int8 model, the other reads it back and compares it."""

from modelbuild.api import ActionError, Context
from modelbuild_rules.quantize.arithmetic import arithmetic_for
from modelbuild_rules.quantize.calibration import METHODS
from modelbuild_rules.quantize.quantizer import Quantizer, Scheme
from modelbuild_rules.quantize.search import SchemeSearch
from modelbuild_rules.quantize.sensitivity import SENSITIVITY_SAMPLES, describe_sensitivity, rank_layers
from modelbuild_rules.quantize.split import SampleSplit
from modelbuild_rules.quantize.steps import QuantizeArguments
from modelbuild_rules.shared.checks.divergence import first_drift
from modelbuild_rules.shared.checks.judge import Comparison, judge, judge_onnx_cost
from modelbuild_rules.shared.checks.reference import Reference
from modelbuild_rules.shared.checks.samples import Feed
from modelbuild_rules.shared.checks.signature import signature_of
from modelbuild_rules.shared.checks.tolerance import TO_INT8
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel, size_on_disk

_PER_CHANNEL_OPSET = 13


def quantize(context: Context) -> None:
    original = OnnxModel.read(context.input("model"))
    if (opset := walk.opset(original.proto)) < _PER_CHANNEL_OPSET:
        raise ActionError(f"int8 needs opset {_PER_CHANNEL_OPSET} or later, and the model has {opset}")
    split = SampleSplit(context, signature_of(original.proto))
    quantizer = _quantizer(context, original, split)
    starts = _starts(context, quantizer)
    scheme = starts[0]
    if context.args["mode"] == "auto":
        limits = context.args["check"]
        search = SchemeSearch(
            quantizer, split, limits, context.load(limits["metric"]) if "metric" in limits else None
        )
        scheme = search.choose(starts)
        context.metric("candidates", len(search.trials))
        context.metric("search_samples", len(search.samples))
    quantizer.build(scheme).write(context.out)
    _report(context, quantizer, scheme)


def verify(context: Context) -> None:
    original, model = OnnxModel.read(context.input("model")), OnnxModel.read(context.input("quantized"))
    split = SampleSplit(context, signature_of(original.proto))
    samples = split.judged()
    if repeated := split.repeated.sum():
        context.warn(f"{repeated:,} calibration samples are in check.data too, which flatters the result")

    def locate(feed: Feed) -> str:
        quantizer = _quantizer(context, original, split)
        sensitivity = rank_layers(quantizer, Scheme.of(model.proto), split.judged(SENSITIVITY_SAMPLES))
        advice = 'Name layers in `exclude`, or let mode = "auto" choose them.'
        if context.args["mode"] == "auto":
            advice = "It held on the search samples. Give the search more typical ones, or set `exclude`."
        parting = first_drift(quantizer.float_model, model, feed, TO_INT8)
        return "\n".join(filter(None, [parting, describe_sensitivity(sensitivity), advice]))

    expected, actual = (Reference(side).run(samples.feeds) for side in (original, model))
    judge(
        context, Comparison(("the float model", "the int8 model"), samples, expected, actual, TO_INT8), locate
    )
    judge_onnx_cost(context, model, samples)


def _quantizer(context: Context, original: OnnxModel, split: SampleSplit) -> Quantizer:
    arithmetic = arithmetic_for(QuantizeArguments.of(context).device, context.machine)
    return Quantizer(original, arithmetic, context.args["exclude"], split.calibration, context.scratch)


def _starts(context: Context, quantizer: Quantizer) -> list[Scheme]:
    """The schemes that the attributes allow, the default first."""
    methods: list[str | None] = [None]
    if "method" in context.args:
        methods = [context.args["method"]]
    elif context.has_input("calibration"):
        has_convolutions = any(layer.is_convolution for layer in quantizer.layers(Scheme(METHODS[0], True)))
        methods = [*METHODS] if has_convolutions else [*METHODS, None]
    granularities = [context.args["per_channel"]] if "per_channel" in context.args else [True, False]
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
    context.metric("mode", scheme.mode)
    if scheme.method:
        context.metric("method", scheme.method)
        context.metric("activations", quantizer.arithmetic.activations)
    context.metric("per_channel", scheme.per_channel)
    context.metric("bounded_pairs", quantizer.arithmetic.bounded_pairs)
    context.metric("int8_layers", len(quantized))
    context.metric("float_layers", [layer.name for layer in floats])
    ratio = size_on_disk(context.out) / size_on_disk(context.input("model"))
    context.metric("size_ratio", round(ratio, 4))
    if not context.args["exclude"] and sum(layer.size for layer in floats) > sum(
        layer.size for layer in quantized
    ):
        cause = (
            "check holds only so" if scheme.floats else "convolutions need static mode, with `calibration`"
        )
        context.warn(f"most weights stay float, and the model keeps {ratio:.0%} of its size: {cause}")
