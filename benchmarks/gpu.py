"""The GPU's targets: the direct kernels, the screen, and evaluating and training WN18RR through gRPC.

`python -m benchmarks.gpu training` runs one part.
"""

import sys

import numpy as np

from benchmarks import exact, peers, trained, training_peers, wn18rr
from benchmarks.measure import best_of, compare, has_wn18rr, heading, in_turns, skip
from benchmarks.screened import beside_direct, scan_of
from gausscore_server.kernels import keys
from gausscore_server.kernels.devices import has_gpu
from tests.servers import Server


def beside_pykeen(scan, work, ours, target):
    seconds, counts = peers.pykeen_ranks(scan)
    exact.assert_close_ranks(scan, counts)
    compare(work, ours, "PyKEEN", seconds, target)


def direct():
    exact.bandwidth("cuda", 4_000_000, 128, 0.8)
    beside_pykeen(*exact.ranks("kl", "cuda", 1024, 262_144, 128, 2), 50)
    exact.ranks("expected_likelihood", "cuda", 1024, 262_144, 128, 2)


def screened():
    model = trained.synthetic("kl", 1_000_000, 128, "cuda")
    scan, name = scan_of("kl", model, "cuda"), "made-up graph, kl"
    scan = scan.first(1024, beside_direct(name, scan, [(1024, "top_10", None), (1024, "ranks", None)]))
    top_10, ranks = peers.compiled_top_10(scan), peers.compiled_ranks(scan)
    assert np.mean(top_10().ravel() == keys.unpack(scan.top_10())[1]) > 0.99  # rounding reorders near ties
    exact.assert_close_ranks(scan, ranks())
    times, size = in_turns([scan.top_10, top_10, scan.ranks, ranks], 4), "1,024 × 1,000,000 × 128"
    compare(f"Top 10, {size}, screened", times[0], "torch.compile", times[1], 8)
    compare(f"Ranks, {size}, screened", times[2], "torch.compile", times[3], 8)
    beside_pykeen(scan, f"Ranks, {size}, screened", times[2], 200)
    beside_direct(name, scan_of("kl", trained.enlarged(*model, copies=8), "cuda"), [(1, "top_10", 2)])


def evaluation():
    if has_wn18rr("the evaluation"):
        exact.evaluation("cuda")


def training():
    if not has_wn18rr("the training"):
        return
    triples, options = wn18rr.triples("train"), {"dimension": training_peers.DIMENSION, "batch": training_peers.BATCH}
    steps = len(triples) / training_peers.BATCH
    with Server("--device", "cuda") as server, server.client() as client:
        for work, negatives, peer in (
            ("128 shared negatives", 128, lambda: training_peers.compiled_sampled(triples, 128, True, "cuda")),
            ("all entities", "all", lambda: training_peers.compiled_against_all(triples, "cuda")),
        ):
            with client.trainer(triples, negatives=negatives, shared_negatives=True, **options) as trainer:
                first = trainer.epoch()
                ours, last = best_of(trainer.epoch, repeats=3, warm=False)
            assert last.loss < first.loss and last.metrics.rows == 2 * len(triples)
            compare(f"An epoch of WN18RR, {work}", ours, "torch.compile", steps * peer(), 5)


PARTS = {part.__name__: part for part in (direct, screened, evaluation, training)}

if __name__ == "__main__":
    if has_gpu():
        heading("GPU")
        for name in sys.argv[1:] or PARTS:
            PARTS[name]()
    else:
        skip("the GPU's targets", "there is no GPU")
