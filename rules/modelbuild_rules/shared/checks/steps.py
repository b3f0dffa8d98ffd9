"""What every step that checks an artifact takes and reports."""

from dataclasses import dataclass

from modelbuild_rules.shared.contracts import Arguments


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


@dataclass(frozen=True, kw_only=True)
class CheckArguments(Arguments):
    #: `Check.attach` sets it.
    check: Limits = Limits()
