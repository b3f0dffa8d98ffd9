"""Makes int8 models from one float model, by any scheme, folding and calibrating only once."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import onnx

from modelbuild.api import ActionError
from modelbuild_rules.quantize.arithmetic import Arithmetic
from modelbuild_rules.quantize.calibration import Histogram, observe
from modelbuild_rules.quantize.folding import folded
from modelbuild_rules.quantize.layers import Layer, find_layers, without
from modelbuild_rules.quantize.placement import place
from modelbuild_rules.quantize.rewrite import DynamicRewriter, StaticRewriter
from modelbuild_rules.shared.checks.samples import Feed
from modelbuild_rules.shared.graphs import walk
from modelbuild_rules.shared.graphs.files import OnnxModel

_METADATA = "modelbuild.quantization"


@dataclass(frozen=True)
class Scheme:
    #: How activations' ranges are calibrated; None quantizes them dynamically.
    method: str | None
    per_channel: bool
    #: The layers that stay float, beside those in `exclude`.
    floats: tuple[str, ...] = ()

    @property
    def mode(self) -> str:
        return "static" if self.method else "dynamic"

    def __str__(self) -> str:
        words = [self.mode, self.method, "per channel" if self.per_channel else "per tensor"]
        return ", ".join(filter(None, words)) + f", {len(self.floats)} more in float" * bool(self.floats)

    @classmethod
    def of(cls, proto: onnx.ModelProto) -> "Scheme":
        """The scheme that made a model."""
        stored = json.loads(next(entry.value for entry in proto.metadata_props if entry.key == _METADATA))
        return cls(stored["method"], stored["per_channel"], tuple(stored["floats"]))


class Quantizer:
    def __init__(
        self,
        model: OnnxModel,
        arithmetic: Arithmetic,
        exclude: Sequence[str],
        calibration: Callable[[], Sequence[Feed]],
        scratch: Path,
    ) -> None:
        self.arithmetic, self._calibration, self._scratch = arithmetic, calibration, scratch
        self.float_model = folded(model).loadable(scratch / "folded")
        self.all_layers = find_layers(self.float_model.proto.graph)
        if not self.all_layers:
            raise ActionError(
                "the model has no convolution, matrix product, recurrent layer or table with float32 "
                "weights. If it is fp16 or int8 already, quantize the float32 model instead."
            )
        self._allowed = without(self.all_layers, exclude)
        if not self._allowed:
            raise ActionError("exclude leaves no layer to quantize")
        self._ranges: dict[str, dict[str, tuple[float, float]]] = {}

    def layers(self, scheme: Scheme) -> list[Layer]:
        """The layers that `scheme` quantizes. Dynamic convolutions are slower than float ones."""
        able = (layer for layer in self._allowed if scheme.method or not layer.is_convolution)
        return [layer for layer in able if layer.name not in scheme.floats]

    def build(self, scheme: Scheme) -> OnnxModel:
        """The model is valid until the next one is built."""
        layers = self.layers(scheme)
        common = (self.float_model, layers, self.arithmetic, scheme.per_channel)
        if method := scheme.method:
            if method not in self._ranges:
                self._ranges[method] = {name: seen.range(method) for name, seen in self._histograms.items()}
            placement = place(self.float_model.proto.graph, layers)
            model = StaticRewriter(*common, placement, self._ranges[method]).rewritten()
        else:
            model = DynamicRewriter(*common).rewritten()
        walk.keep(model.proto.metadata_props, lambda entry: entry.key != _METADATA)
        model.proto.metadata_props.add(key=_METADATA, value=json.dumps({"version": 1, **asdict(scheme)}))
        return model.loadable(self._scratch / "candidate")

    @cached_property
    def _histograms(self) -> dict[str, Histogram]:
        # Fewer layers never need an activation that all of them together do not.
        names = list(place(self.float_model.proto.graph, self._allowed).ranges)
        return observe(self.float_model, names, self._calibration())
