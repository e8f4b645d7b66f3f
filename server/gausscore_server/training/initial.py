"""The rows that training starts from: a resident model's, and new ones that lie near their neighbours in the graph."""

import math

import numpy as np

from gausscore_server.kernels.interface import Floats
from gausscore_server.kernels.trainable import Ids, Parameters
from gausscore_server.models.model import Model
from gausscore_server.ops.steps import Steps, parts
from gausscore_server.training.sampler import INITIAL, generator
from gausscore_server.training.settings import GraphSize, TrainingSettings

MEAN_SIZE = 0.7
"""The root mean square of an entity's mean."""
ENTITY_VARIANCE, RELATION_VARIANCE = 0.5, 1.0
NOISE = 0.3
"""The standard deviation of an entity's log-variances."""
_SLICE_NUMBERS = 1 << 18


def initialise(
    parameters: Parameters, triples: Ids, size: GraphSize, settings: TrainingSettings, start: Model | None
) -> Steps[None]:
    """Write every row. Those of `start` keep their ids and their bits."""
    d, random = settings.dimension, generator(settings.seed, INITIAL)
    most, old = _SLICE_NUMBERS // d, {"entities": 0, "relations": 0}
    means = np.empty((size.entities, d), np.float32)
    for name, table in start.tables.items() if start else ():
        old[name] = table.shape[0]
        for rows in parts(old[name], most):
            mean, variance = table.gather(np.arange(rows.start, rows.stop))
            parameters.write(name, rows.start, mean, variance)
            if name == "entities":
                means[rows] = mean
            yield

    first = old["entities"]
    if first < size.entities:
        yield from _place(means, first, triples, random)
    for rows in parts(size.entities - first, most):
        mean = means[first:][rows]
        noise = 0 if settings.fixed_variance else NOISE
        variance = np.float32(ENTITY_VARIANCE) * np.exp(noise * random.standard_normal(mean.shape, np.float32))
        parameters.write("entities", first + rows.start, mean, variance)
        yield
    for rows in parts(size.relations * settings.scoring.rows_per_relation - old["relations"], most):
        mean = np.zeros((rows.stop - rows.start, d), np.float32)
        parameters.write("relations", old["relations"] + rows.start, mean, mean + np.float32(RELATION_VARIANCE))
        yield


def _rounds(entities: int, triples: int) -> int:
    """Too many rounds would make all rows alike. That happens sooner in a dense graph, and in a small one."""
    return round(min(40, 85 * entities / triples, math.sqrt(entities) / 5))


def _place(means: Floats, first: int, triples: Ids, random: np.random.Generator) -> Steps[None]:
    """Fill the means from row `first` on with noise, and then add each row's neighbours to it, over several rounds.

    Each round scales the rows back to one length: that of a typical earlier row, if there are any.
    """
    from gausscore_server.kernels.cpu.training.graphs import add_neighbours  # it compiles or loads kernels

    d = means.shape[1]
    most, sums = _SLICE_NUMBERS // d, np.empty_like(means)
    sample = means[: first : first // most + 1]
    length = float(np.linalg.norm(sample, axis=1).mean()) if first else MEAN_SIZE * math.sqrt(d)
    new = [slice(first + rows.start, first + rows.stop) for rows in parts(len(means) - first, most)]
    for rows in new:
        means[rows] = random.standard_normal(means[rows].shape, np.float32) * (length / math.sqrt(d))
        yield
    for _ in range(_rounds(len(means), len(triples))):
        for rows in parts(len(means), most):
            sums[rows] = means[rows]
            yield
        for rows in parts(len(triples), 2 * most):
            add_neighbours(triples[rows], means, sums)
            yield
        for rows in new:
            norms = np.sqrt(np.einsum("ij,ij->i", sums[rows], sums[rows]))[:, None]
            np.multiply(sums[rows], length / np.maximum(norms, 1e-20), out=means[rows])
            yield
