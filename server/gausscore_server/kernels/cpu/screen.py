"""The screen's CPU kernel: a scan that scores only the rows whose bounds hold a query's threshold.

Such a row is "in doubt". Each query lists those rows and scores them a tile at a time, which also raises the threshold
of top-k. A tile with many rows in doubt is scored whole. That is how top-k finds its first threshold, and it bounds the
cost of a query that the screen does not help.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import float32, int32, int64, types, uint8
from numpy.typing import NDArray

from gausscore_server.kernels.cpu.memory import element, location, prefetch, stack
from gausscore_server.kernels.cpu.products import BLOCK, block_at, multiply
from gausscore_server.kernels.cpu.reductions import COUNTS, REDUCTION, TILE_QUERIES, Reduction, reduce_tile, score_of
from gausscore_server.kernels.cpu.scans import IDS, MATRIX, QUERIES, WORDS, claim_run
from gausscore_server.kernels.cpu.tiles import STARTS, fetch_row
from gausscore_server.kernels.cpu.vector import LANES, above, count_bits, fma, load, lowest_bit
from gausscore_server.kernels.interface import Floats, Ints, Queries
from gausscore_server.kernels.jit import inline, kernel, subroutine, writes
from gausscore_server.kernels.masks import Words, bits_within
from gausscore_server.kernels.screen import (
    ERROR,
    EXACT_EXTRAS,
    HEAD_ERROR,
    HEAD_UPPER,
    LOWER,
    PROBE_EXTRAS,
    UPPER,
    exact_bound,
    with_remainders,
)

LISTED = 2 * LANES + 1
"""A thread's list for a query: the flat indices of rows in doubt, and lastly their number, which starts at zero."""
_DOTS = BLOCK * LANES
_exact_bound, _with_remainders = inline(exact_bound), inline(with_remainders)


class Operands(NamedTuple):
    """A table's codes, in tiles of LANES slots, and a batch of queries' probes."""

    head: NDArray[np.uint8]  # (tiles, steps, STEP_CODES)
    rest: NDArray[np.uint8]  # likewise, with any number of steps
    extras: Floats  # (tiles, EXACT_EXTRAS or ALL_EXTRAS, LANES)
    order: NDArray[np.int32]  # each slot's row, or −1 for none; empty if each row is in the slot of its own number
    head_weights: NDArray[np.int32]  # (Q, steps + 1), as `products` has them
    rest_weights: NDArray[np.int32]
    factors: Floats  # (Q, PROBE_EXTRAS)


OPERANDS = types.NamedTuple(
    (*[writes(uint8, 3)] * 2, writes(float32, 3), writes(int32), *[writes(int32, 2)] * 2, writes(float32, 2)), Operands
)


@inline
def score_bound(operands: Operands, tile: int, q: int, dot: Any, kind: int) -> Any:
    """A query's UPPER, LOWER or HEAD_UPPER bound on the scores of a tile's rows."""
    extras, factors = operands.extras, operands.factors
    start, at, error = (
        tile * extras.shape[1] * LANES,
        q * PROBE_EXTRAS + kind,
        HEAD_ERROR if kind == HEAD_UPPER else ERROR,
    )
    row = load(extras, start), load(extras, start + LANES), load(extras, start + error * LANES)
    own = element(factors, at), element(factors, at + 1), element(factors, at + 2), element(factors, at + 3)
    bound = _exact_bound(fma, dot, row, own)
    if extras.shape[1] == EXACT_EXTRAS:
        return bound
    remainders = load(extras, start + EXACT_EXTRAS * LANES), load(extras, start + (EXACT_EXTRAS + 1) * LANES)
    return _with_remainders(fma, bound, remainders, (element(factors, at + 4), element(factors, at + 5)))


@inline
def _may_matter(operands: Operands, tile: int, block: Any, count: Any, kind: int, tally: Ints, dots: Floats) -> bool:
    """Fill `dots` as `multiply` does, unless the heads show that no row can enter these queries' heaps, as is usual."""
    multiply(operands.head, tile, operands.head_weights, block, count, dots, np.bool_(False))
    if kind != COUNTS:
        below = -1
        for i in range(count):
            lowest = score_of(element(tally, block[i] * tally.shape[1]))
            below &= above(lowest, score_bound(operands, tile, block[i], load(dots, i * LANES), HEAD_UPPER))
        if below == (1 << LANES) - 1:
            return False
    if operands.rest.shape[1]:
        multiply(operands.rest, tile, operands.rest_weights, block, count, dots, np.bool_(True))
    return True


@inline
def _row(order: Any, slot: int) -> Any:
    return np.int64(element(order, slot)) if len(order) else slot


@inline
def _allowed_lanes(order: Any, allowed: Words, tile: int, lanes: int) -> int:
    """Those of a tile's `lanes` whose slots, in an `order`, hold allowed rows."""
    left = lanes if len(order) else 0
    while left:
        row = _row(order, tile * LANES + lowest_bit(left))
        if row < 0 or (len(allowed) and not element(allowed, row >> 5) >> (row & 31) & 1):
            lanes ^= left & -left
        left &= left - 1
    return lanes


@subroutine
def _rescore(queries: Queries, q: int, table: Any, listed: Ints, reduction: Reduction, tally: Ints) -> int:
    """Reduce up to a tile of the rows in a query's list, and take them off it. Returns how many."""
    starts, which, count = stack(np.int64, STARTS), stack(np.int64, 1), min(listed[-1], LANES)
    which[0] = q
    listed[-1] -= count
    for i in range(STARTS):
        starts[i] = listed[listed[-1] + min(i, count - 1)]
    reduce_tile(queries, which, table, starts, (1 << count) - 1, np.int64(0), reduction, tally)  # type: ignore[arg-type]
    return count  # type: ignore[no-any-return]


@inline
def _append(listed: Ints, table: Any, order: Any, tile: int, lanes: int) -> None:
    """List the rows in some lanes of a tile, and start reading them."""
    dimension = table[0].shape[1]
    while lanes:
        start = _row(order, tile * LANES + lowest_bit(lanes)) * dimension
        fetch_row(table, start, dimension)
        listed[listed[-1]] = start
        listed[-1] += 1
        lanes &= lanes - 1


@subroutine
def screen_slots(
    queries: Queries,
    which: Ints,
    table: tuple[Floats, Floats],
    operands: Operands,
    allowed: Words,
    first: int,
    stop: int,
    reduction: Reduction,
    tally: Ints,
    lists: Ints,
) -> int:
    """Reduce the slots from `first` to `stop` for the distinct queries `which`. Returns how many pairs it scored.

    Rows may stay in the `lists`, shape (Q, LISTED), until `empty_lists`. `allowed` has the words of a mask of rows, or
    is empty for all. The reduction is BEST or, without an order, COUNTS.
    """
    extras, order = operands.extras, operands.order
    dots, starts, direct = stack(np.float32, _DOTS), stack(np.int64, STARTS), stack(np.int64, TILE_QUERIES)
    most = 4 + 16 // max(1, len(which))  # rescoring more rows would cost more than the tile, whose reading is shared
    scored, tile_extras = 0, extras.shape[1] * LANES
    for tile in range(first // LANES, (stop + LANES - 1) // LANES):
        real, directs = bits_within(tile, first, stop), 0
        if len(allowed) and not len(order):
            real &= np.int64(element(allowed, tile))
        if not real:
            continue
        for at in range(0, tile_extras, 16):
            prefetch(location(extras, (tile + 3) * tile_extras + at))
        for block in range(0, len(which), BLOCK):
            if not (
                _may_matter(operands, tile, block_at(which, block), BLOCK, reduction.kind, tally, dots)
                if block + 1 < len(which)
                else _may_matter(operands, tile, block_at(which, block), 1, reduction.kind, tally, dots)
            ):
                continue
            for place in range(block, min(block + BLOCK, len(which))):
                q = element(which, place)
                dot, over = load(dots, place % BLOCK * LANES), 0
                if reduction.kind == COUNTS:
                    threshold = element(reduction.thresholds, q)
                    over = real & above(score_bound(operands, tile, q, dot, LOWER), threshold)
                    tally[np.uint64(q), 0] += count_bits(over)
                else:
                    threshold = score_of(element(tally, q * tally.shape[1]))
                doubtful = real & ~(over | above(threshold, score_bound(operands, tile, q, dot, UPPER)))
                if not doubtful:
                    continue
                doubtful = _allowed_lanes(order, allowed, tile, doubtful)
                if count_bits(doubtful) > most and directs < TILE_QUERIES:
                    direct[directs], directs = q, directs + 1
                    if reduction.kind == COUNTS:
                        tally[q, 0] -= count_bits(over)
                else:
                    _append(lists[q], table, order, tile, doubtful)
                    if lists[q, -1] >= LANES:
                        scored += _rescore(queries, q, table, lists[q], reduction, tally)
        if directs:
            for i in range(STARTS):
                starts[i] = max(0, _row(order, min(tile * LANES + i, stop - 1))) * table[0].shape[1]
            real = _allowed_lanes(order, allowed, tile, real)
            reduce_tile(queries, direct[:directs], table, starts, real, np.int64(0), reduction, tally)  # type: ignore[arg-type]
            scored += directs * LANES
    return scored


@inline
def empty_lists(queries: Queries, table: Any, reduction: Reduction, tally: Ints, lists: Ints) -> int:
    """Reduce the rows that `screen_slots` has left in the lists. Returns how many."""
    scored = 0
    for q in range(len(lists)):
        if lists[q, -1]:
            scored += _rescore(queries, q, table, lists[q], reduction, tally)
    return scored


@kernel(
    QUERIES,
    IDS,
    MATRIX,
    MATRIX,
    OPERANDS,
    WORDS,
    int64,
    int64,
    REDUCTION,
    writes(int64),
    int64,
    *[writes(int64, 2)] * 2,
)
def screen(
    queries: Queries,
    which: Ints,
    mean: Floats,
    variance: Floats,
    operands: Operands,
    allowed: Words,
    first: int,
    stop: int,
    reduction: Reduction,
    counter: Ints,
    run: int,
    tally: Ints,
    lists: Ints,
) -> int:
    """As `scans.scan` of the rows from `first` to `stop`, in runs of whole tiles. Returns the pairs scored."""
    table, scored = (mean, variance), 0
    while True:
        begin = first // LANES * LANES + claim_run(reduction, counter, run, stop - first // LANES * LANES)
        if begin >= stop:
            return scored + empty_lists(queries, table, reduction, tally, lists)
        low, high = max(begin, first), min(begin + run, stop)
        scored += screen_slots(queries, which, table, operands, allowed, low, high, reduction, tally, lists)
