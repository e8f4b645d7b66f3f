"""A plain NumPy copy of a model, which makes random updates and checks what a server then holds and answers."""

from dataclasses import dataclass, field

import numpy as np

from gausscore import Gaussian
from tests import oracle
from tests.graphs import Graph


@dataclass
class Copy:
    """What the model should hold. `change` makes a random update of it, and returns the arguments for the server."""

    graph: Graph
    tags: dict = field(default_factory=dict)
    removed: set = field(default_factory=set)

    @property
    def present(self):
        return sorted(set(range(self.graph.counts[0])) - self.removed)

    def put(self, client, name):
        tags = {name: self.graph.keys(sorted(ids)) for name, ids in self.tags.items()}
        return self.graph.put(client, name, tags=tags, removed=sorted(self.removed))

    def change(self, random):
        def some(ids, most):
            return random.permutation(sorted(ids))[: random.integers(most + 1)].astype(int).tolist()

        graph, count, update = self.graph, self.graph.counts[0], {}
        gone = some(self.present[1:], 2 * (random.random() < 0.5))
        new = list(range(count, count + random.integers(3)))
        if ids := some(set(self.present) - set(gone), 2) + some(self.removed, 2) + new:
            rows = oracle.gaussians(random, len(ids), graph.entities.mean.shape[1])
            parts = [np.concatenate([old, old[: len(new)]]) for old in (graph.entities.mean, graph.entities.spread)]
            parts[0][ids], parts[1][ids] = rows.mean, rows.spread
            graph.entities = Gaussian(*parts)
            graph.entity_labels = graph.entity_labels and graph.entity_labels + [f"new {i}" for i in new]
            update |= {"entities": (graph.keys(ids), rows), "add": True}
        self.removed = self.removed - set(ids) | set(gone)
        triples = graph.triples(random.integers(5), random.integers(2**31))
        triples = triples[~np.isin(triples[:, ::2], list(self.removed)).any(1)]
        graph.known = np.concatenate([graph.known[~np.isin(graph.known[:, ::2], gone).any(1)], triples])
        untag = {name: some(set(self.present) | set(gone), 9) or None for name in self.tags if random.random() < 0.5}
        tag = {name: some(self.present, 6) for name in "abc" if random.random() < 0.2}
        for name, ids in untag.items():
            self.tags[name] = ids and self.tags[name] - set(ids)
        self.tags = {name: ids - set(gone) for name, ids in self.tags.items() if ids is not None}
        self.tags |= {name: self.tags.get(name, set()) | set(ids) for name, ids in tag.items()}
        return update | {
            "known": graph.triple_keys(triples),
            "remove": graph.keys(gone),
            "tag": {name: graph.keys(ids) for name, ids in tag.items()},
            "untag": {name: ids and graph.keys(ids) for name, ids in untag.items()},
        }

    def check(self, model):
        graph, present, contents, info = self.graph, self.present, model.read(), model.info()
        known = np.unique(graph.known, axis=0)
        assert np.array_equal(contents.entities.mean[present], graph.entities.mean[present].astype(np.float32))
        assert contents.entity_labels == graph.entity_labels
        assert np.array_equal(known[:0] if contents.known is None else contents.known, known)
        assert {name: set(ids) for name, ids in (contents.tags or {}).items()} == self.tags
        assert set(() if contents.removed is None else contents.removed) == self.removed
        assert (info.entities, info.removed, info.known_triples) == (graph.counts[0], len(self.removed), len(known))
        assert info.tags == {name: len(ids) for name, ids in self.tags.items()}

    def check_answers(self, model):
        graph, heads = self.graph, self.present[-3:]
        best = model.top_k(heads=graph.keys(heads), relations=0, k=graph.counts[0])
        for place, head in enumerate(heads):
            known = {tail for first, relation, tail in graph.known.tolist() if (first, relation) == (head, 0)}
            ids = best.ids[place]
            assert sorted(ids) == sorted(set(self.present) - known)
            assert not graph.entity_labels or list(best.labels[place]) == list(graph.keys(ids))
            graph.check(best.scores[place], head, 0, ids)


def follow_random_changes(client, graph, changes):
    """The same content must have the same version, whether it came from updates, from an upload or from `read`."""
    random, plain = np.random.default_rng(graph.counts[0]), Copy(graph)
    model = plain.put(client, "changing")
    for _ in range(changes):
        model = model.update(**plain.change(random))
        plain.check(model)
        plain.check_answers(model)
        assert plain.put(client, "uploaded").version == model.version
    plain.check_answers(client.model("uploaded"))
    assert client.put_model("uploaded", **vars(model.read())).version == model.version
