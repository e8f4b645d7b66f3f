"""The GPU's targets: the direct kernels, the screen, and scoring, evaluating and training through gRPC.

`python -m benchmarks.gpu training` runs one part. With `TRITON_INTERPRET=1 TORCHDYNAMO_DISABLE=1`, the parts run at a
tiny size and need no GPU. That checks their code and their answers, and their times mean nothing.
"""

import os
import sys

import numpy as np

from benchmarks import exact, peers, trained, training_peers, triples, wn18rr
from benchmarks.measure import best_of, compare, has_wn18rr, heading, in_turns, skip
from benchmarks.screened import beside_direct
from benchmarks.tables import Scan, item_vectors, query_vectors, towers
from gausscore_server.index.table import SCREEN, indexable
from gausscore_server.kernels import keys, ranges
from gausscore_server.kernels.devices import has_gpu, open_backend
from gausscore_server.ops import scan as scans
from gausscore_server.ops.gaussians import Gaussians
from gausscore_server.ops.similarities import Scoring
from gausscore_server.ops.steps import complete
from tests.servers import Server

IS_TINY = os.environ.get("TRITON_INTERPRET") == "1"
QUERIES, ROWS, DIMENSION, ROUNDS = (10, 8192, 16, 1) if IS_TINY else (1024, 1_000_000, 128, 4)
SIZE = f"{QUERIES:,} × {ROWS:,} × {DIMENSION}"


def beside_pykeen(scan, work, ours, target):
    seconds, counts = peers.pykeen_ranks(scan)
    exact.assert_close_ranks(scan, counts)
    compare(work, ours, "PyKEEN", seconds, target)


def direct():
    exact.bandwidth("cuda", 4 * ROWS, DIMENSION, 0.8, 8 * ROUNDS)
    size = "cuda", QUERIES, min(ROWS, 262_144), DIMENSION
    beside_pykeen(*exact.ranks("kl", *size, 2, 4 * ROUNDS), 50)
    exact.ranks("expected_likelihood", *size, 2, 4 * ROUNDS)


def screened():
    entities, relations, asked = model = trained.synthetic("kl", ROWS, DIMENSION, peers.place("cuda"))
    scan, name = Scan("kl", entities, relations, QUERIES, "cuda", asked), "made-up graph, kl"
    scan = scan.first(QUERIES, beside_direct(name, scan, [(QUERIES, "top_10", None), (QUERIES, "ranks", None)]))
    top_10, ranks = peers.compiled_top_10(scan), peers.compiled_ranks(scan)
    assert np.mean(top_10().ravel() == keys.unpack(scan.top_10())[1]) > 0.95  # rounding reorders near ties
    exact.assert_close_ranks(scan, ranks())
    times = in_turns([scan.top_10, top_10, scan.ranks, ranks], ROUNDS)
    compare(f"Top 10, {SIZE}, screened", times[0], "torch.compile", times[1], 8)
    compare(f"Ranks, {SIZE}, screened", times[2], "torch.compile", times[3], 8)
    beside_pykeen(scan, f"Ranks, {SIZE}, screened", times[2], 250)
    entities, relations, asked = trained.enlarged(*model, copies=1 if IS_TINY else 8)
    beside_direct(name, Scan("kl", entities, relations, QUERIES, "cuda", asked), [(1, "top_10", 2)])


def search():
    """Both sides start from queries on the host. Only gausscore's answers are exact."""
    items, queries, extent = towers(ROWS, 0, DIMENSION), towers(QUERIES, 1, DIMENSION), ranges.empty_extent(DIMENSION)
    for bounds, values in zip(extent, (items.mean, items.variance), strict=True):
        ranges.widen(bounds, values)
    table = indexable(open_backend("cuda").wrap(items.mean, items.variance))

    def prepare():
        return Scoring("kl").prepare_pair(Gaussians(queries.mean, queries.variance), extent).queries

    def ours():
        return keys.unpack(complete(scans.best(table.open(prepare()), range(ROWS), 10)).ids)[1].reshape(-1, 10)

    complete(table.build_index(SCREEN, prepare()))
    peer = peers.product_top_10(item_vectors("kl", items), query_vectors("kl", queries), "cuda")
    assert (ours()[:, :, None] == peer()[:, None]).any(2).mean() > 0.9  # TF32 keeps 10 bits of each factor
    times = in_turns([ours, peer], ROUNDS)
    compare(f"Top 10 under pair KL, {SIZE}, screened", times[0], "a TF32 matrix product with topk", times[1], 2)


def scoring():
    with Server("--device", "cuda") as server, server.client() as client:
        triples.row_by_row(client, "cuda", min(ROWS, 40_943), min(DIMENSION, 50), ROWS)


def evaluation():
    if has_wn18rr("the evaluation"):
        exact.evaluation("cuda", (None, 40, None), 300 if IS_TINY else None)


def training():
    if not has_wn18rr("the training"):
        return
    graph, place = wn18rr.triples("train"), peers.place("cuda")
    graph = graph[graph.max(1) < 100] if IS_TINY else graph
    options = {"dimension": training_peers.DIMENSION, "batch": training_peers.BATCH}
    with Server("--device", "cuda") as server, server.client() as client:
        for work, negatives, peer in (
            ("128 shared negatives", 128, lambda: training_peers.compiled_sampled(graph, 128, True, place)),
            ("all entities", "all", lambda: training_peers.compiled_against_all(graph, place)),
        ):
            with client.trainer(graph, negatives=negatives, shared_negatives=True, **options) as trainer:
                first = trainer.epoch()
                ours, last = best_of(trainer.epoch, repeats=ROUNDS, warm=False)
            assert last.loss < first.loss and last.metrics.rows == 2 * len(graph)
            compare(f"An epoch of WN18RR, {work}", ours, "torch.compile", len(graph) / options["batch"] * peer(), 5)


PARTS = {part.__name__: part for part in (direct, screened, search, scoring, evaluation, training)}

if __name__ == "__main__":
    if IS_TINY or has_gpu():
        heading("GPU, in Triton's interpreter" if IS_TINY else "GPU")
        for name in sys.argv[1:] or PARTS:
            PARTS[name]()
    else:
        skip("the GPU's targets", "there is no GPU")
