"""A table that has clusters, queries for it, and the recall of a served model's answers."""

import numpy as np

from benchmarks.tables import towers
from gausscore import Gaussian
from tests.callers import eventually

ROWS, DIMENSION = 70_000, 16


def items(count=ROWS):
    return towers(count, 1, DIMENSION, topics=300, looseness=0.4)


def queries(count, seed):
    return towers(count, 100 + seed, DIMENSION, topics=300, looseness=0.4)


def unclustered(count, seed):
    random = np.random.default_rng(seed)
    return Gaussian(random.normal(size=(count, DIMENSION)), random.uniform(0.5, 1.5, (count, DIMENSION)))


def recall(found, exact):
    """The mean share of the exact answers that were found. Each of those must have its exact score."""
    shares = []
    for ids, scores, true_ids, true_scores in zip(found.ids, found.scores, exact.ids, exact.scores, strict=True):
        _, places, true_places = np.intersect1d(ids, true_ids, return_indices=True)
        assert len(set(ids)) == len(ids) == len(true_ids)
        np.testing.assert_array_equal(scores[places], true_scores[true_places])
        shares.append(len(places) / len(true_ids))
    return np.mean(shares)


def counted(server, search):
    return server.metric("gausscore_recall_queries_total", search=search)


def until_approximate(server, ask):
    """Call `ask(seed)` with new seeds until the server answers from the clusters."""
    before, seeds = counted(server, "approximate"), iter(range(1000, 10**6))
    eventually(lambda: ask(next(seeds)) and counted(server, "approximate") > before, 120)


def when_approximate(measure):
    """The first recall below 1 that is measured. The server answers exactly for a while if its checks surprise it."""
    return eventually(lambda: (found := measure()) < 1 and found)
