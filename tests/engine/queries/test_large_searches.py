"""Top-k with huge lists or a huge k: the answers, the memory reserved for them, and the thread that sorts them."""

import threading
import tracemalloc

import numpy as np
import pytest

from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.kernels import keys
from gausscore_server.ops import lists
from tests.graphs import Graph

ENTITIES, HUB = 600_000, 400_000
EVEN = np.arange(0, ENTITIES, 2)
SEARCHES = {
    "a hub": {},
    "a hub with exclude": {"exclude": [ENTITIES - 1]},
    "a huge k": {"k": 150_000, "exclude": [ENTITIES - 1]},
    "a huge k that is more than is left": {"k": ENTITIES, "candidates": EVEN},
    "shared candidates": {"candidates": np.tile(EVEN, 3), "exclude": EVEN[::3]},
    "own candidates": {"candidates": [EVEN, EVEN[::-1]], "k": 70_000},
    "a shared exclude": {"exclude": EVEN},
    "own excludes": {"exclude": [EVEN, EVEN[::-1]]},
}


@pytest.fixture(scope="module")
def model(inside):
    """The query (0, 0) has the first HUB entities as its known answers."""
    graph = Graph.random(entities=ENTITIES, dimension=2, twins=1000)
    graph.known = np.column_stack([np.zeros((HUB, 2), int), np.arange(HUB)])
    return graph.put(inside, "hub")


@pytest.fixture(scope="module")
def scores(model):
    return model.score([[0], [1]], 0, np.arange(ENTITIES))


@pytest.fixture(scope="module")
def orders(scores):
    return np.argsort(-scores, axis=1, kind="stable")


@pytest.mark.parametrize("options", SEARCHES.values(), ids=SEARCHES)
def test_a_large_search_is_exact_reserves_its_memory_and_sorts_on_a_worker(model, scores, orders, options, monkeypatch):
    reserved, sorted_ids, reserve = [], [0], Ticket.reserve_working

    def noted(function):
        def call(values, *others):
            if threading.current_thread().name == "gausscore-compute":
                sorted_ids.append(values.size)
            return function(values, *others)

        return call

    monkeypatch.setattr(Ticket, "reserve_working", lambda ticket, size: reserved.append(size) or reserve(ticket, size))
    monkeypatch.setattr(lists, "distinct", noted(lists.distinct))
    monkeypatch.setattr(keys, "of", noted(keys.of))
    tracemalloc.start()
    try:
        best = model.top_k(heads=[0, 1], relations=0, **options)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * sum(reserved) + 2_000_000
    finally:
        tracemalloc.stop()
    assert max(sorted_ids) < 100_000
    for head, order in enumerate(orders):
        allowed = np.full(ENTITIES, "candidates" not in options)
        allowed[np.ravel(options.get("candidates", 0))] = True
        allowed[np.ravel(options.get("exclude", np.empty(0, int)))] = False
        allowed[:HUB] &= head != 0
        expected = order[allowed[order]][: options.get("k", 10)]
        assert np.array_equal(best.ids[head], expected)
        assert np.array_equal(best.scores[head], scores[head, expected])


def test_a_list_of_many_slices_is_scored_between_short_and_empty_ones(model, scores):
    heads, candidates = [1, 0, 1, 0], [[5], [], EVEN, [7, 7]]
    found = model.score_candidates(heads=heads, relations=0, candidates=candidates)
    for row, head, ids in zip(found, heads, candidates, strict=True):
        assert np.array_equal(row, scores[head, ids])


def test_a_ranking_filters_a_hub_and_counts_negatives_of_many_slices(model, scores):
    target, rivals = scores[0, 3], scores[0, HUB:]
    report = model.evaluate([[0, 0, 3]], side="tail")
    assert report.tail.pessimistic_ranks.tolist() == [1 + (rivals >= target).sum()]
    report = model.evaluate([[0, 0, 3]], side="tail", tail_negatives=EVEN[None])
    assert report.tail.pessimistic_ranks.tolist() == [1 + (rivals[::2] >= target).sum()]
