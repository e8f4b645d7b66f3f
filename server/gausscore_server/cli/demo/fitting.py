"""Fitting the demo's small KG2E model in NumPy, which ends before torch would have been imported."""

import numpy as np
from numpy.typing import NDArray

from gausscore import Gaussian

Floats = NDArray[np.float32]
_DIMENSION, _STEPS, _RATE, _DECAY = 16, 120, 0.1, 0.1
_LOG_VARIANCES = -2.0, 1.0


def fit(triples: NDArray[np.int64]) -> tuple[Gaussian, Gaussian]:
    """Entities and relations under which the true heads and tails of (n, 3) ids have the best `kl` scores."""
    entities, relations = triples[:, [0, 2]].max() + 1, triples[:, 1].max() + 1
    truth = np.zeros((relations, entities, entities), np.float32)
    truth[triples[:, 1], triples[:, 0], triples[:, 2]] = 1
    # The means and the log-variances of the entities, then of the relations.
    weights = np.random.default_rng(0).normal(0, 0.1, (2, entities + relations, _DIMENSION)).astype(np.float32)
    first, second = np.zeros_like(weights), np.zeros_like(weights)
    for step in range(1, _STEPS + 1):  # Adam, with weight decay
        slope = gradient(weights, truth)
        first += 0.1 * (slope - first)
        second += 0.01 * (slope**2 - second)
        weights -= _RATE * (first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.99**step)) + 1e-8) + _DECAY * weights)
        weights[1] = weights[1].clip(*_LOG_VARIANCES)
    mean, variance = weights[0], np.exp(weights[1])
    return Gaussian(mean[:entities], variance[:entities]), Gaussian(mean[entities:], variance[entities:])


def gradient(weights: Floats, truth: Floats) -> Floats:
    """That of the cross-entropy of all heads and all tails, where `truth` is (relations, heads, tails)."""
    count = truth.shape[1]
    mean, shift = weights[0, :count], weights[0, count:, None]  # (entities, d), (relations, 1, d)
    variance, precision = np.exp(weights[1, :count]), np.exp(-weights[1, count:, None])
    query, pooled = mean - shift, variance[:, None] + variance
    # −KL, less what is constant for a relation: the softmax ignores that.
    of_head, of_tail = (((each**2 + variance) * precision).sum(-1) for each in (query, mean))
    scores = (query * precision) @ mean.T + (np.log(pooled).sum(-1) - of_head[:, :, None] - of_tail[:, None]) / 2

    pull = -2 * truth  # the loss's slope in each score
    for axis in (1, 2):
        odds = np.exp(np.maximum(scores - scores.max(axis, keepdims=True), -40))
        pull += odds * (truth.sum(axis, keepdims=True) / odds.sum(axis, keepdims=True))
    as_head, as_tail, toward = pull.sum(2)[..., None], pull.sum(1)[..., None], pull @ mean
    by_query = (toward - as_head * query) * precision
    by_tail = (pull.transpose(0, 2, 1) @ query - as_tail * mean) * precision
    pairs = pull.sum(0)
    by_variance = np.einsum("ht,htd->hd", pairs + pairs.T, 1 / pooled) - ((as_head + as_tail) * precision).sum(0)
    by_precision = query * toward - (as_head * (query**2 + variance) + as_tail * (mean**2 + variance)) / 2
    return np.stack(
        [
            np.concatenate([(by_query + by_tail).sum(0), -by_query.sum(1)]),
            np.concatenate([by_variance * variance / 2, -(by_precision * precision).sum(1)]),
        ]
    )
