"""A model whose `forward` changes buffers, as a function that takes their values and gives the next."""

from collections.abc import Sequence

import numpy as np
import torch

from modelbuild.api import ActionError
from modelbuild_compiler.feedback import Feedback
from modelbuild_rules.onnx.declared import DeclaredModel
from modelbuild_rules.shared.checks.samples import Feed
from modelbuild_rules.shared.checks.signature import InputSpec

_BEFORE, _AFTER = "state.", "next_state."
#: State starts as zeros. While this is false, the buffers have the values that they were loaded with instead.
_STARTED = "state_started"


class StatefulModel(DeclaredModel):
    def __init__(self, plain: DeclaredModel, held: Sequence[str]) -> None:
        """`plain` has not run yet."""
        super().__init__(plain.model, plain.input_names, plain._declared_outputs)
        self._held = list(held)
        self.feedback = Feedback(
            {_BEFORE + name: _AFTER + name for name in held} | {_STARTED: f"next_{_STARTED}"}
        )
        self.eval()

    @classmethod
    def as_in(cls, feedback: Feedback, plain: DeclaredModel) -> DeclaredModel:
        held = [name.removeprefix(_BEFORE) for name in feedback.state if name != _STARTED]
        return cls(plain, held) if held else plain

    def state_inputs(self) -> tuple[InputSpec, ...]:
        specs = []
        for name in self._held:
            holder, key = self._place(name)
            if (first := holder.get(key)) is None:
                raise _unfit(name, "does not exist before the first call")
            specs.append(InputSpec(_BEFORE + name, first.numpy(force=True).dtype, tuple(first.shape)))
        return (*specs, InputSpec(_STARTED, np.dtype(bool), (1,)))

    def tensors(self, feed: Feed) -> tuple[torch.Tensor, ...]:
        return (*super().tensors(feed), *(torch.tensor(feed[name]) for name in self.feedback.state))

    def _place(self, name: str) -> tuple[dict, str]:
        """Assigning through the module would count as a change of the buffer in the export."""
        path, _, key = name.rpartition(".")
        module = self.model.get_submodule(path)
        return module._buffers if key in module._buffers else vars(module), key

    def _named_outputs(self, inputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        *states, started = inputs[len(self.input_names) :]
        places = [self._place(name) for name in self._held]
        loaded = [holder[key] for holder, key in places]
        try:
            for (holder, key), state, first in zip(places, states, loaded, strict=True):
                holder[key] = torch.where(started[0], state, first)
            outputs = super()._named_outputs(inputs[: len(self.input_names)])
            for name, (holder, key), state in zip(self._held, places, states, strict=True):
                if (holder[key].shape, holder[key].dtype) != (state.shape, state.dtype):
                    raise _unfit(name, "changes its shape or type")
                outputs[_AFTER + name] = holder[key].clone()
        finally:
            for (holder, key), first in zip(places, loaded, strict=True):
                holder[key] = first
        return outputs | {self.feedback.state[_STARTED]: torch.ones_like(started)}


def _unfit(name: str, problem: str) -> ActionError:
    return ActionError(
        f"forward changes the buffer '{name}', which {problem}, and so cannot be a library's state. "
        "Give it one shape from the start, or take it as an input and return its new value as an output."
    )
