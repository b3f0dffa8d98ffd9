"""What the steps of `quantize` take and report."""

from dataclasses import dataclass
from typing import Literal

from modelbuild.runtime.api import Device
from modelbuild_rules.shared.checks.steps import CheckArguments
from modelbuild_rules.shared.contracts import Results


@dataclass(frozen=True, kw_only=True)
class QuantizeArguments(CheckArguments):
    """For both steps. The first has a `check` only when that steers its search."""

    mode: Literal["static", "dynamic", "auto", "weights"]
    method: str | None = None
    per_channel: bool | None = None
    exclude: list[str]
    device: Device | None = None
    bits: int | None = None
    group: int | None = None


@dataclass(frozen=True, kw_only=True)
class SearchResults(Results):
    candidates: int
    search_samples: int


@dataclass(frozen=True, kw_only=True)
class QuantizeResults(Results):
    mode: str
    #: This and `activations` are for static quantization.
    method: str | None
    activations: str | None
    per_channel: bool
    bounded_pairs: bool
    int8_layers: int
    float_layers: list[str]
    size_ratio: float


@dataclass(frozen=True, kw_only=True)
class WeightsResults(Results):
    mode: str
    bits: int
    group: int
    int4_layers: int
    int8_layers: int
    kept_at_8_bits: list[str] | None
    float_layers: list[str]
    size_ratio: float


@dataclass(frozen=True, kw_only=True)
class LanguageResults(Results):
    tokens: int
    perplexity: float
    reference_perplexity: float
    perplexity_rise: float
    divergence: float
    top_agreement: float
