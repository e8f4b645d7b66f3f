"""Metrics of lists with several relevant items, of a matrix and against a resident table, beside the usual ways."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.measure import best_of, compare, heading
from benchmarks.tables import random_gaussians
from gausscore import Gaussian
from tests.servers import Server

K, RELEVANT = 10, 20
SAMPLE = 512
"""The queries that the matrix product is timed on. Its time is linear in their number."""


def by_topk(scores, labels, depth):
    """Recall, precision, nDCG and MRR at K and, if `depth` is the rows' length, MAP."""
    found, counts = labels.gather(1, scores.topk(depth).indices), labels.sum(1)
    top, places = found[:, :K].float(), torch.arange(1.0, depth + 1)
    discounts, hits = 1 / torch.log2(places[:K] + 1), top.sum(1)
    ndcg = top @ discounts / discounts.cumsum(0)[counts.clamp(max=K) - 1]
    values = [hits / counts, hits / K, ndcg, (top / places[:K]).amax(1)]
    if depth == scores.shape[1]:
        rows, columns = found.nonzero(as_tuple=True)
        nth = torch.arange(1, len(rows) + 1) - (counts.cumsum(0) - counts)[rows]
        values.append(torch.zeros(len(scores)).index_add_(0, rows, nth / (columns + 1)) / counts)
    return [each.mean().item() for each in values]


def by_torchmetrics(scores, labels):
    from torchmetrics import MetricCollection, retrieval

    at_k = retrieval.RetrievalRecall, retrieval.RetrievalPrecision, retrieval.RetrievalNormalizedDCG
    metrics = MetricCollection([*(each(top_k=K) for each in (*at_k, retrieval.RetrievalMRR)), retrieval.RetrievalMAP()])
    return metrics(scores, labels, indexes=torch.arange(len(scores))[:, None].expand_as(scores))


def ranx_seconds(scores, labels):
    """Without making its own structures, which takes far longer."""
    import ranx

    run = ranx.Run({str(q): {str(j): x for j, x in enumerate(row)} for q, row in enumerate(scores.tolist())})
    qrels = ranx.Qrels({str(q): {str(j): 1 for j in np.flatnonzero(row)} for q, row in enumerate(labels)})
    names = [*(f"{name}@{K}" for name in ("recall", "precision", "ndcg", "mrr")), "map"]
    return best_of(lambda: ranx.evaluate(qrels, run, names), 2)[0]


def matrix(client, with_libraries):
    random = np.random.default_rng(0)
    labels = random.permuted(np.tile(np.arange(1001) < RELEVANT, (8192, 1)), axis=1)
    scores = random.random(labels.shape, np.float32) + np.float32(0.2) * labels
    ours, found = best_of(lambda: client.metrics(scores, labels, ks=[K]), 10)
    values = [found.recall[K], found.precision[K], found.ndcg[K], found.mrr_at[K], found.map]
    work, tensors = "Four metrics at 10 and MAP of 8,192 × 1,001, through gRPC", map(torch.from_numpy, (scores, labels))
    tensors = list(tensors)
    for name, depth, target in (("a batched `topk`", 1001, 3), ("the same without MAP", K, None)):
        peer, expected = best_of(lambda depth=depth: by_topk(*tensors, depth), 3)
        np.testing.assert_allclose(values[: len(expected)], expected, rtol=1e-4)
        compare(work, ours, name, peer, target)
    if with_libraries:
        peer = best_of(lambda: by_torchmetrics(*(each[:1024] for each in tensors)), 1)[0]
        compare(work, ours, "torchmetrics, 8 × its time for 1,024 rows", 8 * peer, 3)
        compare(work, ours, "ranx, likewise", 8 * ranx_seconds(scores[:1024], labels[:1024]), 3)


class Product:
    """Pair KL as one matrix product, in chunks that stay in the cache, with a thread for each core."""

    def __init__(self, items):
        precision = 1 / items.variance
        own = (items.mean**2 * precision + np.log(items.variance)).sum(1, keepdims=True)
        self.rows = np.hstack([precision, items.mean * precision, own])

    def above(self, queries, relevant, count):
        """How many items score above each relevant one, in ascending order of score."""
        left = np.hstack([-(queries.variance + queries.mean**2), 2 * queries.mean, -np.ones_like(queries.mean[:, :1])])
        thresholds, threads = np.sort(np.einsum("qd,qrd->qr", left, self.rows[relevant])), torch.get_num_threads()
        with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(lambda rows: count(left, rows, thresholds), np.array_split(self.rows, threads)))


def count_by_sorting(left, rows, thresholds):
    counts = np.zeros(thresholds.shape, np.int64)
    for chunk in np.array_split(rows, len(rows) // 16384):
        scores = left @ chunk.T
        scores.sort()
        counts += len(chunk) - torch.searchsorted(*map(torch.from_numpy, (scores, thresholds)), right=True).numpy()
    return counts


def count_by_comparing(left, rows, thresholds):
    counts = np.zeros(thresholds.shape, np.int64)
    for chunk in np.array_split(rows, len(rows) // 32768):
        for q, scores in enumerate(left @ chunk.T):
            bits = np.packbits(scores > thresholds[q, :, None], axis=1)
            counts[q] += np.bitwise_count(bits).sum(1, dtype=np.uint16)
    return counts


def table(client, query_count):
    items, queries = random_gaussians(1_000_000, 64), random_gaussians(query_count, 64, seed=1)
    random = np.random.default_rng(2)
    relevant = np.array([random.choice(1_000_000, RELEVANT, replace=False) for _ in range(query_count)])
    model = client.put_model("items", entities=items, similarity="kl")
    ours, found = best_of(lambda: model.evaluate_items(queries, relevant, ks=[10, 100], per_row=True), 2, warm=False)
    product, some = Product(items), Gaussian(queries.mean[:SAMPLE], queries.variance[:SAMPLE])
    for name, count in (("sorting", count_by_sorting), ("comparing", count_by_comparing)):
        peer, above = best_of(lambda count=count: product.above(some, relevant[:SAMPLE], count), 2, warm=False)
        average = (np.arange(RELEVANT, 0, -1) / (above + 1)).mean(1)
        assert np.median(abs(average / found.per_row["map"][:SAMPLE] - 1)) < 1e-3  # the product is not exact
        work = f"MAP of {query_count:,} queries × {RELEVANT} relevant among 1M items, KL, d = 64, through gRPC"
        compare(work, ours, f"a chunked product and {name}, from {SAMPLE} queries", peer * query_count / SAMPLE, 2)


if __name__ == "__main__":
    is_quick = "--quick" in sys.argv
    with Server() as server, server.client(timeout=None) as connected:
        heading("Lists with several relevant items")
        matrix(connected, with_libraries=not is_quick)
        table(connected, SAMPLE if is_quick else 10_000)
