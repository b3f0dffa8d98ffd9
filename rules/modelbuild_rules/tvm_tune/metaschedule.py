"""Runs a search in MetaSchedule's tuning loop, as its search strategy, builder and runner.

The stock ones do not fit. They transform loops from scratch, far from the rule's schedule, and the stock
builder spends half a minute on imports for each batch.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from modelbuild.runtime.api import without_torch
from modelbuild_rules.shared.schedules.entries import Decisions
from modelbuild_rules.tvm_tune.isolation import Failure

with without_torch():
    import tvm
    from tvm.ir.utils import derived_object
    from tvm.s_tir import meta_schedule as ms

_UNLIMITED = 2**31 - 1


class Search(Protocol):
    def propose(self) -> list[Decisions]:
        """The next batch; an empty one ends the search."""

    def build(self, batch: list[Decisions]) -> list[Path | Failure]: ...

    def measure(self, libraries: list[Path]) -> list[float | Failure]: ...

    def learn(self, batch: list[Decisions], seconds: list[float | Failure]) -> None: ...


def tune(name: str, search: Search) -> None:
    # The compiler generates a kernel from its decisions, so those are all that a candidate has to carry.
    blank = tvm.IRModule({"main": tvm.tirx.PrimFunc([], tvm.tirx.Evaluate(0))})
    raised: list[Exception] = []

    def call(method: Callable[..., Any], *arguments: Any) -> Any:
        """An exception loses its class on the way through TVM, so it is kept here."""
        try:
            return method(*arguments)
        except Exception as error:
            raised.append(error)
            raise

    @derived_object
    class Strategy(ms.search_strategy.PySearchStrategy):
        def generate_measure_candidates(self) -> list[Any] | None:
            modules = (blank.with_attr("decisions", json.dumps(d)) for d in call(search.propose))
            return [ms.MeasureCandidate(tvm.s_tir.Schedule(module), []) for module in modules] or None

        def notify_runner_results(self, candidates: Sequence[Any], results: Sequence[Any]) -> None:
            seconds = [Failure(str(r.error_msg)) if r.error_msg else r.run_secs[0].value for r in results]
            call(search.learn, [_decisions(candidate.sch.mod) for candidate in candidates], seconds)

        def _nothing(self, *_: Any) -> None:
            pass

        _initialize_with_tune_context = pre_tuning = post_tuning = _nothing

    @derived_object
    class Builder(ms.builder.PyBuilder):
        def build(self, inputs: Sequence[Any]) -> list[Any]:
            built = call(search.build, [_decisions(each.mod) for each in inputs])
            return [ms.builder.BuilderResult(*_value_or_error(result, str)) for result in built]

    @derived_object
    class Runner(ms.runner.PyRunner):
        def run(self, inputs: Sequence[Any]) -> list[Any]:
            measured = call(search.measure, [Path(each.artifact_path) for each in inputs])
            return [_finished(_value_or_error(result, lambda seconds: [seconds])) for result in measured]

    # `ms.TuneContext` would import every tensor intrinsic first, which takes half a minute.
    space = ms.space_generator.ScheduleFn(lambda schedule: schedule, [], [], {})
    task = ms._ffi_api.TuneContext(blank, tvm.target.Target("llvm"), space, Strategy(), name, 1, 1, _ignore)
    ms._ffi_api.TuneContextInitialize(task)
    try:
        ms.task_scheduler.RoundRobin().tune(
            [task], [1.0], _UNLIMITED, _UNLIMITED, 1, Builder(), Runner(), [], None, None
        )
    except Exception as error:
        raise (raised[0] if raised else error) from None


def _decisions(module: Any) -> Decisions:
    return json.loads(str(module.attrs["decisions"]))


def _value_or_error(result: Any, convert: Callable[[Any], Any]) -> tuple[Any, str | None]:
    return (None, result.reason) if isinstance(result, Failure) else (convert(result), None)


def _finished(outcome: tuple[Any, str | None]) -> Any:
    return ms.runner.RunnerFuture(lambda: True, lambda: ms.runner.RunnerResult(*outcome))


def _ignore(*_: object) -> None:
    """MetaSchedule's log would show the blank module; the search writes its own."""
