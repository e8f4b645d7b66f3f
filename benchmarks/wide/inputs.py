"""A graph and a shop in three sizes, as arrays, as files and as models on the server. Each is made on first use."""

import time
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from benchmarks.tables import random_gaussians, towers

RELATIONS, DIMENSION, ITEM_DIMENSION = 37, 72, 40
_PATIENCE_SECONDS = 15


@dataclass(frozen=True)
class Size:
    """The largest size has ten times the work of the usual one, so no time should grow by more."""

    name: str
    entities: int
    """The graph has five triples for each, and the shop three times as many items."""
    queries: int
    """Of a batch that scans a whole table."""
    rows: int
    """Of work that does not grow with the table."""


SIZES = [Size("tiny", 43, 3, 3), Size("usual", 13_000, 400, 4_000), Size("tenfold", 130_000, 400, 40_000)]


class Inputs:
    """The models are named for their size, as in kg-tiny, and so are the files."""

    def __init__(self, size, interfaces):
        self.size, self.interfaces, self.random = size, interfaces, np.random.default_rng(size.entities)
        self.items = 3 * size.entities

    def draw(self, count, shape):
        """Ids below `count`, of which a few are far more frequent than the rest, as in real data."""
        return (count * self.random.random(shape) ** 3).astype(np.int64) * 7919 % count

    def file(self, name, rows, header=""):
        """Write a file of tab-separated rows, and return its name."""
        name = f"{self.size.name}-{name}.tsv"
        (self.interfaces.folder / name).write_text(header + "".join("\t".join(row) + "\n" for row in rows), "utf-8")
        return name

    @cached_property
    def entity_labels(self):
        return np.array([f"http://example.org/thing/Größe_{i:x}" for i in range(self.size.entities)], object)

    @cached_property
    def relation_labels(self):
        return np.array([f"/people/person/property {i}" for i in range(RELATIONS)], object)

    def triples(self, count):
        heads, tails = self.random.integers(self.size.entities, size=count), self.draw(self.size.entities, count)
        return np.column_stack([heads, self.draw(RELATIONS, count), tails])

    def labelled(self, triples):
        heads, relations, tails = triples.T
        return np.column_stack([self.entity_labels[heads], self.relation_labels[relations], self.entity_labels[tails]])

    @cached_property
    def train(self):
        return self.labelled(self.triples(5 * self.size.entities))

    @cached_property
    def train_file(self):
        return self.file("train", self.train.tolist())

    def test(self, name="test", count=None):
        """Labelled triples, and their file."""
        triples = self.labelled(self.triples(count or self.size.queries))
        return triples, self.file(f"{name}-{len(triples)}", triples.tolist())

    def graph_arguments(self, seed=0):
        return {
            "entities": random_gaussians(self.size.entities, DIMENSION, seed),
            "relations": random_gaussians(RELATIONS, DIMENSION, seed + 1),
            "similarity": "kl",
            "entity_labels": self.entity_labels,
            "relation_labels": self.relation_labels,
            "known": self.train,
        }

    @cache  # noqa: B019
    def graph(self, name="kg"):
        """The name of a model of the graph. Another `name` gives other values."""
        return self._serve(name, self.graph_arguments(len(name)), {"heads": range(16), "relations": [0]})

    @cached_property
    def item_labels(self):
        return np.array([f"SKU-{i * 31:07}" for i in range(self.items)], object)

    @cached_property
    def tags(self):
        """One tag for most items, one for a fifth, and one of many small categories for each."""
        ids, categories = np.arange(self.items), self.draw(self.items // 80 + 2, self.items)
        order, firsts = categories.argsort(), np.flatnonzero(np.diff(np.sort(categories), prepend=-1))
        tags = {f"category-{i}": each for i, each in enumerate(np.split(order, firsts[1:]))}
        return {"in_stock": ids[self.random.random(self.items) < 0.85], "sale": ids[::5], **tags}

    def shop_arguments(self, seed=0):
        items = towers(self.items, seed, ITEM_DIMENSION)
        return {"entities": items, "similarity": "kl", "entity_labels": self.item_labels, "tags": self.tags}

    @cache  # noqa: B019
    def shop(self, name="shop"):
        """The name of a model of the items. Another `name` gives other values."""
        return self._serve(name, self.shop_arguments(len(name)), {"items": range(16)})

    def users(self, count):
        return towers(count, 99, ITEM_DIMENSION)

    def _serve(self, name, arguments, queries):
        """Upload a model, and give the server time to build its screen, as a few queries make it do."""
        model = self.interfaces.client.put_model(f"{name}-{self.size.name}", **arguments)
        self._until_growth(lambda: model.top_k(**queries), "gausscore_model_bytes", model=model.name)
        return model.name

    def learn_recall(self, options):
        """Send new queries with these options until the server answers them approximately, if it ever does."""
        model = self.interfaces.client.model(self.shop())

        def ask():
            model.top_k(items=self.random.integers(self.items, size=256), **options)

        self._until_growth(ask, "gausscore_recall_queries_total", search="approximate")

    def _until_growth(self, work, metric, **labels):
        server, deadline = self.interfaces.server, time.monotonic() + _PATIENCE_SECONDS * (self.size is not SIZES[0])
        before = server.metric(metric, **labels)
        while server.metric(metric, **labels) == before and time.monotonic() < deadline:
            work()
