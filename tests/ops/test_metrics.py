"""Ranking metrics through a real server, against worked examples and against sorting in every order of the ties."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gausscore import InvalidArgument

TIES = ["realistic", "optimistic", "pessimistic", "expected"]
PADDING = -np.inf
CELL = st.sampled_from([(score, label) for score in (0, 1, 2) for label in (0, 0, 1)] + [(PADDING, 0)])


def possible_ranks(row):
    """The place of the first positive after a stable sort, from each order of a row's (score, label) cells."""
    orders = itertools.permutations(cell for cell in row if cell[0] != PADDING)
    return np.array([[label for _, label in sorted(order, key=lambda c: -c[0])].index(1) + 1 for order in orders])


@pytest.mark.parametrize("ties", TIES)
@given(st.lists(st.lists(CELL, min_size=5, max_size=5), max_size=4), st.sampled_from([np.float32, np.float64]))
def test_metrics_match_sorting_in_every_order(client, ties, rows, dtype):
    rows = [*rows, [(1, 1), (1, 0), (2, 0), (1, 0), (0, 1)]]
    scores, labels = np.array(rows, dtype).transpose(2, 0, 1)
    found = client.metrics(scores, labels, ks=[1, 2, 9], ties=ties, per_row=True)
    ranked = labels.any(1)
    orders = [possible_ranks(row) for row in itertools.compress(rows, ranked)]
    ranks = [{"optimistic": np.min, "pessimistic": np.max}.get(ties, np.mean)(each) for each in orders]
    outcomes = orders if ties == "expected" else ranks
    assert found.ranks[ranked] == pytest.approx(ranks)
    assert np.isnan(found.ranks[~ranked]).all()
    assert found.candidates.tolist() == np.isfinite(scores).sum(1).tolist()
    assert (found.rows, found.skipped_rows) == (ranked.sum(), (~ranked).sum())
    assert found.mean_rank == pytest.approx(np.mean(ranks))
    assert found.mrr == pytest.approx(np.mean([np.mean(1 / each) for each in outcomes]))
    assert found.hits == pytest.approx({k: np.mean([np.mean(each <= k) for each in outcomes]) for k in (1, 2, 9)})
    assert found.mean_positive_score == pytest.approx(scores[labels == 1].mean())
    assert found.mean_negative_score == pytest.approx(scores[(labels == 0) & np.isfinite(scores)].mean())


def test_four_equal_scores(device_client):
    realistic, expected = (device_client.metrics([[7] * 4], ks=[1, 3], ties=ties) for ties in ("realistic", "expected"))
    assert (realistic.mrr, realistic.hits) == (0.4, {1: 0, 3: 1})
    assert (expected.mrr, expected.hits[1]) == pytest.approx((25 / 48, 0.25))


@pytest.mark.parametrize(
    ("scores", "labels", "expected"),
    [
        ([[1, 1, 1, 0]], None, {"mean_rank": 2}),
        ([[1, 1]], None, {"mean_rank": 1.5, "hits": {1: 0, 10: 1}}),
        ([[0.0, -0.0]], None, {"mean_rank": 1.5}),
        ([[1 + 1e-12, 1]], None, {"mean_rank": 1}),
        ([[3] * 5], [[0, 1, 0, 1, 0]], {"mean_rank": 2, "adjusted_mean_rank_index": 0}),
        ([[-1, -2, -3]], None, {"mrr": 1, "adjusted_mean_rank_index": 1, "mean_negative_score": -2.5}),
        ([[3, 2, 1], [3, 2, 1]], [[0, 0, 0], [0, 1, 0]], {"mrr": 0.5, "skipped_rows": 1, "mean_negative_score": 2}),
        ([[5, PADDING]], None, {"mrr": 1, "adjusted_mean_rank_index": None, "mean_negative_score": None}),
        ([[5]], None, {"mrr": 1, "mean_positive_score": 5, "ranks": None}),
    ],
)
def test_cases_that_other_tools_get_wrong(client, scores, labels, expected):
    found = client.metrics(scores, labels, ks=[10, 1, 1])
    assert list(found.hits) == [1, 10]
    assert {name: getattr(found, name) for name in expected} == expected


def test_a_summary_shows_the_rows_that_were_skipped_and_the_keys_that_hits_has(client):
    found = client.metrics([[3, 2, 1]] * 4, [[1, 0, 0]] + [[0, 0, 0]] * 3, ks=[1])
    assert "rows=1, skipped_rows=3, hits={1: 1.0}, " in repr(found)
    assert repr(found).endswith("ties='realistic')")
    assert {"mrr": 1, "rows": 1, "skipped_rows": 3, "hits": {"1": 1}}.items() <= found.as_dict().items()


def test_a_vector_of_columns_marks_one_positive_in_each_row(client):
    scores = [[3, 2, 2, 1], [3, PADDING, 2, 5], [3, 2, 2, 1], [1, 2, 3, 4]]
    found = client.metrics(scores, [2, 2, 0, 3], per_row=True)
    assert (found.ranks.tolist(), found.candidates.tolist()) == ([2.5, 3, 1, 1], [4, 3, 4, 4])
    assert found == client.metrics(scores, np.eye(4)[[2, 2, 0, 3]])
    assert client.metrics([[1, 2], [1, 2]], [1, 0], per_row=True).ranks.tolist() == [1, 2]


def test_batches_merge_to_the_metrics_of_all_their_rows(client):
    merged = client.metrics([[9, 0, 0, 0]]) + client.metrics([[8, 9, 0, 0], [1, 2, 3, 4]])
    assert merged.mrr == pytest.approx(7 / 12)
    assert merged == client.metrics([[9, 0, 0, 0], [8, 9, 0, 0], [1, 2, 3, 4]])


@pytest.mark.parametrize("shape", [(3000, 1001), (100_000, 3), (1, 3_000_000)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_matrix_of_many_slices_is_counted_exactly(client, shape, dtype):
    scores = np.random.default_rng(0).integers(0, 500, shape).astype(dtype)
    ranks = 1 + (scores[:, 1:] > scores[:, :1]).sum(1) + (scores[:, 1:] == scores[:, :1]).sum(1) / 2
    labels = np.broadcast_to(np.arange(shape[1]) == shape[1] - 1, shape)
    for found in client.metrics(scores, per_row=True), client.metrics(scores[:, ::-1], labels, per_row=True):
        assert np.array_equal(found.ranks, ranks)
        assert found.mrr == pytest.approx((1 / ranks).mean())
        assert found.mean_negative_score == pytest.approx(scores[:, 1:].mean(dtype=np.float64))


@pytest.mark.parametrize("call", ["metrics", "loss"])
@pytest.mark.parametrize(
    ("scores", "labels", "message"),
    [
        ([[1, 2], [1, np.nan]], None, r"scores\[1, 1\] is nan"),
        ([[np.nan, 2]], None, r"scores\[0, 0\] is nan"),
        (np.array([[1, np.nan]], np.float32), [[0, 1]], r"scores\[0, 1\] is nan"),
        ([[1, np.inf]], [[1, 0]], r"scores\[0, 1\] is inf"),
        ([[PADDING, 1]], None, r"scores\[0, 0\] is -inf; only a negative can be padding"),
        ([[1, PADDING]], [[0, 1]], r"scores\[0, 1\] is -inf"),
        ([[1, 2]], [[1, -1]], r"labels\[0, 1\] is -1"),
        ([[1, 2]], [0, 1], r"labels has shape \(2,\); it must be the scores' \(1, 2\) .* or \(1,\)"),
        ([[1, 2], [1, 2]], [1, 2], r"labels\[1\] is 2; a column index must be from 0 to 1"),
        ([[1, 2]], [-1], r"labels\[0\] is -1"),
        ([[1, 2], [1, 2]], [True, False], "a vector of bool or uint8; column indices must be signed integers"),
        ([[1, 2]], [1.0], "a vector of float64"),
        ([[1, PADDING]], [1], r"scores\[0, 1\] is -inf"),
        ([[np.nan, 1]], [1], r"scores\[0, 0\] is nan"),
        ([1, 2], None, r"scores has shape \(2,\)"),
        (np.empty((0, 3)), None, r"scores has shape \(0, 3\)"),
        ([[1, 2], [1]], None, "not a rectangular array"),
    ],
)
def test_a_bad_matrix_is_refused_with_its_place(client, call, scores, labels, message):
    with pytest.raises(InvalidArgument, match=message):
        getattr(client, call)(scores, labels)


@pytest.mark.parametrize("labels", [[[1, 0.5]], [[1, 256]], [[0, 2]], np.array([[1, 2]], np.uint8)])
def test_a_loss_takes_no_grades(client, labels):
    with pytest.raises(InvalidArgument, match=rf"labels\[0, 1\] is {labels[0][1]}; labels must be 0 or 1"):
        client.loss([[1, 2]], labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [[0, 0]]}, "no row has a rank"),
        ({"ks": [0]}, "ks is 0"),
        ({"ks": 10}, "must be a list"),
        ({"ties": "random"}, "one of realistic, optimistic, pessimistic, expected"),
    ],
)
def test_bad_options_are_refused(client, options, message):
    with pytest.raises(InvalidArgument, match=message):
        client.metrics([[1, 2]], **options)
