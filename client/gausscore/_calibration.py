"""From the features of triples to their probabilities, with scikit-learn. docs/statistics.md has the method."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import expit
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from gausscore.classification import Classification, Rule

LEAST_EXAMPLES = 10
_BINS = 10
# The standard deviations of the priors, in log-odds for each standard deviation of a feature: of the overall
# weights, of a relation's departure from them, and of its departure from the overall threshold.
_OVERALL_PRIOR, _WEIGHT_PRIOR, _THRESHOLD_PRIOR = 10.0, 1.0, 3.0


class Split(NamedTuple):
    """The validation or the test triples, true and false together."""

    triples: NDArray[Any]
    truth: NDArray[np.bool_]
    features: NDArray[np.float64]


def fit_and_test(valid: Split, test: Split, version: str) -> Classification:
    overall, by_relation = _fit(valid)
    rules, places = [overall, *by_relation.values()], _places(test, list(by_relation)) + 1
    weights, thresholds = np.array([rule.weights for rule in rules]), np.array([rule.threshold for rule in rules])
    margins = np.einsum("nf,nf->n", test.features, weights[places]) - thresholds[places]
    probabilities = expit(margins)
    return Classification(
        accuracy=float(metrics.accuracy_score(test.truth, probabilities >= 0.5)),
        f1=float(metrics.f1_score(test.truth, probabilities >= 0.5)),
        roc_auc=float(metrics.roc_auc_score(test.truth, probabilities)),
        brier_score=float(metrics.brier_score_loss(test.truth, probabilities)),
        calibration_error=_calibration_error(test.truth, probabilities),
        version=version,
        overall=overall,
        by_relation=by_relation,
        fallback_triples=int((places == 0).sum()),
        contradictions=_contradictions(valid) + _contradictions(test),
        **test._asdict(),
        probabilities=probabilities,
    )


def _fit(valid: Split) -> tuple[Rule, dict[int | str, Rule]]:
    """One logistic regression, in which each relation with enough examples may depart from the overall rule."""
    keys, relations, counts = np.unique(valid.triples[:, 1], return_inverse=True, return_counts=True)
    true = np.bincount(relations, valid.truth)
    own = keys[(counts >= LEAST_EXAMPLES) & (true > 0) & (true < counts)].tolist()
    scaler, (count, width) = StandardScaler(), valid.features.shape
    standard, places = scaler.fit_transform(valid.features), _places(valid, own)
    # The penalty on all coefficients is the same, so multiplying a column sets the prior of its coefficient.
    priors, rows = np.append(np.full(width, _WEIGHT_PRIOR), _THRESHOLD_PRIOR), np.flatnonzero(places >= 0)
    values = np.column_stack([standard[rows], np.ones(len(rows))]) * priors
    columns = places[rows, None] * len(priors) + np.arange(len(priors))
    departures = sparse.csr_matrix(
        (values.ravel(), (rows.repeat(len(priors)), columns.ravel())), (count, len(own) * len(priors))
    )
    design = sparse.hstack([sparse.csr_matrix(_OVERALL_PRIOR * standard), departures], "csr")
    fitted = LogisticRegression(solver="newton-cg", tol=1e-6, max_iter=1000).fit(design, valid.truth)
    shared = np.append(_OVERALL_PRIOR * fitted.coef_[0, :width], fitted.intercept_)

    def rule(coefficients: NDArray[np.float64]) -> Rule:
        weights = coefficients[:-1] / scaler.scale_
        return Rule(tuple(weights.tolist()), float(weights @ scaler.mean_ - coefficients[-1]))

    each = shared + fitted.coef_[0, width:].reshape(-1, len(priors)) * priors
    return rule(shared), dict(zip(own, map(rule, each), strict=True))


def _places(split: Split, relations: list[Any]) -> NDArray[np.int64]:
    """The place of each triple's relation among `relations`, or −1."""
    places = {key: place for place, key in enumerate(relations)}
    return np.array([places.get(key, -1) for key in split.triples[:, 1].tolist()], np.int64)


def _calibration_error(truth: NDArray[np.bool_], probabilities: NDArray[np.float64]) -> float:
    """The gap between the mean probability and the share of true triples in each bin, weighted by the bins' sizes."""
    bins = np.linspace(0, 1, _BINS + 1)[1:-1].searchsorted(probabilities)
    return float(np.abs(np.bincount(bins, probabilities - truth)).sum() / len(truth))


def _contradictions(split: Split) -> int:
    true, false = (map(tuple, split.triples[rows].tolist()) for rows in (split.truth, ~split.truth))
    return len(set(true).intersection(false))
