"""Paired comparisons, against SciPy on values from the oracle."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from gausscore import InvalidArgument, compare
from gausscore._student import critical_value, two_sided_tail
from tests import oracle
from tests.graphs import Graph

TEST = Graph.random().triples(30, seed=7)


def assert_paired(found, ours, theirs, confidence=0.95):
    expected = stats.ttest_rel(ours, theirs)
    assert (found.a, found.b, found.difference) == approx((ours.mean(), theirs.mean(), (ours - theirs).mean()))
    assert (*found.interval, found.p_value) == approx((*expected.confidence_interval(confidence), expected.pvalue))


@pytest.mark.parametrize("degrees", [1, 2, 3, 10, 99, 20_465, 10**7])
def test_the_t_distribution_is_scipys(degrees):
    for t in (0, 1e-200, 1e-9, 0.3, 1, 1.7, 1.8, 3**0.5, -2.5, 8, 30, 1e6, np.inf):
        assert two_sided_tail(t, degrees) == approx(2 * stats.t.sf(abs(t), degrees), rel=1e-6, abs=1e-300)
    for confidence in (0.01, 0.5, 0.95, 0.999999):
        assert critical_value(confidence, degrees) == approx(stats.t.ppf(0.5 + confidence / 2, degrees), rel=1e-6)


@pytest.mark.parametrize("ties", oracle.TIES)
def test_reports_are_paired_by_triple_and_a_triples_two_ranks_count_once(client, ties):
    reports, values = [], []
    for seed, order in ((0, np.arange(30)), (1, np.random.default_rng(0).permutation(30))):
        graph = Graph.random(seed, twins=5, labelled=True)
        model = graph.put(client)
        reports.append(model.evaluate(graph.triple_keys(TEST[order]), ties=ties, filtered=False, ks=[3]))
        rows = [
            oracle.row_metrics(scores, [target], ties, [3])
            for side, column in (("head", 0), ("tail", 2))
            for scores, target in zip(graph.served(model, TEST, side), TEST[:, column], strict=True)
        ]
        each = [oracle.mean_metrics([row]) for row in rows]
        values.append(np.array([(rank, mrr, hits[3]) for rank, mrr, hits in each]).T.reshape(3, 2, 30))
    comparison = compare(*reports, confidence=0.9)
    assert (comparison.pairs, list(comparison.metrics)) == (30, ["mrr", "hits@3", "mean_rank"])
    for name, ours, theirs in zip(("mean_rank", "mrr", "hits@3"), *values, strict=True):
        assert_paired(comparison.metrics[name], ours.mean(0), theirs.mean(0), 0.9)
        assert_paired(comparison.by_side["tail"][name], ours[1], theirs[1], 0.9)
    assert comparison.metrics["mrr"].b == approx(reports[1].both.mrr)


def test_equal_differences_get_the_sign_tests_p_value(client):
    labels = np.array([[1, 0]] * 3)
    right, wrong = (client.metrics(scores * 1.0, labels, ks=[1], per_row=True) for scores in (labels, 1 - labels))
    same, better = compare(right, right).metrics["mrr"], compare(right, wrong).metrics["mrr"]
    assert (same.difference, same.interval, same.p_value) == (0, (0, 0), 1)
    assert (better.difference, better.p_value) == (0.5, stats.binomtest(3, 3).pvalue)


@pytest.mark.parametrize(
    ("entities", "triples", "options", "message"),
    [
        (12, TEST[:-1], {}, rf"1 only in the first, such as \({', '.join(map(str, TEST[-1]))}\)"),
        (12, np.vstack([TEST, TEST[:1]]), {}, "1 only in the second"),
        (13, TEST, {}, "both models need the same entities"),
        (12, TEST, {"known": Graph.random().triples(50)}, "the same known triples"),
        (12, TEST, {"filtered": False}, "differ in filtered, True and False"),
        (12, TEST, {"ties": "optimistic"}, "differ in ties"),
        (12, TEST, {"ks": [5]}, "differ in ks"),
        (12, TEST, {"side": "relation"}, "differ in sides"),
    ],
    ids=range(8),
)
def test_reports_of_different_things_are_refused(client, entities, triples, options, message):
    first = Graph.random().put(client).evaluate(TEST)
    with pytest.raises(InvalidArgument, match=message):
        compare(first, Graph.random(1, entities).put(client).evaluate(triples, **options))


def test_pooled_ranks_and_single_triples_are_refused(client):
    report = Graph.random().put(client).evaluate(TEST[:1])
    with pytest.raises(InvalidArgument, match="two whole reports"):
        compare(report.both, report.both)
    with pytest.raises(InvalidArgument, match="two or more"):
        compare(report, report)


def test_rows_are_paired_by_position_and_skipped_ones_are_counted(client):
    random = np.random.default_rng(0)
    labels = random.random((40, 9)) < 0.3
    labels[:, 0], labels[3] = True, False
    a, b = (client.metrics(scores, labels, ks=[2], per_row=True) for scores in random.normal(size=(2, 40, 9)))
    comparison = compare(a, b)
    assert (comparison.pairs, comparison.skipped, comparison.metrics["map"].a) == (39, 1, approx(a.map))
    for name in a.per_row:
        assert_paired(comparison.metrics[name], np.delete(a.per_row[name], 3), np.delete(b.per_row[name], 3))
    for other, message in ((labels[::-1], "row 3 has a relevant item in only one"), (labels[1:], "numbers of rows")):
        with pytest.raises(InvalidArgument, match=message):
            compare(a, client.metrics(other * 1.0, other, ks=[2], per_row=True))
