"""`cache stats` and `cache gc`, and the limit that builds keep to."""

import json

import pytest


@pytest.fixture
def three(workspace):
    """Three targets of 100 KB each, built in order."""
    for name in "abc":
        workspace.command(name, f"yes {name} | head -c 100000 > ${{out}}/result")
    for name in "abc":
        workspace.build(f"//:{name}")
    return workspace


def stale(workspace):
    return {label for label, status in workspace.build("-n", "//...").statuses.items() if status == "stale"}


def test_gc_evicts_the_least_recently_used(three):
    stats = json.loads(three.run("cache", "stats", "--json").stdout)
    assert (stats["results"], stats["bytes"], stats["limit"]) == (3, 300_000, 20 * 10**9)
    three.build("//:a")
    three.run("cache", "gc", "--max-age", "1h")
    assert stale(three) == set()
    three.run("cache", "gc", "--max-size", "250 KB")
    assert stale(three) == {"//:b"}
    three.run("cache", "gc", "--max-age", "0")
    assert len(stale(three)) == 3
    assert "such as '500 MB'" in three.run("cache", "gc", "--max-size", "much", code=2).stderr


def test_a_build_keeps_to_the_limit_but_spares_its_own(three):
    three.command("d", "sleep 2.1; yes d | head -c 100000 > ${out}/result")
    three.build("//:d")
    three.command("e", "yes e | head -c 100000 > ${out}/result")
    three.build("//:e", env={"MODELBUILD_CACHE_LIMIT": "50KB"})
    assert {"//:a", "//:b", "//:c"} <= stale(three) <= {"//:a", "//:b", "//:c", "//:d"}
