"""Exact top 10 through gRPC, beside FAISS and BLAS on the same scores' matrix-product form in the caller's process.

Triples and the expected likelihood have no such form, so `screened` times those beside the direct kernel.
"""

import time
from functools import partial

import numpy as np

from benchmarks import trained
from benchmarks.measure import best_of, compare, heading
from benchmarks.tables import import_faiss, item_vectors, query_vectors, towers
from gausscore import Gaussian
from gausscore_server.ops.gaussians import Gaussians
from gausscore_server.ops.similarities import Scoring
from tests.servers import Server

ROWS, DIMENSION, QUERIES, K = 1_000_000, 64, 200, 10
BLOCK_SCORES = 1 << 20  # BLAS is fastest when a block of scores stays in the cache


def by_blas(items, queries):
    """A product for each block of rows, of which only the scores above a query's k-th best so far are sorted."""
    block, count = BLOCK_SCORES // len(queries), len(queries)
    scores, ids = np.full((count, K), -np.inf, np.float32), np.zeros((count, K), np.int64)
    for first in range(0, len(items), block):
        products = items[first : first + block] @ queries.T
        floors = scores[:, -1] if first else np.partition(products, -K, axis=0)[-K]
        rows, owners = np.divmod(np.flatnonzero(products >= floors), count)
        found = np.append(scores, products[rows, owners]), np.append(ids, first + rows)
        owners = np.append(np.arange(count).repeat(K), owners)
        order = np.lexsort((-found[0], owners))
        kept = order[owners[order].searchsorted(np.arange(count))[:, None] + np.arange(K)]
        scores, ids = found[0][kept], found[1][kept]
    return ids


def exact_scores(similarity, items, queries, ids):
    """By the plain formula, in float64."""
    asked = Gaussians(*(part[:, None].astype(float) for part in (queries.mean, queries.variance)))
    return Scoring(similarity).plain(np, asked, Gaussians(items.mean[ids], items.variance[ids]))


def quiet_turns(ways, rounds, repeats):
    """Each way's shortest time. The pause lets the threads of the way before stop spinning."""
    times = [[time.sleep(0.1) or best_of(way, repeats, warm=False)[0] for way in ways] for _ in range(rounds)]
    return np.min(times, axis=0)


def with_screen(client, similarity, items, queries):
    client.put_model("items", entities=items, similarity=similarity)
    model = client.model("items")
    without_screen = model.info().bytes
    model.top_k(items=Gaussian(queries.mean[:8], queries.variance[:8]))
    while model.info().bytes == without_screen:
        time.sleep(0.05)
    return model


def beside_peers(client, name, similarity, items, queries):
    model, vectors = with_screen(client, similarity, items, queries), item_vectors(similarity, items)
    index = import_faiss().IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    for count, target, repeats in ((QUERIES, 2.5, 2), (1, 8, 10)):
        some = Gaussian(queries.mean[:count], queries.variance[:count])
        asked = query_vectors(similarity, some)
        ways = partial(model.top_k, items=some, k=K), partial(index.search, asked, K), partial(by_blas, vectors, asked)
        ours = ways[0]()
        # A product rounds differently, so the peers may swap rows whose scores are all but equal.
        for ids in (ours.ids, ways[1]()[1], ways[2]()):
            assert np.allclose(exact_scores(similarity, items, some, ids), ours.scores, rtol=1e-4, atol=1e-3)
        work = f"Top {K}, {count} × {len(vectors):,} × {DIMENSION}, {name}, {similarity}"
        times = quiet_turns(ways, 3, repeats)
        compare(work, times[0], "FAISS", times[1], target)
        compare(work, times[0], "BLAS", times[2], target)


if __name__ == "__main__":
    heading("Exact search")
    with Server() as server, server.client() as client:
        items, queries = towers(ROWS, seed=1), towers(QUERIES, seed=2)
        for similarity in ("kl", "reverse_kl", "wasserstein"):
            beside_peers(client, "towers", similarity, items, queries)
        items, relations, triples = trained.synthetic("kl", ROWS, DIMENSION)
        heads, by = triples[:QUERIES, :2].T
        queries = Gaussian(items.mean[heads] - relations.mean[by], items.variance[heads])
        beside_peers(client, "a trained model's entities", "kl", items, queries)
