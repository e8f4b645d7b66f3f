"""Reading clusters on the CPU, through a screen of their own whose codes lie in the clusters' order."""

from typing import cast

import numpy as np

from gausscore_server.index.clusters.index import Reader
from gausscore_server.index.screen.cpu import ALL_ROWS, CpuCodeTable
from gausscore_server.index.screen.screen import Screen, build_screen
from gausscore_server.kernels.clusters import Layout
from gausscore_server.kernels.cpu import cores, reductions
from gausscore_server.kernels.cpu.backend import CpuScan, CpuTable
from gausscore_server.kernels.cpu.clusters import read_clusters
from gausscore_server.kernels.cpu.reductions import Reduction
from gausscore_server.kernels.cpu.screen import LISTED
from gausscore_server.kernels.interface import Floats, Ints, Lists, Queries
from gausscore_server.kernels.masks import Mask
from gausscore_server.ops.steps import Steps

_THREAD_BYTES = 3_000_000  # of codes: the least work that is worth another thread


def arrange(
    table: CpuTable, layout: Layout, typical: Queries, mean: Floats, variance: Floats
) -> Steps[tuple[CpuTable, "CpuClusteredRows"]]:
    """The table of the centres, and what reads the clusters' rows."""
    return CpuTable(mean, variance), CpuClusteredRows(layout, (yield from build_screen(table, typical, layout.order)))


class CpuClusteredRows:
    most_share = 1.0

    def __init__(self, layout: Layout, screen: Screen) -> None:
        self._layout, self._codebook, self._codes = layout, screen.codebook, cast(CpuCodeTable, screen.codes)
        self.nbytes = screen.nbytes

    def open(self, direct: CpuScan) -> Reader:
        starts, order, _ = self._layout
        operands = self._codes.operands(self._codebook.probe(direct.queries), order)

        def read(readers: Lists, k: int, floors: Ints, allowed: Mask | None) -> Ints:
            size = len(readers.ids) * self.nbytes // len(starts)
            threads, words = max(1, min(cores.count(), size // _THREAD_BYTES)), allowed.words if allowed else ALL_ROWS

            def walk(reduction: Reduction, start: Ints) -> Ints:
                tallies, lists = start[None].repeat(threads, 0), np.zeros((threads, direct.size, LISTED), np.int64)
                counter = np.zeros(1, np.int64)
                work = (direct.queries, *direct.table.parts, operands, words, starts, *readers, reduction, counter)
                cores.share(lambda thread: read_clusters(*work, tallies[thread], lists[thread]), threads, direct.pace)
                return tallies

            return reductions.best(walk, k, floors, direct.excluded)

        return read
