"""Which tuning records still apply, and why the others do not. Importing this module does not import TVM."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

OTHER_RULE = "this compiler generates other code for the kernel"
OTHER_SCHEDULE = "this compiler no longer generates the schedule that was measured"
NO_KERNEL = (
    "there is no such kernel here. The model, `dims` or the compiler changed, or it is another model's"
)
BY_ELEMENT = "by_element"
#: The decisions whose answers name algorithms. Those of the others are amounts.
ALGORITHMS = ("winograd", "strassen", "paired")
#: The decisions that older records lack, with the answers that give the code that those measured.
ADDED = dict.fromkeys((*ALGORITHMS, BY_ELEMENT, "slices", "lookahead", "interleave", "staged", "unrolled"), 0)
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

    def earlier_rule_codes(self) -> Iterator[str]: ...


def still_generates(kernel: Tunable, decisions: Mapping[str, int], code: str | None) -> bool:
    """Whether these are still the kernel's decisions, and lead to the code that was measured."""
    return is_complete(kernel, decisions) and kernel.code(decisions) == code


def is_complete(kernel: Tunable, decisions: Mapping[str, int]) -> bool:
    """Whether they answer the kernel's questions and no others."""
    answers = ADDED | dict(decisions)

    def answer(name: str, options: tuple[int, ...], default: int) -> int:
        return answers[name] if answers.get(name) in options else default

    asked = kernel.decide(answer)
    return decisions.items() <= asked.items() <= answers.items()


def applicable(
    kernels: Sequence[Tunable], results: TuningResults, kept: Collection[str] = ()
) -> tuple[dict[str, Mapping[str, int]], list[str]]:
    """The decisions of the records that apply, by kernel id, and a warning if some do not.

    Nothing is said of a record whose kernel has since been tuned under today's rule. That rule would not have
    the kernels that are `kept`.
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
            dated += identifier in kept
        elif kernel and (earlier := _under_earlier_rule(kernel, found)) is not None:
            chosen[identifier], dated = earlier, dated + 1
        elif current:
            obsolete.append((current.name, f"{OTHER_SCHEDULE}. Tune again"))
        else:
            reason = f"{OTHER_RULE}. Tune again" if kernel else NO_KERNEL
            obsolete += [(result.name, reason) for result in found if result.decisions is not None]
    advice = (
        f"tuning records for {dated} of the kernels predate today's rule, which may be faster. They keep "
        "the code that they measured. Tune again, or leave `schedules` out."
    )
    return chosen, obsolete_warnings(obsolete) + [advice] * bool(dated)


def _under_earlier_rule(kernel: Tunable, found: Sequence[TuningResult]) -> Mapping[str, int] | None:
    """The decisions of a record that beat an earlier rule, if they still lead to its code."""
    for rule in kernel.earlier_rule_codes():
        for result in (each for each in found if each.rule == rule and each.decisions is not None):
            if still_generates(kernel, result.decisions or {}, result.code):
                return result.decisions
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
