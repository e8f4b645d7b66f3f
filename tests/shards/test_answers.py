"""Two and three ranks answer as one process does, bit for bit. That one is tested against the oracle."""

from functools import partial

import numpy as np
import pytest

from benchmarks import wn18rr as data
from gausscore import Gaussian
from tests import clustered, oracle
from tests.callers import calling, eventually
from tests.copies import follow_random_changes
from tests.graphs import Graph

GRAPHS = {
    "fewer entities than ranks": {"entities": 1},
    "a rank without rows": {"entities": 1025, "known": 300, "similarity": "expected_likelihood", "scale": -2.0},
    "ties across ranks": {"entities": 9000, "twins": 8993, "dimension": 300, "known": 3000, "labelled": True},
    "relations on several ranks": {"entities": 3500, "relations": 1100, "inverse_relations": True, "known": 3000},
}


def answers(model, counts):
    """The outcome of each kind of call, as arrays."""
    random = np.random.default_rng(0)
    triples = random.integers(counts, size=(70, 3))
    heads, relations, tails = triples.T
    some, each = random.integers(counts[0], size=900), list(random.integers(counts[0], size=(70, 30)))
    yield model.score(heads, relations, tails)
    yield model.score(heads[:, None], relations[0], some)
    yield from model.score_candidates(tails=tails, relations=relations, candidates=each)
    for best in (
        model.top_k(heads=heads[:1], relations=relations[:1], k=5),
        model.top_k(heads=heads, relations=relations, k=1500),
        model.top_k(heads=heads, relations=relations, k=3, exclude=[np.arange(min(40, counts[0]))] * 70),
        model.top_k(tails=tails, relations=relations, candidates=some, exclude=each),
        model.top_k(heads=heads, tails=tails),
        model.hard_negatives(triples, side="head"),
    ):
        yield from (*best.ids, *best.scores)
    negatives = {"side": "tail", "tail_negatives": np.array(each)}
    for options in ({}, {"candidates": some, "filtered": False}, negatives, {"side": "relation"}):
        ranks = model.evaluate(triples, **options).both
        yield from (ranks.optimistic_ranks, ranks.pessimistic_ranks)
    contents = model.read()
    for rows in (model.embeddings(entities=some), contents.entities, contents.relations):
        yield from (rows.mean, rows.variance)


def assert_alike(model, reference):
    info = reference.info()
    assert model.info().version == info.version
    counts = info.entities, info.relations, info.entities
    for found, expected in zip(answers(model, counts), answers(reference, counts), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("options", GRAPHS.values(), ids=GRAPHS)
def test_every_call_gives_what_one_process_gives(sharded, client, options):
    graph = Graph.random(**options)
    assert_alike(graph.put(sharded, "spread"), graph.put(client, "spread"))


def test_each_ranks_screen_changes_no_answer_and_counts_in_the_models_bytes(sharded, client):
    graph = Graph.random(entities=30_000, twins=10_000, dimension=32, known=3000)
    models = [graph.put(each, "screened") for each in (sharded, client)]
    with_screen = models[1].info().bytes + 30_000 * (3 * 32 + 24)
    assert_alike(*models)  # these scans make the ranks build their screens
    eventually(lambda: all(model.info().bytes == with_screen for model in models))
    assert_alike(*models)


def test_updates_change_and_add_rows_on_every_rank(sharded, client):
    graph, random = Graph.random(entities=1000), np.random.default_rng(1)
    models = [graph.put(each, "grown") for each in (sharded, client)]
    for ids in (np.arange(990, 3500), np.array([3499, 0, 2048, 1023, 1024])):
        rows, known = oracle.gaussians(random, len(ids), 5), [[ids[0], 0, ids[-1]]]
        models = [model.update(entities=(ids, rows), known=known, add=True) for model in models]
        assert_alike(*models)


def test_a_callers_own_tensors_never_leave_rank_0(two, client):
    items = oracle.gaussians(np.random.default_rng(0), 20_000, 16)
    operands = Gaussian(items.mean[:50, None], 1.0), Gaussian(items.mean, items.variance[:, :1])
    with two.client() as ours:
        before = two.metric("gausscore_shard_collectives_total", channel="scans")
        assert np.array_equal(*(each.pair_similarity(*operands, kind="kl") for each in (ours, client)))
        assert two.metric("gausscore_shard_collectives_total", channel="scans") == before


def test_calls_during_swaps_get_all_their_rows_from_one_version(sharded, client):
    graphs = [Graph.random(seed, entities=5000) for seed in range(2)]
    query = {"heads": [1500], "relations": [0], "k": 50}
    expected = {best.version: best for best in (graph.put(client, "swapped").top_k(**query) for graph in graphs)}
    graphs[0].put(sharded, "swapped")
    with calling(*[lambda: sharded.model("swapped").top_k(**query)] * 3) as results:
        for graph in graphs * 4:
            graph.put(sharded, "swapped")
    assert {best.version for best in results} == expected.keys()
    assert all(np.array_equal(best.scores, expected[best.version].scores) for best in results)


def test_wn18rr_has_the_same_ranks_and_lists(sharded, client, wn18rr):
    test, known = data.triples("test")[::8], np.concatenate([data.triples("train"), data.triples("valid")])
    models = [data.put(each, known=known) for each in (sharded, client)]
    found, expected = (model.evaluate(test).both for model in models)
    assert np.array_equal(found.optimistic_ranks, expected.optimistic_ranks)
    assert np.array_equal(found.pessimistic_ranks, expected.pessimistic_ranks)
    found, expected = (model.top_k(heads=test[:, 0], relations=test[:, 1], k=10) for model in models)
    assert np.array_equal(found.ids, expected.ids)
    assert np.array_equal(found.scores, expected.scores)


def test_updates_removals_and_tags_leave_the_model_that_a_plain_copy_holds(sharded):
    follow_random_changes(sharded, Graph.random(entities=2047, known=3000, labelled=True), 4)


def test_each_rank_searches_its_own_clusters_at_the_recall_that_is_asked_for(two):
    with two.client() as sharded:
        tags = {"most": range(1000, clustered.ROWS)}
        sharded.put_model("clustered", entities=clustered.items(), similarity="kl", tags=tags)
        ask = partial(sharded.model("clustered").top_k, where=["most"])
        clustered.until_approximate(two, lambda seed: ask(items=clustered.queries(200, seed), recall=0.9))
        sharded.model("clustered").update(entities=([5000], clustered.queries(1, 1)))
        asked = clustered.queries(500, 0)
        exact = ask(items=asked)
        assert clustered.when_approximate(lambda: clustered.recall(ask(items=asked, recall=0.9), exact)) >= 0.9
        assert ask(items=clustered.queries(1, 1), recall=0.9).ids[0][0] == 5000
        sharded.delete_model("clustered")
