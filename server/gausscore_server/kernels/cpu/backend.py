"""The CPU's `Backend` and `Table`: two NumPy arrays, and the kernels of `scans` spread over the cores."""

import os
from functools import partial

import numpy as np
import psutil

from gausscore_server import memory_limit
from gausscore_server.kernels.cpu import cores, reductions, scans
from gausscore_server.kernels.cpu.reductions import SCORES, TILE_QUERIES, Reduction
from gausscore_server.kernels.cpu.sieve import CpuSieve
from gausscore_server.kernels.cpu.vector import HAS_AVX512, LANES
from gausscore_server.kernels.interface import Floats, Ints, Lists, Queries, Rows

_SLICE_TERMS = 32_000_000 if HAS_AVX512 else 20_000_000  # a core
_THREAD_TERMS = 2_000_000  # the least work that repays waking a thread
_RUN_TERMS = 500_000  # what a thread claims at a time
_STAGING = 3  # reading and transposing a row costs as much as this many queries

_NO_IDS = np.empty(0, np.int64)


class CpuTable:
    slice_queries = TILE_QUERIES
    screen_bytes = 0

    def __init__(self, mean: Floats, variance: Floats) -> None:
        self._parts = (mean, variance)
        self.shape: tuple[int, int] = (mean.shape[0], mean.shape[1])
        self.slice_terms = _SLICE_TERMS * cores.count()

    def write(self, part: int, rows: Rows, values: Floats) -> None:
        self._parts[part][slice(rows.start, rows.stop) if isinstance(rows, range) else rows] = values

    def copy(self, count: int) -> "CpuTable":
        table = CpuBackend.allocate(count, self.shape[1])
        for part, values in enumerate(self._parts):
            table.write(part, range(len(values)), values)
        return table

    def sieve(self, features: int) -> CpuSieve:
        # The ranks on a machine build their screens at the same moment, out of the same memory.
        if 2 * self.shape[0] * features * int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > CpuBackend().memory()[1]:
            raise MemoryError
        return CpuSieve(*self._parts, features)

    def gather(self, ids: Ints) -> tuple[Floats, Floats]:
        return self._parts[0].take(ids, 0), self._parts[1].take(ids, 0)

    def score_pairs(self, queries: Queries, owners: Ints, ids: Ints) -> Floats:
        scores, counter = np.empty(len(ids), np.float32), np.zeros(1, np.int64)
        threads, run = self._plan(len(ids), 1)
        cores.share(lambda _: scans.score_pairs(queries, *self._parts, owners, ids, scores, counter, run), threads)
        return scores

    def score_all(self, queries: Queries, rows: Rows) -> Floats:
        scores = np.empty((len(queries.offset), len(rows)), np.float32)
        self._walk(queries, rows, Reduction(SCORES, scores), np.empty((0, 0), np.int64))
        return scores

    def count(self, queries: Queries, rows: Rows, thresholds: Floats) -> Ints:
        return reductions.count(partial(self._walk, queries, rows), thresholds)

    def best(self, queries: Queries, rows: Rows, k: int, floors: Ints, excluded: Lists) -> Ints:
        return reductions.best(partial(self._walk, queries, rows), min(k, len(rows)), floors, excluded)

    def _plan(self, rows: int, queries: int) -> tuple[int, int]:
        """How many threads to use, and how many rows each claims at a time."""
        row_terms = (queries + _STAGING) * self.shape[1]
        threads = max(1, min(cores.count(), rows * row_terms // _THREAD_TERMS))
        return threads, max(1, _RUN_TERMS // (row_terms * LANES)) * LANES

    def _walk(self, queries: Queries, rows: Rows, reduction: Reduction, start: Ints) -> Ints:
        threads, run = self._plan(len(rows), len(queries.offset))
        tallies, counter = start[None].repeat(threads, 0), np.zeros(1, np.int64)
        ids, first = (_NO_IDS, rows.start) if isinstance(rows, range) else (rows, 0)
        work = (queries, np.arange(len(queries.offset)), *self._parts, ids, first, len(rows), reduction, counter, run)
        cores.share(lambda thread: scans.scan(*work, tallies[thread]), threads)
        return tallies


class CpuBackend:
    name = "cpu"

    @staticmethod
    def allocate(count: int, dimension: int) -> CpuTable:
        return CpuTable(np.empty((count, dimension), np.float32), np.empty((count, dimension), np.float32))

    def wrap(self, mean: Floats, variance: Floats) -> CpuTable:
        return CpuTable(mean, variance)

    def memory(self) -> tuple[int, int]:
        return psutil.Process().memory_info().rss, memory_limit.memory().available

    def check(self) -> None:
        """A CPU does not fail while its process lives."""
