"""Choosing a depth from checked queries, on made-up queries whose true recall at each depth is known."""

import numpy as np
import pytest

from gausscore_server.engine.queries.recall.calibration import DEPTHS, EXACT, WINDOW, Calibration


def missed_share(hardness):
    return np.minimum(1, hardness / np.array(DEPTHS) ** 1.5)


def add(calibration, random, count, hardness, k=10, level=EXACT):
    misses = (random.random((count, k, 1)) < missed_share(hardness)).mean(1)
    calibration.add(random.integers(1 << 62, size=count), misses, level)


@pytest.mark.parametrize(("k", "recall"), [(10, 0.9), (10, 0.99), (1, 0.99), (100, 0.995)])
def test_the_chosen_depth_seldom_falls_short_and_is_not_much_too_great(k, recall):
    random, hardness, missed = np.random.default_rng(0), 100 * (1 - recall), []
    for _ in range(40):
        add(calibration := Calibration(k), random, WINDOW, hardness, k)
        missed.append(missed_share(hardness)[calibration.level(recall)] / (1 - recall))
    assert np.mean(np.array(missed) > 1) <= 0.05
    assert np.median(missed) > 0.2


def test_a_few_queries_are_no_evidence_however_often_they_are_asked():
    calibration = Calibration(10)
    assert calibration.level(0.5) == EXACT
    for _ in range(30):
        calibration.add(np.arange(20) % 5, np.zeros((20, EXACT)), EXACT)
    assert calibration.level(0.99) == EXACT
    calibration.add(np.arange(100), np.zeros((100, EXACT)), EXACT)
    assert calibration.level(0.9) < calibration.level(0.99) < calibration.level(0.9999) == EXACT


def test_a_popular_query_weighs_as_much_as_it_is_asked():
    """It is a fifth of the traffic, and misses everything below level 12. No other query misses anything."""
    calibration, is_popular = Calibration(10), np.arange(1000) % 5 == 0
    calibration.add(np.where(is_popular, 0, np.arange(1000)), is_popular[:, None] * (np.arange(EXACT) < 12.0), EXACT)
    assert calibration.level(0.7) < calibration.level(0.95) == 12


@pytest.mark.parametrize("hardness", [3, 10, 1000])
def test_harder_queries_soon_make_it_read_more_up_to_everything(hardness):
    random = np.random.default_rng(0)
    add(calibration := Calibration(10), random, WINDOW, 0.3)
    for _ in range(8):
        add(calibration, random, 16, hardness, level=calibration.level(0.99))
    assert np.append(missed_share(hardness), 0)[calibration.level(0.99)] <= 0.01


def test_steady_queries_are_seldom_taken_for_a_shift():
    random, sizes = np.random.default_rng(0), []
    add(calibration := Calibration(10), random, WINDOW, 0.5)
    for _ in range(300):
        add(calibration, random, 8, 0.5, level=calibration.level(0.99))
        sizes.append(len(calibration))
    assert (np.diff(sizes) < 0).sum() <= 1
