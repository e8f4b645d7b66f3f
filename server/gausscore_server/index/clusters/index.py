"""A table's clusters, and the search that reads the most promising of them.

A query ranks the clusters by its score with their centres, and reads them in that order, in rounds. `plan_round` says
when it stops. On a CPU it also passes over the rows whose first codes make them very unlikely to be answers.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from gausscore_server.index.clusters.layout import divide
from gausscore_server.index.screen.screen import build_screen
from gausscore_server.kernels import keys
from gausscore_server.kernels.clusters import GAVE_UP, TILE_ROWS, Layout, fill_sort_keys, list_readers, plan_round
from gausscore_server.kernels.cpu import cores
from gausscore_server.kernels.interface import Floats, Ints, Lists, Queries
from gausscore_server.kernels.masks import Mask
from gausscore_server.kernels.scan import Nearby, Pace, Scan, row_width
from gausscore_server.ops.scan import highest
from gausscore_server.ops.steps import Steps, parts, pause

_LEAST_K = 10  # a search for fewer answers finds this many, as the positions of one or two say too little
_RANKED_AT_ONCE, _SORTED_AT_ONCE = 1 << 20, 1 << 16  # pairs of a query and a cluster, in a slice and by a thread


class ClusterScan(Protocol):
    def score_centres(self, part: slice) -> Floats:
        """Roughly, the scores of some of the queries with each centre. Any further columns mean nothing."""

    def best(self, readers: Lists, k: int, floors: Ints, allowed: Mask | None) -> Ints:
        """As `Scan.best`, where `readers` lists for each cluster the queries that read its rows."""


class ClusteredRows(Protocol):
    """What a device keeps in order to score the centres and to read the clusters' rows."""

    nbytes: int
    most_share: float
    """The share of the table beyond which an exact scan is faster."""
    most_pairs: int
    """In one slice, so that the slice is short even if all of them are candidates."""

    def open(self, direct: Any, depth: float) -> ClusterScan: ...


@dataclass(frozen=True)
class Clusters:
    layout: Layout
    rows: ClusteredRows

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + sum(array.nbytes for array in self.layout)

    def search(self, direct: Scan, k: int, depth: float, allowed: Mask | None) -> Steps[Nearby]:
        """As `Scan.nearby`, for the queries of a direct scan of the table."""
        starts, count, k = self.layout.starts, len(self.layout.starts) - 1, max(k, _LEAST_K)
        scan, pairs = self.rows.open(direct, depth), direct.table.slice_terms // row_width(direct.table)
        rankings = yield from _rank(scan, direct.size, count, min(pairs, _RANKED_AT_ONCE), direct.pace)
        top, floors = np.full((direct.size, k), keys.NONE), np.full(direct.size, keys.NONE)
        done, stops = np.zeros((2, direct.size), np.int64)
        positions, offsets = np.empty((2, count + 1), np.int64)
        rule = starts, self.layout.cluster_of, depth, self.rows.most_share * starts[-1]
        pairs = min(pairs, self.rows.most_pairs) // max(1, k.bit_length() - 3)  # a pair costs more in a deeper heap
        while visits := plan_round(rankings, top, *rule, done, stops, positions, offsets):
            readers = np.empty(visits, np.int64)
            list_readers(rankings, done, stops, offsets, readers)
            for part in direct.pace.parts(visits, pairs * count // (int(starts[-1]) * TILE_ROWS)):
                if direct.size > 1 or part.start:
                    yield
                some = offsets if part.stop - part.start == visits else offsets.clip(part.start, part.stop) - part.start
                found = scan.best(Lists(some, readers[part]), k, floors, allowed)
                top, floors = highest(np.concatenate([top, found], axis=1), k)
        return Nearby(top, done == GAVE_UP)


def _rank(scan: ClusterScan, queries: int, count: int, pairs: int, pace: Pace) -> Steps[Any]:
    """Each query's `count` clusters, the most promising first, as the low halves of `fill_sort_keys`."""
    rankings = np.empty((queries, count), np.uint32)
    for part in pace.parts(queries, pairs // count):
        yield from pause(part)
        scores = scan.score_centres(part)
        fill_sort_keys(scores, scores[:, :count].max(1), rankings[part])
        _sort(rankings[part], pace)
    return rankings


def _sort(rankings: Any, pace: Pace) -> None:
    runs = iter([rankings[run] for run in parts(len(rankings), _SORTED_AT_ONCE // rankings.shape[1])])
    cores.share(lambda _: [run.sort() for run in runs], rankings.size // _SORTED_AT_ONCE, pace)


def build_clusters(table: Any, typical: Queries) -> Steps[Clusters]:
    """The clusters of a `DeviceTable`, for queries like `typical`. A device's kernels are imported only where used."""
    layout, mean, variance = yield from divide(table, typical)
    if table.screen_kernels == "cpu":
        from gausscore_server.index.clusters.cpu import CpuClusteredRows

        screen = yield from build_screen(table, typical, layout.order)
        return Clusters(layout, CpuClusteredRows(layout, screen, mean, variance))
    from gausscore_server.index.clusters.cuda import CudaClusteredRows

    return Clusters(layout, CudaClusteredRows(table, layout, mean, variance))
