"""Which tuning records still apply, and why the others do not. Importing this module does not import TVM."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

OTHER_RULE = "this compiler generates other code for the kernel"
OTHER_SCHEDULE = "this compiler no longer generates the schedule that was measured"
NO_KERNEL = (
    "there is no such kernel here. The model, `dims` or the compiler changed, or it is another model's"
)
#: A decision for ARM that records of version 0.1.0 lack. With 0, kernels get the code that those measured.
BY_ELEMENT = "by_element"
_MOST_NAMED = 5


@dataclass(frozen=True)
class TuningResult:
    """How one search of a kernel ended. It is a record if it has `decisions`; otherwise the rule won."""

    name: str
    #: The digests of the rule's code, and of the code that `decisions` gave.
    rule: str
    code: str | None = None
    decisions: Mapping[str, int] | None = None


#: By kernel id. A kernel has one for each version of the rule that it was tuned under.
TuningResults = Mapping[str, Sequence[TuningResult]]


class Tunable(Protocol):
    @property
    def id(self) -> str: ...

    def decide(self, chooser: Callable[[str, tuple[int, ...], int], int]) -> dict[str, int]: ...

    def code(self, decisions: Mapping[str, int]) -> str: ...

    def rule_code(self) -> str: ...


def still_generates(kernel: Tunable, decisions: Mapping[str, int], code: str | None) -> bool:
    """Whether these are still the kernel's decisions, and lead to the code that was measured."""
    return _replayed(kernel, decisions) == decisions and kernel.code(decisions) == code


def _replayed(kernel: Tunable, decisions: Mapping[str, int]) -> dict[str, int]:
    def answer(name: str, options: tuple[int, ...], default: int) -> int:
        return decisions[name] if decisions.get(name) in options else default

    return kernel.decide(answer)


def applicable(
    kernels: Sequence[Tunable], results: TuningResults
) -> tuple[dict[str, Mapping[str, int]], list[str]]:
    """The decisions of the records that apply, by kernel id, and a warning if some do not.

    Nothing is said of a record whose kernel has since been tuned under today's rule.
    """
    known = {kernel.id: kernel for kernel in kernels}
    chosen, obsolete, dated = {}, [], 0
    for identifier, found in results.items():
        kernel = known.get(identifier)
        rule = kernel.rule_code() if kernel else None
        current = next((result for result in found if result.rule == rule), None)
        if kernel and current and current.decisions is None:
            continue
        if kernel and current and still_generates(kernel, current.decisions or {}, current.code):
            chosen[identifier] = current.decisions or {}
        elif kernel and (earlier := _before_by_element(kernel, found)) is not None:
            chosen[identifier], dated = earlier, dated + 1
        elif current:
            obsolete.append((current.name, f"{OTHER_SCHEDULE}. Tune again"))
        else:
            reason = f"{OTHER_RULE}. Tune again" if kernel else NO_KERNEL
            obsolete += [(result.name, reason) for result in found if result.decisions is not None]
    advice = (
        f"tuning records for {dated} of the kernels predate the faster inner loops for ARM, and keep the "
        "code that they measured. Tune again, or leave `schedules` out."
    )
    return chosen, obsolete_warnings(obsolete) + [advice] * bool(dated)


def _before_by_element(kernel: Tunable, found: Sequence[TuningResult]) -> Mapping[str, int] | None:
    """The decisions of a record from before there was that one, if they still lead to its code."""
    for result in found:
        if result.decisions is None or BY_ELEMENT in result.decisions:
            continue
        then = [_replayed(kernel, {**given, BY_ELEMENT: 0}) for given in ({}, result.decisions)]
        if any(BY_ELEMENT in each for each in then) and [*map(kernel.code, then)] == [
            result.rule,
            result.code,
        ]:
            return then[1]
    return None


def obsolete_warnings(obsolete: Sequence[tuple[str, str]]) -> list[str]:
    """One warning, or none, about records, each given as its kernel's name and why it does not apply."""
    names: dict[str, list[str]] = {}
    for name, reason in obsolete:
        names.setdefault(reason, []).append(name)
    count = len(obsolete)
    lines = [
        "1 tuning record no longer applies:" if count == 1 else f"{count} tuning records no longer apply:"
    ]
    for reason, named in names.items():
        lines += [f"  {len(named)} because {reason}.", *(f"    {name}" for name in named[:_MOST_NAMED])]
        lines += [f"    and {len(named) - _MOST_NAMED} more"] * (len(named) > _MOST_NAMED)
    return ["\n".join(lines)] if obsolete else []
