"""What the step of `weights` takes and reports."""

from dataclasses import dataclass
from typing import Any

from modelbuild_rules.shared.contracts import Arguments, Results


@dataclass(frozen=True, kw_only=True)
class WeightsArguments(Arguments):
    select: str | None = None
    #: The module of each input `parts.N`.
    parts: list[str] | None = None
    drop: list[str]
    rename: dict[str, str]
    #: By its long name, such as `float16`.
    dtype: str | None = None
    allow_infinite: list[str]
    adapter_config: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class WeightsResults(Results):
    tensors: int
    parameters: int
    bytes: int
    #: The dotted path of the set of tensors that was taken, unless that is the whole checkpoint.
    selected: str | None
    #: The layers that an adapter changed.
    merged: int | None
