"""What runs before anything is served: the kernels against the plain formula, and a new model's first query."""

import numpy as np

from gausscore.errors import Internal
from gausscore_server.index.screen.table import screened
from gausscore_server.kernels import keys
from gausscore_server.kernels.interface import MEAN, VARIANCE, Backend, DeviceTable, Floats, Ints, Lists, Queries
from gausscore_server.kernels.screen import build_screen
from gausscore_server.models.model import Model
from gausscore_server.models.pages import PageStats
from gausscore_server.models.queries import QueryBatch
from gausscore_server.ops.gaussians import Gaussians
from gausscore_server.ops.similarities import SIMILARITIES, Scoring
from gausscore_server.shards.table import ShardedTable

_TYPICAL = 256  # queries that a screen is tuned for
_QUERIES, _BATCH, _ROWS, _DIMENSION = 3, 19, 37, 67  # none is a multiple of a tile, and the last takes two spans


def check_kernels(backend: Backend) -> None:
    """Run every kernel for every similarity on this very device, and raise unless all are right and agree."""
    random = np.random.default_rng(0)
    query, items = (
        Gaussians(random.normal(size=(count, _DIMENSION)), random.uniform(0.1, 2, (count, _DIMENSION)))
        for count in (_QUERIES, _ROWS)
    )
    query.variance[1:] *= [[1e4], [1e12]]  # so that each group size runs
    query32, items32 = (Gaussians(*(part.astype(np.float32) for part in each)) for each in (query, items))
    table, survey, rows = backend.wrap(*items32), PageStats.blank(_ROWS, _DIMENSION), range(_ROWS)
    for part in (MEAN, VARIANCE):
        survey.record(part, 0, items32[part])
    for name in SIMILARITIES:
        queries = Scoring(name).prepare_pair(query32, survey.extent).queries
        scores = table.score_all(queries, rows)
        plain = Scoring(name).plain(np, Gaussians(query.mean[:, None], query.variance[:, None]), items)
        first = scores[:, 0].copy()
        floors = np.full(_QUERIES, keys.NONE)
        best = table.best(queries, rows, 1, floors, Lists.empty(_QUERIES)).max(1, initial=keys.NONE)
        counts = table.count(queries, rows, first)
        if not (
            np.allclose(scores, plain, rtol=1e-5, atol=0)
            and np.array_equal(table.score_pairs(queries, np.arange(_QUERIES), np.zeros(_QUERIES, np.int64)), first)
            and (table.score_all(queries.take(np.zeros(_BATCH, np.int64)), rows) == scores[0]).all()
            and np.array_equal(counts.sum(1), (scores >= first[:, None]).sum(1))
            and np.array_equal(keys.unpack(best)[1], scores.argmax(1))
            and _screen_agrees(table, queries.take(slice(1)), first[:1], counts[:1], best[:1])
        ):
            raise Internal(f"the {name} kernels give wrong results on {backend.name}, so the server will not use it")


def _screen_agrees(table: DeviceTable, query: Queries, threshold: Floats, counts: Ints, best: Ints) -> bool:
    """Whether a screen finds one query's direct answers, in a batch and alone."""
    screen, rows, batch = build_screen(table, query), range(_ROWS), np.zeros(_BATCH, np.int64)
    return (
        screen is not None
        and np.array_equal(screen.count(query.take(batch), rows, threshold[batch]), counts[batch])
        and np.array_equal(screen.best(query, rows, 1, best - 1, Lists.empty(1)).max(1, initial=keys.NONE), best)
    )


def warm(model: Model) -> Model:
    """The model as it is served: with its screen to come, and with all that it computes on first use computed."""
    random, catalogue = np.random.default_rng(0), model.catalogue
    entities = random.integers(catalogue.entities.count, size=_TYPICAL)
    if catalogue.relations.count:
        relations = random.integers(catalogue.relations.count, size=_TYPICAL)
        question = QueryBatch.ask(model, heads=entities, relations=relations)
    else:
        question = QueryBatch.ask(model, items=entities)
    table, typical, first = question.table, question.prepare(), np.zeros(1, np.int64)
    if not np.isfinite(table.score_pairs(typical.take(first), first, first)):
        raise Internal("a checked model gave a score that is not finite")
    _ = catalogue.version  # hashed here, and not on the event loop
    table = table.screened(typical) if isinstance(table, ShardedTable) else screened(table, typical)
    return Model(catalogue, {**model.tables, "entities": table})
