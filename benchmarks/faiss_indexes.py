"""FAISS's approximate indexes, as a skilled user would apply them to Gaussians.

No index of FAISS ranks by these similarities well: HNSW on the exact inner product finds a tenth of the answers. So an
index finds candidates among points whose distance is near the divergence, and those are scored exactly.
"""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.tables import import_faiss

faiss = import_faiss()
K = 10


@dataclass
class Peer:
    name: str
    build_seconds: float
    searches: list[Any]
    """Functions from queries to ids, each with other settings."""


def _best_of(index, settings, count, to_points, rescore, queries):
    ids = index.search(to_points(queries), count, params=settings)[1].clip(0)
    return np.take_along_axis(ids, np.argpartition(-rescore(queries, ids), K - 1)[:, :K], 1)


def by_products(vectors, asked, ids):
    """The inner products of each query's vector with those of its candidates."""
    scores = np.empty(ids.shape, np.float32)
    pointers = map(faiss.swig_ptr, (scores, asked, vectors, ids))
    faiss.fvec_inner_products_by_idx(*pointers, vectors.shape[1], *ids.shape)
    return scores


def peers(points, to_points, rescore):
    """A graph and an inverted file over the rows' `points`. `rescore(queries, ids)` gives scores in the true order."""
    graph = [
        (faiss.SearchParametersHNSW(efSearch=beam), beam * share // 2)
        for beam in (24, 32, 48, 64, 80, 96, 128, 192)
        for share in (1, 2)
    ]
    lists = [
        (faiss.SearchParametersIVF(nprobe=probed), count)
        for probed in (4, 8, 16, 32, 64, 96, 128, 256)
        for count in (25, 50, 100, 200, 400)
    ]
    inverted = f"IVF2048,PQ{points.shape[1] // 2}x4fs"
    for name, recipe, settings in (("HNSW", "HNSW32,SQ8", graph), ("IVF-PQ fast scan", inverted, lists)):
        start, index = time.perf_counter(), faiss.index_factory(points.shape[1], recipe)
        if recipe == inverted:
            index.cp.niter = 6
        index.train(points[:: max(1, len(points) // 80_000)])
        index.add(points)
        searches = [partial(_best_of, index, *each, to_points, rescore) for each in settings]
        yield Peer(f"FAISS {name}", time.perf_counter() - start, searches)
