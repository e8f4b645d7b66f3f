"""A model's tables scanned in this process, as the engine scans them but without the wire."""

import copy
import importlib
import os

import numpy as np

from gausscore import Gaussian
from gausscore_server.kernels import ranges
from gausscore_server.kernels.cpu.vector import HAS_AVX512
from gausscore_server.kernels.devices import open_backend
from gausscore_server.kernels.interface import QueryRows
from gausscore_server.ops import scan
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


def towers(count, seed, dimension=64, topics=2000, looseness=0.6):
    """Made-up clustered Gaussians, as one tower of a retrieval model would give them.

    Each is a point near one of `topics` centres, of which a few are popular, passed through a small random network.
    The centres and the network are the same for every seed, so one seed gives items and another their queries.
    """
    latent, hidden, block = 16, 128, 8192
    model, random = np.random.default_rng(0), np.random.default_rng([1, seed])
    centres = model.standard_normal((topics, latent), np.float32)
    encoder, to_mean, to_spread = (
        model.standard_normal((inputs, outputs), np.float32) / inputs**0.5
        for inputs, outputs in ((latent, hidden), (hidden, dimension), (hidden, dimension))
    )
    popularity = np.cumsum(np.arange(1, topics + 1) ** -0.7)
    mean, variance = np.empty((2, count, dimension), np.float32)
    for first in range(0, count, block):
        rows, size = slice(first, first + block), min(block, count - first)
        noise = random.standard_normal((size, latent + dimension + 1), np.float32)
        topic = popularity.searchsorted(random.random(size) * popularity[-1])
        features = np.tanh((centres[topic] + looseness * noise[:, :latent]) @ encoder)
        mean[rows] = features @ to_mean + 0.1 * noise[:, latent:-1]
        variance[rows] = np.exp(features @ to_spread / 2 + 0.3 * noise[:, -1:] - 1)
    return Gaussian(mean, variance)


def import_faiss():
    """FAISS at its fastest. Its own OpenBLAS is old, and takes a recent CPU for one without AVX unless it is told."""
    if HAS_AVX512:
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
    return importlib.import_module("faiss")


def item_vectors(similarity, items):
    """(n, 2d + 1) vectors, whose inner products with a query's `query_vectors` are in the order of its pair scores."""
    mean, variance = items.mean, items.variance
    if similarity == "kl":
        features, own = [mean / variance, 1 / variance], mean * mean / variance + np.log(variance)
    elif similarity == "reverse_kl":
        features, own = [mean, mean * mean + variance], -np.log(variance)
    else:
        assert similarity == "wasserstein", "the expected likelihood is no matrix product"
        features, own = [mean, np.sqrt(variance)], mean * mean + variance
    return np.hstack([*features, own.sum(1, keepdims=True)])


def query_vectors(similarity, queries):
    """The other side of `item_vectors`."""
    mean, variance = queries.mean, queries.variance
    weights = {
        "kl": [2 * mean, -(mean * mean + variance)],
        "reverse_kl": [2 * mean / variance, -1 / variance],
        "wasserstein": [2 * mean, 2 * np.sqrt(variance)],
    }
    return np.hstack([*weights[similarity], np.full((len(mean), 1), -1, np.float32)])


class Scan:
    """Tail queries against all entities: the first `count` of `triples`, or random ones."""

    def __init__(self, similarity, entities, relations, count, device="cpu", triples=None):
        self.similarity, self.entities, self.relations, self.device = similarity, entities, relations, device
        sizes = [len(entities.mean), len(relations.mean), len(entities.mean)]
        self.triples = np.random.default_rng(2).integers(sizes, size=(count, 3)) if triples is None else triples[:count]
        self._tables = [open_backend(device).wrap(each.mean, each.variance) for each in (entities, relations)]
        self.table = self._tables[0]
        self._extent = ranges.empty_extent(entities.mean.shape[1])
        for bounds, values in zip(self._extent, (entities.mean, entities.variance), strict=True):
            ranges.widen(bounds, values)

    def first(self, count, table):
        """The first of these queries, against another table with the same rows."""
        other = copy.copy(self)
        other.triples, other.table = self.triples[:count], table
        return other

    def prepare(self):
        """On the device, from ids, as the server does."""
        located = (table.locate(ids) for table, ids in zip(self._tables, self.triples.T, strict=False))
        return self._tables[0].prepare(QueryRows(Scoring(self.similarity).recipe("tail"), self._extent, *located))

    def ranks(self):
        """How many entities beat each triple's tail."""
        opened = self.table.open(self.prepare())
        targets = opened.score_pairs(np.arange(len(self.triples)), self.triples[:, 2].copy())
        return complete(scan.count(opened, range(self.table.shape[0]), targets))[:, 0]

    def top_10(self):
        return complete(scan.best(self.table.open(self.prepare()), range(self.table.shape[0]), 10)).ids
