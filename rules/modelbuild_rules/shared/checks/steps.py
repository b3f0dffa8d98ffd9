"""What every step that checks an artifact takes and reports."""

from dataclasses import dataclass

from modelbuild_rules.shared.contracts import Arguments, Measured, Results


@dataclass(frozen=True, kw_only=True)
class Limits:
    """A `check` table without its data, which is an input of the step."""

    atol: float | None = None
    rtol: float | None = None
    min_cosine: float | None = None
    max_accuracy_drop: float | None = None
    metric: str | None = None
    max_bytes: int | None = None
    max_latency_ms: float | None = None
    max_perplexity_rise: float | None = None
    max_divergence: float | None = None
    min_top_agreement: float | None = None

    @property
    def of_language(self) -> list[str]:
        """The names of those that are set and are for generators."""
        names = ("max_perplexity_rise", "max_divergence", "min_top_agreement")
        return [name for name in names if getattr(self, name) is not None]

    @property
    def has_tolerance(self) -> bool:
        """Whether there is a bound on every value, which replaces all defaults."""
        return self.atol is not None or self.rtol is not None

    def bounds(self) -> "Limits":
        """Those that need no labels, and so apply to any samples."""
        return Limits(atol=self.atol, rtol=self.rtol, min_cosine=self.min_cosine)


@dataclass(frozen=True, kw_only=True)
class CheckArguments(Arguments):
    #: `Check.attach` sets it.
    check: Limits = Limits()


@dataclass(frozen=True, kw_only=True)
class CheckResults(Results):
    samples: int
    #: These three need labels.
    accuracy: float | None = None
    reference_accuracy: float | None = None
    accuracy_drop: float | None = None
    #: These three need `check.metric`.
    score: float | None = None
    reference_score: float | None = None
    score_drop: float | None = None
    #: These two need a floating-point output.
    max_abs_error: float | None = None
    cosine: float | None = None


@dataclass(frozen=True, kw_only=True)
class CostResults(Results):
    bytes: int | None = None
    latency_ms: Measured[float] | None = None
