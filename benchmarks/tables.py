"""A model's tables scanned in this process, as the engine scans them but without the wire."""

import copy

import numpy as np

from gausscore import Gaussian
from gausscore_server.kernels import ranges
from gausscore_server.kernels.devices import open_backend
from gausscore_server.ops import scan
from gausscore_server.ops.gaussians import Gaussians
from gausscore_server.ops.similarities import Scoring
from gausscore_server.ops.steps import complete


def random_gaussians(count, dimension, seed=0):
    random = np.random.default_rng(seed)
    mean, variance = (
        random.standard_normal((count, dimension), np.float32),
        random.random((count, dimension), np.float32),
    )
    return Gaussian(mean / 10, variance * 2 + np.float32(0.05))


def random_model(entities, dimension, relations=16):
    return random_gaussians(entities, dimension), random_gaussians(relations, dimension, seed=1)


class Scan:
    """Tail queries against all entities: the first `count` of `triples`, or random ones."""

    def __init__(self, similarity, entities, relations, count, device="cpu", triples=None):
        self.similarity, self.entities, self.relations, self.device = similarity, entities, relations, device
        sizes = [len(entities.mean), len(relations.mean), len(entities.mean)]
        self.triples = np.random.default_rng(2).integers(sizes, size=(count, 3)) if triples is None else triples[:count]
        self.table = open_backend(device).wrap(entities.mean, entities.variance)
        self._extent = ranges.empty_extent(entities.mean.shape[1])
        for bounds, values in zip(self._extent, (entities.mean, entities.variance), strict=True):
            ranges.widen(bounds, values)

    def first(self, count, table):
        """The first of these queries, against another table with the same rows."""
        other = copy.copy(self)
        other.triples, other.table = self.triples[:count], table
        return other

    def prepare(self):
        given = [
            Gaussians(each.mean[ids], each.variance[ids])
            for each, ids in zip((self.entities, self.relations), self.triples.T, strict=False)
        ]
        return Scoring(self.similarity).prepare_triple("tail", *given, self._extent).queries

    def ranks(self):
        """How many entities beat each triple's tail."""
        opened = self.table.open(self.prepare())
        targets = opened.score_pairs(np.arange(len(self.triples)), self.triples[:, 2].copy())
        return complete(scan.count(opened, range(self.table.shape[0]), targets))[:, 0]

    def top_10(self):
        return complete(scan.best(self.table.open(self.prepare()), range(self.table.shape[0]), 10)).ids
