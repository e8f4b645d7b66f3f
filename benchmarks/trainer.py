"""Training through gRPC: an epoch's time at several sizes, the default models' quality, and a large graph's memory.

`python -m benchmarks.trainer speed` runs one part.
"""

import asyncio
import itertools
import sys
import time

import numpy as np

from benchmarks import trained, training_peers, wn18rr
from benchmarks.measure import WN18RR, best_of, compare, duration, has_wn18rr, heading, row, skip, verdict
from benchmarks.memory import peak
from benchmarks.training_peers import BATCH, DIMENSION
from gausscore import AsyncClient, Client
from tests.servers import Server

QUALITY = {"wn18rr": (0.40, 0.51), "fb15k237": (0.305, 0.485), "codex-s": (0.38, 0.62)}
"""The targets for filtered test MRR and Hits@10, by the name of each graph's folder beside WN18RR's."""
ENTITIES, TRIPLES, MEMORY_TARGET = 1_000_000, 10_000_000, 1.3


def speed(client, _):
    if not has_wn18rr("the time of an epoch"):
        return
    heading(f"An epoch of WN18RR: d = {DIMENSION}, batches of {BATCH:,}, both sides, Adam")
    triples = wn18rr.triples("train")
    steps, options = len(triples) / BATCH, {"dimension": DIMENSION, "batch": BATCH}
    for work, negatives, shared, targets in (
        ("128 shared negatives", 128, True, (12, 100)),
        ("32 negatives of each query's own", 32, False, (4, None)),
    ):
        with client.trainer(triples, negatives=negatives, shared_negatives=shared, **options) as trainer:
            first = trainer.epoch()
            ours, last = best_of(trainer.epoch, repeats=3, warm=False)
        assert last.loss < first.loss and last.metrics.rows == 2 * len(triples)
        compiled = training_peers.compiled_sampled(triples, negatives, shared)
        compare(work, ours, "`torch.compile`", steps * compiled, targets[0])
        pykeen = training_peers.pykeen_step(triples, negatives if shared else 2 * negatives)
        compare(work, ours, "PyKEEN", steps * pykeen, targets[1])

    # The first steps are the slowest, as few of their weights are negligible.
    with client.trainer(triples, negatives="all", **options) as trainer:
        ours, step = best_of(lambda: trainer.step(triples[:: len(triples) // BATCH][:BATCH]), repeats=2)
    assert step.metrics.negatives == 2 * BATCH * triples[:, ::2].max()
    compiled = training_peers.compiled_against_all(triples)
    compare("All entities, from a sample of steps", steps * ours, "`torch.compile` in chunks", steps * compiled, 4)


def with_client(target, triples, similarity, epochs):
    """The times before the set-up, after it and after each epoch, and the last epoch's result."""
    times = [time.perf_counter()]
    with Client(target) as client, client.trainer(triples, similarity=similarity) as trainer:
        for _ in range(epochs):
            times.append(time.perf_counter())
            result = trainer.epoch()
        return [*times, time.perf_counter()], result


def with_async_client(target, triples, similarity, epochs):
    async def run():
        times = [time.perf_counter()]
        async with AsyncClient(target) as client, client.trainer(triples, similarity=similarity) as trainer:
            for _ in range(epochs):
                times.append(time.perf_counter())
                result = await trainer.epoch()
            return [*times, time.perf_counter()], result

    return asyncio.run(run())


def sizes(_, server):
    """The defaults on graphs that they were not tuned to: one that is tiny, and one ten times the size of WN18RR."""
    heading("Other graphs", "Triples", "Similarity", "Client", "Set-up", "An epoch", "Terms a second")
    tiny, large = np.random.default_rng(0).integers([100, 5, 100], size=(400, 3)), trained.graph(410_000, 870_000)
    ways = {"`Client`": with_client, "`AsyncClient`": with_async_client}
    for (triples, epochs), similarity, name in itertools.product(
        ((tiny, 20), (large, 1)), ("kl", "expected_likelihood"), ways
    ):
        times, result = ways[name](server.target, triples, similarity, epochs)
        ready, *each = np.diff(times)
        rate = f"{result.metrics.negatives * DIMENSION / min(each) / 1e9:.1f} G"
        row(f"{len(triples):,}", similarity, name, duration(ready), duration(min(each)), rate)


def splits(folder):
    """The train, valid and test triples as ids, less those with unseen labels; and the test share that is left."""
    names = ("train", "valid", "test")
    text = [np.loadtxt(folder / f"{name}.txt", str, delimiter="\t", comments=None) for name in names]
    labels = [np.unique(text[0][:, columns]) for columns in ([0, 2], 1)]
    seen = [np.isin(rows[:, ::2], labels[0]).all(1) & np.isin(rows[:, 1], labels[1]) for rows in text]
    ids = [np.stack([np.searchsorted(labels[c % 2], rows[:, c]) for c in range(3)], 1) for rows in text]
    return [rows[known] for rows, known in zip(ids, seen, strict=True)], seen[2].mean()


def quality(client, _):
    heading("The default model", "Graph", "Training", "One epoch of PyKEEN", "Test MRR", "Hits@10", "Target")
    for name, (mrr_target, hits_target) in QUALITY.items():
        if not (folder := WN18RR.parent / name).is_dir():
            skip(name, f"{folder} is absent")
            continue
        (train, valid, test), share_seen = splits(folder)
        start = time.perf_counter()
        with client.trainer(train) as trainer:
            for _ in range(trainer.settings.epochs):
                trainer.epoch()
            model, seconds = trainer.snapshot(), time.perf_counter() - start
            both = model.evaluate(test, known=[train, valid, test]).both
        mrr, hits = share_seen * both.mrr, share_seen * both.hits[10]  # a triple with an unseen entity is a miss
        peer = training_peers.pykeen_step(train, 128) * len(train) / BATCH
        met = mrr >= mrr_target and hits >= hits_target and seconds <= peer
        target = verdict(f"{mrr_target} / {hits_target}, within that epoch", met)
        row(name, duration(seconds), duration(peer), f"{mrr:.3f}", f"{hits:.3f}", target)


def memory(client, server):
    columns = "Set-up", "An epoch", "Tables, optimiser and triples", "Peak beyond an empty server", "Target"
    heading(f"{ENTITIES:,} entities and {TRIPLES:,} triples, d = {DIMENSION}", *columns)
    triples, empty, start = trained.graph(ENTITIES, TRIPLES), peak(server.process.pid), time.perf_counter()
    with client.trainer(triples, dimension=DIMENSION, negatives=128) as trainer:
        ready = time.perf_counter() - start
        seconds, epoch = best_of(trainer.epoch, repeats=1, warm=False)
        taken = peak(server.process.pid) - empty
    assert epoch.metrics.rows == 2 * TRIPLES
    needed = 3 * 8 * DIMENSION * ENTITIES + 12 * TRIPLES
    target = verdict(f"under {MEMORY_TARGET}x", taken < MEMORY_TARGET * needed)
    sizes = f"{needed / 1e6:,.0f} MB", f"{taken / 1e6:,.0f} MB, {taken / needed:.2f}x"
    row(duration(ready), duration(seconds), *sizes, target)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, sizes, quality, memory)}
    for name in sys.argv[1:] or parts:
        with Server() as server, server.client() as client:
            parts[name](client, server)
