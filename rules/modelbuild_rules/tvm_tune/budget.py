"""Shares a model's budget among its kernels, in proportion to the time that each takes."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

from modelbuild_rules.shared.schedules.entries import Effort, Entry, rounded


@dataclass(frozen=True)
class Claim:
    entry: Entry
    #: How often one inference calls the kernel.
    calls: int
    #: How many schedules it has beside the rule's.
    alternatives: int


@dataclass(frozen=True)
class Shares:
    #: For each kernel, the totals at which its search stops; None if it gets no trial.
    limits: list[Effort | None]
    #: The part of the budget that ran out, or all of it if the schedules ran out first.
    settled: Effort


def share(budget: Effort, claims: Sequence[Claim]) -> Shares:
    """What the kernels have already spent counts against the budget.

    A kernel that has had its share of a budget this large is left alone, so after an edit only the new
    kernels are tuned. Those get their share, and at least one trial, even when the budget is used up.
    """
    everyone = range(len(claims))
    spent = [claim.entry.spent for claim in claims]
    waiting = [i for i in everyone if not covers(claims[i].entry.settled, budget)]
    if not any(effort.trials for effort in spent):
        waiting = list(everyone)
    counts, settled = _deal(budget, claims, spent, waiting)

    new = [i for i in waiting if claims[i].entry.settled == Effort() and not spent[i].trials]
    fair, _ = _deal(budget, claims, [Effort(seconds=c.entry.trial_seconds) for c in claims], everyone)
    if not any(fair[i] for i in new):
        fair, _ = _deal(Effort(trials=1), claims, [Effort()] * len(claims), new)
    if sum(counts[i] for i in new) < sum(fair[i] for i in new):
        counts = [fair[i] if i in new else counts[i] for i in everyone]
    return Shares([_limit(budget, claims[i].entry, counts[i]) for i in everyone], settled)


def covers(effort: Effort, budget: Effort) -> bool:
    """Whether `effort` reaches either of a budget's limits."""
    return 0 < budget.trials <= effort.trials or 0 < budget.seconds <= effort.seconds


def _deal(
    budget: Effort, claims: Sequence[Claim], spent: Sequence[Effort], takers: Sequence[int]
) -> tuple[list[int], Effort]:
    """Gives each next trial to the kernel with the most time per trial, as seats are given to parties."""
    counts = [0] * len(claims)
    trials, seconds = sum(effort.trials for effort in spent), sum(effort.seconds for effort in spent)
    queue: list[tuple[float, int]] = []

    def enqueue(i: int) -> None:
        had, claim = spent[i].trials + counts[i], claims[i]
        if claim.entry.rule_seconds and had < claim.alternatives:
            heapq.heappush(queue, (-claim.calls * claim.entry.rule_seconds / (had + 1), i))

    for i in takers:
        enqueue(i)
    while queue:
        _, i = heapq.heappop(queue)
        trials, seconds = trials + 1, seconds + claims[i].entry.trial_seconds
        if 0 < budget.trials < trials:
            return counts, Effort(trials=budget.trials)
        if 0 < budget.seconds < seconds:
            return counts, Effort(seconds=budget.seconds)
        counts[i] += 1
        enqueue(i)
    return counts, budget


def _limit(budget: Effort, entry: Entry, count: int) -> Effort | None:
    if not count:
        return None
    return Effort(
        trials=entry.spent.trials + count if budget.trials else 0,
        seconds=rounded(entry.spent.seconds + count * entry.trial_seconds) if budget.seconds else 0,
    )
