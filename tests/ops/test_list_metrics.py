"""Recall, precision, nDCG, MAP and MRR at k of a matrix, against other libraries and every order of the ties."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, ndcg_score

from gausscore import Gaussian, InvalidArgument
from tests import list_oracle

TIES = ["realistic", "optimistic", "pessimistic", "expected"]
CELL = st.sampled_from([(score, grade) for score in (0, 1, 2) for grade in (0, 0, 1, 2.5)] + [(-np.inf, 0)])
RANX = """
import json, sys
from ranx import Qrels, Run, evaluate
scores, grades, names = json.load(sys.stdin)
keyed = lambda rows: {f"{q:03}": {str(j): x for j, x in enumerate(row) if x} for q, row in enumerate(rows)}
found = evaluate(Qrels(keyed(grades)), Run(keyed(scores)), names, return_mean=False)
print(json.dumps({name: values.tolist() for name, values in found.items()}))
"""


def without_ties(rng, rows, columns):
    scores = rng.permuted(np.tile(np.arange(1.0, columns + 1), (rows, 1)), axis=1)
    grades = rng.integers(1, 5, scores.shape) * (rng.random(scores.shape) < rng.random((rows, 1)))
    grades[:, 0] = np.maximum(grades[:, 0], 1)
    return scores, grades


@pytest.mark.parametrize("ties", TIES)
@given(st.lists(st.lists(CELL, min_size=4, max_size=4), max_size=3), st.sampled_from([np.float32, np.float64]))
def test_each_policy_matches_an_enumeration_of_orders(client, ties, rows, dtype):
    rows = [*rows, [(1, 0), (1, 1), (2, 0), (1, 0)]]
    scores, grades = np.array(rows, dtype).transpose(2, 0, 1)
    real = [[cell for cell in row if cell[0] > -np.inf] for row in rows]
    expected = [list_oracle.by_enumeration(row, [1, 2, 3, 9], ties) if any(g for _, g in row) else None for row in real]
    list_oracle.check(client.metrics(scores, grades, ks=[1, 2, 3, 9], ties=ties, per_row=True), expected)


@given(st.integers(0, 99), st.integers(2, 200), st.integers(1, 20), st.sampled_from(TIES))
def test_ndcg_and_map_match_scikit_learn(client, seed, columns, k, ties):
    scores, grades = without_ties(np.random.default_rng(seed), 3, columns)
    found = client.metrics(scores, grades, ks=[k], ties=ties)
    assert found.ndcg[k] == pytest.approx(ndcg_score(grades, scores, k=k))
    assert found.map == pytest.approx(np.mean(list(map(average_precision_score, grades > 0, scores))))
    tied = client.metrics(scores // 4, grades, ks=[k], ties="expected")
    assert tied.ndcg[k] == pytest.approx(ndcg_score(grades, scores // 4, k=k))


def test_every_row_matches_ranx(client, tmp_path):
    scores, grades = without_ties(np.random.default_rng(0), 60, 30)
    found = client.metrics(scores, grades, ks=[1, 5, 50], per_row=True).per_row
    names = [name.replace("hits", "hit_rate") for name in found]
    # ranx would spend a minute compiling its metrics, and what it imports makes folders in the user's home.
    environment = {**os.environ, "NUMBA_DISABLE_JIT": "1", "IR_DATASETS_HOME": str(tmp_path)}
    request = json.dumps([scores.tolist(), grades.tolist(), names])
    theirs = json.loads(subprocess.check_output([sys.executable, "-c", RANX], input=request.encode(), env=environment))
    for name, values in zip(names, found.values(), strict=True):
        assert values == pytest.approx(theirs[name]), name


@pytest.mark.parametrize(("shape", "share"), [((200, 400), 0.6), ((1, 150_000), 0.7), ((2, 40_000), 0.001)])
@pytest.mark.parametrize(("ties", "dtype"), [("optimistic", np.uint8), ("pessimistic", np.float32)])
def test_many_positives_with_many_ties_match_sorting(client, shape, share, ties, dtype):
    rng = np.random.default_rng(0)
    scores = rng.integers(0, 300, shape).astype(np.float32)
    grades = rng.integers(1, 4, shape) * (rng.random(shape) < share) * (1 if dtype == np.uint8 else 0.25)
    grades[1::7] = 0
    expected = [
        list_oracle.by_sorting(*row, [3, 1000], ties) if row[1].any() else None
        for row in zip(scores, grades, strict=True)
    ]
    list_oracle.check(client.metrics(scores, grades.astype(dtype), ks=[3, 1000], ties=ties, per_row=True), expected)


def test_one_positive_has_the_same_metrics_however_it_is_marked(client):
    found = client.metrics([[2, 3, 1], [3, 2, 1]], ks=[2])
    assert (found.recall, found.precision, found.mrr_at, found.map) == ({2: 1}, {2: 0.5}, {2: 0.75}, 0.75)
    assert found.ndcg[2] == pytest.approx((1 / np.log2(3) + 1) / 2)
    assert found == client.metrics([[2, 3, 1], [3, 2, 1]], [[7, 0, 0], [0.5, 0, 0]], ks=[2])


def test_batches_merge_to_the_metrics_of_all_their_rows(client):
    scores, grades = without_ties(np.random.default_rng(1), 9, 12)
    merged = sum(client.metrics(scores[part], grades[part], per_row=True) for part in (slice(2), slice(2, 9)))
    rows = zip(scores, grades, strict=True)
    list_oracle.check(merged, [list_oracle.by_sorting(*row, [1, 3, 10], "realistic") for row in rows])


def test_merging_with_a_result_that_has_no_list_metrics_gives_none(client):
    rows = Gaussian([[0.0], [1.0]], 1)
    merged = client.metrics([[1, 2]]) + client.train_step(rows, None, rows, in_batch=True).metrics
    assert (merged.rows, merged.map, merged.recall) == (3, None, {})
    assert "map" not in repr(merged)


def test_summaries_show_the_list_metrics(client):
    found = client.metrics([[4, 3, 2, 1]], [[1, 0, 0, 1]], ks=[1])
    assert "map=0.75" in repr(found)
    assert "recall={1: 0.5}, precision={1: 1.0}, ndcg={1: 1.0}, mrr_at={1: 1.0}" in repr(found)
    assert {"map": 0.75, "recall": {"1": 0.5}, "ndcg": {"1": 1}}.items() <= found.as_dict().items()


@pytest.mark.parametrize("grade", [-1, np.nan, np.inf, 1e300])
def test_a_bad_grade_is_refused_with_its_place(client, grade):
    with pytest.raises(InvalidArgument, match=r"labels\[1, 0\] is .*; a grade must be from 0 to 1e\+30"):
        client.metrics([[1, 2], [1, 2]], [[0, 1], [grade, 1]])
