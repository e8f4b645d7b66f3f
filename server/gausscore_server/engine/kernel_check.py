"""The check at start-up: every kernel against the plain formula, on the very device that will serve."""

import numpy as np

from gausscore.errors import Internal
from gausscore_server.index.screen.screen import build_screen
from gausscore_server.kernels import keys
from gausscore_server.kernels.interface import (
    MEAN,
    VARIANCE,
    Backend,
    DeviceTable,
    Floats,
    Ints,
    Located,
    Queries,
    QueryRows,
)
from gausscore_server.kernels.masks import Mask
from gausscore_server.kernels.scan import Scan
from gausscore_server.models.pages import PageStats
from gausscore_server.ops.gaussians import Gaussians
from gausscore_server.ops.similarities import SIMILARITIES, Scoring
from gausscore_server.ops.steps import complete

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
    table, stats, rows = backend.wrap(*items32), PageStats.blank(_ROWS, _DIMENSION), range(_ROWS)
    for part in (MEAN, VARIANCE):
        stats.record(part, 0, items32[part])
    for name in SIMILARITIES:
        queries = Scoring(name).prepare_pair(query32, stats.extent).queries
        scan = table.open(queries)
        scores = scan.score_all(rows)
        plain = Scoring(name).plain(np, Gaussians(query.mean[:, None], query.variance[:, None]), items)
        first = scores[:, 0].copy()
        floors = np.full(_QUERIES, keys.NONE)
        best = scan.best(rows, 1, floors).max(1, initial=keys.NONE)
        counts = scan.count(rows, first)
        if not (
            np.allclose(scores, plain, rtol=1e-5, atol=0)
            and np.array_equal(scan.score_pairs(np.arange(_QUERIES), np.zeros(_QUERIES, np.int64)), first)
            and (table.open(queries.take(np.zeros(_BATCH, np.int64))).score_all(rows) == scores[0]).all()
            and np.array_equal(counts.sum(1), (scores >= first[:, None]).sum(1))
            and np.array_equal(keys.unpack(best)[1], scores.argmax(1))
            and _prepares_as_the_host(backend, Scoring(name), query32, table, stats.extent)
            and _counts_each(scan, scores)
            and _leaves_rows_out(table, queries, scores)
            and _screen_agrees(table, queries.take(slice(1)), first[:1], counts[:1], best[:1])
        ):
            raise Internal(f"the {name} kernels give wrong results on {backend.name}, so the server will not use it")


def _prepares_as_the_host(
    backend: Backend, scoring: Scoring, given: Gaussians, table: DeviceTable, extent: Floats
) -> bool:
    """Whether queries that the device gathers and prepares have the host's bits, and then the same scores."""
    own = np.arange(_QUERIES)
    located, other = (Located(backend.wrap(*given), own), Located(table, own)), Gaussians(*table.gather(own))
    for side in ("item", "tail") if scoring.formula.triple else ("item",):
        rows = QueryRows(scoring.recipe(side), extent, *located)
        host = scoring.prepare_triple(side, given, other, extent).queries
        ours = table.prepare(rows)  # its group sizes may differ, as they change no score
        if not all(np.array_equal(getattr(ours, name), getattr(host, name)) for name in ("mean", "a", "w", "offset")):
            return False
    return np.array_equal(table.score_pairs(rows, own, own), table.open(host).score_pairs(own, own))


def _counts_each(scan: Scan, scores: Floats) -> bool:
    """Whether a list of thresholds that is short, and two that are long for a GPU, get their right counts."""
    lists = [np.sort(row.repeat(2) if q else row[:2])[::-1] for q, row in enumerate(scores)]
    offsets, thresholds = np.cumsum([0, *map(len, lists)]), np.concatenate(lists)
    own = scores.repeat(np.diff(offsets), 0)
    expected = [compare(own, thresholds[:, None]).sum(1) for compare in (np.greater, np.equal)]
    return np.array_equal(scan.count_each(range(_ROWS), offsets, thresholds), expected)


def _leaves_rows_out(table: DeviceTable, queries: Queries, scores: Floats) -> bool:
    """Whether the kernels that filters and changed tables use find the best of the even rows."""
    scan, even, floors = table.open(queries), np.arange(0, _ROWS, 2), np.full(_QUERIES, keys.NONE)
    masked = scan.best(range(_ROWS), 1, floors, Mask.filled(_ROWS, False).assign(even, True))
    named, expected = scan.best_as(even, even // 2, 1, floors), scores[:, even].argmax(1)
    found = [keys.unpack(each.max(1, initial=keys.NONE))[1] for each in (masked, named)]
    return np.array_equal(found, [2 * expected, expected])


def _screen_agrees(table: DeviceTable, query: Queries, threshold: Floats, counts: Ints, best: Ints) -> bool:
    """Whether a screen finds one query's direct answers, in a batch and alone."""
    if not table.screen_kernels:
        return True
    screen, rows, batch = complete(build_screen(table, query)), range(_ROWS), np.zeros(_BATCH, np.int64)
    counted = screen.open(table.open(query.take(batch))).count(rows, threshold[batch])
    found = screen.open(table.open(query)).best(rows, 1, best - 1).max(1, initial=keys.NONE)
    without_first = Mask.filled(_ROWS, True).assign(batch[:1], False)  # that row's score is the threshold
    masked = screen.open(table.open(query)).count(rows, threshold, without_first) + np.array([0, 1])
    return np.array_equal(counted, counts[batch]) and np.array_equal(found, best) and np.array_equal(masked, counts)
