"""The CPU kernels: a walk over tiles, with the reduction fused in.

Every thread runs the same kernel, claims runs of rows from a shared counter until none is left,
and reduces into its own part of the result. A thread that the system holds up delays only its last run.
"""

import numpy as np
from numba import float32, float64, int64, types

from gausscore_server.kernels import keys
from gausscore_server.kernels.cpu.memory import claim, stack
from gausscore_server.kernels.cpu.tiles import STARTS, score_lanes, score_tile
from gausscore_server.kernels.cpu.vector import LANES, above, at_least, count_bits, load
from gausscore_server.kernels.interface import Floats, Ints, Queries
from gausscore_server.kernels.jit import inline, is_member, kernel, reads, subroutine, writes

SCORES, COUNTS, BEST = 0, 1, 2
TILE_QUERIES = 256
TILE = TILE_QUERIES * LANES

_MATRIX, _IDS = reads(float32, 2), reads(int64)
_QUERIES = types.NamedTuple((int64, float64, *[writes(float32, 2)] * 3, writes(float32), writes(int64)), Queries)
_pack = inline(keys.pack)


@inline
def _row(ids: Ints, first: int, place: int) -> int:
    return ids[place] if len(ids) else first + place


@subroutine
def _offer(heap: Ints, score: np.float32, row: int, excluded: Ints) -> None:
    """Put a row in place of a min-heap's lowest key, if it is better and not excluded."""
    key = _pack(np.int64(np.float32(score).view(np.int32)), row)  # type: ignore[arg-type]
    if key <= heap[0] or is_member(excluded, row):
        return
    at, child = 0, 1
    while child < len(heap):
        child += child + 1 < len(heap) and heap[child + 1] < heap[child]
        if heap[child] >= key:
            break
        heap[at], at, child = heap[child], child, 2 * child + 1
    heap[at] = key


@inline
def _lowest(heap: Ints) -> np.float32:
    """The score of a heap's lowest key."""
    ordered = heap[0] >> 32
    bits = np.int32(ordered ^ ((ordered >> 31) & 0x7FFFFFFF))
    return np.float32(-np.inf) if heap[0] == keys.NONE else bits.view(np.float32)


@kernel(
    *(_QUERIES, _MATRIX, _MATRIX, _IDS, int64, int64),  # what is scored
    *(int64, writes(float32, 2), reads(float32), _IDS, _IDS),  # how it is reduced
    *(writes(int64), int64, writes(int64, 2)),  # a thread's share
)
def scan(
    queries: Queries,
    mean: Floats,
    variance: Floats,
    ids: Ints,
    first: int,
    count: int,
    reduction: int,
    scores: Floats,
    thresholds: Floats,
    excluded_offsets: Ints,
    excluded: Ints,
    counter: Ints,
    run: int,
    tally: Ints,
) -> None:
    """Score `count` rows, which are `ids` or, without those, a run from `first`, and reduce.

    SCORES fills `scores`. COUNTS adds to `tally[q]` the scores above and at `thresholds[q]`.
    BEST keeps `tally[q]` a min-heap of the best keys outside the query's excluded list.
    """
    tile, starts = stack(np.float32, TILE), stack(np.int64, STARTS)
    while True:
        begin = claim(counter, run)
        if begin >= count:
            return
        for place in range(begin, min(begin + run, count), LANES):
            for i in range(STARTS):
                starts[i] = _row(ids, first, min(place + i, count - 1)) * mean.shape[1]
            filled = min(LANES, count - place)
            real = (1 << filled) - 1  # lanes past the last row repeat it
            for low in range(0, len(queries.offset), TILE_QUERIES):
                high = min(low + TILE_QUERIES, len(queries.offset))
                score_tile(queries, low, high, mean, variance, starts, tile)
                for q in range(low, high):
                    at = (q - low) * LANES
                    if reduction == SCORES:
                        for i in range(filled):
                            scores[q, np.uint64(place + i)] = tile[np.uint64(at + i)]
                    elif reduction == COUNTS:
                        better = count_bits(above(load(tile, at), thresholds[q]) & real)
                        tally[q, 0] += better
                        tally[q, 1] += count_bits(at_least(load(tile, at), thresholds[q]) & real) - better
                    else:
                        passed = at_least(load(tile, at), _lowest(tally[q])) & real
                        while passed:
                            i = count_bits((passed & -passed) - 1)
                            passed &= passed - 1
                            left_out = excluded[excluded_offsets[q] : excluded_offsets[q + 1]]
                            _offer(tally[q], tile[at + i], _row(ids, first, place + i), left_out)


@kernel(_QUERIES, _MATRIX, _MATRIX, _IDS, _IDS, writes(float32), writes(int64), int64)
def score_pairs(
    queries: Queries, mean: Floats, variance: Floats, owners: Ints, ids: Ints, scores: Floats, counter: Ints, run: int
) -> None:
    """scores[i] = the score of query `owners[i]` with row `ids[i]`."""
    tile, starts = stack(np.float32, LANES), stack(np.int64, STARTS)
    lane_owners = stack(np.int64, LANES)
    while True:
        place = claim(counter, run)
        if place >= len(ids):
            return
        stop = min(place + run, len(ids))
        while place < stop:
            q, filled, shared = owners[place], 1, True
            while filled < min(LANES, stop - place) and queries.group[owners[place + filled]] == queries.group[q]:
                shared &= owners[place + filled] == q
                filled += 1
            for i in range(STARTS):
                starts[i] = ids[min(place + i, len(ids) - 1)] * mean.shape[1]
            if shared:
                score_tile(queries, q, q + 1, mean, variance, starts, tile)
            else:
                for i in range(LANES):
                    lane_owners[i] = owners[place + min(i, filled - 1)]
                score_lanes(queries, lane_owners, mean, variance, starts, tile)
            for i in range(filled):
                scores[place + i] = tile[i]
            place += filled
