"""Runs a graph that has state on ONNX Runtime, call after call, as its library does."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from modelbuild_compiler.feedback import Feedback
from modelbuild_rules.shared.checks.reference import Reference, open_session
from modelbuild_rules.shared.checks.samples import Feed
from modelbuild_rules.shared.checks.signature import signature_of
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel

#: Makes a graph ready to run.
Opener = Callable[[OnnxModel], Callable[[Feed], Feed]]
_FOLDED: Opener = partial(Reference, folded=True)


def opener_with(options: onnxruntime.SessionOptions) -> Opener:
    def opened(model: OnnxModel) -> Callable[[Feed], Feed]:
        session = open_session(model, options)
        names = [output.name for output in session.get_outputs()]
        return lambda feed: dict(zip(names, session.run(None, feed), strict=True))

    return opened


class StatefulReference:
    """`sizes` are those of the state's dimensions. One that is left out starts empty, as a cache does."""

    def __init__(
        self,
        model: OnnxModel,
        feedback: Feedback,
        sizes: dict[str, int] | None = None,
        opener: Opener = _FOLDED,
    ) -> None:
        self._model, self._pairs, self._opener = model, feedback.state, opener
        self._source = feedback.generation and feedback.generation.source
        self._first = {
            spec.name: np.zeros(
                [(sizes or {}).get(n, 0) if isinstance(n, str) else n for n in spec.shape], spec.dtype
            )
            for spec in signature_of(model.proto).inputs
            if spec.name in self._pairs
        }
        self._encoder = opener(_encoder_of(model, self._source)) if self._source else None
        self._step = None if self._source else opener(model)
        self.reset()

    def reset(self) -> None:
        self.state, self._encoded = self._first, Feed()

    def __call__(self, feed: Feed) -> Feed:
        if self._source and self._encoder:
            source, known = feed[self._source], self._encoded.get(self._source)
            if known is not source and not (known is not None and np.array_equal(known, source)):
                self.state, self._encoded = self._first, {self._source: source}
                self._encoded |= self._encoder(self._encoded)
            self._step = self._step or self._opener(_decoder_of(self._model, self._source, self._encoded))
        assert self._step
        results = self._step({**self._encoded, **feed, **self.state})
        self.state = {name: results.pop(source) for name, source in self._pairs.items()}
        return results

    def run(self, feeds: Sequence[Feed]) -> list[Feed]:
        """From the first state."""
        self.state = self._first
        return [self(feed) for feed in feeds]


def _encoder_of(model: OnnxModel, source: str) -> OnnxModel:
    """What depends on the source alone. Its outputs are the values that the rest reads."""
    model = model.copy()
    graph = model.proto.graph
    encoded, others = {source}, {value.name for value in walk.real_inputs(graph)} - {source}
    needed: dict[str, None] = {}
    for node in graph.node:
        read = walk.reads(node)
        if others.intersection(read):
            others.update(node.output)
            needed |= dict.fromkeys(name for name in read if name in encoded and name != source)
        elif encoded.intersection(read):
            encoded.update(node.output)
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in needed)
    walk.keep(graph.input, lambda value: value.name not in others)
    walk.prune(graph)
    return model


def _decoder_of(model: OnnxModel, source: str, encoded: Feed) -> OnnxModel:
    model = model.copy()
    graph = model.proto.graph
    walk.keep(graph.node, lambda node: not encoded.keys() & set(node.output))
    for name, array in encoded.items():
        if name != source:
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(helper.make_tensor_value_info(name, kind, [None] * array.ndim))
    walk.prune(graph)
    return model
