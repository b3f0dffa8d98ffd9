"""How a budget is shared among kernels."""

from hypothesis import given, settings
from hypothesis import strategies as st

from modelbuild_rules.shared.schedules.entries import Effort, Entry
from modelbuild_rules.tvm_tune.budget import Claim, share

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
times = st.lists(st.floats(1e-6, 1e-2), min_size=1, max_size=6)


def claim(seconds, calls=1, alternatives=1000):
    entry = Entry(name="k", kernel="k", rule="r", rule_seconds=seconds, trial_seconds=0.5)
    return Claim(entry.but(spent=Effort(seconds=0.5)), calls, alternatives)


def tune(budget, claims):
    """The trials that each kernel gets, and the claims as a finished run leaves them."""
    shares = share(budget, claims)
    counts, after = [], []
    for before, limit in zip(claims, shares.limits, strict=True):
        spent = before.entry.spent
        count = 0
        if limit:
            count = (
                limit.trials - spent.trials if limit.trials else round((limit.seconds - spent.seconds) / 0.5)
            )
        spent = Effort(trials=spent.trials + count, seconds=spent.seconds + 0.5 * count)
        entry = before.entry.but(spent=spent, settled=before.entry.settled.most(shares.settled))
        counts.append(count)
        after.append(Claim(entry, before.calls, before.alternatives))
    return counts, after


def test_trials_go_where_the_time_goes():
    counts, _ = tune(Effort(trials=40), [claim(3e-3), claim(2.5e-4, calls=4), claim(1e-6), claim(0)])
    assert counts == [30, 10, 0, 0]


def test_a_small_space_passes_its_share_on():
    assert tune(Effort(trials=20), [claim(1.0, alternatives=3), claim(1e-3)])[0] == [3, 17]


def test_seconds_include_the_survey_and_the_first_limit_ends_it():
    claims = [claim(1e-3), claim(1e-3)]
    assert tune(Effort(seconds=5), claims)[0] == [4, 4]
    assert tune(Effort(trials=2, seconds=5), claims)[0] == [1, 1]
    counts, after = tune(Effort(trials=20, seconds=5), claims)
    assert counts == [4, 4]
    assert tune(Effort(trials=20), after)[0] == [6, 6]


@quick
@given(times, st.integers(1, 50), st.integers(0, 50))
def test_a_larger_budget_adds_only_the_difference(seconds, first, more):
    counts, after = tune(Effort(trials=first), [claim(s) for s in seconds])
    assert sum(counts) == first
    assert sum(tune(Effort(trials=first + more), after)[0]) == more
    assert sum(tune(Effort(trials=max(1, first - more)), after)[0]) == 0


@quick
@given(times, st.floats(1e-6, 1e-2), st.integers(1, 50))
def test_after_an_edit_only_the_new_kernel_is_tuned(seconds, replacement, trials):
    _, after = tune(Effort(trials=trials), [claim(s) for s in [*seconds, 1e-4]])
    kept = after[:-1]
    counts, after = tune(Effort(trials=trials), [*kept, claim(replacement)])
    if any(before.entry.spent.trials for before in kept):
        assert not any(counts[:-1])
    assert sum(tune(Effort(trials=trials), after)[0]) == 0


def test_a_new_kernel_gets_its_share_beside_kernels_that_had_a_larger_budget():
    _, after = tune(Effort(trials=100), [claim(1e-3)])
    assert tune(Effort(trials=10), [*after, claim(1e-3)])[0] == [0, 5]


def test_a_new_kernel_too_small_for_a_share_still_gets_a_trial():
    _, after = tune(Effort(trials=10), [claim(1e-3)])
    assert tune(Effort(trials=10), [*after, claim(1e-7)])[0] == [0, 1]
