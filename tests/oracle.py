"""Right answers by other means than the product's: torch.distributions in float64, and ranks by brute force."""

import contextlib
import itertools
import math

import numpy as np
import torch
from torch.distributions import Normal, kl_divergence

from gausscore import Gaussian

TRIPLE_KINDS = ("kl", "expected_likelihood")
PAIR_KINDS = ("kl", "reverse_kl", "expected_likelihood", "wasserstein")
TIES = ("realistic", "optimistic", "pessimistic", "expected")
EPSILON = 2.0**-23


@contextlib.contextmanager
def _one_thread():
    """On small arrays torch's threads only wait for each other, and for long when a server has the other cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def gaussians(random, *shape, dtype=np.float32):
    """Random Gaussians of an ordinary size, whose last axis is d."""
    return Gaussian(random.normal(size=shape).astype(dtype), random.uniform(0.1, 2, shape).astype(dtype))


def rows(table, ids):
    return Gaussian(np.asarray(table.mean)[ids], np.asarray(table.variance)[ids])


@_one_thread()
def pair_scores(kind, query, item, exact=True):
    """The scores of Gaussians that broadcast together."""
    (query_mean, query_variance), (item_mean, item_variance) = _doubles(query), _doubles(item)
    q, c = (
        Normal(mean, variance.sqrt(), validate_args=False)
        for mean, variance in ((query_mean, query_variance), (item_mean, item_variance))
    )
    if kind == "wasserstein":
        terms = -((q.loc - c.loc) ** 2 + (q.scale - c.scale) ** 2)
    elif kind == "expected_likelihood":
        terms = Normal(item_mean, (query_variance + item_variance).sqrt()).log_prob(query_mean)
        terms = terms + (0 if exact else math.log(2 * math.pi) / 2)
    else:
        terms = -kl_divergence(*{"kl": (q, c), "reverse_kl": (c, q)}[kind]) - (0 if exact else 0.5)
    return terms.sum(-1).numpy()


def triple_scores(kind, head, relation, tail, exact=True):
    return pair_scores(kind, _difference(head, tail), relation, exact)


@_one_thread()
def pair_tolerance(kind, query, item, reach=None):
    """How far a float32 score may be off: 1e-5 of its terms' sizes, and the cost of rounding x.

    `reach` is the sum of the sizes of the means that x is made from.
    """
    (query_mean, vq), (item_mean, vc) = _doubles(query), _doubles(item)
    x = (query_mean - item_mean).abs()
    reach = query_mean.abs() + item_mean.abs() if reach is None else reach
    divisor, others = {
        "kl": (vc, vq / vc + 1 + vq.log().abs() + vc.log().abs()),
        "reverse_kl": (vq, vc / vq + 1 + vq.log().abs() + vc.log().abs()),
        "expected_likelihood": (vq + vc, (vq + vc).log().abs() + math.log(2 * math.pi)),
        "wasserstein": (0.5, 2 * (vq + vc)),
    }[kind]
    slip = 2 * EPSILON * reach
    return (0.5e-5 * (x**2 / divisor + others) + (x + slip) * slip / divisor).sum(-1).numpy()


def triple_tolerance(kind, head, relation, tail):
    reach = sum(_doubles(each)[0].abs() for each in (head, relation, tail))
    return pair_tolerance(kind, _difference(head, tail), relation, reach)


def row_metrics(scores, positives, ties, ks=(1, 3, 10)):
    """One row's rank, reciprocal rank and hits by k, from every placing of the positives among their ties.

    `positives` are places in `scores`, which holds candidates only.
    """
    scores, positives = list(scores), set(positives)
    best = max(scores[i] for i in positives)
    above, tied = sum(score > best for score in scores), [i for i, score in enumerate(scores) if score == best]
    placings = itertools.combinations(range(len(tied)), len(positives.intersection(tied)))
    ranks = np.array([above + 1.0 + min(places) for places in placings])
    if ties != "expected":
        ranks = {"optimistic": np.min, "pessimistic": np.max, "realistic": np.mean}[ties](ranks, keepdims=True)
    return ranks.mean(), (1 / ranks).mean(), {k: (ranks <= k).mean() for k in ks}


def mean_metrics(measured):
    """The mean rank, the MRR and Hits@k of several results of `row_metrics`."""
    ranks, reciprocals, hits = zip(*measured, strict=True)
    return np.mean(ranks), np.mean(reciprocals), {k: np.mean([each[k] for each in hits]) for k in hits[0]}


def top_k(scores, k, allowed):
    """The k best of the `allowed` places in `scores`, the lower first among equals."""
    return sorted(set(map(int, allowed)), key=lambda i: (-scores[i], i))[:k]


@_one_thread()
def _doubles(gaussian):
    mean, spread = (
        part.detach().double() if isinstance(part, torch.Tensor) else torch.from_numpy(np.array(part, np.float64))
        for part in (gaussian.mean, gaussian.spread)
    )
    if spread.shape == mean.shape[:-1]:
        spread = spread[..., None]
    variance = {"variance": spread, "std": spread**2, "log_variance": spread.exp()}[gaussian.spread_name]
    return mean, variance.expand_as(mean)


def _difference(head, tail):
    (head_mean, head_variance), (tail_mean, tail_variance) = _doubles(head), _doubles(tail)
    return Gaussian(head_mean - tail_mean, head_variance + tail_variance)
