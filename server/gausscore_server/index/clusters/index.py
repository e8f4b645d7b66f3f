"""A table's clusters, and the search that reads the most promising of them.

A query ranks the clusters by its score with their centres, and reads them in that order, in rounds. It finds the exact
best of the rows that it reads, so it misses an answer only by stopping too soon. `plan_round` says when it stops.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from gausscore_server.index.clusters.layout import divide
from gausscore_server.kernels import keys
from gausscore_server.kernels.clusters import GAVE_UP, TILE_ROWS, Layout, list_readers, plan_round, to_sort_keys
from gausscore_server.kernels.interface import DeviceTable, Ints, Lists, Queries
from gausscore_server.kernels.masks import Mask
from gausscore_server.kernels.scan import Nearby, Scan, row_width
from gausscore_server.ops.scan import score_all
from gausscore_server.ops.steps import Steps, parts

_LEAST_K = 10  # a search for fewer answers finds this many, as the positions of one or two say too little
_MOST_PAIRS = 1 << 22  # in a slice
_SORTED_AT_ONCE = 1 << 20

Reader: TypeAlias = Callable[[Lists, int, Ints, Mask | None], Ints]
"""As `Scan.best`, but in place of the rows it takes, for each cluster, the list of the queries that read it."""


class ClusteredRows(Protocol):
    """What a device keeps in order to read a cluster's rows."""

    nbytes: int
    most_share: float
    """The share of the table beyond which an exact scan is faster."""

    def open(self, direct: Any) -> Reader: ...


@dataclass(frozen=True)
class Clusters:
    layout: Layout
    centres: DeviceTable
    rows: ClusteredRows

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + 8 * self.centres.shape[0] * self.centres.shape[1] + sum(a.nbytes for a in self.layout)

    def search(self, direct: Scan, k: int, depth: float, allowed: Mask | None) -> Steps[Nearby]:
        """As `Scan.nearby`, for the queries of a direct scan of the table."""
        starts, count, k = self.layout.starts, self.centres.shape[0], max(k, _LEAST_K)
        rankings, read = (yield from self._rank(direct)), self.rows.open(direct)
        top, floors = np.full((direct.size, k), keys.NONE), np.full(direct.size, keys.NONE)
        done, stops = np.zeros((2, direct.size), np.int64)
        positions, offsets = np.empty((2, count + 1), np.int64)
        rule = starts, self.layout.cluster_of, depth, self.rows.most_share * starts[-1]
        pairs = min(direct.table.slice_terms // row_width(direct.table), _MOST_PAIRS)
        while visits := plan_round(rankings, top, *rule, done, stops, positions, offsets):
            readers = np.empty(visits, np.int64)
            list_readers(rankings, done, stops, offsets, readers)
            for part in direct.pace.parts(visits, pairs * count // (int(starts[-1]) * TILE_ROWS)):
                if direct.size > 1 or part.start:
                    yield
                some = offsets if part.stop - part.start == visits else offsets.clip(part.start, part.stop) - part.start
                top = np.concatenate([top, read(Lists(some, readers[part]), k, floors, allowed)], axis=1)
                top.partition(-k)
                top, floors = top[:, -k:].copy(), top[:, -k].copy()
        return Nearby(top, done == GAVE_UP)

    def _rank(self, direct: Scan) -> Steps[Any]:
        """Each query's clusters, the most promising first, in the low halves of `to_sort_keys`."""
        count = self.centres.shape[0]
        scores = yield from score_all(self.centres.open(direct.queries, direct.pace), range(count))
        rankings = scores.view(np.uint32)
        for part in parts(direct.size, _SORTED_AT_ONCE // count):
            if direct.size > 1:
                yield
            to_sort_keys(scores[part].max(1), scores[part], rankings[part])
            rankings[part].sort()
        return rankings


def build_clusters(table: Any, typical: Queries) -> Steps[Clusters]:
    """The clusters of a `DeviceTable`, for queries like `typical`. A device's kernels are imported only where used."""
    layout, mean, variance = yield from divide(table, typical)
    if table.screen_kernels == "cpu":
        from gausscore_server.index.clusters.cpu import arrange
    else:
        from gausscore_server.index.clusters.cuda import arrange  # type: ignore[assignment]
    centres, rows = yield from arrange(table, layout, typical, mean, variance)
    return Clusters(layout, centres, rows)
