"""The step that puts the nodes which fit and normalize a photo before a model's own."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from modelbuild.api import ActionError, Context
from modelbuild_rules.preprocess.nodes import SCOPE, Nodes, Value
from modelbuild_rules.preprocess.resampling import DOMAIN, resample_function, resampled
from modelbuild_rules.preprocess.settings import Settings, settle
from modelbuild_rules.preprocess.steps import PreprocessArguments, PreprocessResults
from modelbuild_rules.shared.checks.signature import InputSpec, Signature, leave_hints, signature_of
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel
from modelbuild_rules.shared.photos import Fitting

#: The node whose result is what the model itself takes.
LAST_NODE = f"{SCOPE}/result"
_SIDES = ("height", "width")
#: Seeded photos are wide, tall and smaller than most models' input, with odd margins to crop.
_SEEDED = ((375, 641, 57), (500, 427, 91))
_OLDEST_OPSET = 13
#: The first version of the format that has functions.
_OLDEST_IR = 8
_LUMA = (19595, 38470, 7471)


def prepend(context: Context) -> None:
    model = OnnxModel.read(context.input("model"))
    proto, graph = model.proto, model.proto.graph
    if (opset := walk.opset(proto)) < _OLDEST_OPSET:
        raise ActionError(f"preprocessing needs opset {_OLDEST_OPSET} or later, and the model has {opset}")
    if any(node.name == LAST_NODE for node in graph.node):
        raise ActionError("the model has been through `preprocess` already, and takes a photo")
    before = signature_of(proto)
    settings = settle(PreprocessArguments.of(context), before)
    name = settings.spec.name
    inner = walk.Names(graph).fresh(f"{name}_preprocessed")
    walk.rename(graph, {name: inner})

    nodes = Nodes(graph)
    pixels = _fitted(_in_channels(Value(nodes, name, "uint8"), settings), settings.fitting)
    result = helper.make_node("Identity", [_normalized(pixels, settings).name], [inner], LAST_NODE)
    walk.set_nodes(graph, [*nodes.written, result, *graph.node])
    if any(node.domain == DOMAIN for node in nodes.written):
        proto.functions.append(resample_function(opset))
        proto.opset_import.append(helper.make_opsetid(DOMAIN, 1))
        proto.ir_version = max(proto.ir_version, _OLDEST_IR)
    signature = _declare_photo(graph, settings, before, inner)
    walk.prune(graph)
    leave_hints(proto, signature)
    PreprocessResults(inputs={spec.name: str(spec) for spec in signature.inputs}).report(context)
    model.write(context.out)


def _in_channels(photo: Value, settings: Settings) -> Value:
    """Grey is made before resizing, with the integers of Pillow's `convert("L")`."""
    if settings.channels == 3:
        return photo
    red, green, blue = (
        photo.apply("Gather", photo.nodes.constant([channel]), axis=2).cast("int32") * weight
        for channel, weight in enumerate(_LUMA)
    )
    return ((red + green + blue + (1 << 15)) / (1 << 16)).cast("uint8")


def _fitted(image: Value, fitting: Fitting) -> Value:
    """Only the pixels of the window are computed. Columns go first, as in Pillow, which rounds between."""
    if not fitting.window and not fitting.shorter:
        return image
    shape = image.apply("Shape", dtype="int64")
    sizes = [shape.apply("Gather", axis) for axis in (0, 1)]
    resizes = fitting.shorter or fitting.stretch or fitting.letterbox
    resized, outside = _resized(fitting, *sizes), []
    for axis in (1, 0):
        image = image.apply("Transpose", perm=[1, 0, 2])
        count = shape.like(fitting.window[axis]) if fitting.window else resized[axis]
        places = count.positions() + _offset(fitting, resized[axis], count)
        wanted = places.at_least(0).at_most(resized[axis] - 1)
        if resizes:
            image = resampled(image, sizes[axis], resized[axis], wanted, fitting.interpolation)
        else:
            image = image.apply("Gather", wanted)
        differs = places.apply("Equal", wanted, dtype="bool").apply("Not")
        outside.append(differs.along("Unsqueeze", 1 - axis, 2))
    if fitting.letterbox or not resizes:
        return outside[0].apply("Or", outside[1]).choose(image.like(fitting.fill), image)
    return image


def _resized(fitting: Fitting, height: Value, width: Value) -> list[Value]:
    """As `Fitting.resized`."""
    if fitting.shorter:
        return [side * fitting.shorter / height.at_most(width) for side in (height, width)]
    if fitting.letterbox:
        rows, columns = fitting.letterbox
        return [
            _rounded(height * columns, width).at_most(rows).at_least(1),
            _rounded(width * rows, height).at_most(columns).at_least(1),
        ]
    return [*map(height.like, fitting.stretch)] if fitting.stretch else [height, width]


def _offset(fitting: Fitting, size: Value, window: Value) -> Value:
    if fitting.letterbox:
        return (size - window) / 2
    # Shifted by a multiple of 4, so that a margin that is negative is halved alike.
    margin = size + window * 3
    return (_rounded(margin, margin.like(2)) if fitting.crop_offset == "round" else margin / 2) - window * 2


def _rounded(top: Value, bottom: Value) -> Value:
    """Python's `round(top / bottom)` of positive integers, where a half goes to the even neighbour."""
    return (top * 2 + bottom - 1 + top / bottom % 2) / (bottom * 2)


def _normalized(pixels: Value, settings: Settings) -> Value:
    if settings.bgr and settings.channels == 3:
        pixels = pixels.apply("Gather", pixels.nodes.constant([2, 1, 0]), axis=2)
    if settings.spec.dtype.kind == "f":
        pixels = ((pixels.cast("float32") / 255 - settings.mean) / settings.std).cast(
            settings.spec.dtype.name
        )
    if settings.channels_first:
        pixels = pixels.apply("Transpose", perm=[2, 0, 1])
    return pixels.along("Unsqueeze", 0) if settings.has_batch else pixels


def _declare_photo(graph: onnx.GraphProto, settings: Settings, before: Signature, inner: str) -> Signature:
    """Makes the photo an input, and gives the image's dimensions their sizes wherever they are named."""
    spec, fitting = settings.spec, settings.fitting
    fixed: dict[int | str, int] = dict(zip(settings.sides, fitting.window or (), strict=False))
    fixed |= {spec.shape[0]: 1} if settings.has_batch else {}
    fixed = {dim: size for dim, size in fixed.items() if isinstance(dim, str)}
    is_fitted = bool(fitting.window or fitting.shorter)
    others = [each for each in before.inputs if each != spec]
    if is_fitted and (clash := ({*settings.sides, *_SIDES} - fixed.keys()) & _named_dimensions(others)):
        raise ActionError(
            f"another input has the dimension '{min(clash)}', which would now depend on the photo's size. "
            "Set `crop`, or export the model without that input."
        )
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in fixed:
                dim.dim_value = fixed[dim.dim_param]
            elif is_fitted and any(
                str(side) in dim.dim_param for side in settings.sides if isinstance(side, str)
            ):
                dim.ClearField("dim_param")
    photo = InputSpec(spec.name, np.dtype("uint8"), (*(_SIDES if is_fitted else settings.sides), 3))
    declared = next(value for value in graph.input if value.name == inner)
    declared.CopyFrom(helper.make_tensor_value_info(photo.name, onnx.TensorProto.UINT8, photo.shape))
    inputs = tuple(
        photo if each == spec else replace(each, shape=tuple(fixed.get(dim, dim) for dim in each.shape))
        for each in before.inputs
    )
    sizes = {**before.sizes, **(dict(zip(_SIDES, _SEEDED, strict=True)) if is_fitted else {})}
    return Signature(inputs, {dim: sizes[dim] for dim in _named_dimensions(list(inputs))})


def _named_dimensions(inputs: list[InputSpec]) -> set[str]:
    return {dim for spec in inputs for dim in spec.shape if isinstance(dim, str)}
