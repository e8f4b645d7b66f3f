"""`Race`, against a clock that moves only as the two ways say."""

from types import SimpleNamespace

import pytest

from gausscore_server.kernels import race


@pytest.fixture
def run(monkeypatch):
    """Make calls whose two ways take so many seconds a unit of work; return the way that each took."""
    clock, runner = SimpleNamespace(now=0.0), race.Race()
    monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def calls(count, rates, kind="scan", work=1):
        def take(way):
            clock.now += rates[way] * work
            return way

        return [runner.run(kind, work, (lambda: take(0), lambda: take(1))) for _ in range(count)]

    calls.race = runner
    return calls


@pytest.mark.parametrize(("rates", "faster"), [((1, 3), 0), ((3, 1), 1)])
def test_both_ways_are_tried_and_then_the_faster_leads(run, rates, faster):
    ways = run(64, rates)
    assert ways[:2] == [0, 1]
    assert [call for call, way in enumerate(ways[2:], 3) if way != faster] == [3, 6, 12, 24, 48]
    assert run.race.leader == faster


def test_a_way_three_times_slower_costs_under_five_percent(run):
    rates = (3, 1)
    assert 1 < sum(rates[way] for way in run(960, rates)) / 960 < 1.05


def test_a_way_that_was_unlucky_at_first_wins_at_its_next_try(run):
    run(2, (100, 2))
    assert run(3, (1, 2)) == [0, 0, 0]


def test_a_close_second_is_retried_often(run):
    assert run(600, (1, 1.1)).count(1) in range(100, 130)


def test_one_stall_does_not_unseat_the_leader(run):
    run(25, (1, 2))
    assert run(1, (1000, 2)) + run(5, (1, 2)) == [0] * 6


def test_a_leader_that_stays_slow_is_soon_dropped(run):
    run(25, (1, 2))
    assert run(10, (5, 2))[5:] == [1] * 5


def test_each_kind_of_call_has_its_own_leader(run):
    run(25, (1, 2), "ranks")
    run(25, (2, 1), "top")
    assert run(3, (1, 2), "ranks") + run(3, (2, 1), "top") == [0, 0, 0, 1, 1, 1]


def test_calls_are_compared_by_their_time_for_each_unit_of_work(run):
    run(1, (1, 2), work=1000)
    assert run(4, (1, 2), work=1) == [1, 1, 0, 0]
