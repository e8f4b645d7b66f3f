"""The CPU's `Backend`, `Table` and `Scan`: two NumPy arrays, and the kernels of `scans` run on all cores."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import psutil

from gausscore_server import memory_limit
from gausscore_server.kernels.cpu import cores, fused, preparing, reductions, scans
from gausscore_server.kernels.cpu.arrays import aligned
from gausscore_server.kernels.cpu.counting import Counter
from gausscore_server.kernels.cpu.reductions import NO_IDS, SCORES, TILE_QUERIES, Reduction
from gausscore_server.kernels.cpu.vector import HAS_AVX512, LANES
from gausscore_server.kernels.interface import NO_INDEXES, Floats, Ints, Lists, Located, Queries, QueryRows, Rows
from gausscore_server.kernels.masks import Mask
from gausscore_server.kernels.scan import FULL_PACE, PAIR_TERMS, SLICE_SECONDS, DeviceScan, Pace
from gausscore_server.kernels.trainable import Parameters

_SLICE_TERMS = 32_000_000 if HAS_AVX512 else 20_000_000  # for each core
_SELECTED_PAIRS = 750_000  # for each core: under 50 ms even if every pair enters a heap
_THREAD_TERMS = 2_000_000  # the least work that repays waking a thread
_RUN_TERMS = 500_000  # what a thread claims at a time
_STAGING = 3  # reading and transposing a row costs as much as this many queries


class CpuTable:
    slice_queries = TILE_QUERIES
    index_bytes = index_needs = NO_INDEXES
    screen_kernels = "cpu"
    present = None

    def __init__(self, mean: Floats, variance: Floats) -> None:
        self.parts = (mean, variance)
        self.shape: tuple[int, int] = (mean.shape[0], mean.shape[1])
        self.slice_terms = _SLICE_TERMS * cores.count()

    def write(self, part: int, rows: Rows, values: Floats) -> None:
        self.parts[part][slice(rows.start, rows.stop) if isinstance(rows, range) else rows] = values

    def copy(self, count: int) -> "CpuTable":
        table = CpuBackend.allocate(count, self.shape[1])
        for part, values in enumerate(self.parts):
            table.write(part, range(len(values)), values)
        return table

    def gather(self, ids: Ints) -> tuple[Floats, Floats]:
        return self.parts[0].take(ids, 0), self.parts[1].take(ids, 0)

    def locate(self, ids: Ints) -> Located:
        return Located(self, ids)

    def open(self, queries: Queries, pace: Pace = FULL_PACE, excluded: Lists | None = None) -> "CpuScan":
        return CpuScan(self, queries, pace, excluded)

    def prepare(self, queries: QueryRows) -> Queries:
        return preparing.prepare(queries.recipe, queries.extent, _source(queries.first), _source(queries.second))[0]

    def score_pairs(self, queries: QueryRows, owners: Ints, ids: Ints, pace: Pace = FULL_PACE) -> Floats:
        scores, counter = np.empty(len(ids), np.float32), np.zeros(1, np.int64)
        threads, run = _plan(len(ids) * PAIR_TERMS * self.shape[1], len(ids))
        recipe, held = queries.recipe, min(LANES, len(ids))
        sources = (recipe, queries.extent, _source(queries.first), _source(queries.second))
        work = (*sources, *self.parts, owners, ids, scores, counter, run)
        cores.share(
            lambda _: fused.prepare_and_score(*work, preparing.blank(recipe, held, self.shape[1])), threads, pace
        )
        return scores


def _source(located: Located) -> preparing.Source:
    return *cast(CpuTable, located.table).parts, located.rows


def _plan(terms: int, rows: int) -> tuple[int, int]:
    """How many threads to use for so many terms, and how many of the rows each claims at a time."""
    threads = max(1, min(cores.count(), terms // _THREAD_TERMS))
    return threads, max(1, _RUN_TERMS * rows // max(1, terms * LANES)) * LANES


class CpuScan(DeviceScan):
    table: CpuTable

    def __init__(self, table: CpuTable, queries: Queries, pace: Pace, excluded: Lists | None) -> None:
        super().__init__(table, queries, pace, excluded)
        self.selected_pairs = _SELECTED_PAIRS * cores.count()

    def score_pairs(self, owners: Ints, ids: Ints) -> Floats:
        scores, counter = np.empty(len(ids), np.float32), np.zeros(1, np.int64)
        threads, run = self._plan(len(ids), 1)
        work = (self.queries, *self.table.parts, owners, ids, scores, counter, run)
        cores.share(lambda _: scans.score_pairs(*work), threads, self.pace)
        return scores

    def score_all(self, rows: Rows) -> Floats:
        scores = np.empty((self.size, len(rows)), np.float32)
        self._walk(rows, None, Reduction(SCORES, scores), np.empty((0, 0), np.int64))
        return scores

    def count(self, rows: Rows, thresholds: Floats, allowed: Mask | None = None) -> Ints:
        return reductions.count(partial(self._walk, rows, allowed), thresholds)

    def count_each(self, rows: Rows, offsets: Ints, thresholds: Floats) -> Ints:
        return self._counter.count(rows, offsets, thresholds, self._plan(len(rows), self.size))

    @cached_property
    def _counter(self) -> Counter:
        return Counter(self.queries, self.table.parts, self.pace)

    def best(self, rows: Rows, k: int, floors: Ints, allowed: Mask | None = None) -> Ints:
        return reductions.best(partial(self._walk, rows, allowed), min(k, len(rows)), floors, self.excluded)

    def best_as(self, rows: Ints, names: Ints, k: int, floors: Ints) -> Ints:
        return reductions.best(partial(self._walk, rows, None), min(k, len(rows)), floors, self.excluded, names)

    def _plan(self, rows: int, queries: int) -> tuple[int, int]:
        return _plan(rows * (queries + _STAGING) * self.table.shape[1], rows)

    def _walk(self, rows: Rows, allowed: Mask | None, reduction: Reduction, start: Ints) -> Ints:
        scan: Callable[..., None] = scans.scan
        if not isinstance(rows, range):
            rows = allowed.among(rows) if allowed else rows
            named: tuple[Any, ...] = (rows, 0)
        elif allowed:
            scan, named = scans.scan_masked, (allowed.words, rows.start)
        else:
            named = (NO_IDS, rows.start)
        threads, run = self._plan(min(len(rows), allowed.size) if allowed else len(rows), self.size)
        tallies, counter = start[None].repeat(threads, 0), np.zeros(1, np.int64)
        work = (self.queries, np.arange(self.size), *self.table.parts, *named, len(rows), reduction, counter, run)
        cores.share(lambda thread: scan(*work, tallies[thread]), threads, self.pace)
        return tallies


class CpuBackend:
    name, is_host, slice_seconds = "cpu", True, SLICE_SECONDS

    def __init__(self) -> None:
        self.local = self

    @staticmethod
    def allocate(count: int, dimension: int) -> CpuTable:
        return CpuTable(aligned((count, dimension)), aligned((count, dimension)))

    def wrap(self, mean: Floats, variance: Floats) -> CpuTable:
        return CpuTable(mean, variance)

    def parameters(self, entities: int, relations: int, dimension: int) -> Parameters:
        # Importing it compiles or loads the training kernels, which most servers never need.
        from gausscore_server.kernels.cpu.training.parameters import CpuParameters

        return CpuParameters(entities, relations, dimension)

    def memory(self) -> tuple[int, int]:
        return psutil.Process().memory_info().rss, memory_limit.memory().available

    def check(self) -> None:
        """A CPU does not fail while its process lives."""
