"""Triple classification, on triples whose truth is drawn by a known rule."""

import asyncio

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from scipy.special import expit
from sklearn.calibration import calibration_curve

from gausscore import AsyncClient, DeadlineExceeded, FailedPrecondition, Gaussian, InvalidArgument
from tests.graphs import Graph

GRAPH = Graph.random(entities=120, relations=4, known=500, labelled=True, inverse_relations=True)
RARE = 3


@pytest.fixture(scope="module")
def model(client):
    GRAPH.put(client, "classified")
    return client.model("classified")


@pytest.fixture(scope="module")
def drawn(model):
    """The four sets, and the test triples' real chances. Each relation has its own threshold, and one is rare."""
    triples = GRAPH.triples(4000, seed=5)
    triples = triples[(triples[:, 1] != RARE) | (np.arange(4000) > 1980)]
    scores = np.array(model.score(triples))
    thresholds = np.array([np.quantile(scores[triples[:, 1] == r], q) for r, q in enumerate((0.2, 0.5, 0.8, 0.5))])
    chances = expit(6 * (scores - thresholds[triples[:, 1]]) / scores.std())
    truth, is_valid = np.random.default_rng(0).random(len(triples)) < chances, np.arange(len(triples)) < 1480
    masks = [split & kind for split in (is_valid, ~is_valid) for kind in (truth, ~truth)]
    return [triples[mask] for mask in masks], np.concatenate([chances[mask] for mask in masks[2:]])


@pytest.fixture(scope="module")
def result(model, drawn):
    return model.classify(*drawn[0])


def test_the_probabilities_recover_each_relations_rule(result, drawn):
    is_common, chances = result.triples[:, 1] != RARE, drawn[1]
    assert np.abs(result.probabilities - chances)[is_common].mean() < 0.05
    best_possible = ((chances >= 0.5) == result.truth)[is_common].mean()
    assert (result.predictions == result.truth)[is_common].mean() > best_possible - 0.02


def test_a_rare_relation_follows_the_overall_rule(result):
    assert (list(result.by_relation), result.fallback_triples) == ([0, 1, 2], (result.triples[:, 1] == RARE).sum())
    for relation, rule in {**result.by_relation, RARE: result.overall}.items():
        rows = result.triples[:, 1] == relation
        assert result.probabilities[rows] == approx(expit(result.features[rows] @ rule.weights - rule.threshold))


def test_the_features_compare_a_score_with_its_querys_best(model, result):
    triples = result.triples[:40]
    for features, side, column in zip(np.hsplit(result.features[:40], 2), ("tail", "head"), (2, 0), strict=True):
        scores = GRAPH.served(model, triples, side).astype(float)
        own = np.take_along_axis(scores, triples[:, [column]], 1)
        assert (features == np.hstack([own, own - np.sort(scores)[:, [-1, -10, -100]]])).all()


def test_the_figures_follow_their_definitions(result):
    truth, chances, said = result.truth, result.probabilities, result.predictions
    assert result.accuracy == approx((said == truth).mean())
    assert result.f1 == approx(2 * (said & truth).sum() / (said.sum() + truth.sum()))
    wins = stats.mannwhitneyu(chances[truth], chances[~truth]).statistic
    assert result.roc_auc == approx(wins / truth.sum() / (~truth).sum())
    assert result.brier_score == approx(np.square(chances - truth).mean())
    shares, means = calibration_curve(truth, chances, n_bins=10)
    assert result.calibration_error == approx(
        np.average(abs(shares - means), weights=np.histogram(chances, 10, (0, 1))[0])
    )


def test_a_probability_depends_on_neither_its_truth_nor_the_other_test_triples(server, result, drawn, monkeypatch):
    valid, valid_false, test, _ = map(GRAPH.triple_keys, drawn[0])
    monkeypatch.setattr("gausscore._classifying._BATCH", 500)

    async def classify():
        async with AsyncClient(server.target) as client:
            with pytest.raises(InvalidArgument, match=r"in test_false, .*'nobody'"):
                await client.model("classified").classify(valid, valid_false, test, [["nobody", "r0", "é 0"]])
            return await client.model("classified").classify(valid, valid_false, test[:3], test[2:9])

    other = asyncio.run(classify())
    assert other.probabilities == approx(result.probabilities[[0, 1, 2, *range(2, 9)]])
    in_valid = set(map(tuple, valid)) & set(map(tuple, valid_false))
    assert (list(other.by_relation), other.contradictions) == (["r0", "r1", "r2"], len(in_valid) + 1)


def test_bad_sets_a_short_timeout_and_a_change_of_model_are_refused(client):
    graph = Graph.random(labelled=True)
    graph.put(client)
    model, some = client.model("graph"), graph.triples(4)
    with pytest.raises(InvalidArgument, match="valid_false has shape"):
        model.classify(some, [], some, some)
    with pytest.raises(InvalidArgument, match="all have labels, or all have ids"):
        model.classify(some, some, graph.triple_keys(some), some)
    with pytest.raises(DeadlineExceeded):
        model.classify(some, some, some, some, timeout=0)
    row = [0], Gaussian(np.zeros((1, 5)), np.ones((1, 5)))
    with pytest.raises(FailedPrecondition, match="the model changed"):
        model.classify(some, some, some, some, on_progress=lambda *_: model.update(entities=row))
