"""`gausscore compare`, against ranks worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from gausscore import Gaussian
from tests.commands import gausscore
from tests.graphs import in_order

OPTIONS = "--side", "tail", "--raw"


def ordering(labels, order, **options):
    """A model with these labels, whose tails of (x, r, ?) come in this order. Both start with x."""
    scores = [-order.index(label) for label in labels]
    graph = in_order(scores, entity_labels=list(labels), relation_labels=["r"], **options)
    return replace(graph, relations=Gaussian(np.zeros((1, 1)), np.ones((1, 1))))


@pytest.fixture
def command(client, server, write):
    """Compares "xabcd", in that order, with another model, on the tails a, b and c."""
    ordering("xabcd", "xabcd").put(client, "first")
    test = write("test.txt", "x\tr\ta\nx\tr\tb\nx\tr\tc\n")

    def run(second, *options):
        if second:
            second.put(client, "second")
        return gausscore("compare", "first", "second", "--server", server.target, "--test", test, *options)

    return run


def test_models_are_matched_by_label(command):
    second = ordering("xdcba", "xdbac")
    found, expected = command(second, *OPTIONS, "--json").json, stats.ttest_rel([2, 3, 4], [4, 3, 5])
    rank = found["metrics"]["mean_rank"]
    assert (found["pairs"], rank["a"], rank["b"], rank["difference"]) == (3, 3, 4, -1)
    assert [*rank["interval"], rank["p_value"]] == approx([*expected.confidence_interval(), expected.pvalue])
    assert "Mean rank 3.0 4.0 -1.0 -3.5 +1.5 0.23" in " ".join(command(second, *OPTIONS).out.split())


def test_two_files_are_compared_without_a_server(write, tmp_path):
    paths = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    versions = [ordering("xab", order).save(path) for order, path in zip(("xab", "xba"), paths, strict=True)]
    found = gausscore("compare", *paths, "--test", write("test.txt", "x r a\nx r x\n"), *OPTIONS, "--json").json
    assert [found[each]["version"] for each in "ab"] == versions
    assert found["metrics"]["mean_rank"]["difference"] == -0.5


def test_different_entities_are_refused_or_counted_by_name(command):
    second = ordering("xzbad", "xzdba")
    assert "different entities: 1 only in first ('c'), and 1 only in second ('z'); --shared" in command(second).error
    found = command(second, *OPTIONS, "--shared", "--json").json
    assert (found["pairs"], found["skipped"]["test"], found["b"]["unshared_entities"]) == (2, 1, 1)
    assert (found["metrics"]["mean_rank"]["a"], found["metrics"]["mean_rank"]["b"]) == (2.5, 3.5)


def test_a_removed_entity_is_no_candidate(command, client):
    ordering("xzabcd", "xzabcd").put(client, "second").update(remove=["z"])
    assert command(None, *OPTIONS, "--json").json["metrics"]["mrr"]["difference"] == 0


def test_models_that_know_different_triples_need_the_same_filter(command, write):
    second = ordering("xabcd", "xabcd", known=[["x", "r", "d"]])
    outcome = command(second)
    assert "the same known triples" in outcome.error and "as --known" in outcome.err
    assert command(second, "--known", write("known.txt", "x\tr\td\n"), "--json").json["metrics"]["mrr"]["p_value"] == 1


def test_ids_are_refused_where_they_mean_different_entities(command, write):
    write("test.txt", "0\t0\t1\n0\t0\t2\n")
    assert "give their labels different ids" in command(ordering("xdcba", "xabcd"), "--ids").error
    assert "only one of first and second has labels" in command(in_order([4, 3, 2, 1, 0]), "--ids").error


def test_tables_of_items_are_compared_query_by_query(client, server, write):
    for name, labels, places in (("first", "abcd", [0, 1, 3, 7]), ("second", "dcba", [1, 7, 3, 0])):
        rows = Gaussian(np.array(places, float)[:, None], np.ones((4, 1)))
        client.put_model(name, entities=rows, similarity="wasserstein", entity_labels=list(labels))
    test = write("test.txt", "a\tb\nb\ta\nd\tc\n")
    found = gausscore("compare", "first", "second", "--server", server.target, "--test", test, "--json").json
    expected = stats.ttest_rel([1, 1, 1], [1 / 2, 1 / 2, 1 / 3])
    assert (found["metrics"]["map"]["b"], found["metrics"]["map"]["p_value"]) == approx((4 / 9, expected.pvalue))


def test_each_table_may_have_its_own_queries_in_its_own_order(client, server, write, tmp_path):
    rows = Gaussian([[0.0], [1], [3]], np.ones((3, 1)))
    client.put_model("shelf", entities=rows, similarity="wasserstein", entity_labels=["a", "b", "c"])
    options = [
        "compare",
        "shelf",
        "shelf",
        "--server",
        server.target,
        "--test",
        write("test.txt", "u\ta\nv\tb\nw\tc\n"),
    ]
    for users, places in (("uvw", [0.0, 1, 0]), ("wvu", [1.2, 1, 0])):
        np.savez(tmp_path / f"{users}.npz", mean=np.array(places)[:, None], variance=np.ones((3, 1)))
        options += ["--queries", tmp_path / f"{users}.npz", "--query-labels", write(users, "\n".join(users))]
    rank = gausscore(*options, "--json").json["metrics"]["mean_rank"]
    assert (rank["a"], rank["interval"]) == (approx(5 / 3), [0, 0])  # w ranks c last in both, and the others rank 1
    write("wvu", "w\nv\nz")
    assert "different queries: only one has 'u'" in gausscore(*options, "--skip-unknown").error
