"""Runs the step of `weights` in this process, for the wide matrices of cases."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from modelbuild.api import ActionError
from modelbuild_rules.weights import normalize


class Normalizer:
    def __init__(self, folder):
        self._folder = folder
        self._numbers = itertools.count()
        self.warnings = []
        self.metrics = {}

    def __call__(self, checkpoint, adapter=None, **attributes):
        """The output's bytes, for a path or for an object that is first given to `torch.save`."""
        out = self._folder / f"out{next(self._numbers)}"
        out.mkdir()
        if not isinstance(checkpoint, type(out)):
            torch.save(checkpoint, out.with_suffix(".pt"))
            checkpoint = out.with_suffix(".pt")
        defaults = {"select": None, "drop": [], "rename": {}, "dtype": None, "allow_infinite": []}
        inputs = {"checkpoint": checkpoint, "adapter": adapter}
        normalize.run(
            SimpleNamespace(
                args=defaults | attributes,
                input=inputs.get,
                has_input=inputs.get,
                out=out,
                warn=self.warnings.append,
                metric=self.metrics.__setitem__,
            )
        )
        return (out / "weights.safetensors").read_bytes()

    def error(self, checkpoint, **attributes):
        with pytest.raises(ActionError) as caught:
            self(checkpoint, **attributes)
        return str(caught.value)


@pytest.fixture
def weights(tmp_path):
    return Normalizer(tmp_path)
