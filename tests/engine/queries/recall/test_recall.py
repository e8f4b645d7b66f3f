"""`top_k(recall=...)` through a real server, beside the same server's exact answers."""

import asyncio
import weakref

import numpy as np
import pytest

import gausscore
from gausscore import Gaussian
from gausscore_server.engine.queries.recall import search as approximate
from gausscore_server.kernels.cpu.backend import CpuBackend
from tests import clustered, oracle
from tests.callers import eventually
from tests.clustered import ROWS, counted, queries, recall, until_approximate, when_approximate

ITEMS = clustered.items()


@pytest.fixture
def put(client):
    def put(entities=ITEMS, **options):
        client.put_model("clustered", entities=entities, **{"similarity": "kl", **options})
        return client.model("clustered")

    yield put
    client.delete_model("clustered")


def measured(model, asked, wanted, **options):
    return recall(model.top_k(items=asked, recall=wanted, **options), model.top_k(items=asked, **options))


@pytest.mark.parametrize("similarity", ["kl", "reverse_kl", "expected_likelihood", "wasserstein"])
def test_recall_holds_on_unseen_queries_and_scores_stay_exact(server, put, similarity):
    model, asked = put(similarity=similarity), queries(500, 0)
    plain = model.info().bytes
    assert measured(model, asked, 0.9) == 1  # there are no clusters yet
    until_approximate(server, lambda seed: model.top_k(items=queries(200, seed), recall=0.9))
    assert model.info().bytes > plain
    assert when_approximate(lambda: measured(model, asked, 0.9)) >= 0.9
    assert measured(model, queries(1000, 1), 0.99) >= 0.99
    assert measured(model, asked, 1) == 1
    found, few = model.top_k(items=asked, recall=0.9), oracle.rows(asked, np.arange(20)[:, None])
    expected = oracle.pair_scores(similarity, few, oracle.rows(ITEMS, np.array(found.ids[:20])))
    np.testing.assert_allclose(found.scores[:20], expected, rtol=1e-4, atol=1e-4)


def test_the_server_exports_the_recall_that_it_measures_and_keeps_it_when_the_queries_change(server, put):
    model = put()
    until_approximate(server, lambda seed: model.top_k(items=queries(200, seed), recall=0.95))
    seeds, before = iter(range(10**6)), counted(server, "checked")

    def ask_strangers():
        return model.top_k(items=clustered.unclustered(300, next(seeds)), recall=0.95)

    eventually(lambda: ask_strangers() and counted(server, "checked") > before + 50, 120)
    assert measured(model, clustered.unclustered(500, 10**6), 0.95) >= 0.95
    assert 0.9 < server.metric("gausscore_recall", model="clustered") <= 1
    assert server.metric("gausscore_recall_target", model="clustered") == pytest.approx(0.95)


def test_recall_holds_on_a_table_without_clusters(server, put):
    model = put(clustered.unclustered(ROWS, 0))
    until_approximate(server, lambda seed: model.top_k(items=clustered.unclustered(200, seed), recall=0.99))
    assert measured(model, clustered.unclustered(500, 1), 0.99) >= 0.99


def test_tags_exclusions_and_updates_hold_in_an_approximate_search(server, put):
    model, asked = put(tags={"even": range(0, ROWS, 2)}), queries(300, 0)
    until_approximate(server, lambda seed: model.top_k(items=queries(200, seed), where=["even"], recall=0.95))
    first, second = np.array(model.top_k(items=asked, where=["even"]).ids).T[:2]
    added = np.arange(ROWS, ROWS + 100)  # each is a query itself, and so that query's best answer
    model.update(
        entities=(added, oracle.rows(asked, range(100))), tag={"even": added}, remove=np.unique(first), add=True
    )
    options = {"where": ["even"], "exclude": second[:, None], "skip_unknown": True}
    found = np.array(model.top_k(items=asked, recall=0.95, **options).ids)
    np.testing.assert_array_equal(found[:100, 0], added)
    assert not ((found % 2 == 1) & (found < ROWS) | np.isin(found, first) | (found == second[:, None])).any()
    assert measured(model, asked, 0.95, **options) >= 0.95


def test_hard_negatives_of_triples_reach_their_recall_through_the_async_client(server, put):
    def triples(seed):
        return np.random.default_rng(seed).integers([ROWS, 3, ROWS], size=(300, 3))

    async def lone_and_together():
        async with gausscore.AsyncClient(server.target) as client:
            mine = client.model("clustered").hard_negatives
            return await asyncio.gather(*(mine(some, recall=0.9) for some in (triples(0), triples(0)[:1])))

    random = np.random.default_rng(0)
    model = put(relations=Gaussian(random.normal(0, 0.05, (3, 16)), random.uniform(0.5, 1, (3, 16))))
    known = np.column_stack([triples(0)[:, :2], np.array(model.hard_negatives(triples(0)).ids)[:, 0]])
    model.update(known=known)
    until_approximate(server, lambda seed: model.hard_negatives(triples(seed), recall=0.9))
    found, lone = asyncio.run(lone_and_together())
    assert not (np.array(found.ids) == known[:, 2:]).any()
    assert recall(found, model.hard_negatives(triples(0))) >= 0.9
    assert len(lone.ids[0]) == 10


def test_exact_calls_stay_exact_among_approximate_ones(server, put):
    model, asked = put(), queries(200, 0)
    until_approximate(server, lambda seed: model.top_k(items=queries(200, seed), recall=0.5))

    async def one_by_one():
        async with gausscore.AsyncClient(server.target) as client, client.model("clustered").stream() as stream:
            calls = (stream.top_k(items=oracle.rows(asked, [q]), recall=r) for q in range(200) for r in (None, 0.5))
            return [found.ids[0] for found in await asyncio.gather(*calls)]

    np.testing.assert_array_equal(asyncio.run(one_by_one())[::2], model.top_k(items=asked).ids)


def test_a_check_stops_and_frees_its_table_once_the_model_is_deleted(inside, monkeypatch):
    tables = []

    def endless(search, pace):
        tables.append(weakref.ref(search.batch.table))
        while True:
            yield

    monkeypatch.setattr(approximate, "check", endless)
    model = inside.put_model("items", entities=ITEMS, similarity="kl")
    eventually(lambda: model.top_k(items=queries(8, 0), recall=0.9) and tables)
    inside.delete_model("items")
    eventually(lambda: tables[0]() is None)


def test_without_memory_for_clusters_the_answers_stay_exact(inside, monkeypatch, caplog):
    model = inside.put_model("items", entities=ITEMS, similarity="kl")
    monkeypatch.setattr(CpuBackend, "memory", lambda _: (0, 1 << 20))
    eventually(lambda: measured(model, queries(20, 0), 0.5) == 1 and "memory for a model's clusters" in caplog.text)
    assert measured(model, queries(300, 1), 0.5) == 1


@pytest.mark.parametrize("wrong", [0, -0.5, 1.01, 99, float("nan"), True, "0.9"])
def test_a_recall_that_is_no_share_is_refused(client, wrong):
    with pytest.raises(gausscore.InvalidArgument, match=r"recall is .*; it must be above 0 and at most 1"):
        client.model("any").top_k(items=0, recall=wrong)
