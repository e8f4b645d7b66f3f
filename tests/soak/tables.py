"""The soak's models, each made from a seed, and a NumPy oracle for their scores."""

import functools

import numpy as np

from gausscore import Gaussian

ENTITIES, RELATIONS, DIMENSION = 200, 3, 8
LABELS = [f"entity {number}" for number in range(ENTITIES)]
CHUNKED_ROWS = 17_000  # the means and variances of this many rows do not fit in one message
WORKERS, ROWS_PER_WORKER = 8, 1000
"""The model "written" has rows for each worker, which it sets one by one, and then `CHUNKED_ROWS` for anyone."""


def draw(random, *shape):
    shape = (*shape, DIMENSION)
    return Gaussian(random.standard_normal(shape, np.float32), random.random(shape, np.float32) + np.float32(0.5))


@functools.lru_cache(64)
def published(generation):
    """The entities and relations in one of the files that are published, in turn, as the model "published"."""
    random = np.random.default_rng(generation)
    return draw(random, ENTITIES), draw(random, RELATIONS)


def marks(rows):
    """The means that a worker writes to its rows of the model "written", which start as zeros."""
    return np.repeat(np.array(rows, np.float32)[:, None] + 1, DIMENSION, axis=1)


def rows(table, ids):
    return Gaussian(table.mean[ids], table.variance[ids])


def pair_scores(query, item):
    """Minus the KL divergence of `query` from `item`, in float64."""
    ratio = query.variance.astype(np.float64) / item.variance
    distance = (query.mean.astype(np.float64) - item.mean) ** 2 / item.variance
    return -0.5 * (ratio + distance - 1 - np.log(ratio)).sum(-1)


def triple_scores(head, relation, tail):
    return pair_scores(Gaussian(head.mean - tail.mean, head.variance + tail.variance), relation)
