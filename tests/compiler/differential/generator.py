"""Grows a random graph one node at a time. ONNX Runtime runs each node as it is added.

Every value has shadows: the same value, computed with a little noise wherever an operator rounds. How far
they stray is how far a library may, so ill-conditioned elements excuse themselves and no others.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

#: How an operator rounds: not at all; in proportion to each result; or to the largest number involved.
EXACT, RELATIVE, ABSOLUTE = range(3)
_SHADOWS = 4
_NOISE = {"float32": 1e-6, "float64": 4e-15}
_SPECIAL = [np.inf, -np.inf, -np.inf, np.nan, 0, 0, 1, -1, 0.5, -2.5, 100, -100, 1e4, 1e-12]
_EXTENTS = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 19, 33]
_LARGEST = 40_000


class Discard(Exception):
    """The node that was drawn is not valid, or has no reference."""


@dataclass(eq=False)
class Value:
    name: str
    array: np.ndarray
    shadows: list
    #: Whether every correct implementation gives these very numbers.
    exact: bool = True
    #: What ONNX's own implementation gives for infinities, NaN or empty axes, if that is something else.
    alternative: np.ndarray | None = None

    @property
    def shape(self):
        return self.array.shape

    @property
    def rank(self):
        return self.array.ndim

    @property
    def dtype(self):
        return self.array.dtype.name

    def wrong(self, found):
        """Which elements of a library's result cannot be excused."""
        if self.array.dtype.kind != "f":
            right = found == self.array
            return ~(right if self.alternative is None else right | (found == self.alternative))
        with np.errstate(all="ignore"):
            strays = [
                np.where(_same(s, self.array), 0, abs(s.astype("d") - self.array)) for s in self.shadows
            ]
            limit = 8 * np.max(strays, axis=0)
            right = ~np.isfinite(limit)
            for wanted in (self.array, *([] if self.alternative is None else [self.alternative])):
                right = right | _same(found, wanted) | (abs(found.astype("d") - wanted) <= limit)
        return ~right


class RandomGraph:
    def __init__(self, seed, opset):
        self.seed, self.opset = seed, opset
        self.random = np.random.default_rng(seed)
        self.float = self.pick(*["float32"] * 4, "float64")
        self.special, self.empty = self.chance(0.5), self.chance(0.12)
        #: The share of new tensors that are inputs. With none, the whole graph is computed from constants.
        self._inputs = self.pick(0, 0.3, 0.6, 0.6, 1)
        self.nodes, self.stored, self.feed, self.results = [], [], {}, []
        self._names = 0

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def extent(self):
        return 0 if self.empty and self.chance(0.25) else self.pick(*_EXTENTS)

    def axis(self, value):
        return self.between(-value.rank, value.rank - 1)

    def numbers(self, shape, dtype, finite=False):
        if dtype == "bool":
            return np.asarray(self.random.random(shape) < 0.5)
        if "int" in dtype:
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            if finite or not self.special:
                return np.asarray(self.random.integers(max(low, -9), 10, shape, dtype))
            wide = self.random.integers(low, high, shape, dtype, endpoint=True)
            ends = self.random.choice(np.array([low, high, 0, 1, max(low, -1)], dtype), shape)
            return np.where(self.random.random(shape) < 0.2, ends, wide)
        array = np.asarray(self.random.standard_normal(shape) * self.pick(0.3, 1, 1, 4))
        if self.chance(0.15):
            array = np.round(array * 2) / 2
        if self.special and not finite and self.chance(0.7):
            # Some of the time whole rows, as under a mask.
            places = shape if self.chance(0.7) or not shape else (*shape[:-1], 1)
            chosen = self.random.random(places) < self.pick(0.1, 0.4)
            array = np.where(chosen, self.random.choice(_SPECIAL, places), array)
        return np.asarray(array, dtype)

    def leaf(self, array, known=False):
        """An input, a parameter or a `Constant`. What decides a shape has to be `known`."""
        array, name = np.asarray(array), self._name()
        if not known and self.chance(self._inputs):
            self.feed[name] = array
        elif self.chance(0.65):
            self.stored.append(numpy_helper.from_array(array, name))
        else:
            self.nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array)))
        return Value(name, array, [array] * _SHADOWS)

    def fresh(self, shape, dtype=None, finite=False):
        """A new tensor, which may be stored transposed, or as float16 or int8."""
        shape, dtype = tuple(shape), dtype or self.float
        if np.prod(shape) > _LARGEST:
            raise Discard
        if len(shape) > 1 and self.chance(0.25):
            order = self.random.permutation(len(shape)).tolist()
            stored = self.fresh([shape[order.index(axis)] for axis in range(len(shape))], dtype, finite)
            return self.op("Transpose", stored, perm=order)
        if dtype == "float32" and self.chance(0.05):
            return self.op(
                "Cast", self.leaf(self.numbers(shape, "float16", finite)), to=onnx.TensorProto.FLOAT
            )
        if dtype == "float32" and self.chance(0.1):
            return self.dequantized(shape)
        return self.leaf(self.numbers(shape, dtype, finite))

    def dequantized(self, shape):
        kind, axis = self.pick("int8", "int8", "uint8"), self.between(0, max(0, len(shape) - 1))
        each = shape[axis : axis + 1] if self.chance(0.5) and 0 not in shape else ()
        stored = self.random.integers(0, 256, shape).astype(kind)
        scale = (2.0 ** self.random.integers(-8, -4, each)).astype("float32")
        zero = self.random.integers(0, self.pick(1, 256), each).astype(kind)
        return self.op("DequantizeLinear", *map(self.leaf, (stored, scale, zero)), axis=axis)

    def tensor(self, dtypes=None, ranks=range(5), exact=False, finite=False):
        """An earlier result that fits, or else a new tensor."""
        dtypes = dtypes or [self.float]
        fitting = [
            value
            for value in self.results
            if value.dtype in dtypes
            and value.rank in ranks
            and value.alternative is None
            and (value.exact or not exact)
            and (not finite or all(np.isfinite(each).all() for each in (value.array, *value.shadows)))
        ]
        if fitting and self.chance(0.85):
            return self.pick(fitting[-1], self.pick(*fitting))
        return self.fresh([self.extent() for _ in range(self.pick(*ranks))], self.pick(*dtypes), finite)

    def partner(self, value, dtype=None, exact=False):
        """A tensor that broadcasts with another."""
        dtype = dtype or value.dtype
        fitting = [
            other
            for other in self.results
            if (other.dtype, other.shape) == (dtype, value.shape)
            and other.alternative is None
            and (other.exact or not exact)
        ]
        if fitting and self.chance(0.3):
            return self.pick(*fitting)
        return self.fresh(self.broadcasting(value.shape, grow=True), dtype)

    def broadcasting(self, shape, grow=False):
        kept = shape[self.pick(0, self.between(0, len(shape))) :]
        return [self.pick(1, 3) if n == 1 and grow else self.pick(n, n, 1) for n in kept]

    def op(self, operator, *inputs, rounds=EXACT, outputs=1, **attributes):
        """Adds a node. None leaves an input out, and whatever is no `Value` becomes a known one."""
        inputs = [
            v if v is None or isinstance(v, Value) else self.leaf(_array(v), known=True) for v in inputs
        ]
        given, names = [v for v in inputs if v is not None], [self._name() for _ in range(outputs)]
        if any(value.alternative is not None for value in given):
            raise Discard
        node = helper.make_node(operator, [v.name if v else "" for v in inputs], names, **attributes)
        feed = {value.name: value.array for value in given}
        run, second = _references(node, feed, self.opset)
        arrays, exact = run(feed), all(value.exact for value in given)
        if any(array.size > _LARGEST for array in arrays):
            raise Discard
        shadows = [arrays if exact else run({v.name: v.shadows[n] for v in given}) for n in range(_SHADOWS)]
        unusual = any(not v.array.size or not np.isfinite(v.array).all() for v in given)
        others = _attempt(second, feed) if unusual else None

        values = []
        for position, (name, array) in enumerate(zip(names, arrays, strict=True)):
            value = Value(name, array, [shadow[position] for shadow in shadows], exact)
            if array.dtype.name in _NOISE:
                self._add_noise(value, rounds, given)
            if others is not None and others[position].shape != array.shape:
                raise Discard
            if others is not None and value.wrong(others[position]).any():
                value.alternative = others[position]
            values.append(value)
        self.nodes.append(node)
        self.results += values
        return values[0] if outputs == 1 else values

    def sequence(self, operator, *inputs, **attributes):
        """Adds a node that ONNX Runtime does not run alone. Its result is only a name."""
        names = [v if isinstance(v, str) else v.name for v in inputs]
        self.nodes.append(helper.make_node(operator, names, [self._name()], **attributes))
        return self.nodes[-1].output[0]

    def copy_of(self, value, name):
        """Declares that the tensor of this name holds what `value` does."""
        self.results.append(Value(name, value.array, value.shadows, value.exact, value.alternative))

    def _add_noise(self, value, rounds, inputs):
        dtype = value.array.dtype
        if rounds != EXACT:
            floats = [v.array for v in (value, *inputs) if v.array.dtype.kind == "f"]
            largest = max(1, *(abs(a[np.isfinite(a)]).max(initial=0) for a in floats))
            size = np.where(np.isfinite(value.array), largest if rounds == ABSOLUTE else abs(value.array), 0)
            size = _NOISE[dtype.name] * size + 4 * np.finfo(dtype).tiny
            # The first goes the way of the inputs' noise, or now and then every shadow's would cancel it.
            signs = [self.random.choice([-1, 1], value.shape) for _ in "ab"]
            strayed = [value.shadows[0] > value.array, value.shadows[0] < value.array]
            signs[0] = np.select(strayed, [1, -1], signs[0])
            noise = [(0.5 + self.random.random(value.shape)) * sign for sign in (*signs, *np.negative(signs))]
            with np.errstate(all="ignore"):
                moved = zip(value.shadows, noise, strict=True)
                value.shadows = [np.asarray(shadow + size * by, dtype) for shadow, by in moved]
            value.exact = False
        # A library need not keep the sign of a zero.
        if (zeros := value.shadows[0] == 0).any():
            value.shadows[0] = np.where(zeros, -value.shadows[0], value.shadows[0])

    def _name(self):
        self._names += 1
        return f"g{self.seed}_{self._names}"


def declared(name, array):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def model_of(nodes, feed, stored, outputs, opset):
    graph = helper.make_graph(nodes, "random", [declared(*item) for item in feed.items()], outputs, stored)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def _references(node, feed, opset):
    """ONNX Runtime, and ONNX's own implementation, which stands in where the first has no float64 kernel."""
    model = model_of([node], feed, [], [onnx.ValueInfoProto(name=name) for name in node.output], opset)
    wide = [array for array in feed.values() if array.dtype == "float64"]
    # ONNX's own pools take NaN for padding.
    if wide and (node.op_type in _THROUGH_FLOAT32 or ("Pool" in node.op_type and np.isnan(wide[0]).any())):
        raise Discard
    # Its transposed convolution gives every group the first one's bias.
    if (
        wide
        and node.op_type == "ConvTranspose"
        and any(a.name == "group" and a.i > 1 for a in node.attribute)
    ):
        raise Discard

    def own(arrays):
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return ReferenceEvaluator(model).run(None, arrays)

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        if not wide or node.op_type in _NOT_IN_FLOAT64:
            raise Discard from None
        session = None
    except Exception:
        raise Discard from None

    def run(arrays):
        if (results := _attempt(own if session is None else lambda a: session.run(None, a), arrays)) is None:
            raise Discard
        return results

    return run, own


#: ONNX's own implementation of these goes through float32, or differs from the specification.
_NOT_IN_FLOAT64 = {"Erf", "LRN", "LpPool"}
#: Both references round these to float32 on the way.
_THROUGH_FLOAT32 = {"Gelu", "GridSample", "GroupNormalization", "Shrink"}


def _attempt(function, arrays):
    try:
        return [np.asarray(result) for result in function(arrays)]
    except Exception:
        return None


def _array(value):
    return np.array(value, "int64") if isinstance(value, list | int) else np.asarray(value)


def _same(a, b):
    return (a == b) | (np.isnan(a) & np.isnan(b))
