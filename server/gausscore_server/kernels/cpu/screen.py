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
from gausscore_server.kernels.cpu.tiles import LINE, STARTS, fetch_row
from gausscore_server.kernels.cpu.vector import LANES, above, count_bits, fma, load, lowest_bit
from gausscore_server.kernels.interface import Floats, Ints, Queries
from gausscore_server.kernels.jit import inline, kernel, writes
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
_DOTS, _TILES_AHEAD = BLOCK * LANES, 3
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
def score_bound(operands: Operands, tile: int, q: int, dot: Any, kind: Any) -> Any:
    """A query's UPPER, LOWER or HEAD_UPPER bound on the scores of a tile's rows."""
    extras, factors = operands.extras, operands.factors
    start, at = tile * extras.shape[1] * LANES, q * PROBE_EXTRAS + kind
    error = HEAD_ERROR if kind == HEAD_UPPER else ERROR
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
            below &= above(lowest, score_bound(operands, tile, block[i], load(dots, i * LANES), np.int64(HEAD_UPPER)))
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


@inline
def _take(listed: Ints, starts: Ints) -> int:
    """Move up to a tile of the rows in a query's list to `starts`. Returns the bit mask of their lanes."""
    count = min(listed[-1], LANES)
    listed[-1] -= count
    for i in range(STARTS):
        starts[i] = listed[listed[-1] + min(i, count - 1)]
    return (1 << count) - 1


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


@inline
def _screen_tile(
    which: Ints, table: Any, operands: Operands, allowed: Words, tile: int, real: int, state: Any, direct: Ints
) -> tuple[int, bool]:
    """Settle the lanes `real` of a tile for the queries `which`, or list them, or put the query in `direct`.

    Returns how many queries it has put there, and whether a list now holds a tile of rows.
    """
    (reduction, tally, lists), dots, directs, is_full = state, stack(np.float32, _DOTS), 0, False
    most = 4 + 16 // len(which)  # rescoring more rows would cost more than the tile, whose reading is shared
    for first in range(0, len(which), BLOCK):
        block = block_at(which, first)
        if not (
            _may_matter(operands, tile, block, np.int64(BLOCK), reduction.kind, tally, dots)
            if first + 1 < len(which)
            else _may_matter(operands, tile, block, np.int64(1), reduction.kind, tally, dots)
        ):
            continue
        for place in range(first, min(first + BLOCK, len(which))):
            q, dot, over = element(which, place), load(dots, (place - first) * LANES), 0
            if reduction.kind == COUNTS:
                threshold = element(reduction.thresholds, q)
                over = real & above(score_bound(operands, tile, q, dot, np.int64(LOWER)), threshold)
            else:
                threshold = score_of(element(tally, q * tally.shape[1]))
            doubtful = real & ~(over | above(threshold, score_bound(operands, tile, q, dot, np.int64(UPPER))))
            if doubtful:
                doubtful = _allowed_lanes(operands.order, allowed, tile, doubtful)
                if count_bits(doubtful) > most and directs < len(direct):
                    direct[directs], directs = q, directs + 1
                    continue
                _append(lists[q], table, operands.order, tile, doubtful)
                is_full |= lists[q, -1] >= LANES
            if reduction.kind == COUNTS:
                tally[np.uint64(q), 0] += count_bits(over)
    return directs, is_full


@kernel(
    QUERIES, MATRIX, MATRIX, OPERANDS, WORDS, IDS, IDS, IDS, int64, REDUCTION, writes(int64), *[writes(int64, 2)] * 2
)
def screen(
    queries: Queries,
    mean: Floats,
    variance: Floats,
    operands: Operands,
    allowed: Words,
    bounds: Ints,
    offsets: Ints,
    readers: Ints,
    run: int,
    reduction: Reduction,
    counter: Ints,
    tally: Ints,
    lists: Ints,
) -> int:
    """Reduce the slots from `bounds[i]` to `bounds[i + 1]` for the queries `readers[offsets[i]:offsets[i + 1]]`.

    Without `offsets`, all the readers take each such stretch. A thread claims a `run` of stretches at a time. `allowed`
    has the words of a mask of rows, or is empty for all. The reduction is BEST or, without an order, COUNTS. The
    `lists`, shape (Q, LISTED), are empty before and after. Returns how many pairs it scored.

    Only this function calls `reduce_tile`, because each function that did would compile all of it again.
    """
    starts, direct, one = stack(np.int64, STARTS), stack(np.int64, TILE_QUERIES), stack(np.int64, 1)
    table, order, state, count = (mean, variance), operands.order, (reduction, tally, lists), len(bounds) - 1
    scored, tile_extras = 0, operands.extras.shape[1] * LANES
    place: Any = np.int64(0)  # no matrix of scores is filled; a plain 0 would compile `reduce_tile` once more
    while True:
        begin = claim_run(reduction, counter, run, count)
        if begin >= count:
            break
        for i in range(begin, min(begin + run, count)):
            which = readers[offsets[i] : offsets[i + 1]] if len(offsets) else readers
            first, stop = bounds[i], bounds[i + 1]
            for tile in range(first // LANES, (stop + LANES - 1) // LANES if len(which) else 0):
                real = bits_within(tile, first, stop)
                if len(allowed) and not len(order):
                    real &= element(allowed, tile)
                if not real:
                    continue
                for at in range(0, tile_extras, LINE // 4):
                    prefetch(location(operands.extras, (tile + _TILES_AHEAD) * tile_extras + at))
                directs, is_full = _screen_tile(which, table, operands, allowed, tile, real, state, direct)
                if directs:
                    for lane in range(STARTS):
                        starts[lane] = max(0, _row(order, min(tile * LANES + lane, stop - 1))) * mean.shape[1]
                    real, scored = _allowed_lanes(order, allowed, tile, real), scored + directs * LANES
                    reduce_tile(queries, direct[:directs], table, starts, real, place, reduction, tally)
                for n in range(len(which) if is_full else 0):
                    if lists[which[n], -1] >= LANES:
                        one[0], scored = which[n], scored + LANES
                        reduce_tile(queries, one, table, starts, _take(lists[one[0]], starts), place, reduction, tally)
    for q in range(len(lists)):
        if lists[q, -1]:
            one[0], scored = q, scored + int(lists[q, -1])
            reduce_tile(queries, one, table, starts, _take(lists[q], starts), place, reduction, tally)
    return scored
