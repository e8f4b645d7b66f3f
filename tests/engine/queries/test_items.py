"""`evaluate_items` through a real server, against sorting the scores that the same model gives."""

import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gausscore import AsyncClient, Gaussian, InvalidArgument
from tests import list_oracle

KS = [1, 5, 40]


def draw(random, count, dimension):
    mean = random.standard_normal((count, dimension), np.float32)
    return Gaussian(mean, random.uniform(0.3, 2, mean.shape).astype(np.float32))


def expected_rows(model, queries, relevant, ties, candidates, exclude=None, grades=None):
    scores, rows = model.score_candidates(items=queries, candidates=candidates), []
    for q, wanted in enumerate(relevant):
        gains = np.zeros(max(candidates.max(), *wanted, 0) + 1)
        gains[wanted] = 1 if grades is None else grades[q]
        kept = ~np.isin(candidates, [] if exclude is None else exclude[q])
        gains = gains[candidates][kept]
        rows.append(list_oracle.by_sorting(scores[q][kept], gains, KS, ties) if gains.any() else None)
    return rows


def check_a_changed_catalogue(client, similarity, count, query_count, ties="pessimistic"):
    """With twins, tags, seen items and grades, before and after rows are changed, added and removed."""
    random = np.random.default_rng(count)
    items, queries, ids = draw(random, count, 9), draw(random, query_count, 9), np.arange(count)
    items.mean[:40], items.spread[:40] = items.mean[-40:], items.spread[-40:]
    tags = {"most": ids[ids % 5 > 0], "few": ids[::7]}
    model = client.put_model("items-changed", entities=items, similarity=similarity, tags=tags, temporary=True)
    orders = [random.permutation(count) for _ in range(query_count)]
    relevant = [order[:length] for order, length in zip(orders, np.resize([3, 0, 100, 1], query_count), strict=True)]
    exclude = [order[-length:].repeat(2) for order, length in zip(orders, range(1, 99), strict=False)]
    grades = [random.integers(0, 4, len(each)) for each in relevant]
    options = {"grades": grades, "exclude": exclude, "ks": KS, "ties": ties, "per_row": True}
    found = model.evaluate_items(queries, relevant, **options)
    list_oracle.check(found, expected_rows(model, queries, relevant, ties, ids, exclude, grades))
    assert found.candidates.tolist() == [count - len(each) // 2 for each in exclude]
    assert (found.version, found.skipped_positives) == (model.version, 0)

    written, removed = np.append(ids[1::30], count), ids[2::20]
    model = model.update(entities=(written, draw(random, len(written), 9)), add=True, remove=removed)
    for filters, passing in (({}, np.arange(count + 1)), ({"where": "most", "where_not": "few"}, ids[ids % 7 > 0])):
        candidates = np.setdiff1d(np.intersect1d(passing, tags["most"]) if filters else passing, removed)
        found = model.evaluate_items(queries, relevant, skip_unknown=True, **filters, **options)
        list_oracle.check(found, expected_rows(model, queries, relevant, ties, candidates, exclude, grades))
        positives = np.concatenate([each[grade > 0] for each, grade in zip(relevant, grades, strict=True)])
        assert found.skipped_positives == np.isin(positives, candidates, invert=True).sum() > 0
    client.delete_model("items-changed")


@pytest.fixture(scope="module")
def line(client):
    """Items a to f lie at 0 to 5, so a query at 0 ranks them in that order."""
    items = Gaussian(np.arange(6.0)[:, None], 1)
    yield client.put_model("items-line", entities=items, entity_labels=list("abcdef"), similarity="kl")
    client.delete_model("items-line")


@pytest.mark.parametrize("similarity", ["kl", "reverse_kl", "expected_likelihood", "wasserstein"])
def test_ranks_are_those_of_sorting_the_candidates(client, similarity):
    check_a_changed_catalogue(client, similarity, 2000, 30, "optimistic" if similarity == "kl" else "pessimistic")


def test_a_gpu_gives_them_too(cuda_client):
    check_a_changed_catalogue(cuda_client, "kl", 200, 4)


@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from([0, 0, 1, 3])), min_size=1, max_size=4),
    st.sampled_from(["realistic", "optimistic", "pessimistic", "expected"]),
)
def test_each_policy_matches_an_enumeration_of_orders(client, cells, ties):
    places, grades = np.array([*cells, (1, 2)]).T
    items = Gaussian(places[:, None].astype(np.float32), 1)
    model = client.put_model("items-tied", entities=items, similarity="wasserstein", temporary=True)
    found = model.evaluate_items(Gaussian([[0.0]], 1), [dict(enumerate(grades))], ks=[1, 3], ties=ties, per_row=True)
    list_oracle.check(found, [list_oracle.by_enumeration(list(zip(-places, grades, strict=True)), [1, 3], ties)])
    client.delete_model("items-tied")


def test_many_queries_and_a_very_long_list_are_ranked_exactly(client):
    random, progress = np.random.default_rng(0), []
    model = client.put_model("items-long", entities=draw(random, 150_000, 8), similarity="kl", temporary=True)
    relevant = [np.array([4]), random.permutation(150_000)[:140_000], np.array([7, 5])]
    found = model.evaluate_items([1, 2, 3], relevant, ks=KS, ties="optimistic", per_row=True)
    list_oracle.check(found, expected_rows(model, [1, 2, 3], relevant, "optimistic", np.arange(150_000)))
    model = client.put_model("items-long", entities=draw(random, 60, 8), similarity="kl", temporary=True)
    keys, wanted = random.integers(60, size=(2, 5000))
    found = model.evaluate_items(keys, wanted[:, None], per_row=True, on_progress=lambda *news: progress.append(news))
    matrix = client.metrics(model.score_items(keys[:, None], np.arange(60)), wanted, per_row=True)
    assert np.array_equal(found.ranks, matrix.ranks)
    assert {total for _, total in progress} == {5000}
    client.delete_model("items-long")


def test_a_worked_example_through_both_clients(server, line):
    arguments = ["a", "f"], [{"c", "e"}, ["e"]]
    options = {"exclude": [["a", "d"], []], "ks": [2]}  # the lists are b c e f, and f e d c b a
    found = line.evaluate_items(*arguments, **options)
    assert (found.recall, found.precision, found.mrr, found.positives) == ({2: 0.75}, {2: 0.5}, 0.5, 3)
    assert found.map == pytest.approx(((1 / 2 + 2 / 3) / 2 + 1 / 2) / 2)
    assert (found.per_row, found.ranks) == (None, None)

    async def ask():
        async with AsyncClient(server.target) as client:
            return await client.model("items-line").evaluate_items(*arguments, **options)

    assert asyncio.run(ask()) == found


def test_one_query_takes_a_flat_list_and_all_queries_may_share_an_exclusion(line):
    assert line.evaluate_items("a", ["c", "b"], grades=[2, 1]).mean_rank == 2
    found = line.evaluate_items(["a", "f"], [["c"], ["c"]], exclude=["a", "b", "b"], per_row=True)
    assert (found.ranks.tolist(), found.candidates.tolist()) == ([1, 4], [4, 4])


def test_what_cannot_be_ranked_is_counted_and_shown(line):
    relevant, exclude = [["b", "x", "y"], [], ["a"], ["x"]], [["z", "a"], [], [], []]
    found = line.evaluate_items(["a", "a", "z", "a"], relevant, exclude=exclude, skip_unknown=True, per_row=True)
    np.testing.assert_array_equal(found.per_row["map"], [1, np.nan, np.nan, np.nan])
    assert "rows=1, skipped_rows=3, skipped_positives=4" in repr(found)


@pytest.mark.parametrize(
    ("relevant", "options", "message"),
    [
        ([["b"], ["c", "d", "c"]], {}, r"relevant\[1, 2\] is 'c', which that list already has"),
        ([["b"], ["c", "d"]], {"exclude": [["d"], ["d"]]}, r"relevant\[1, 1\] is 'd', which is in exclude too"),
        ([["b"], ["c", "d"]], {"exclude": ["d"]}, r"relevant\[1, 1\] is 'd', which is in exclude too"),
        ([["b"], ["c", "x"]], {}, r"relevant\[1, 1\] is 'x', which is no entity"),
        ([["b"], ["c"]], {"exclude": [[], ["x"]]}, r"exclude\[1, 0\] is 'x'"),
        ([["b"], {"c": -1}], {}, r"relevant\[1, 0\] is 'c', whose grade is -1; a grade must be from 0"),
        ([["b"], ["c"]], {"grades": [[1, 2], []]}, "grades must have the shape of relevant"),
        ([{"b"}, {"c"}], {"grades": [[1], [2]]}, "must be a list, in their order"),
        ([["b"]], {}, "relevant has 1 lists for 2 queries"),
        (["b", "c"], {}, "relevant is one flat list; it needs a list for each of the 2 queries"),
        ({"a": ["b"], "b": ["c"]}, {}, "relevant is a mapping"),
        ([[], []], {}, "no query has a relevant item"),
        ([[0], np.zeros(600_000, np.int32)], {}, r"relevant\[1\] has 600,000 items; the limit is"),
        ([["b"], ["c"]], {"where": "sale"}, "sale"),
    ],
)
def test_bad_input_is_refused_by_name(line, relevant, options, message):
    with pytest.raises(InvalidArgument, match=message):
        line.evaluate_items(["a", "b"], relevant, **options)


def test_no_queries_and_a_model_with_relations_are_refused(client, line):
    with pytest.raises(InvalidArgument, match="no query has a relevant item"):
        line.evaluate_items([], np.empty((0, 1), int))
    rows = Gaussian(np.zeros((2, 1)), 1)
    graph = client.put_model("items-graph", entities=rows, relations=rows, similarity="kl", temporary=True)
    with pytest.raises(InvalidArgument, match="this model has relations; use evaluate"):
        graph.evaluate_items([0], [[1]])
    client.delete_model("items-graph")
