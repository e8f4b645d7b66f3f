"""Choosing a depth from checked queries, on made-up queries whose true recall at each depth is known."""

import numpy as np
import pytest

from gausscore_server.engine.queries.recall.calibration import DEPTHS, EXACT, WINDOW, Calibration


def missed_share(hardness):
    return np.minimum(1, hardness / np.array(DEPTHS) ** 1.5)


def add(calibration, random, count, hardness, k=10, level=EXACT):
    misses = (random.random((count, k, 1)) < missed_share(hardness)).mean(1)
    return calibration.add(random.integers(1 << 62, size=count), misses, level)


@pytest.mark.parametrize(("k", "recall"), [(10, 0.9), (10, 0.99), (1, 0.99), (100, 0.999)])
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
    assert [calibration.add(np.arange(20) % 5, np.zeros((20, EXACT)), EXACT) for _ in range(30)] == [5] + [0] * 29
    assert calibration.level(0.99) == EXACT
    calibration.add(np.arange(100), np.zeros((100, EXACT)), EXACT)
    assert calibration.level(0.9) < calibration.level(0.99) < calibration.level(0.9999) == EXACT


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
