"""The node tests that the `onnx` package generates, and which of them apply to a compiled library."""

import dataclasses
import warnings

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case import node

from modelbuild_compiler.frontend.narrow import HELD_AS, widened
from modelbuild_compiler.frontend.parameters import is_parameter, split_model
from modelbuild_rules.shared.graphs import walk

NOT_NUMBERS = "strings, sequences or optionals"
TRAINING = "training"


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    #: The operator under test, also where the model is its expansion into others.
    operator: str
    model: onnx.ModelProto
    feed: dict
    expected: dict
    rtol: float
    atol: float

    @property
    def left_out(self):
        """Why the case is not counted, if it is not. This looks only at the case, never at its outcome."""
        kinds = set(map(_kind, (*self.model.graph.input, *self.model.graph.output)))
        if kinds & {TensorProto.UNDEFINED, TensorProto.STRING}:
            return NOT_NUMBERS
        if "training" in self.name or any("training" in opset.domain for opset in self.model.opset_import):
            return TRAINING
        return None

    def with_shapes_fixed(self):
        """With constants for the inputs that decide shapes or code, as `fix` makes them in a build file."""
        stored = self._storing(self.feed).model
        return self._storing(
            [t.name for t in split_model(stored).graph.graph.initializer if not is_parameter(t)]
        )

    def _storing(self, names):
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        feed = {name: array for name, array in self.feed.items() if name not in names}
        del model.graph.input[:]
        model.graph.input.extend(value for value in self.model.graph.input if value.name in feed)
        model.graph.initializer.extend(
            numpy_helper.from_array(array, name) for name, array in self.feed.items() if name in names
        )
        return dataclasses.replace(self, model=model, feed=feed)

    def mistake(self, results, epsilons=0):
        """As ONNX's own runner judges floats. Integers have to be equal."""
        for name, wanted in self.expected.items():
            found = results[name]
            if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
                return f"{name} is {found.dtype}{list(found.shape)}, not {wanted.dtype}{list(wanted.shape)}"
            with np.errstate(all="ignore"):
                right = found == wanted
                if wanted.dtype.kind == "f":
                    atol = self.atol + epsilons * float(np.finfo(wanted.dtype).eps)
                    right = np.isclose(found, wanted, self.rtol, atol, equal_nan=True)
            if not right.all():
                examples = f"{found[~right][:3].tolist()} for {wanted[~right][:3].tolist()}"
                return f"{name}: {(~right).sum()} of {right.size} wrong, such as {examples}"
        return None


def all_cases():
    # Some expected results overflow on purpose.
    with warnings.catch_warnings(action="ignore"):
        tests = {test.name: test for test in node.collect_testcases()}
    return [_case(test, tests[name.partition("_expanded")[0]]) for name, test in sorted(tests.items())]


def _case(test, unexpanded):
    ((inputs, outputs),), graph = test.data_sets, test.model.graph
    feed, expected = (
        {value.name: _array(each) for value, each in zip(values, given, strict=True)}
        for values, given in ((graph.input, inputs), (graph.output, outputs))
    )
    model, is_bfloat = _with_wide_ends(test.model), TensorProto.BFLOAT16 in map(_kind, graph.output)
    feed, expected = ({name: _wide(value) for name, value in each.items()} for each in (feed, expected))
    # ONNX's own runner allows bfloat16 two of its steps.
    rtol = max(test.rtol, 2**-6 * is_bfloat)
    operator = unexpanded.model.graph.node[0].op_type
    return Case(test.name.removeprefix("test_"), operator, model, feed, expected, rtol, test.atol)


def _kind(value):
    return value.type.tensor_type.elem_type


def _wide(value):
    return widened(value) if isinstance(value, np.ndarray) else value


def _with_wide_ends(given):
    """A library takes and gives only NumPy's types, so a narrow input or output gets an exact cast."""
    model = onnx.ModelProto.FromString(given.SerializeToString())
    graph, before, after = model.graph, [], []
    for value in (*graph.input, *graph.output):
        if (narrow := _kind(value)) in HELD_AS:
            name, inner, wide = value.name, f"narrow {value.name}", np.dtype(HELD_AS[narrow])
            walk.rename(graph, {name: inner})
            value.name, value.type.tensor_type.elem_type = name, helper.np_dtype_to_tensor_dtype(wide)
            if value in graph.input:
                # Saturating would turn an infinity into a number.
                exact = {"saturate": 0} if "FLOAT8" in TensorProto.DataType.Name(narrow) else {}
                before.append(helper.make_node("Cast", [name], [inner], to=narrow, **exact))
            else:
                after.append(helper.make_node("Cast", [inner], [name], to=_kind(value)))
    walk.set_nodes(graph, [*before, *graph.node, *after])
    return model


def _array(value):
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value
