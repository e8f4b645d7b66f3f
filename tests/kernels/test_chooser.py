"""`PathChooser`, with made-up times."""

import numpy as np
import pytest

from gausscore_server.index.screen.chooser import PathChooser


@pytest.fixture
def run():
    """Make calls whose two ways take so many seconds, or as a function of the call says; return their ways."""
    race = PathChooser()

    def calls(count, times):
        ways = []
        for call in range(count):
            ways.append(way := race.choose())
            race.record(way, (times(call) if callable(times) else times)[way])
        return ways

    return calls


@pytest.mark.parametrize(("times", "faster"), [((1, 3), 0), ((3, 1), 1)])
def test_both_ways_are_tried_and_then_the_faster_leads(run, times, faster):
    ways = run(64, times)
    assert ways[:2] == [0, 1]
    assert [call for call, way in enumerate(ways[2:], 3) if way != faster] == [3, 6, 12, 24, 48]


@pytest.mark.parametrize(("slower", "calls"), [(3, 960), (8, 4000)])
def test_a_much_slower_way_costs_under_five_percent(run, slower, calls):
    times = (slower, 1)
    assert 1 < sum(times[way] for way in run(calls, times)) / calls < 1.05


def test_a_way_that_was_unlucky_at_first_soon_wins(run):
    run(2, (100, 2))
    assert run(30, (1, 2)).count(1) < 7


def test_a_close_second_is_retried_often(run):
    assert run(600, (1, 1.1)).count(1) in range(100, 130)


@pytest.mark.parametrize("stalled", range(44, 51))
def test_one_stall_does_not_unseat_the_leader(run, stalled):
    assert run(70, lambda call: (1000 if call == stalled else 1, 2))[50:].count(1) <= 2


def test_a_leader_that_stays_slow_is_dropped(run):
    run(100, (1, 2))
    assert run(200, (3, 2))[100:].count(0) < 10


def test_the_faster_way_leads_through_noise_and_a_drift_far_larger_than_its_lead(run):
    random = np.random.default_rng(0)
    speeds = np.exp(np.sin(np.arange(2000) / 20) + random.normal(0, 0.15, 2000))
    assert run(2000, lambda call: (speeds[call], 1.3 * speeds[call])).count(1) < 200
