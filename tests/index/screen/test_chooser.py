"""`PathChooser`, with made-up times."""

import numpy as np
import pytest

from gausscore_server.index.screen.chooser import PathChooser


@pytest.fixture
def run():
    """Make calls whose two paths take so many seconds, or as a function of the call says; return their paths."""
    chooser = PathChooser()

    def calls(count, times):
        paths = []
        for call in range(count):
            paths.append(path := chooser.choose())
            chooser.record(path, (times(call) if callable(times) else times)[path])
        return paths

    return calls


@pytest.mark.parametrize(("times", "faster"), [((1, 3), 0), ((3, 1), 1)])
def test_both_paths_are_tried_and_then_the_faster_takes_most_calls(run, times, faster):
    paths = run(64, times)
    assert set(paths[:4]) == {0, 1}
    assert paths.count(faster) > 0.8 * len(paths)


@pytest.mark.parametrize("slower", [1.1, 3, 8])
def test_retrying_the_slower_path_costs_a_few_percent_in_the_long_run_and_never_stops(run, slower):
    times = (slower, 1)
    paths = run(10_000, times)
    assert sum(times[path] for path in paths) / len(paths) < 1.05
    assert 0 in paths[-2000:]


def test_a_path_that_was_unlucky_at_first_soon_wins(run):
    run(2, (100, 2))
    assert run(30, (1, 2)).count(0) > 15


def test_a_close_second_is_retried_more_often_than_a_distant_one(run):
    close = run(1000, (1, 1.1)).count(1)
    run(1000, (1, 8))
    assert close > 2 * run(1000, (1, 8)).count(1)


@pytest.mark.parametrize("stalled", range(44, 51))
def test_one_stall_does_not_change_the_choice(run, stalled):
    assert run(70, lambda call: (1000 if call == stalled else 1, 2))[50:].count(0) > 15


def test_a_path_that_becomes_the_slower_is_given_up(run):
    run(100, (1, 2))
    assert run(1000, (3, 2))[500:].count(1) > 450


def test_the_faster_path_wins_through_noise_and_a_drift_far_larger_than_its_advantage(run):
    random = np.random.default_rng(0)
    speeds = np.exp(np.sin(np.arange(2000) / 20) + random.normal(0, 0.15, 2000))
    assert run(2000, lambda call: (speeds[call], 1.3 * speeds[call])).count(0) > 1600
