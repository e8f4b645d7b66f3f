import csv
import json

import numpy as np
import pytest
from hypothesis import strategies as st
from pytest import approx

from gausscore import Gaussian, InvalidArgument
from tests import oracle
from tests.graphs import GRAPHS, SEEDS, Graph, answers, for_all, in_order

KS = (1, 3, 10)


def _brute_force(graph, model, triples, side, known, ties="realistic", candidates=None):
    """Each query's `row_metrics` and its number of candidates. `candidates(i)` lists those of triple i."""
    measured, counts = [], []
    for i, scores in enumerate(graph.served(model, triples, side)):
        target = triples[i, ("head", "relation", "tail").index(side)]
        out = {target, *answers(known, triples[i], side)}
        row = [target, *(e for e in (candidates(i) if candidates else range(len(scores))) if e not in out)]
        measured.append(oracle.row_metrics(scores[row], [0], ties, KS))
        counts.append(len(row))
    return measured, counts


def _assert_metrics(metrics, measured):
    mean_rank, mrr, hits = oracle.mean_metrics(measured)
    assert (metrics.rows, metrics.mean_rank, metrics.mrr) == (len(measured), approx(mean_rank), approx(mrr))
    assert metrics.hits == approx(hits)


def _assert_side(metrics, measured, counts):
    _assert_metrics(metrics, measured)
    assert metrics.ranks.tolist() == approx([rank for rank, *_ in measured])
    assert metrics.candidates.tolist() == counts


def test_reports_match_brute_force(device_client):
    @for_all(device_client, GRAPHS, SEEDS, st.sampled_from(oracle.TIES), st.booleans())
    def _(graph, seed, ties, raw):
        model, test, given = graph.put(device_client), graph.triples(8, seed), graph.triples(30, seed + 5)
        parts = [graph.triple_keys(given[:10]), given[10:]]
        report = model.evaluate(graph.triple_keys(test), known=parts, ties=ties, filtered=not raw)
        own = [] if graph.known is None else np.unique(graph.known, axis=0)
        head, tail = (
            _brute_force(graph, model, test, side, [] if raw else [*own, *given, *test], ties)
            for side in ("head", "tail")
        )
        _assert_side(report.head, *head)
        _assert_side(report.tail, *tail)
        _assert_side(report.both, head[0] + tail[0], head[1] + tail[1])
        assert list(report.known.values()) == ([0, 0, 0] if raw else [len(own), 30, 8])
        assert report.version == model.version
        chance = (np.mean(head[1] + tail[1]) + 1) / 2
        assert report.both.adjusted_mean_rank_index == approx(1 - (report.both.mean_rank - 1) / (chance - 1))


def test_relation_prediction_matches_brute_force(device_client):
    @for_all(device_client, SEEDS, st.sampled_from(oracle.TIES), st.booleans(), st.booleans(), st.booleans())
    def _(seed, ties, raw, has_inverses, is_narrowed):
        graph = Graph.random(seed, 4, 9, known=30, labelled=True, inverse_relations=has_inverses)
        for part in (graph.relations.mean, graph.relations.variance):
            part[-4:] = part[:4]  # so that some relations tie
        model, test, given = graph.put(device_client), graph.triples(8, seed + 2), graph.triples(9, seed + 3)
        among = [0, 3, 4, 8] if is_narrowed else range(9)
        options = {"candidates": graph.keys(among, relations=True)} if is_narrowed else {}
        report = model.evaluate(
            graph.triple_keys(test), known=given, side="relation", ties=ties, filtered=not raw, **options
        )
        known = [] if raw else [*graph.known, *given, *test]
        expected = _brute_force(graph, model, test, "relation", known, ties, lambda _: among)
        _assert_side(report.relation, *expected)
        _assert_side(report.both, *expected)
        assert report.head is report.tail is None


def test_a_pair_of_entities_may_have_hundreds_of_known_relations(client):
    graph = Graph.random(relations=700, inverse_relations=True)
    graph.known, test = np.array([[0, r, 1] for r in range(600)]), np.array([[0, 650, 1], [0, 3, 1], [1, 3, 0]])
    model = graph.put(client)
    report = model.evaluate(test, side="relation", by_relation=True, bootstrap=10)
    measured, counts = _brute_force(graph, model, test, "relation", [*graph.known, *test])
    _assert_side(report.relation, measured, counts)
    _assert_metrics(report.by_relation["3"].relation, measured[1:])
    assert report.relation.intervals == report.both.intervals is not None


@pytest.mark.parametrize("option", [{"tail_negatives": [[1]]}, {"head_candidates": [1]}, {"candidates": {0: [1]}}])
def test_options_for_ranking_entities_are_refused_for_relations(client, option):
    with pytest.raises(InvalidArgument, match="are for ranking entities"):
        Graph.random().put(client).evaluate([[0, 0, 1]], side="relation", **option)


@pytest.mark.parametrize(
    ("scores", "target", "own", "options", "rank", "among"),
    [
        ([1] * 5, 2, None, {"ties": "optimistic"}, 1, 5),
        ([1] * 5, 2, None, {}, 3, 5),
        ([1] * 5, 2, None, {"ties": "pessimistic"}, 5, 5),
        ([1, 1, 1, 0], 0, None, {}, 2, 4),
        ([5, 4, 3], 2, None, {"known": [(0, 0, 0)] * 3}, 2, 2),
        ([3, 2, 1], 2, [[0, 0, 0]], {"known": [[0, 0, 1]]}, 1, 1),
        ([3, 2, 1], 2, [[0, 0, 0], [0, 0, 2]], {"filtered": False}, 3, 3),
        ([9, 8, 7, 6], 2, None, {"candidates": {2, 3}}, 1, 2),
        ([9, 8, 7, 6], 2, None, {"candidates": [0, 0], "filtered": False}, 2, 2),
    ],
)
def test_worked_examples(device_client, scores, target, own, options, rank, among):
    report = in_order(scores, known=own).put(device_client).evaluate([[0, 0, target]], side="tail", **options)
    assert (report.tail.ranks.tolist(), report.tail.candidates.tolist(), report.head) == ([rank], [among], None)
    assert (report.tail.adjusted_mean_rank_index is None) == (among == 1)


def test_four_equal_scores_under_realistic_and_expected_ties(device_client):
    model = in_order([1] * 4).put(device_client)
    realistic = model.evaluate([[0, 0, 1]], side="tail", ks=[10, 1, 1, 3]).both
    assert (realistic.mrr, realistic.hits) == (0.4, {1: 0, 3: 1, 10: 1})
    expected = model.evaluate([[0, 0, 1]], side="tail", ties="expected").both
    assert (expected.mrr, expected.hits[1]) == (approx(25 / 48), approx(0.25))
    assert (expected.optimistic_ranks, expected.pessimistic_ranks) == (1, 4)


def test_reports_of_two_batches_add_up_to_that_of_all_their_ranks(client):
    model = in_order([4, 3, 2, 1]).put(client)
    first, second = (
        model.evaluate([[0, 0, tail] for tail in tails], side="tail", filtered=False).both for tails in ([0], [1, 3])
    )
    assert (first + second).mrr == approx(7 / 12)


@pytest.mark.parametrize("filtered", [True, False])
def test_a_query_takes_the_candidate_set_that_fits_it_best(device_client, filtered):
    graph = Graph.random(known=40, labelled=True, twins=2)
    model, test = graph.put(device_client), graph.triples(9, 3)
    run, heads, first, tails = [0, 1, 2, 3, 10], [4, 5, 6, 11], [1, 3, 5, 7], [8, 9, 0]
    calls = [
        ({"candidates": run, "head_candidates": heads}, {"head": [heads] * 3, "tail": [run] * 3}),
        (
            {"candidates": {"r0": first, "r1": run}, "head_candidates": heads, "tail_candidates": {1: tails}},
            {"head": [first, run, heads], "tail": [first, tails, range(12)]},
        ),
    ]
    for options, sets in calls:
        report, known = model.evaluate(test, filtered=filtered, **options), [*graph.known, *test] if filtered else []
        for side, by_relation in sets.items():
            lists = [by_relation[relation] for relation in test[:, 1]]
            expected = _brute_force(graph, model, test, side, known, candidates=lists.__getitem__)
            _assert_side(getattr(report, side), *expected)


@pytest.mark.parametrize("filtered", [True, False])
def test_given_negatives_are_each_triples_own_rivals(device_client, filtered):
    graph = Graph.random(known=60, twins=3)
    model, test = graph.put(device_client), graph.triples(7, 3)
    negatives = dict(zip(("head", "tail"), np.random.default_rng(0).integers(12, size=(2, 7, 9)), strict=True))
    report = model.evaluate(test, filtered=filtered, **{f"{side}_negatives": ids for side, ids in negatives.items()})
    for side, ids in negatives.items():
        known = [*graph.known, *test] if filtered else []
        _assert_side(getattr(report, side), *_brute_force(graph, model, test, side, known, candidates=ids.__getitem__))
    assert model.evaluate(test, tail_negatives=negatives["tail"]).head is None


@pytest.mark.parametrize("candidates", [None, range(0, 600, 2)])
def test_a_hub_is_filtered_like_any_other_query(device_client, candidates):
    graph = Graph.random(entities=600, dimension=2, twins=100)
    graph.known = np.array([[0, 0, tail] for tail in range(40, 580)])
    model, test = graph.put(device_client), np.array([[0, 0, 50], [1, 0, 50], [0, 0, 3]])
    listed = candidates and (lambda _: candidates)
    expected = _brute_force(graph, model, test, "tail", [*graph.known, *test], candidates=listed)
    _assert_side(model.evaluate(test, side="tail", candidates=candidates).tail, *expected)


def test_an_evaluation_larger_than_a_message_gives_each_triple_its_own_rank(client):
    graph = Graph.random(known=50, twins=2)
    model, few = graph.put(client), graph.triples(30, 9)
    picks, progress = np.random.default_rng(0).integers(30, size=60_000), []
    report = model.evaluate(few[picks], on_progress=lambda *news: progress.append(news))
    for side in ("head", "tail"):
        measured, _ = _brute_force(graph, model, few, side, [*graph.known, *few])
        assert np.array_equal(getattr(report, side).ranks, np.array([rank for rank, *_ in measured])[picks])
    assert progress == sorted(progress)
    assert progress[-1] == (120_000, 120_000)


def test_unknown_labels_are_an_error_unless_skipped_and_counted(client):
    model = Graph.random(labelled=True).put(client)
    test = [("é 1", "r0", "é 2"), ("é 1", "r9", "é 2"), ("é 3", "r1", "é 4"), ("?", "r0", "é 2")]
    with pytest.raises(InvalidArgument, match=r"triples\[1, 1\] is 'r9'") as caught:
        model.evaluate(test)
    assert (caught.value.field, caught.value.index) == ("triples", (1, 1))
    negatives = np.arange(12).reshape(4, 3)
    report = model.evaluate(test, known=test[1:], skip_unknown=True, tail_negatives=negatives)
    assert (report.skipped.tolist(), report.skipped_known, report.known["caller"]) == ([1, 3], 2, 1)
    assert report.triples.tolist() == [list(test[0]), list(test[2])]
    assert report.both == model.evaluate(test[::2], tail_negatives=negatives[::2]).both


def test_metrics_by_relation_and_by_type(client):
    graph = Graph.random(relations=5, labelled=True)
    pairs = [[(0, 1), (2, 3)], [(0, 1), (0, 2)], [(1, 0), (2, 0)], [(0, 2), (0, 3), (1, 2), (1, 3)], [(5, 6)]]
    test = np.array([(head, relation, tail) for relation, some in enumerate(pairs) for head, tail in some])[::-1]
    model = graph.put(client)
    report, types = model.evaluate(test, by_relation=True), np.array(["1-1", "1-N", "N-1", "N-N", "1-1"])
    assert [group.relation_type for group in report.by_relation.values()] == list(types)
    measured = {side: _brute_force(graph, model, test, side, test)[0] for side in ("head", "tail")}
    names = {"by_relation": graph.keys(test[:, 1], relations=True), "by_relation_type": types[test[:, 1]]}
    for title, members in names.items():
        assert getattr(report, title).keys() == set(members)
        for name, group in getattr(report, title).items():
            head, tail = ([each[i] for i in np.flatnonzero(members == name)] for each in measured.values())
            for metrics, rows in ((group.head, head), (group.tail, tail), (group.both, head + tail)):
                _assert_metrics(metrics, rows)
    assert json.loads(json.dumps(report.as_dict()))["by_relation"]["r1"]["type"] == "1-N"


def test_bootstrap_intervals_match_the_normal_approximation_and_follow_their_seed(client):
    graph = Graph.random(entities=30)
    model, test = graph.put(client), graph.triples(400)
    first, again, other = (model.evaluate(test, bootstrap=2000, confidence=0.9, seed=seed) for seed in (1, 1, 2))
    assert first.both.intervals == again.both.intervals != other.both.intervals
    for side in (first.both, first.head):
        ranks, intervals = side.ranks.reshape(-1, 400), side.intervals
        for values, interval in (
            (ranks, intervals.mean_rank),
            (1 / ranks, intervals.mrr),
            (ranks <= 10, intervals.hits[10]),
        ):
            error = values.mean(0).std() / 400**0.5
            assert interval == approx(values.mean() + np.array([-1.645, 1.645]) * error, abs=0.25 * error)


def test_saved_ranks_read_back_and_hold_no_formula(client, tmp_path):
    labels = {"entity_labels": ["=1+1", 'a,"b"\nc', "007"], "relation_labels": ["@r"]}
    report = in_order([3, 2, 2], **labels).put(client).evaluate([("=1+1", "@r", 'a,"b"\nc')], side="tail")
    report.save_ranks(tmp_path / "ranks.csv")
    with (tmp_path / "ranks.csv").open(newline="", encoding="utf-8") as file:
        assert list(csv.DictReader(file)) == [
            {"head": "'=1+1", "relation": "'@r", "tail": 'a,"b"\nc', "tail_rank": "2.5", "tail_candidates": "3"}
        ]


@pytest.mark.parametrize(
    "known",
    [
        [(0, 0, 0), (0, 0, 1)],
        {(0, 0, 0), (0, 0, 1)},
        [{(0, 0, 0)}, [], np.array([[0, 0, 1]], np.int32)],
        ([], iter([(0, 0, 0), (0, 0, 1)])),
        list(np.array([[0, 0, 0], [0, 0, 1]])),
    ],
)
def test_known_triples_come_as_one_collection_or_several(client, known):
    assert in_order([3, 2, 1]).put(client).evaluate([[0, 0, 2]], known=known).tail.candidates == 1


@pytest.mark.parametrize(
    ("triples", "options", "message"),
    [
        ([], {}, "no triples to evaluate"),
        ([0, 0, 1], {}, r"must be \(n, 3\)"),
        ([[0, 0, -1]], {"skip_unknown": True}, r"triples\[0, 2\] is -1"),
        ([[0, 0, 1]], {"known": [[[0, 0, 1]], [[12, 0, 1]]]}, r"known\[1\]\[0, 0\] is 12"),
        ([["a", "b", "c"]], {}, "no entity labels; use ids"),
        ([[0, 0, 1]], {"ks": [0]}, "ks is 0"),
        ([[0, 0, 1]], {"ties": "mean"}, "one of realistic"),
        ([[0, 0, 1]], {"candidates": []}, "one key or more"),
        ([[0, 0, 1]], {"tail_negatives": [1, 2]}, r"must be \(1, K\)"),
        ([[0, 0, 1]], {"tail_negatives": [[1]], "side": "head"}, "for the side being ranked"),
        ([[0, 0, 1]], {"bootstrap": 10, "confidence": 95}, "between 0 and 1"),
        ([[0, 0, 1]], {"bootstrap": 10, "seed": -1}, "seed is -1"),
    ],
)
def test_a_bad_evaluation_is_told_what_is_wrong(client, triples, options, message):
    with pytest.raises(InvalidArgument, match=message):
        Graph.random().put(client).evaluate(triples, **options)


def test_a_table_of_items_has_no_triples_to_evaluate(client):
    model = client.put_model("items", entities=Gaussian([[0.0], [1.0]], 1.0), similarity="kl")
    with pytest.raises(InvalidArgument, match="has no relations"):
        model.evaluate([[0, 0, 1]])


def test_the_negatives_of_a_skipped_triple_may_be_unknown_too(client):
    model = Graph.random(labelled=True).put(client, "skipping")
    triples, negatives = [["new", "r0", "é 1"], ["é 0", "r0", "é 1"]], [["other", "é 3"], ["é 2", "é 3"]]
    report = model.evaluate(triples, tail_negatives=negatives, skip_unknown=True)
    alone = model.evaluate(triples[1:], tail_negatives=negatives[1:])
    assert (report.skipped.tolist(), report.tail.ranks.tolist()) == ([0], alone.tail.ranks.tolist())
    with pytest.raises(InvalidArgument, match=r"tail_negatives\[1, 0\] is 'other'"):
        model.evaluate(triples, tail_negatives=negatives[::-1], skip_unknown=True)


def test_a_report_by_relation_that_would_be_too_large_is_refused_before_any_ranking(client):
    model = Graph.random(relations=4000).put(client, "many-relations")
    triples = np.column_stack([np.zeros(4000, int), np.arange(4000), np.ones(4000, int)])
    with pytest.raises(InvalidArgument, match="4,000 relations; with 100 ks, by_relation takes up to 3,636"):
        model.evaluate(triples, ks=range(1, 101), by_relation=True, on_progress=pytest.fail)
