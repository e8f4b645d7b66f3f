"""The short form of the stateful test."""

from tests.stateful.machine import WRITES, run


def test_random_writes_survive_a_kill_and_a_torn_journal(tmp_path):
    counts = run(tmp_path, seed=1, kills=1, writes=40)
    assert counts.keys() >= {*WRITES, "kill", "torn journal"}
