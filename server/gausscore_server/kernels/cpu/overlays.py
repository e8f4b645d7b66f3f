"""The bookkeeping of a changed table: its sorted index of changed rows, and the extent of its pages.

A small update runs each of these once, with cold caches. Every NumPy call then costs as much as one whole loop here.
"""

from numba import float32, int64

from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.jit import inline, kernel, reads, writes


@inline
def _first_not_below(ids: Ints, wanted: int, low: int) -> int:
    high = len(ids)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ids[middle] < wanted else (low, middle)
    return low


@kernel(reads(int64), reads(int64), reads(int64), int64, writes(int64))
def look_up(ids: Ints, slots: Ints, wanted: Ints, missing: int, found: Ints) -> None:
    """The slot of each wanted id, or `missing` if it is not among the sorted `ids`."""
    place = 0
    for i, each in enumerate(wanted):
        if (place and ids[place - 1] >= each) or (place < len(ids) and ids[place] < each):
            place = _first_not_below(ids, each, 0)
        found[i] = slots[place] if place < len(ids) and ids[place] == each else missing


@kernel(*[reads(int64)] * 5, int64, writes(int64, 2))
def overlay(ids: Ints, slots: Ints, stamps: Ints, new_ids: Ints, new_slots: Ints, stamp: int, merged: Ints) -> int:
    """Merge new entries into an index, both sorted by id. An id in both takes its new slot and `stamp`.

    The three rows of `merged` get the ids, slots and stamps. Returns how many entries there are.
    """
    old = size = 0
    for new in range(len(new_ids) + 1):
        stop = _first_not_below(ids, new_ids[new], old) if new < len(new_ids) else len(ids)
        for row, values in enumerate((ids[old:stop], slots[old:stop], stamps[old:stop])):
            run = merged[row, size:]
            for i in range(len(values)):
                run[i] = values[i]
        size += stop - old
        if new < len(new_ids):
            merged[0, size], merged[1, size], merged[2, size] = new_ids[new], new_slots[new], stamp
            old, size = stop + (stop < len(ids) and ids[stop] == new_ids[new]), size + 1
    return size


@kernel(reads(float32, 4), writes(float32, 3))
def join_extents(extents: Floats, joined: Floats) -> None:
    """Widen one extent, (2, 2, d), to cover several."""
    for extent in extents:
        for part in range(2):
            low, high, other_low, other_high = joined[part, 0], joined[part, 1], extent[part, 0], extent[part, 1]
            for j in range(len(low)):
                low[j], high[j] = min(low[j], other_low[j]), max(high[j], other_high[j])
