"""A journal gives back what was put in it, and after damage nothing else."""

import random

import pytest

from modelbuild.system.journal import Journal

KEYS = ["plain", "two words", "größe", "tab\there", "line\nbreak", '"quoted"', "not \udcff utf-8"]


def contents(path):
    journal = Journal(str(path))
    return {key: journal.get(key) for key in journal}


def fill(path, count):
    """Gives every entry that was ever set."""
    journal, generator, ever = Journal(str(path)), random.Random(0), set()
    for number in range(count):
        key, value = generator.choice(KEYS) + str(number % 9), generator.choice(["", f"value {number}"])
        journal.set(key, value)
        journal.compact()
        ever.add((key, value))
    assert contents(path) == {key: journal.get(key) for key in journal} != {}
    return ever


def test_a_journal_holds_the_latest_values_and_stays_small(tmp_path):
    path, generator, expected = tmp_path / "journal", random.Random(0), {}
    for _ in range(20):
        journal = Journal(str(path))
        for _ in range(200):
            key = generator.choice(KEYS) + str(generator.randrange(20))
            expected[key] = generator.choice(["", str(generator.random())])
            journal.set(key, expected[key])
        journal.compact()
        assert contents(path) == {key: value for key, value in expected.items() if value}
    assert path.read_bytes().count(b"\n") < 1000


@pytest.mark.parametrize("count", [12, 510], ids=["appended", "compacted"])
def test_damage_at_any_byte_invents_nothing_and_spoils_no_later_entry(tmp_path, count):
    path = tmp_path / "journal"
    ever, whole = fill(path, count), path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            survivors = contents(path)
            assert survivors.items() <= ever
            Journal(str(path)).set("later", "entry")
            assert contents(path) == {**survivors, "later": "entry"}
