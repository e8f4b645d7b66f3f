"""`Scan.count_each` on the CPU: by a matrix product where that is possible and pays, and otherwise directly."""

import numpy as np
from numba import float32, int64

from gausscore_server.kernels.cpu import cores, product_counts, scans
from gausscore_server.kernels.cpu.memory import claim, element, stack
from gausscore_server.kernels.cpu.product_counts import fill_starts
from gausscore_server.kernels.cpu.reductions import TILE_QUERIES
from gausscore_server.kernels.cpu.scans import IDS, MATRIX, QUERIES
from gausscore_server.kernels.cpu.tiles import STARTS, score_tile
from gausscore_server.kernels.cpu.vector import LANES, above, at_least, count_bits, load, lowest_bit
from gausscore_server.kernels.interface import Floats, Ints, Queries, Rows
from gausscore_server.kernels.jit import kernel, reads, writes
from gausscore_server.kernels.scan import Pace
from gausscore_server.kernels.thresholds import FEW, accumulate, tally

_TILE = TILE_QUERIES * LANES
_NO_IDS = np.empty(0, np.int64)
_PAIRS_PER_DOUBT = 24  # with more in doubt than one in so many, the product saves less than their rescoring costs
_DIRECT_SLICES = 16  # how many slices are then scanned directly before the product is tried again

Source = tuple[Floats, Floats, Ints, int, int]
"""The table's means and variances; the rows' ids or, if there are none, the first of a run; and their number."""


class Counter:
    """Counts for one scan's queries. `plan` is the number of threads, and of the rows that each claims at a time."""

    def __init__(self, queries: Queries, table: tuple[Floats, Floats], pace: Pace) -> None:
        self._queries, self._table, self._pace = queries, table, pace
        self._product, self._direct_left = product_counts.prepare(queries), 0

    def count(self, rows: Rows, offsets: Ints, thresholds: Floats, plan: tuple[int, int]) -> Ints:
        source = (*self._table, *((_NO_IDS, rows.start) if isinstance(rows, range) else (rows, 0)), len(rows))
        self._direct_left -= 1
        if self._product and self._direct_left < 0:
            if (counts := self._by_product(source, offsets, thresholds, plan)) is not None:
                return counts
            self._direct_left = _DIRECT_SLICES
        tallies, counter = np.zeros((plan[0], 2, len(thresholds)), np.int64), np.zeros(1, np.int64)
        work = (self._queries, np.arange(len(offsets) - 1), *source, offsets, thresholds, counter, plan[1])
        cores.share(lambda thread: _count_directly(*work, tallies[thread]), plan[0], self._pace)
        total: Ints = tallies.sum(0)
        accumulate(offsets, thresholds, total, FEW)
        return total

    def _by_product(self, source: Source, offsets: Ints, thresholds: Floats, plan: tuple[int, int]) -> Ints | None:
        """None if too many comparisons stay in doubt."""
        assert self._product
        tallies, counter = np.zeros((plan[0], 2, len(thresholds)), np.int64), np.zeros(1, np.int64)
        most = source[-1] * (len(offsets) - 1) // _PAIRS_PER_DOUBT + LANES
        work, failures = (self._queries.form, *self._product, *source, offsets, thresholds, counter, plan[1]), []

        def count(thread: int) -> None:
            doubts, features = np.empty((3, most), np.int64), np.empty((2 * source[0].shape[1] + 1) * LANES, np.float32)
            found = product_counts.count(*work, features, tallies[thread, 0], doubts)
            if found < 0:
                failures.append(thread)
                return
            scores, (owners, ids, places) = np.empty(found, np.float32), doubts[:, :found]
            scans.score_pairs(self._queries, *self._table, owners, ids, scores, np.zeros(1, np.int64), found + 1)
            _settle(scores, places, thresholds, tallies[thread])

        cores.share(count, plan[0], self._pace)
        return None if failures else tallies.sum(0)


@kernel(reads(float32), IDS, reads(float32), writes(int64, 2))
def _settle(scores: Floats, places: Ints, thresholds: Floats, counts: Ints) -> None:
    for i, at in enumerate(places):
        counts[0, at] += scores[i] > thresholds[at]
        counts[1, at] += scores[i] == thresholds[at]


@kernel(QUERIES, IDS, MATRIX, MATRIX, IDS, int64, int64, IDS, reads(float32), writes(int64), int64, writes(int64, 2))
def _count_directly(
    queries: Queries,
    which: Ints,
    mean: Floats,
    variance: Floats,
    ids: Ints,
    first: int,
    count: int,
    offsets: Ints,
    thresholds: Floats,
    counter: Ints,
    run: int,
    counts: Ints,
) -> None:
    """Add to `counts`, shape (2, T), which `accumulate` must then finish."""
    starts, tile, higher, equal = stack(np.int64, STARTS), stack(np.float32, _TILE), counts[0], counts[1]
    while True:
        begin = claim(counter, run)
        if begin >= count:
            return
        for place in range(begin, min(begin + run, count), LANES):
            real = fill_starts(starts, ids, first, place, count, mean.shape[1])
            for block in range(0, len(which), TILE_QUERIES):
                some = which[block : block + TILE_QUERIES]
                score_tile(queries, some, (mean, variance), starts, tile)
                for n, q in enumerate(some):
                    start, stop, scores = element(offsets, q), element(offsets, q + 1), load(tile, n * LANES)
                    if stop - start > FEW:
                        lanes = at_least(scores, element(thresholds, stop - 1)) & real
                        while lanes:
                            score, lanes = tile[n * LANES + lowest_bit(lanes)], lanes & (lanes - 1)
                            tally(score, thresholds[start:stop], higher[start:stop], equal[start:stop])
                        continue
                    for at in range(stop - 1, start - 1, -1):
                        reached = at_least(scores, element(thresholds, at)) & real
                        if not reached:
                            break
                        passed = above(scores, element(thresholds, at)) & real
                        higher[np.uint64(at)] += count_bits(passed)
                        if passed != reached:
                            equal[at] += count_bits(reached ^ passed)
