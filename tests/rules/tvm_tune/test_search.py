"""The search's decisions, on a made-up kernel whose times are known exactly."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

from modelbuild.api import MachineError, Records
from modelbuild_rules.shared.schedules.entries import Effort, Entry, Hardware
from modelbuild_rules.tvm_tune.isolation import Failure, isolated
from modelbuild_rules.tvm_tune.search import KernelSearch, agrees
from modelbuild_rules.tvm_tune.space import Space
from modelbuild_rules.tvm_tune.stopwatch import Run
from modelbuild_rules.tvm_tune.store import NAMESPACE, Store

HARDWARE = Hardware(name="board", triple="t", cpu="c", features=(), cores=2, cuda=None, tvm="0")
ENTRY = Entry(name="kernel", kernel="k", rule="r", rule_seconds=1, trial_seconds=1)


class Kernel:
    """`rows` has fewer options once `vectors` is 4, as registers run out."""

    def decide(self, choose):
        vectors = choose("vectors", (1, 2, 4), 2)
        rows = choose("rows", (2, 4) if vectors == 4 else (2, 4, 6, 8), 4)
        return {"vectors": vectors, "rows": rows, "unroll": choose("unroll", (1, 2, 4), 1)}

    def sample(self, seed):
        return [], []

    def code(self, decisions):
        return "-".join(map(str, decisions.values()))

    def compile(self, decisions):
        return Path(self.code(decisions))


class Stopwatch:
    """`speed(code, rounds)` gives a time; 'wrong' for a fast one with other results; or 'crash'."""

    def __init__(self, speed):
        self.speed = speed
        self.built = []

    def build(self, compilers):
        paths = [compiler() for compiler in compilers]
        self.built += paths
        return paths

    def race(self, libraries, workload, rounds):
        speeds = [self.speed(str(library), rounds) for library in libraries]
        if "crash" in speeds:
            return Failure("it crashed")
        return [
            Run([np.full(3, 1.0 + (s == "wrong"))], [0.1 if s == "wrong" else s] * rounds) for s in speeds
        ]


@pytest.fixture
def store(tmp_path):
    return Store(Records(str(tmp_path), NAMESPACE, None))


def search(store, stopwatch, trials):
    entry = store.entry(HARDWARE, ENTRY.identity) or ENTRY
    found = KernelSearch(Kernel(), entry, Effort(trials=trials), 0, stopwatch, store, HARDWARE)
    found.run()
    return found


def test_each_schedule_is_proposed_once_beginning_beside_the_rule():
    space, proposed = Space(Kernel().decide), []
    while batch := space.propose(2):
        proposed += batch
        for decisions in batch:
            space.observe(decisions, 1.1)
    assert len(proposed) == len(set(map(Kernel().code, proposed))) == (4 + 4 + 2) * 3 - 1
    assert space.rule.decisions not in proposed
    assert all(len(found.items() - space.rule.decisions.items()) == 1 for found in proposed[:2])


def test_gains_of_separate_decisions_are_combined_in_half_the_space(store):
    def speed(code, rounds):
        vectors, rows, unroll = map(int, code.split("-"))
        return (
            {1: 1.4, 2: 1, 4: 1.2}[vectors]
            * {2: 1.3, 4: 1, 6: 0.9, 8: 0.8}[rows]
            * (0.9 if unroll == 2 else 1)
        )

    record = search(store, Stopwatch(speed), 14).entry.record
    assert (record.code, record.ratio) == ("2-8-2", pytest.approx(0.72, abs=1e-3))


def test_wrong_crashing_lucky_and_barely_faster_schedules_are_not_kept(store):
    def speed(code, rounds):
        lucky = 0.5 if rounds < 10 else 1.0
        return {"2-6-1": "wrong", "2-8-1": "crash", "1-4-1": lucky, "4-4-1": 0.98}.get(code, 1.0)

    found = search(store, Stopwatch(speed), 100)
    assert (found.measured, found.entry.record) == (29, None)
    failed = {Kernel().code(t.decisions) for t in store.trials(HARDWARE, ENTRY.identity) if t.ratio is None}
    assert len(failed) == 2


def test_a_search_that_loses_its_board_keeps_its_trials_and_resumes(store):
    def failing(code, rounds):
        if len(store.trials(HARDWARE, ENTRY.identity)) >= 4:
            raise MachineError("the board is gone")
        return 1.0

    with pytest.raises(MachineError, match="the board is gone"):
        search(store, Stopwatch(failing), 25)
    before = [trial.decisions for trial in store.trials(HARDWARE, ENTRY.identity)]
    stopwatch = Stopwatch(lambda code, rounds: 1.0)
    assert search(store, stopwatch, 25).measured == 25 - len(before) < 25
    assert not {Kernel().compile(Kernel().decide(lambda n, o, d, b=b: b[n])) for b in before} & set(
        stopwatch.built
    )


def test_results_agree_only_up_to_rounding():
    floats, integers = np.linspace(-5, 5, 400, dtype=np.float32), np.arange(400).astype(np.uint8)
    assert agrees(floats + np.float32(1e-5), floats)
    assert not agrees(np.where(floats == 5, np.float32(4.99), floats), floats)
    assert not agrees(np.where(floats == 5, np.float32("nan"), floats), floats)
    assert agrees(np.where(integers == 200, integers + 1, integers), integers)
    assert not agrees(np.where(integers == 200, integers + 2, integers), integers)
    assert not agrees(integers | 1, integers)


def test_a_job_that_dies_or_hangs_fails_alone():
    done, died, hung = isolated([lambda: 7, lambda: os._exit(9), lambda: time.sleep(600)], 3)
    assert done == 7
    assert "crashed" in died.reason
    assert "took over" in hung.reason
