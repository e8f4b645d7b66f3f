"""A 4 GB model on four ranks: each rank's peak memory, and what passes between them for a batch."""

import tempfile

import numpy as np

from benchmarks.measure import heading, row, verdict
from benchmarks.memory import peak, table
from tests.servers import Server
from tests.shards.ranks import PRIVATE_STORE, Ranks

RANKS, ENTITIES, RELATIONS, DIMENSION = 4, 4_000_000, 10, 128
SHARE = 8 * ENTITIES * DIMENSION / RANKS
COUNTERS = ("collectives", "transfers", "sent_bytes", "received_bytes")
# One core a rank on any machine, since the length of a slice, and so the traffic, follow from the cores.
SETTINGS = {**PRIVATE_STORE, "LOKY_MAX_CPU_COUNT": "1"}


def megabytes(*sizes):
    return ", ".join(f"{size / 1e6:,.0f}" for size in sizes) + " MB"


def peaks(server):
    return [peak(pid) for _, pid in sorted(server.pids().items())]


def measure_memory(source, server, model, triples, limit):
    """After too few scans for the ranks to build screens."""
    model.evaluate(triples[:4])
    model.top_k(heads=triples[:1, 0], relations=triples[:1, 1])
    row(source, megabytes(*peaks(server)), verdict(megabytes(limit), max(peaks(server)) < limit))


def measure_traffic(server, model, triples):
    def counters():
        return np.array([server.metric(f"gausscore_shard_{name}_total", channel="scans") for name in COUNTERS], int)

    heads, relations, tails = triples.T
    batches = {  # the last makes the ranks build their screens, after which slices are longer
        "Score 1 triple": lambda: model.score(heads[0], relations[0], tails[0]),
        "Score 256 triples": lambda: model.score(heads, relations, tails),
        "Top 10 of 1 query": lambda: model.top_k(heads=heads[:1], relations=relations[:1]),
        "Rank 256 tails": lambda: model.evaluate(triples, side="tail"),
        "Top 10 of 32 queries": lambda: model.top_k(heads=heads[:32], relations=relations[:32]),
    }
    heading("Traffic for a batch", "Batch", "Collectives", "Transfers", "Bytes from rank 0", "Bytes to rank 0")
    for name, batch in batches.items():
        before = counters()
        batch()
        row(name, *(f"{count:,}" for count in counters() - before))


def main():
    random = np.random.default_rng(0)
    tables = {"entities": table(random, ENTITIES, DIMENSION), "relations": table(random, RELATIONS, DIMENSION)}
    triples = random.integers([ENTITIES, RELATIONS, ENTITIES], size=(256, 3))
    triples[0] = 1024, 0, 2048  # on two ranks other than the first
    heading(
        f"Sharded: {ENTITIES:,} entities, d = {DIMENSION}, {megabytes(SHARE)} on each of {RANKS} ranks",
        "Server",
        "Peak memory of each process",
        "Target",
    )
    Server().stop()  # compiling the kernels would count towards a peak
    with Server() as alone:
        row("One empty process", megabytes(peak(alone.process.pid)), "")
    with tempfile.TemporaryDirectory() as folder:
        with Ranks(RANKS, folder, env=SETTINGS) as server, server.client(timeout=None) as client:
            row("Empty ranks", megabytes(*peaks(server)), "")
            limit = 1.3 * SHARE + min(peaks(server))
            model = client.put_model("large", **tables, similarity="kl")
            measure_memory("After an upload", server, model, triples, limit)
        with Ranks(RANKS, folder, env=SETTINGS) as server, server.client(timeout=None) as client:
            measure_memory("From a file", server, client.model("large"), triples, limit)
            measure_traffic(server, client.model("large"), triples)


if __name__ == "__main__":
    main()
