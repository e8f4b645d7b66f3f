"""The CPU's direct kernels, which score a table one tile of rows at a time.

Every thread runs the same kernel, claims runs of rows from a shared counter until none is left,
and reduces into its own part of the result. A thread that the system holds up delays only its last run.
"""

from typing import Any

import numpy as np
from numba import float32, int64, uint32

from gausscore_server.kernels.cpu.memory import claim, stack
from gausscore_server.kernels.cpu.reductions import BEST, REDUCTION, Reduction, reduce_tile
from gausscore_server.kernels.cpu.tiles import STARTS, score_lanes, score_tile
from gausscore_server.kernels.cpu.vector import LANES, count_bits, lowest_bit
from gausscore_server.kernels.interface import QUERIES as QUERIES
from gausscore_server.kernels.interface import Floats, Ints, Queries
from gausscore_server.kernels.jit import inline, kernel, reads, subroutine, writes
from gausscore_server.kernels.masks import Words, bits_within

MATRIX, IDS, WORDS = reads(float32, 2), reads(int64), reads(uint32)
_READ_IN_ORDER, _READ_SCATTERED = 6, 20  # reading a row costs as much as scoring it with so many queries


@inline
def claim_run(reduction: Reduction, counter: Ints, run: int, count: int) -> int:
    """Where a thread's next `run` of `count` rows begins; at `count` or beyond once none is left.

    For BEST, the runs come in bit-reversed order. Otherwise, scores that rise from row to row would all enter a heap.
    """
    while reduction.kind == BEST:
        number, begin, covered = claim(counter, 1), 0, run
        while covered < count:
            number, begin, covered = number >> 1, 2 * begin + (number & 1) * run, 2 * covered
        if number or begin < count:
            return count if number else begin
    return claim(counter, run)  # type: ignore[no-any-return]


@kernel(QUERIES, IDS, MATRIX, MATRIX, IDS, int64, int64, REDUCTION, writes(int64), int64, writes(int64, 2))
def scan(
    queries: Queries,
    which: Ints,
    mean: Floats,
    variance: Floats,
    ids: Ints,
    first: int,
    count: int,
    reduction: Reduction,
    counter: Ints,
    run: int,
    tally: Ints,
) -> None:
    """Score `count` rows, which are `ids` or, without those, a run from `first`, and reduce."""
    starts = stack(np.int64, STARTS)
    while True:
        begin = claim_run(reduction, counter, run, count)
        if begin >= count:
            return
        for place in range(begin, min(begin + run, count), LANES):
            for i in range(STARTS):
                at = min(place + i, count - 1)  # lanes past the last row repeat it
                starts[i] = (ids[at] if len(ids) else first + at) * mean.shape[1]
            real = (1 << min(LANES, count - place)) - 1
            reduce_tile(queries, which, (mean, variance), starts, real, place, reduction, tally)


@inline
def _reduce_first(
    queries: Queries, which: Ints, table: Any, starts: Ints, filled: int, reduction: Reduction, tally: Ints
) -> int:
    """Reduce the first tile of `starts`, and move the next into its place. Returns how many rows are left."""
    reduce_tile(queries, which, table, starts, (1 << min(LANES, filled)) - 1, np.int64(0), reduction, tally)  # type: ignore[arg-type]
    for i in range(LANES):
        starts[i] = starts[LANES + i]
    return filled - LANES


@kernel(QUERIES, IDS, MATRIX, MATRIX, WORDS, int64, int64, REDUCTION, writes(int64), int64, writes(int64, 2))
def scan_masked(
    queries: Queries,
    which: Ints,
    mean: Floats,
    variance: Floats,
    allowed: Words,
    first: int,
    count: int,
    reduction: Reduction,
    counter: Ints,
    run: int,
    tally: Ints,
) -> None:
    """As `scan` of a run, for COUNTS or BEST.

    A tile that is mostly allowed is scored whole. The allowed rows of the others are collected into tiles of their own.
    """
    starts, whole, filled, stop = stack(np.int64, STARTS), stack(np.int64, STARTS), 0, first + count
    least = LANES * (len(which) + _READ_IN_ORDER) // (len(which) + _READ_SCATTERED)
    while True:
        begin = first // LANES * LANES + claim_run(reduction, counter, run, first % LANES + count)
        if begin >= stop:
            break
        for word in range(begin // LANES, -(-min(begin + run, stop) // LANES)):
            bits = allowed[word] & bits_within(word, first, stop)
            if count_bits(bits) > least:
                for i in range(STARTS):
                    whole[i] = min(word * LANES + i, stop - 1) * mean.shape[1]
                reduce_tile(queries, which, (mean, variance), whole, bits, word * LANES, reduction, tally)
                continue
            while bits:
                starts[filled] = (word * LANES + lowest_bit(bits)) * mean.shape[1]
                bits, filled = bits & (bits - 1), filled + 1
                if filled == STARTS:
                    filled = _reduce_first(queries, which, (mean, variance), starts, filled, reduction, tally)
    while filled > 0:
        for i in range(filled, STARTS):
            starts[i] = starts[filled - 1]
        filled = _reduce_first(queries, which, (mean, variance), starts, filled, reduction, tally)


@subroutine
def score_run(queries: Queries, table: Any, owners: Ints, ids: Ints, scores: Floats) -> None:
    """scores[i] = the score of query `owners[i]` with row `ids[i]`. Any further ids are only prefetched."""
    tile, starts = stack(np.float32, LANES), stack(np.int64, STARTS)
    lane_owners, place = stack(np.int64, LANES), 0
    while place < len(owners):
        q, filled, shared = owners[place], 1, True
        while filled < min(LANES, len(owners) - place) and queries.group[owners[place + filled]] == queries.group[q]:
            shared &= owners[place + filled] == q
            filled += 1
        for i in range(STARTS):
            starts[i] = ids[min(place + i, len(ids) - 1)] * table[0].shape[1]
        if shared:
            score_tile(queries, owners[place : place + 1], table, starts, tile)
        else:
            for i in range(LANES):
                lane_owners[i] = owners[place + min(i, filled - 1)]
            score_lanes(queries, lane_owners, table, starts, tile)
        for i in range(filled):
            scores[place + i] = tile[i]
        place += filled


@kernel(QUERIES, MATRIX, MATRIX, IDS, IDS, writes(float32), writes(int64), int64)
def score_pairs(
    queries: Queries, mean: Floats, variance: Floats, owners: Ints, ids: Ints, scores: Floats, counter: Ints, run: int
) -> None:
    """scores[i] = the score of query `owners[i]` with row `ids[i]`."""
    while True:
        place = claim(counter, run)
        if place >= len(ids):
            return
        score_run(queries, (mean, variance), owners[place : place + run], ids[place:], scores[place:])
