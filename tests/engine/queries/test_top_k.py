import tracemalloc

import numpy as np
import pytest
from hypothesis import strategies as st

from tests import oracle
from tests.graphs import GRAPHS, SEEDS, Graph, answers, for_all, in_order

SIDES = ("head", "relation", "tail")
LISTS = st.sampled_from([None, "shared", "own"])


def _queries(graph, triples, side):
    keys = graph.triple_keys(triples)
    return {f"{name}s": keys[:, i] for i, name in enumerate(SIDES) if name != side}


def _lists(random, kind, queries, count):
    """A list for each query, and whether they are one."""
    if kind is None:
        return None
    lists = [random.integers(count, size=random.integers(count + 3)) for _ in range(queries)]
    return lists if kind == "own" else lists[:1] * queries


def _check_search(graph, model, triples, side, k, kinds, exclude_known, seed=0):
    random, count = np.random.default_rng(seed), graph.counts[SIDES.index(side)]
    candidates, exclude = (_lists(random, kind, len(triples), count) for kind in kinds)
    options = {}
    for name, lists, kind in zip(("candidates", "exclude"), (candidates, exclude), kinds, strict=True):
        if kind:
            keys = [graph.keys(ids, side == "relation") for ids in lists]
            options[name] = keys if kind == "own" else keys[0]
    best = model.top_k(**_queries(graph, triples, side), k=k, exclude_known=exclude_known, **options)
    assert len(best.ids) == len(triples)
    for i, scores in enumerate(graph.served(model, triples, side)):
        allowed = set(candidates[i] if candidates else range(count)) - set(exclude[i] if exclude else ())
        if exclude_known and graph.known is not None:
            allowed -= answers(graph.known, triples[i], side)
        expected = oracle.top_k(scores, k, allowed)
        assert list(best.ids[i]) == expected
        assert np.array_equal(best.scores[i], scores[expected])
        if graph.entity_labels:
            assert list(best.labels[i]) == list(graph.keys(expected, side == "relation"))


def test_top_k_matches_a_sort_of_the_allowed_answers(device_client):
    ks = st.sampled_from([4, 1, 2**40])

    @for_all(device_client, GRAPHS, st.sampled_from(SIDES[::-1]), ks, st.tuples(LISTS, LISTS), st.booleans(), SEEDS)
    def _(graph, side, k, kinds, include_known, seed):
        triples = graph.triples(4) if graph.known is None else graph.known[:4]
        _check_search(graph, graph.put(device_client), triples, side, k, kinds, not include_known, seed)


@pytest.mark.parametrize("candidates", [None, "shared", "own"])
@pytest.mark.parametrize("exclude", [None, "shared", "own"])
@pytest.mark.parametrize("side", ["tail", "relation"])
def test_a_call_too_large_to_batch_follows_the_same_rules(client, candidates, exclude, side):
    graph = Graph.random(relations=6, known=12, twins=3, inverse_relations=True)
    _check_search(graph, graph.put(client), np.tile(graph.known, (6, 1)), side, 3, (candidates, exclude), True)


def test_top_2_of_a_worked_example(device_client):
    best = in_order([0, 1, 2, 9, 3]).put(device_client).top_k(heads=0, relations=0, k=2)
    assert (best.ids[0].tolist(), best.labels) == ([3, 4], None)


def test_a_large_k_gives_only_what_is_left_with_lower_ids_first(device_client):
    model = in_order([1, 5, 5, 0, 5], known=[[0, 0, 2]]).put(device_client)
    assert model.top_k(heads=0, relations=0, k=99, exclude=[3]).ids[0].tolist() == [1, 4, 0]
    assert model.top_k(heads=0, relations=0, k=99, exclude_known=False).ids[0].tolist() == [1, 2, 4, 0, 3]


@pytest.mark.parametrize("k", [10, 700, 30_000])
def test_lists_merge_across_the_slices_of_a_long_scan(client, k):
    graph = Graph.random(entities=20_000, dimension=128, twins=10_000)
    model, (heads, relations, _) = graph.put(client), graph.triples(40).T
    scores = model.score(heads[:, None], relations[:, None], range(20_000))
    expected = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    assert np.array_equal(model.top_k(heads=heads, relations=relations, k=k).ids, expected)


@pytest.mark.parametrize("candidates", [None, range(0, 30_000, 2)])
@pytest.mark.parametrize("queries", [65, 100])
def test_a_long_list_is_excluded_from_few_queries_as_from_many(client, queries, candidates):
    graph = Graph.random(entities=30_000)
    model, asked = graph.put(client), {"heads": [7] * queries, "relations": 0, "candidates": candidates}
    order = model.top_k(**asked, k=405).ids[0]
    assert np.array_equal(model.top_k(**asked, k=5, exclude=order[:400]).ids, [order[400:]] * queries)


def test_a_long_list_to_exclude_takes_no_memory_for_each_row_of_a_large_table(inside):
    model = Graph.random(entities=1_000_000, dimension=1).put(inside, "tall")
    tracemalloc.start()
    try:
        model.top_k(heads=[7] * 65, relations=0, exclude=range(300))
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


def test_a_target_is_in_the_top_k_exactly_when_its_rank_is_at_most_k(device_client):
    graph = Graph.random(known=30)
    fresh = [each for each in graph.triples(40, 7) if each[2] not in answers(graph.known, each, "tail")]
    triples = np.array(list({(h, r): (h, r, t) for h, r, t in fresh}.values()))
    model = graph.put(device_client)
    best = model.top_k(heads=triples[:, 0], relations=triples[:, 1], k=4)
    hits = [target in ids for target, ids in zip(triples[:, 2], best.ids, strict=True)]
    assert hits == list(model.evaluate(triples, side="tail").tail.ranks <= 4)
    assert 0 < sum(hits) < len(hits)


@pytest.mark.parametrize(("side", "kind"), [("head", None), ("tail", "shared"), ("tail", "own")])
def test_hard_negatives_leave_out_the_answers_of_the_model_and_of_the_batch(device_client, side, kind):
    graph = Graph.random(entities=7, relations=1, known=9, labelled=True)
    model, triples = graph.put(device_client), graph.triples(12, 5)
    lists = _lists(np.random.default_rng(0), kind, 12, 7)
    candidates = lists[0] if kind == "shared" else lists
    hard = model.hard_negatives(graph.triple_keys(triples), side=side, k=2, candidates=candidates)
    for i, scores in enumerate(graph.served(model, triples, side)):
        wrong = set(lists[i] if lists else range(7)) - answers([*graph.known, *triples], triples[i], side)
        assert list(hard.ids[i]) == oracle.top_k(scores, 2, wrong)
        assert list(hard.labels[i]) == list(graph.keys(hard.ids[i]))


def test_a_batch_of_one_hub_does_not_send_its_answers_once_for_each_triple(client):
    graph = Graph.random(entities=20_002, dimension=1)
    triples = np.column_stack([np.zeros((20_000, 2), int), np.arange(20_000)])
    hard = graph.put(client).hard_negatives(triples, k=5, candidates=range(19_990, 20_002))
    assert np.array_equal(np.sort(hard.ids), np.tile([20_000, 20_001], (20_000, 1)))
