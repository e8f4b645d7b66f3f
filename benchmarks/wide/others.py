"""The calls on a caller's own tensors, and tables of unusual shapes."""

import numpy as np

from benchmarks.tables import random_gaussians, random_model
from benchmarks.wide.graphs import top_k
from benchmarks.wide.interfaces import Cases, Ways
from gausscore import Gaussian

case = CASES = Cases()
COLUMNS, DIMENSION = 65, 50


def batch(inputs, seed):
    """Gaussians with an axis for the `COLUMNS` that each is scored against."""
    rows = random_gaussians(inputs.size.rows // 10 + 1, DIMENSION, seed)
    return Gaussian(rows.mean[:, None], rows.variance[:, None])


@case("`similarity` of tensors")
def _(inputs):
    head, relation, tail = batch(inputs, 0), batch(inputs, 1), random_gaussians(COLUMNS, DIMENSION)
    return Ways(
        lambda client: client.similarity(head, relation, tail, kind="kl"),
        ("similarity", {"head": head, "relation": relation, "tail": tail, "kind": "kl"}),
    )


@case("`pair_similarity` of tensors")
def _(inputs):
    query, item = batch(inputs, 0), random_gaussians(COLUMNS, DIMENSION)
    return Ways(
        lambda client: client.pair_similarity(query, item, kind="wasserstein"),
        ("pair_similarity", {"query": query, "item": item, "kind": "wasserstein"}),
    )


@case("`train_step` of tensors, in-batch")
def _(inputs):
    query, item = (random_gaussians(int((100 * inputs.size.rows) ** 0.5), DIMENSION, seed) for seed in (0, 1))
    return Ways(lambda client: client.train_step(query, None, item, kind="kl", in_batch=True))


@case("`loss` of tensors, with its gradient")
def _(inputs):
    scores = inputs.random.standard_normal((inputs.size.rows, COLUMNS), np.float32)
    return Ways(lambda client: client.loss(scores, kind="infonce", gradient=True))


@case("`metrics` of tensors, with one positive")
def _(inputs):
    scores = inputs.random.standard_normal((inputs.size.rows // 2, COLUMNS), np.float32)
    return Ways(lambda client: client.metrics(scores), ("metrics", {"scores": scores}))


@case("`metrics` of tensors, with graded lists and ties")
def _(inputs):
    scores = inputs.random.standard_normal((inputs.size.rows // 2, COLUMNS), np.float32).round(1)
    labels = inputs.random.poisson(0.2, scores.shape)
    labels[:, 0] = 1
    return Ways(
        lambda client: client.metrics(scores, labels, ks=[5, 20]),
        ("metrics", {"scores": scores, "labels": labels, "ks": [5, 20]}),
    )


def put(inputs, entities, dimension, relations, **more):
    tables = dict(zip(("entities", "relations"), random_model(entities, dimension, relations), strict=True))
    return inputs.interfaces.client.put_model("shaped", similarity="kl", **tables, **more).name


def add_shape(dimension, relations):
    def table(inputs):
        """The number of entities, and the model, which has as many numbers whatever its dimension."""
        entities = inputs.size.entities * 70 // dimension
        return entities, put(inputs, entities, dimension, relations)

    @case(f"`evaluate`, a shape with d = {dimension:,} and {relations:,} relations")
    def _(inputs):
        entities, model = table(inputs)
        triples = inputs.random.integers([entities, relations, entities], size=(inputs.size.queries // 3, 3))
        return Ways(lambda client: client.model(model).evaluate(triples))

    @case(f"`top_k`, one query, a shape with d = {dimension:,} and {relations:,} relations")
    def _(inputs):
        return top_k(table(inputs)[1], {"heads": [1], "relations": [0]})


add_shape(7, 2)
add_shape(1024, 1000)


def hub(inputs):
    """A model in which one query has a third of the entities for its known answers, and those triples."""
    tails = np.arange(0, inputs.size.entities, 3)
    known = np.column_stack([0 * tails, 0 * tails, tails])
    return put(inputs, inputs.size.entities, 16, 2, known=known), known


@case("`top_k`, one query, a hub")
def _(inputs):
    return top_k(hub(inputs)[0], {"heads": [0], "relations": [0]})


@case("`evaluate`, a hub")
def _(inputs):
    model, known = hub(inputs)
    return Ways(lambda client: client.model(model).evaluate(known[: inputs.size.queries]))
