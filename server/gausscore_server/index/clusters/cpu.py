"""Reading clusters on the CPU."""

from functools import partial

import numpy as np

from gausscore_server.index.clusters.index import Reader
from gausscore_server.kernels import keys
from gausscore_server.kernels.clusters import TILE_ROWS, Layout
from gausscore_server.kernels.cpu.backend import CpuScan, CpuTable
from gausscore_server.kernels.interface import Floats, Ints, Lists, Queries
from gausscore_server.kernels.masks import Mask
from gausscore_server.ops.steps import Steps


def arrange(
    table: CpuTable, layout: Layout, typical: Queries, mean: Floats, variance: Floats
) -> Steps[tuple[CpuTable, "CpuClusteredRows"]]:
    """The table of the centres, and what reads the clusters' rows."""
    yield
    return CpuTable(mean, variance), CpuClusteredRows(layout)


class CpuClusteredRows:
    most_share, nbytes = 1 / 4, 0

    def __init__(self, layout: Layout) -> None:
        self._rows = Lists(layout.starts * TILE_ROWS, layout.order)

    def open(self, direct: CpuScan) -> Reader:
        return partial(self._best, direct)

    def _best(self, direct: CpuScan, readers: Lists, k: int, floors: Ints, allowed: Mask | None) -> Ints:
        found, clusters = np.full((direct.size, k), keys.NONE), readers.owners()
        for q in np.unique(readers.ids):
            rows, one = self._rows.select(clusters[readers.ids == q]).ids, slice(q, q + 1)
            scan = direct.table.open(direct.queries.take(one), direct.pace, direct.excluded.take(one))
            best = np.sort(scan.best(rows[rows >= 0].astype(np.int64), k, floors[one], allowed)[0])[-k:]
            found[q, : len(best)] = best
        return found
