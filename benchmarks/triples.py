"""A million scores of given triples through gRPC, beside PyKEEN in the caller's process."""

import asyncio

import numpy as np

from benchmarks import peers
from benchmarks.measure import best_of, compare, heading
from benchmarks.tables import random_model
from gausscore import AsyncClient, Gaussian
from tests.servers import Server

RELATIONS, CANDIDATES = 11, 100


class Graph:
    """A made-up model on a server, and random triples in which each query comes `repeats` times in a row."""

    def __init__(self, client, entities, dimension, count, repeats=1):
        self.tables, self.name = random_model(entities, dimension, RELATIONS), f"{entities:,} × {dimension}"
        self.labels = [
            np.array([f"{noun} {i}" for i in range(size)], object)
            for noun, size in zip("er", (entities, RELATIONS), strict=True)
        ]
        self.triples = np.random.default_rng(0).integers([entities, RELATIONS, entities], size=(count, 3))
        self.triples[:, :2] = self.triples[::repeats, :2].repeat(repeats, 0)
        given = zip(
            ("entities", "relations", "entity_labels", "relation_labels"), (*self.tables, *self.labels), strict=True
        )
        self.model = client.put_model("triples", similarity="kl", **dict(given))

    def beside_pykeen(self, device, ways):
        """Each way is a title, a target, and a function that gives the scores of all the triples, in any shape."""
        peer, expected = best_of(peers.pykeen_scores(peers.kg2e(*self.tables).to(peers.place(device)), self.triples), 3)
        for title, target, work in ways:
            ours, scores = best_of(work)
            np.testing.assert_allclose(np.ravel(scores), expected, rtol=1e-4)
            compare(f"{len(self.triples):,} triples of {self.name}, {title}", ours, "PyKEEN", peer, target)


def row_by_row(client, device, entities, dimension, count, target=None):
    graph = Graph(client, entities, dimension, count)
    graph.beside_pykeen(device, [("row by row", target, lambda: graph.model.score(graph.triples))])


def other_ways(client, entities, dimension, count):
    """PyKEEN is given ids throughout."""
    graph, runner = Graph(client, entities, dimension, count), asyncio.Runner()
    model, triples = graph.model, graph.triples
    labels = [names[ids] for names, ids in zip((*graph.labels, graph.labels[0]), triples.T, strict=True)]
    changed = np.arange(0, entities, 100)
    other = runner.run(AsyncClient(client.target).__aenter__())

    def ways():
        yield "by label", None, lambda: model.score(*labels)
        yield "through AsyncClient", None, lambda: runner.run(other.model("triples").score(triples))
        yield "in calls of 1,000", None, lambda: [model.score(some) for some in triples.reshape(-1, 1000, 3)]
        updated = model.update(
            entities=(changed, Gaussian(graph.tables[0].mean[changed], graph.tables[0].variance[changed]))
        )
        yield "once 1% of the rows have changed", None, lambda: updated.score(triples)

    graph.beside_pykeen("cpu", ways())
    runner.run(other.close())


def in_lists(client, entities, dimension, count):
    graph = Graph(client, entities, dimension, count, CANDIDATES)
    queries = dict(zip(("heads", "relations"), graph.triples[::CANDIDATES].T, strict=False))
    candidates = graph.triples[:, 2].reshape(-1, CANDIDATES)
    title = f"as {CANDIDATES} candidates of each query"
    graph.beside_pykeen("cpu", [(title, None, lambda: graph.model.score_candidates(**queries, candidates=candidates))])


if __name__ == "__main__":
    heading("Given triples")
    with Server() as server, server.client() as connected:
        row_by_row(connected, "cpu", 40_943, 50, 1_000_000, target=3)  # the size of WN18RR's model
        row_by_row(connected, "cpu", 1_000_000, 128, 1_000_000)
        other_ways(connected, 40_943, 50, 1_000_000)
        in_lists(connected, 40_943, 50, 1_000_000)
