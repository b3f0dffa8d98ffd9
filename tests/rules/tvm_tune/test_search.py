"""The search's decisions, on a made-up kernel whose times are known exactly."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import s_tir, te

from modelbuild.api import MachineError, Records
from modelbuild_rules.shared.schedules.entries import Effort, Entry, Hardware
from modelbuild_rules.tvm_tune.duels import SCREENING_ROUNDS
from modelbuild_rules.tvm_tune.isolation import Failure, isolated
from modelbuild_rules.tvm_tune.model_search import ModelSearch
from modelbuild_rules.tvm_tune.progress import Progress
from modelbuild_rules.tvm_tune.search import KernelSearch, agrees
from modelbuild_rules.tvm_tune.space import Experience, Space, alternatives, starting_from
from modelbuild_rules.tvm_tune.stopwatch import Run
from modelbuild_rules.tvm_tune.store import NAMESPACE, Store

HARDWARE = Hardware(name="board", triple="t", cpu="c", features=(), cores=2, cuda=None, tvm="0")
ENTRY = Entry(name="kernel", kernel="k", rule="r", rule_seconds=1, trial_seconds=1)
RULE = "2-4-1"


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
    found = progress(store, trials)
    KernelSearch(found, 0, stopwatch).run()
    return found


def progress(store, trials, name="k", shapes=None, seconds=0):
    entry = store.entry(HARDWARE, (name, "r")) or ENTRY.but(kernel=name, name=shapes or name)
    return Progress(Kernel(), entry, Effort(trials=trials, seconds=seconds), store, HARDWARE)


class Model:
    """`speed(name, codes, rounds)` gives a layer's time, given each kernel's code, or 'crash'."""

    layers = ("a", "b", "c", "a", "")

    def __init__(self, speed):
        self.speed, self.variants = speed, []

    def keep(self, choices):
        return {name: Kernel().code(choices[name]) if name in choices else RULE for name in "abc"}

    def build(self, variants):
        self.variants += variants
        return list(map(self.keep, variants))

    def race(self, variants, rounds):
        times = [[self.speed(name, codes, rounds) for name in self.layers] for codes in variants]
        if any("crash" in each for each in times):
            return Failure("it crashed")
        return np.repeat(np.array(times, float)[:, None], rounds, 1)

    def search(self, store, trials, wrong=(), shapes=None, seconds=0):
        kernels = {name: progress(store, trials, name, shapes, seconds) for name in "abc"}

        def verify(tried):
            return [(name, Kernel().code(tried[name])) not in wrong for name in tried]

        self.proven = ModelSearch(self, kernels, {}, verify, time.monotonic()).run()
        stored = {name: store.entry(HARDWARE, (name, "r")) for name in kernels}
        assert stored == {name: each.entry for name, each in kernels.items()}
        return stored


def test_each_schedule_is_proposed_once_beginning_beside_the_rule():
    space, proposed = Space(Kernel().decide), []
    while batch := space.propose(2):
        proposed += batch
        for decisions in batch:
            space.observe(decisions, 1.1)
    assert len(proposed) == len(set(map(Kernel().code, proposed))) == (4 + 4 + 2) * 3 - 1
    assert space.rule.decisions not in proposed
    assert all(len(found.items() - space.rule.decisions.items()) == 1 for found in proposed[:2])


def test_where_a_model_overrules_the_rule_the_rules_own_schedule_is_a_candidate():
    space = Space(starting_from(Kernel().decide, {"vectors": 4, "rows": 4, "unroll": 1}))
    assert Kernel().code(space.rule.decisions) == "4-4-1"
    assert RULE in map(Kernel().code, space.propose(100))


def test_what_helped_other_kernels_is_tried_first():
    experience = Experience()
    for _ in range(3):
        space = Space(Kernel().decide, "product 8x8", experience)
        for decisions in space.propose(100):
            space.observe(decisions, 0.8 if decisions["unroll"] == 2 else 1.0)
    for name, is_alike in ("product 8x8", True), ("product 4x4", True), ("pool 8x8", False):
        assert (Space(Kernel().decide, name, experience).propose(1)[0]["unroll"] == 2) == is_alike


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


def test_in_a_model_a_kernel_is_charged_with_what_it_does_to_the_next(store):
    def speed(name, codes, rounds):
        """Alone, `b` is fastest with 8 rows. That costs `c` more, and 6 rows spare it something."""
        if name == "b":
            return {"2-8-1": 0.7, "2-6-1": 1.05, RULE: 1}.get(codes["b"], 1.5)
        return 1 + {"2-8-1": 0.5, "2-6-1": -0.25}.get(codes["b"], 0) * (name == "c")

    entries = Model(speed).search(store, 100)
    assert (entries["b"].record.code, entries["b"].record.ratio) == ("2-6-1", pytest.approx(0.8, abs=0.02))
    assert entries["a"].record is entries["c"].record is None
    assert [entry.spent.trials for entry in entries.values()] == [29] * 3


def test_in_a_model_neither_luck_nor_a_crash_nor_a_wrong_result_makes_a_record(store):
    def speed(name, codes, rounds):
        lucky = 0.5 if rounds == SCREENING_ROUNDS else 1
        return {"2-6-1": 0.1, "2-8-1": "crash", "1-4-1": lucky, "4-4-1": 0.993}.get(codes.get(name), 1)

    entries = Model(speed).search(store, 100, wrong=[(name, "2-6-1") for name in "abc"])
    assert [entry.record for entry in entries.values()] == [None] * 3


class NoisyModel(Model):
    """Every race moves each layer of each variant by a few percent, and every round by more."""

    def __init__(self, speed, seed):
        super().__init__(speed)
        self.generator = np.random.default_rng(seed)

    def race(self, variants, rounds):
        seconds = super().race(variants, rounds)
        lasting = self.generator.normal(0, 0.02, (len(variants), 1, len(self.layers)))
        return seconds * np.exp(lasting + self.generator.normal(0, 0.03, seconds.shape))


@pytest.mark.parametrize("seed", range(3))
def test_noise_neither_hides_a_gain_nor_adds_up_to_one(store, seed):
    def speed(name, codes, rounds):
        return 0.9 if name == "a" and codes["a"].endswith("-2") else 1

    gaining, *flat = (entry.record for entry in NoisyModel(speed, seed).search(store, 100).values())
    assert (gaining.decisions["unroll"], gaining.ratio) == (2, pytest.approx(0.9, abs=0.05))
    assert all(record is None or record.ratio > 0.94 for record in flat)


def test_the_noise_of_a_long_layer_does_not_drown_the_short_one_before_it(store):
    def speed(name, codes, rounds):
        return 0.9 if name == "b" and codes["b"].endswith("-2") else 30 if name == "c" else 1

    record = NoisyModel(speed, 0).search(store, 100)["b"].record
    assert (record.decisions["unroll"], record.ratio) == (2, pytest.approx(0.9, abs=0.06))


def test_one_slow_algorithm_does_not_keep_the_next_from_its_trial():
    def decide(choose):
        own = {name: choose(name, (1, 2, 4), 2) for name in ("vectors", "rows", "unroll")}
        return {"winograd": choose("winograd", (0, 53, 54, 55), 0), **own}

    space, tried = Space(decide), set()
    for _ in range(3):
        (decisions,) = space.propose(1)
        space.observe(decisions, 1.3)
        tried.add(decisions["winograd"])
    assert tried == {53, 54, 55}


def test_the_schedules_of_other_algorithms_count_toward_a_kernels_share():
    def decide(choose):
        way = choose("winograd", (0, 2, 24), 24)
        return {"winograd": way} | ({} if way == 24 else Kernel().decide(choose))

    assert (alternatives(Kernel().decide), alternatives(decide)) == (35, 72)


def test_wins_that_go_round_in_a_circle_do_not_add_up(store):
    class Fickle(Model):
        def race(self, variants, rounds):
            """Whatever races the leaders beats them, but for the rule's schedule."""
            seconds = super().race(variants, rounds)
            for own, codes in zip(seconds[1:], variants[1:], strict=True):
                own[:, 1] *= 0.95 if codes["b"] not in (RULE, variants[0]["b"]) else 1
            return seconds

    model = Fickle(lambda name, codes, rounds: 0.9 if name == "b" and codes["b"] != RULE else 1)
    assert model.search(store, 100)["b"].record.ratio == pytest.approx(0.9, abs=0.01)


class MoodyModel(Model):
    """Each race takes two seconds. `speed(code, is_busy)` is of `a`, on a host that changes every ten."""

    def __init__(self, speed, now, monkeypatch):
        super().__init__(lambda name, codes, _: speed(codes["a"], self.now // 10 % 2) if name == "a" else 1)
        self.now = now
        monkeypatch.setattr(time, "monotonic", lambda: self.now)

    def race(self, variants, rounds):
        self.now += 2
        return super().race(variants, rounds)


@pytest.mark.parametrize("start", range(0, 20, 5))
def test_finals_choose_the_finalist_that_is_best_on_average_within_the_budget(store, monkeypatch, start):
    def speed(code, is_busy):
        moody = {"2-8-1": (0.91, 1.05), "4-4-1": (1.05, 0.91)}
        return moody[code][is_busy] if code in moody else 0.95 if code.endswith("-2") else 1

    model = MoodyModel(speed, start, monkeypatch)
    entries = model.search(store, 0, seconds=80)
    record = entries["a"].record
    assert (record.decisions["unroll"], record.ratio) == (2, pytest.approx(0.95, abs=0.002))
    assert model.proven == ["a"]
    assert sum(entry.spent.seconds for entry in entries.values()) == pytest.approx(model.now - start, abs=0.1)
    assert model.now - start <= 3 * 80 * 1.05


def test_finals_overturn_what_won_while_the_host_was_quiet(store, monkeypatch):
    def speed(code, is_busy):
        if code == "2-8-1":
            return 1.2 if is_busy and model.now > 130 else 0.92
        return 1

    model = MoodyModel(speed, 0, monkeypatch)
    assert model.search(store, 0, seconds=80)["a"].record is None
    assert min(trial.ratio for trial in store.trials(HARDWARE, ("a", "r"))) < 0.93


def test_a_finalist_with_wrong_results_makes_no_record(store, monkeypatch):
    model = MoodyModel(lambda code, _: 0.95 if code == "2-4-2" else 1, 0, monkeypatch)
    assert model.search(store, 0, wrong=[("a", "2-4-2")], seconds=80)["a"].record is None
    assert model.proven == []


def test_kernels_that_are_not_neighbours_share_a_variant(store):
    model = Model(lambda name, codes, rounds: 1)
    model.layers = ("a", "b", "c")
    assert [entry.spent.trials for entry in model.search(store, 5).values()] == [5] * 3
    changed = ["".join(i for i, code in model.keep(each).items() if code != RULE) for each in model.variants]
    assert set(changed) == {"ac", "b"}


def test_kernels_of_equal_shapes_share_their_trials(store):
    model = Model(lambda name, codes, rounds: 0.8 if codes.get(name) == "4-2-4" else 1)
    entries = model.search(store, 100, shapes="8x8").values()
    assert [entry.record.code for entry in entries] == ["4-2-4"] * 3
    assert 29 <= sum(entry.spent.trials for entry in entries) < 2 * 29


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


def test_a_child_has_threads_though_its_parent_has_used_tvms():
    source = te.placeholder((64,), "float32")
    schedule = s_tir.Schedule(
        te.create_prim_func([source, te.compute((64,), lambda i: source[i] + 1, "more")])
    )
    schedule.parallel(*schedule.get_loops("more"))
    library = tvm.compile(schedule.mod, "llvm")

    def total():
        tvm.get_global_func("runtime.config_threadpool")(-3, 2, [str(n) for n in os.sched_getaffinity(0)])
        given, result = (tvm.runtime.tensor(np.zeros(64, "float32")) for _ in range(2))
        library(given, result)
        return result.numpy().sum()

    assert isolated([lambda: [total(), *isolated([total], 20)]], 40) == [[64, 64]]
