"""Readying a new model to be served, with queries made of its own rows."""

import numpy as np

from gausscore.errors import Internal
from gausscore_server.index.table import indexable
from gausscore_server.kernels.interface import Queries
from gausscore_server.models.model import Model
from gausscore_server.models.queries import QueryBatch
from gausscore_server.ops import scan as scans

_TYPICAL = 256  # queries that a screen is tuned for


def typical_queries(model: Model) -> Queries:
    """Queries made of a model's own rows, chosen at random, for its table of entities."""
    random, catalogue = np.random.default_rng(0), model.catalogue
    count = min(_TYPICAL, scans.queries_per_scan(model.tables["entities"]))
    entities = catalogue.entities.sample(random, count)
    if not catalogue.relations.count:
        return QueryBatch.ask(model, items=entities).prepare()
    relations = random.integers(catalogue.relations.count, size=count)
    return QueryBatch.ask(model, heads=entities, relations=relations).prepare()


def warm(model: Model) -> Model:
    """The model as it is served: ready to be given indexes, and with nothing left to compute on first use."""
    table, first = model.tables["entities"], np.zeros(1, np.int64)
    if not np.isfinite(table.open(typical_queries(model).take(first)).score_pairs(first, first)):
        raise Internal("a checked model gave a score that is not finite")
    _ = model.catalogue.version  # hashed here, and not on the event loop
    return Model(model.catalogue, {**model.tables, "entities": indexable(table)})
