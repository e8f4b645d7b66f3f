"""`where`, `where_not` and `skip_unknown` on changing catalogues, against sets and sorting in plain Python."""

import asyncio
import time

import numpy as np
import pytest

import gausscore
from gausscore import Gaussian
from tests import oracle
from tests.catalogues import Shop, check_a_changing_shop
from tests.commands import gausscore as command


@pytest.fixture(scope="module")
def shop(client):
    shop = Shop(client, "filtered-shop", 300)
    shop.change(written=3, added=5, removed=40)
    return shop


@pytest.fixture(scope="module")
def line(client):
    """Entities a to f at 0 to 5, where c is removed. From x, the relation "next" points at x + 0.9."""
    model = client.put_model(
        "filtered-line",
        entities=Gaussian(np.arange(6.0)[:, None], np.ones(6)),
        relations=Gaussian([[-0.9]], [2.0]),
        similarity="kl",
        entity_labels=list("abcdef"),
        relation_labels=["next"],
        tags={"odd": list("bdf"), "low": list("abc"), "a, b": list("ab"), "high": list("ef")},
    )
    return model.update(remove=["c"])


def labels(best):
    return ["".join(each) for each in best.labels]


def test_filters_follow_a_changing_catalogue(device_client):
    check_a_changing_shop(device_client, 150, rounds=2)


@pytest.mark.parametrize("queries", [1, 70], ids=["online", "long"])
@pytest.mark.parametrize("candidates", [None, "shared", "own"])
def test_a_filter_combines_with_lists_that_name_unknown_keys(shop, queries, candidates):
    random = np.random.default_rng(0)
    asked, exclude = random.integers(-5, 320, queries), list(random.integers(-5, 320, (queries, 30)))
    among = random.integers(-5, 320, (1 if candidates == "shared" else queries, 200))
    given = {None: None, "shared": among[0], "own": list(among)}[candidates]
    options = {"candidates": given, "exclude": exclude, "skip_unknown": True}
    best = shop.model.top_k(items=asked, k=20, where=[["half", "few"]], where_not="third", **options)
    passing = shop.passing([["half", "few"]], ["third"])
    for i, query in enumerate(asked):
        allowed = (passing & set(among[i % len(among)]) if candidates else passing) - set(exclude[i])
        assert list(best.ids[i]) == (oracle.top_k(shop.scores(query), 20, allowed) if query in shop.present else [])


def test_a_k_too_large_for_a_heap_leaves_out_filtered_and_removed_rows(client):
    count = 70_000
    rows = Gaussian(np.arange(count, dtype=np.float32)[:, None] / 64, np.ones(count))
    model = client.put_model(
        "filtered-many", entities=rows, similarity="wasserstein", tags={"out": range(0, count, 50)}
    )
    best = model.update(remove=[1, 2]).top_k(items=0, k=count, where_not=["out"])
    assert list(best.ids[0]) == [i for i in range(3, count) if i % 50]
    client.delete_model("filtered-many")


def test_concurrent_calls_on_a_stream_each_keep_their_own_filter(shop, server):
    filters = [[], ["half"], ["few"], [["few", "third"]]] * 10
    asked = sorted(shop.present)[: len(filters)]

    async def ask():
        async with gausscore.AsyncClient(server.target) as client, client.model(shop.name).stream() as stream:
            calls = (stream.top_k(items=query, k=5, where=where) for query, where in zip(asked, filters, strict=True))
            return await asyncio.gather(*calls)

    for query, where, best in zip(asked, filters, asyncio.run(ask()), strict=True):
        assert list(best.ids[0]) == oracle.top_k(shop.scores(query), 5, shop.passing(where))


def test_hard_negatives_pass_the_filter_and_may_lag_behind_removals(line):
    triples = [("a", "next", "b"), ("c", "next", "d"), ("b", "next", "c"), ("a", "gone", "b")]
    assert labels(line.hard_negatives(triples, where="odd", skip_unknown=True)) == ["df", "", "bdf", ""]
    assert labels(line.hard_negatives(triples[:1], where_not=[["low"], "high"])) == ["d"]
    with pytest.raises(gausscore.InvalidArgument, match="'c'"):
        line.hard_negatives(triples[:3])


def test_queries_that_are_all_unknown_and_a_group_of_no_tags_have_no_answers(line):
    assert [len(ids) for ids in line.top_k(heads=["c", "z"], relations="next", skip_unknown=True).ids] == [0, 0]
    assert not len(line.top_k(heads="a", relations="next", candidates=["c", "z"], skip_unknown=True).ids[0])
    assert not len(line.top_k(heads="a", relations="next", where=[[]]).ids[0])


def test_a_removed_entity_is_no_candidate_in_an_evaluation(line):
    report = line.evaluate([("b", "next", "d")], side="tail")
    assert (report.tail.ranks.tolist(), report.tail.candidates.tolist()) == ([2], [5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": ["odd", ["low", "hihg"]]}, "where has 'hihg', which is no tag of the model; did you mean 'high'"),
        ({"where_not": ["?"], "skip_unknown": True}, "where_not has '\\?', which is no tag"),
        ({"where": ["odd"] * 1025}, "at most 1,024 tags"),
        ({"where": [3]}, "type int; it must be a list of tags"),
        ({"where": [[["odd"]]]}, "type list"),
        ({"where": {"odd": True}}, "type dict"),
        ({"where_not": b"odd"}, "type bytes"),
        ({"where": "\ud800"}, "not valid Unicode"),
        ({"where": "odd", "relations": None, "tails": "b"}, "asks for relations"),
    ],
)
def test_a_wrong_filter_is_refused_with_its_cause(line, options, message):
    with pytest.raises(gausscore.InvalidArgument, match=message):
        line.top_k(**{"heads": "a", "relations": "next", **options})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--where", "odd"], "bdf"),
        (["--where", "low, high", "--where", "odd"], "bf"),
        (["--where-not", '"a, b"', "--where-not", "high"], "d"),
    ],
)
def test_predict_takes_filters(line, server, options, expected):
    query = "predict", line.name, "--server", server.target, "--head", "a", "--relation", "next", "--json"
    assert "".join(answer["label"] for answer in command(*query, *options).json["answers"]) == expected


def test_answers_stay_right_while_the_screen_is_built_and_changes_are_folded(client):
    shop = Shop(client, "folded-shop", 8192, dimension=16)
    shop.change(written=5)
    plain, deadline = shop.model.info().bytes, time.monotonic() + 120
    while shop.model.info().bytes == plain:
        assert time.monotonic() < deadline
        shop.check(["half"])
    end = time.monotonic() + 1  # the server looks for tables to fold four times a second
    while time.monotonic() < end:
        shop.change(written=60, added=5, removed=5)
        shop.check(["half"], ["few"])
        assert shop.model.info().bytes > 1.3 * plain
    client.delete_model(shop.name)
