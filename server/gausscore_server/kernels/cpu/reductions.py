"""How a scan reduces its scores: to a matrix, counts or heaps. Each thread reduces into a tally of its own."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numba import float32, int64, types

from gausscore_server.kernels import keys
from gausscore_server.kernels.cpu.memory import stack
from gausscore_server.kernels.cpu.tiles import score_tile
from gausscore_server.kernels.cpu.vector import LANES, above, at_least, count_bits, load, lowest_bit
from gausscore_server.kernels.interface import Floats, Ints, Lists, Queries
from gausscore_server.kernels.jit import inline, is_member, subroutine, writes

SCORES, COUNTS, BEST = 0, 1, 2
TILE_QUERIES = 256
NO_IDS = np.empty(0, np.int64)
_TILE = TILE_QUERIES * LANES
_pack = inline(keys.pack)


class Reduction(NamedTuple):
    """SCORES fills `scores`. COUNTS adds to `tally[q]` the scores above and at `thresholds[q]`.

    BEST keeps in `tally[q]` a min-heap of the best packed keys outside the query's excluded list, and then the
    number of free places. Those come first, and hold the query's floor. If there are `names`, the row at each place of
    the scan goes by that id.
    """

    kind: int
    scores: Floats = np.empty((0, 0), np.float32)
    thresholds: Floats = np.empty(0, np.float32)
    excluded_offsets: Ints = np.empty(0, np.int64)
    excluded: Ints = np.empty(0, np.int64)
    names: Ints = NO_IDS


REDUCTION = types.NamedTuple((int64, writes(float32, 2), writes(float32), *[writes(int64)] * 3), Reduction)

Walk: TypeAlias = Callable[[Reduction, Ints], Ints]
"""A scan that is ready to run: from a reduction and the tally that each thread starts with, to all their tallies."""


def count(walk: Walk, thresholds: Floats) -> Ints:
    """As `Scan.count`."""
    counts: Ints = walk(Reduction(COUNTS, thresholds=thresholds), np.zeros((len(thresholds), 2), np.int64)).sum(0)
    return counts


def best(walk: Walk, k: int, floors: Ints, excluded: Lists, names: Ints = NO_IDS) -> Ints:
    """As `Scan.best`."""
    start = floors[:, None].repeat(max(1, k) + 1, 1)
    start[:, -1] = max(1, k)
    tallies = walk(Reduction(BEST, excluded_offsets=excluded.offsets, excluded=excluded.ids, names=names), start)
    found = np.concatenate(tallies[:, :, tallies[:, :, -1].min(initial=k) : -1], axis=1)
    found[found == floors[:, None]] = keys.NONE
    return found


@subroutine
def reduce_tile(
    queries: Queries,
    which: Ints,
    table: tuple[Floats, Floats],
    starts: Ints,
    real: int,
    place: int,
    reduction: Reduction,
    tally: Ints,
) -> None:
    """Score a tile with the queries `which`, and reduce the lanes in the bit mask `real`.

    `place` is the tile's first column in a matrix of scores, or its first place in the reduction's names.
    """
    tile = stack(np.float32, _TILE)
    for first in range(0, len(which), TILE_QUERIES):
        some = which[first : first + TILE_QUERIES]
        score_tile(queries, some, table, starts, tile)
        for n, q in enumerate(some):
            at = n * LANES
            if reduction.kind == SCORES:
                for i in range(count_bits(real)):
                    reduction.scores[q, np.uint64(place + i)] = tile[np.uint64(at + i)]
            elif reduction.kind == COUNTS:
                better = count_bits(above(load(tile, at), reduction.thresholds[q]) & real)
                tally[q, 0] += better
                tally[q, 1] += count_bits(at_least(load(tile, at), reduction.thresholds[q]) & real) - better
            else:
                passed = at_least(load(tile, at), score_of(tally[q, 0])) & real
                while passed:
                    i, passed = lowest_bit(passed), passed & (passed - 1)
                    left_out = reduction.excluded[reduction.excluded_offsets[q] : reduction.excluded_offsets[q + 1]]
                    row = reduction.names[place + i] if len(reduction.names) else starts[i] // table[0].shape[1]
                    _offer(tally[q], tile[at + i], row, left_out)


@inline
def score_of(key: int) -> np.float32:
    """A packed key's score; −∞ for an empty place."""
    ordered = key >> 32
    bits = np.int32(ordered ^ ((ordered >> 31) & 0x7FFFFFFF))
    return np.float32(-np.inf) if key == keys.NONE else bits.view(np.float32)


@subroutine
def _offer(tally: Ints, score: np.float32, row: int, excluded: Ints) -> None:
    """Put a row in a heap, if it beats the lowest key and is not excluded.

    It takes the last free place, so the heap is built cheaply from its leaves. A full heap loses its lowest row.
    """
    key, heap = _pack(np.int64(np.float32(score).view(np.int32)), row), tally[:-1]  # type: ignore[arg-type]
    if key <= heap[0] or is_member(excluded, row):
        return
    at = tally[-1] = max(0, tally[-1] - 1)
    child = 2 * at + 1
    while child < len(heap):
        child += child + 1 < len(heap) and heap[child + 1] < heap[child]
        if heap[child] >= key:
            break
        heap[at], at, child = heap[child], child, 2 * child + 1
    heap[at] = key
