"""A `Validator` of a table of items, against ranks worked out by hand."""

import numpy as np
import pytest

from gausscore import Gaussian, InvalidArgument, Validator


def test_each_submission_is_ranked_with_its_own_copy_of_items_and_queries(client):
    items, users = Gaussian(np.arange(5.0)[:, None], 1), Gaussian(np.array([[0.0], [4.0]]), 1)
    relevant, labels = [["c"], ["d", "b"]], list("abcde")
    options = {"exclude": [["a"], []], "tags": {"gone": ["e"]}, "where_not": "gone", "keep_best": lambda m: m.map}
    with Validator(client, relevant=relevant, similarity="kl", entity_labels=labels, **options) as validator:
        relevant[0].clear()
        first = validator.submit(items, queries=users)  # the lists are b c d, and d c b a
        users.mean[:] = [[2.1], [2.9]]
        second = validator.submit(items, queries=users)  # c d b, and d c b a
        users.mean[:] = 0
        third = validator.submit_rows(entities=(["c"], Gaussian([[9.0]], 1)))  # d b c, and d b a c
        again = validator.submit(items, queries=["a", "a"])  # b c d, and a b c d
    expected = [(1 / 2 + 5 / 6) / 2, (1 + 5 / 6) / 2, (1 / 3 + 1) / 2, 1 / 2]
    assert [each.result().map for each in (first, second, third, again)] == pytest.approx(expected)
    assert validator.best.number == 2


def test_items_and_triples_do_not_mix(client):
    rows = Gaussian(np.zeros((2, 1)), 1)
    for arguments in ({}, {"triples": [[0, 0, 1]], "relevant": [[0]]}):
        with pytest.raises(InvalidArgument, match="either triples or, for a table of items, relevant"):
            Validator(client, similarity="kl", **arguments)
    with pytest.raises(InvalidArgument, match=r"side is an option of neither Validator nor Model\.evaluate_items"):
        Validator(client, relevant=[[0]], similarity="kl", side="tail")
    with Validator(client, relevant=[[0]], similarity="kl", keep_best=True, max_pending=1) as validator:
        with pytest.raises(InvalidArgument, match="needs queries"):
            validator.submit(rows)
        with pytest.raises(InvalidArgument, match="pass queries by name"):
            validator.submit(rows, rows)
        assert validator.submit(rows, queries=[1]).result().mean_rank == 1.5
    assert validator.best.score == 1 / 1.5
