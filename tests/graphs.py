"""Small models for the tests, with the oracle's scores for them."""

import os
from dataclasses import dataclass

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from gausscore import Gaussian
from gausscore_server.models.file import save_model
from gausscore_server.models.known import NO_TRIPLES
from gausscore_server.models.model import Settings
from tests import oracle


@dataclass
class Graph:
    """The arguments of `put_model`, for a model with relations."""

    entities: Gaussian
    relations: Gaussian
    similarity: str = "kl"
    exact: bool = True
    scale: float = 1.0
    inverse_relations: bool = False
    entity_labels: list | None = None
    relation_labels: list | None = None
    known: np.ndarray | None = None

    @staticmethod
    def random(seed=0, entities=12, relations=3, dimension=5, known=0, labelled=False, twins=0, **options):
        """The last `twins` entities are copies of the first ones, and so tie with them."""
        random = np.random.default_rng(seed)
        rows = relations * (2 if options.get("inverse_relations") else 1)
        table = oracle.rows(oracle.gaussians(random, entities, dimension), np.arange(entities) % (entities - twins))
        graph = Graph(table, oracle.gaussians(random, rows, dimension), **options)
        graph.known = graph.triples(known, seed + 1) if known else None
        if labelled:
            graph.entity_labels = [f"é {i}" for i in range(entities)]
            graph.relation_labels = [f"r{i}" for i in range(relations)]
        return graph

    @property
    def counts(self):
        """How many heads, relations and tails there are."""
        entities = len(self.entities.mean)
        return entities, len(self.relations.mean) // (2 if self.inverse_relations else 1), entities

    def put(self, client, name="graph", **options):
        return client.put_model(name, **vars(self), **options)

    def save(self, path):
        """Write its file as an import does, and return its version."""
        tensors = {
            f"{noun}_{part}": getattr(table, part)
            for noun, table in (("entity", self.entities), ("relation", self.relations))
            for part in ("mean", "variance")
        }
        settings = Settings(self.similarity, self.exact, self.scale, self.inverse_relations)
        known = NO_TRIPLES if self.known is None else self.known
        return save_model(path, settings, tensors, self.entity_labels, self.relation_labels, known).version

    def triples(self, count, seed=0):
        return np.random.default_rng(seed).integers(self.counts, size=(count, 3))

    def keys(self, ids, relations=False):
        """Ids as labels, if the model has any."""
        labels = self.relation_labels if relations else self.entity_labels
        return np.array(labels, object)[np.array(ids, int)] if labels else np.array(ids, int)

    def triple_keys(self, triples):
        return np.stack([self.keys(triples[:, i], relations=i == 1) for i in range(3)], axis=1)

    def check(self, scores, heads, relations, tails, side="tail"):
        """Assert that these are the scores of triples of ids, asked for as `side`."""
        relations = np.asarray(relations)
        if self.inverse_relations:
            relations = 2 * relations + (side == "head")
            heads, tails = (tails, heads) if side == "head" else (heads, tails)
        parts = (
            oracle.rows(self.entities, heads),
            oracle.rows(self.relations, relations),
            oracle.rows(self.entities, tails),
        )
        expected = self.scale * oracle.triple_scores(self.similarity, *parts, self.exact)
        assert_close(scores, expected, abs(self.scale) * oracle.triple_tolerance(self.similarity, *parts))

    def served(self, model, triples, side):
        """The model's scores of every answer to each triple's query, checked against the oracle."""
        column = ("head", "relation", "tail").index(side)
        asked = {name: triples[:, i] for i, name in enumerate(("heads", "relations", "tails")) if i != column}
        answers = np.arange(self.counts[column])
        scores = np.array(model.score_candidates(**asked, candidates=answers))
        self.check(scores, *(answers if i == column else triples[:, i, None] for i in range(3)), side)
        return scores


def assert_close(scores, expected, tolerance):
    assert (scores.shape, scores.dtype) == (expected.shape, np.float32)
    assert (np.abs(scores - expected) <= tolerance).all()


def in_order(scores, **options):
    """A model whose tail query (0, 0, ?) orders and ties its entities as these scores do."""
    means = np.sqrt(np.max(scores) - np.array(scores, float))[:, None]
    return Graph(Gaussian(means, np.ones_like(means)), Gaussian(means[:1], [[1.0]]), **options)


def answers(triples, query, side):
    """The answers that some triples give to the query of one of them."""
    column = ("head", "relation", "tail").index(side)
    return {int(each[column]) for each in triples if np.array_equal(np.delete(each, column), np.delete(query, column))}


SEEDS = st.integers(0, 2**31)
GRAPHS = st.builds(
    Graph.random,
    seed=SEEDS,
    entities=st.integers(6, 40),
    relations=st.integers(1, 3),
    dimension=st.sampled_from([3, 1, 8, 21]),
    known=st.sampled_from([40, 0]),
    labelled=st.booleans(),
    twins=st.sampled_from([3, 0]),
    similarity=st.sampled_from(oracle.TRIPLE_KINDS),
    exact=st.booleans(),
    scale=st.sampled_from([1.0, -2.0, 0.3]),
    inverse_relations=st.booleans(),
)


def is_interpreted(client):
    """Whether a client's server runs its kernels in Triton's interpreter, where only a little work is affordable."""
    return "TRITON_INTERPRET" in os.environ and in_order([0]).put(client).info().device != "cpu"


def for_all(client, *strategies):
    """Run the decorated property at once, on as many examples as the client's server can afford."""
    effort = settings(max_examples=3 if is_interpreted(client) else 25, phases=[Phase.generate])
    return lambda check: effort(given(*strategies)(check))()
