"""The screen's CPU kernel: a scan that scores only the rows whose interval holds a query's threshold.

A row whose interval holds the threshold is "in doubt". Each query lists those rows and scores them a tile at a time,
which also raises the threshold of top-k. If a query leaves too many rows in doubt, its next 1,024 rows are scanned
directly. That is how top-k finds its first threshold, and it bounds the cost of a query that the screen does not help.
"""

from typing import Any

import numpy as np
from numba import float32, int8, int32, int64
from numpy.typing import NDArray

from gausscore_server.kernels.cpu.memory import claim, element, location, prefetch, stack
from gausscore_server.kernels.cpu.products import BLOCK, LINE_CODES, block_products, one_product, widen
from gausscore_server.kernels.cpu.reductions import COUNTS, REDUCTION, Reduction, reduce_tile, score_of
from gausscore_server.kernels.cpu.scans import MATRIX, QUERIES, WORDS
from gausscore_server.kernels.cpu.tiles import STARTS, fetch_row
from gausscore_server.kernels.cpu.vector import LANES, above, count_bits, fma, load, lowest_bit, store, to_float
from gausscore_server.kernels.interface import Floats, Ints, Queries
from gausscore_server.kernels.jit import inline, kernel, reads, writes
from gausscore_server.kernels.masks import Words, bits_within
from gausscore_server.kernels.screen import ROW_EXTRAS, interval

# The rows that a query may leave in doubt at first, and after a direct stretch. Each tile adds to this budget.
_FIRST_BUDGET, _LATER_BUDGET = 40, 12
_DIRECT_TILES = 32
_WIDE = 16384  # codes of a tile that many queries read from the first-level cache, widened once
_EXTRAS, _DOTS = ROW_EXTRAS * LANES, 4 * LANES
_interval = inline(interval)

STATES, LISTED = 5, 2 * LANES
"""The scratch space that a thread needs for each query: numbers of its own, and rows in its list."""


@inline
def _settle(dot: Any, extras: Floats, at: int, probes: Floats, q: int, threshold: Any) -> tuple[int, int]:
    """As bit masks: a tile's rows that are surely above a query's threshold, and those that are surely below."""
    row = (
        load(extras, at),
        load(extras, at + LANES),
        load(extras, at + 2 * LANES),
        load(extras, at + 3 * LANES),
        load(extras, at + 4 * LANES),
    )
    t = probes[np.uint64(q)]
    lower, upper = _interval(fma, dot, row, (t[0], t[1], t[2], t[3], t[4]), (t[5], t[6], t[7], t[8], t[9]))
    return above(lower, threshold), above(threshold, upper)


@inline
def _multiply(wide: Any, weights: NDArray[np.int32], block: Ints, dots: Floats) -> None:
    a, b, c, d = block_products(wide, weights, block)
    store(dots, 0, to_float(a))
    store(dots, LANES, to_float(b))
    store(dots, 2 * LANES, to_float(c))
    store(dots, 3 * LANES, to_float(d))


@inline
def _append(listed: Ints, size: int, table: Any, row: int, lanes: int) -> int:
    """List the flat indices of some lanes of the tile at `row`, and start reading them. Returns the new size."""
    dimension = table[0].shape[1]
    while lanes:
        listed[size] = (row + lowest_bit(lanes)) * dimension
        fetch_row(table, listed[size], dimension)
        lanes, size = lanes & (lanes - 1), size + 1
    return size


@inline
def _rescore(queries: Queries, q: int, table: Any, listed: Ints, reduction: Reduction, tally: Ints) -> None:
    """Reduce up to a tile of listed rows for one query."""
    starts, which = stack(np.int64, STARTS), stack(np.int64, 1)
    which[0] = q
    for i in range(STARTS):
        starts[i] = listed[min(i, len(listed) - 1)]
    reduce_tile(queries, which, table, starts, (1 << len(listed)) - 1, np.int64(0), reduction, tally)  # type: ignore[arg-type]


@kernel(
    *(QUERIES, reads(int32, 2), MATRIX, MATRIX, MATRIX, reads(int8, 3), reads(float32, 3), WORDS, int64, int64),
    *(REDUCTION, writes(int64), int64, *[writes(int64, 2)] * 3),
)
def screen(
    queries: Queries,
    weights: NDArray[np.int32],
    probes: Floats,
    mean: Floats,
    variance: Floats,
    tiles: NDArray[np.int8],
    extras: Floats,
    allowed: Words,
    first: int,
    stop: int,
    reduction: Reduction,
    counter: Ints,
    run: int,
    tally: Ints,
    states: Ints,
    lists: Ints,
) -> int:
    """As `scans.scan` of the rows from `first` to `stop`, for COUNTS or BEST. Returns how many pairs it scored.

    `allowed` has the words of a mask, or is empty for all rows.
    """
    count, table, length, scored = len(probes), (mean, variance), tiles.shape[1] * LINE_CODES, 0
    budget, direct_left, sizes = states[0], states[1], states[2]
    screened, direct = states[3], states[4]  # the queries that take each path through the current tile
    for q in range(count):
        budget[q], direct_left[q], sizes[q] = _FIRST_BUDGET, 0, 0
    per_tile = 2 + 8 // count  # the rows that cost as much to rescore as screening a tile saves; most for a lone query
    wide, dots, starts = stack(np.int16, _WIDE), stack(np.float32, _DOTS), stack(np.int64, STARTS)
    while True:
        begin = first // LANES + claim(counter, run)
        if begin * LANES >= stop:
            break
        for tile in range(begin, min(begin + run, (stop + LANES - 1) // LANES)):
            row, screened_count, direct_count = tile * LANES, 0, 0
            real = bits_within(tile, first, stop) & (int(allowed[tile]) if len(allowed) else -1)
            if not real:
                continue
            for q in range(count):
                direct_left[q] -= 1
                screened[np.uint64(screened_count)] = direct[np.uint64(direct_count)] = q
                screened_count += direct_left[q] < 0
                direct_count += direct_left[q] >= 0
            blocked = screened_count - screened_count % BLOCK if screened_count >= 4 and length <= _WIDE else 0
            if blocked:
                widen(tiles, tile * length, length, wide)
            for at in range(0, _EXTRAS, 16):
                prefetch(location(extras, (tile + 1) * _EXTRAS + at))
            for place in range(screened_count):
                q = element(screened, place)
                if place >= blocked:
                    dot = to_float(one_product(tiles, tile * length, weights, q))
                else:
                    if place % BLOCK == 0:
                        _multiply(wide, weights, screened[place:], dots)
                    dot = load(dots, place % BLOCK * LANES)
                if reduction.kind == COUNTS:
                    over, under = _settle(dot, extras, tile * _EXTRAS, probes, q, element(reduction.thresholds, q))
                else:
                    lowest = score_of(element(tally, q * tally.shape[1]))
                    over, under = 0, _settle(dot, extras, tile * _EXTRAS, probes, q, lowest)[1]
                doubtful = real & ~(over | under)
                budget[np.uint64(q)] += per_tile - count_bits(doubtful)
                if doubtful:
                    if budget[q] < 0:
                        budget[q], direct_left[q] = _LATER_BUDGET, _DIRECT_TILES
                        direct[direct_count], direct_count = q, direct_count + 1
                        continue
                    listed = lists[q]
                    sizes[q] = _append(listed, sizes[q], table, row, doubtful)
                    if sizes[q] >= LANES:
                        sizes[q], scored = sizes[q] - LANES, scored + LANES
                        _rescore(queries, q, table, listed[sizes[q] : sizes[q] + LANES], reduction, tally)
                if reduction.kind == COUNTS:
                    tally[np.uint64(q), 0] += count_bits(over & real)
            if direct_count:
                for i in range(STARTS):
                    starts[i] = min(row + i, stop - 1) * mean.shape[1]
                reduce_tile(queries, direct[:direct_count], table, starts, real, row, reduction, tally)
                scored += direct_count * LANES
    for q in range(count):
        if sizes[q]:
            scored += sizes[q]
            _rescore(queries, q, table, lists[q][: sizes[q]], reduction, tally)
    return scored
