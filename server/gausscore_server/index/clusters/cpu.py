"""Reading clusters on the CPU, through a screen of their own whose codes lie in the clusters' order."""

from functools import partial
from typing import cast

import numpy as np

from gausscore_server.index.screen.cpu import ALL_ROWS, CpuCodeTable
from gausscore_server.index.screen.screen import Screen
from gausscore_server.kernels.clusters import TILE_ROWS, Layout
from gausscore_server.kernels.cpu import cores, reductions
from gausscore_server.kernels.cpu.backend import CpuScan
from gausscore_server.kernels.cpu.clusters import estimate_scores
from gausscore_server.kernels.cpu.reductions import Reduction
from gausscore_server.kernels.cpu.screen import LISTED, Operands, screen
from gausscore_server.kernels.interface import Floats, Ints, Lists
from gausscore_server.kernels.masks import Mask

_THREAD_BYTES = 3_000_000  # of codes: the least work that is worth another thread
_LEAST_ERRORS = 3.0  # a head's bound allows for a third of the depth in standard errors, and for at least so many
_RUN = 32  # clusters that a thread claims at a time


class CpuClusteredRows:
    most_share, most_pairs = 1.0, cores.count() << 19

    def __init__(self, layout: Layout, coded: Screen, mean: Floats, variance: Floats) -> None:
        self.layout, self.codebook, self.codes = layout, coded.codebook, cast(CpuCodeTable, coded.codes)
        self.bounds = layout.starts * TILE_ROWS
        self.centres = CpuCodeTable(len(mean), self.codebook)
        self.centres.write(0, *self.codebook.encode(mean, variance))
        self.nbytes = coded.nbytes + self.centres.nbytes

    def open(self, direct: CpuScan, depth: float) -> "CpuClusterScan":
        return CpuClusterScan(self, direct, depth)


class CpuClusterScan:
    def __init__(self, rows: CpuClusteredRows, direct: CpuScan, depth: float) -> None:
        self._rows, self._direct = rows, direct
        probes = rows.codebook.likely(rows.codebook.probe(direct.queries), max(_LEAST_ERRORS, depth / 3))
        self._operands = rows.codes.operands(probes, rows.layout.order)
        self._lists = np.zeros((cores.count(), direct.size, LISTED), np.int64)  # each call leaves them empty

    def score_centres(self, part: slice) -> Floats:
        centres, which = self._rows.centres, np.arange(part.start, part.stop)
        scores = np.empty((len(which), len(centres.extras) * TILE_ROWS), np.float32)
        estimate_scores(
            Operands(centres.codes[0], centres.codes[1], centres.extras, *self._operands[3:]), which, scores
        )
        return scores

    def best(self, readers: Lists, k: int, floors: Ints, allowed: Mask | None) -> Ints:
        return reductions.best(partial(self._walk, readers, allowed), k, floors, self._direct.excluded)

    def _walk(self, readers: Lists, allowed: Mask | None, reduction: Reduction, start: Ints) -> Ints:
        direct, starts, words = self._direct, self._rows.bounds, allowed.words if allowed else ALL_ROWS
        threads = max(1, min(cores.count(), len(readers.ids) * self._rows.nbytes // len(starts) // _THREAD_BYTES))
        tallies, lists = start[None].repeat(threads, 0), self._lists
        counter = np.zeros(1, np.int64)
        work = (direct.queries, *direct.table.parts, self._operands, words, starts, *readers, _RUN, reduction, counter)
        cores.share(lambda thread: screen(*work, tallies[thread], lists[thread]), threads, direct.pace)
        return tallies
