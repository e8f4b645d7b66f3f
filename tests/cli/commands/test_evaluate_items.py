"""`gausscore evaluate` on a table of items, against ranks worked out by hand."""

import csv

import numpy as np
import pandas as pd
import pytest

from gausscore import Gaussian
from tests.commands import gausscore


@pytest.fixture(scope="module")
def shop(client, server):
    """Items a to f lie at 0 to 5, so a query at 0 ranks them in that order, and one at 5 in reverse."""
    items = Gaussian(np.arange(6.0)[:, None], 1)
    client.put_model("cli-shop", entities=items, entity_labels=list("abcdef"), similarity="kl", tags={"x": ["b", "e"]})
    yield "cli-shop", "--server", server.target
    client.delete_model("cli-shop")


@pytest.fixture
def evaluate(shop, write):
    return lambda test, *options: gausscore("evaluate", *shop, "--test", write("test.txt", test), *options)


@pytest.fixture
def users(tmp_path, write):
    """Ann is at 0, Bo at 5, and =Cy at 2.2."""
    np.savez(tmp_path / "users.npz", mean=[[0.0], [5.0], [2.2]], log_variance=np.zeros((3, 1)))
    return "--queries", tmp_path / "users.npz", "--query-labels", write("users.txt", "Ann\nBo\n=Cy\n")


def test_items_as_queries_leave_out_themselves_and_their_seen_items(evaluate, write):
    assert evaluate("a\tc\nf\te\na\te\n", "--raw", "--json").json["mean_rank"] == (3 + 2) / 2
    outcome = evaluate("a\tc\nf\te\na\te\n", "--ks", "2")
    assert "pass the training interactions as --known" in outcome.err
    assert "MAP 0.7500" in outcome.out  # c and e are 2nd and 4th, and e is 1st
    assert "2 queries, 3 relevant items" in outcome.out
    known = "--known", write("train.csv", "a,b,1999\nb,c,2000\n"), "--known", write("valid.txt", "a d\n")
    assert evaluate("a\tc\nf\te\na\te\n", *known, "--json").json["map"] == 1


def test_gaussian_queries_with_grades_give_each_querys_metrics(evaluate, users, tmp_path):
    test = "item_id,time,user_id,rating\nb,9,Ann,3\na,9,Ann,1\nf,9,Ann,0\nd,9,=Cy,2\n"
    found = evaluate(test, *users, "--ks", "2", "--json", "--ranks", tmp_path / "ranks.csv").json
    ndcg = [(1 + 3 / np.log2(3)) / (3 + 1 / np.log2(3)), 1 / np.log2(3)]
    assert (found["rows"], found["skipped_rows"], found["ndcg"]["2"]) == (2, 1, pytest.approx(np.mean(ndcg)))
    with (tmp_path / "ranks.csv").open() as file:
        rows = [(row["query"], row["rank"], float(row["ndcg@2"])) for row in csv.DictReader(file)]
    assert rows == [("Ann", "1.0", pytest.approx(ndcg[0])), ("'=Cy", "2.0", pytest.approx(ndcg[1]))]


def test_parquet_and_trec_files_and_queries_by_row_number(evaluate, shop, users, tmp_path):
    pd.DataFrame({"user": ["Bo"], "item": ["d"], "grade": [0.5]}).to_parquet(tmp_path / "test.parquet")
    assert gausscore("evaluate", *shop, "--test", tmp_path / "test.parquet", *users, "--json").json["mean_rank"] == 3
    assert evaluate("1 0 d 2\n", *users[:2], "--columns", "query,-,item,grade", "--json").json["mean_rank"] == 3


def test_tags_and_unknown_labels_are_counted(evaluate, users):
    test = "Ann\te\nAnn\tc\nAnn\tz\nDee\ta\nBo\ta\n"
    assert "line 4: the query is 'Dee'" in evaluate(test, *users).error
    found = evaluate(test, *users, "--where", "x", "--skip-unknown", "--json").json
    assert (found["mean_rank"], found["rows"], found["skipped_rows"], found["skipped_positives"]) == (2, 1, 3, 4)


@pytest.mark.parametrize(
    ("test", "options", "message"),
    [
        ("b\ta\na\tc\na\tc\n", [], "line 3: relevant[0, 1] is 'c', which that list already has"),
        ("a\ta\n", [], "line 1: relevant[0, 0] is 'a', which is in exclude too"),
        ("a\tc\t1700000000\n", [], "has 3 columns; name the columns in a header, or with --columns"),
        ("a\tc\thigh\n", ["--columns", "query,item,grade"], "line 1: the grade is 'high', not a number"),
        ("a\tc\n", ["--columns", "hrt"], "--columns is 'hrt'"),
        ("", [], "is empty"),
        ("a\tc\n", ["--bootstrap", "9"], "is a table of items, which takes no"),
    ],
)
def test_bad_files_and_options_are_refused_by_name(evaluate, test, options, message):
    assert message in evaluate(test, *options).error


def test_a_file_without_gaussians_and_a_model_with_relations_are_refused(evaluate, line, write, tmp_path):
    np.save(tmp_path / "users.npy", np.zeros((2, 1)))
    assert "must have a tensor named mean" in evaluate("0\ta\n", "--queries", tmp_path / "users.npy").error
    assert "has relations" in gausscore("evaluate", *line, "--test", write("t.txt", "a next b"), "--where", "x").error
