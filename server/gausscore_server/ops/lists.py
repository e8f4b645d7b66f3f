"""Lists of ids, one for each query, as sorted sets."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels.interface import Ints, Lists


def from_lengths(lengths: Ints, ids: Ints) -> Lists:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    return Lists(offsets, ids)


def repeated(ids: Ints, count: int) -> Lists:
    """The same list for each of `count` queries."""
    return Lists(np.arange(count + 1) * len(ids), ids if count == 1 else np.tile(ids, count))


def concatenate(parts: Sequence[Lists]) -> Lists:
    """The queries of all parts, in turn."""
    if len(parts) == 1:
        return parts[0]
    lengths = np.concatenate([part.lengths() for part in parts])
    return from_lengths(lengths, np.concatenate([part.ids for part in parts]))


def first(lists: Lists, k: int | Ints) -> Lists:
    """Each list cut to at most k, or to its own k."""
    kept = np.minimum(lists.lengths(), k)
    offsets = from_lengths(kept, lists.ids).offsets
    return Lists(offsets, lists.ids[np.arange(offsets[-1]) + (lists.offsets - offsets)[:-1].repeat(kept)])


def keep(lists: Lists, kept: NDArray[np.bool_]) -> Lists:
    """The lists with only those of their ids whose flag is set."""
    return Lists(np.flatnonzero(kept).searchsorted(lists.offsets), lists.ids[kept])


def distinct(values: Ints) -> Ints:
    """Sorted, without repeats. `np.unique` hashes first, which is several times slower."""
    values = np.sort(values, axis=None)
    return values[is_first(values)]


def is_first(values: Ints) -> NDArray[np.bool_]:
    """Which of the sorted values differ from the one before."""
    differs = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=differs[1:])
    return differs


def contains(members: Ints, values: Ints) -> NDArray[np.bool_]:
    """Which of `values` are among the sorted `members`."""
    if not len(members):
        return np.zeros(values.shape, bool)
    found: NDArray[np.bool_] = members.take(members.searchsorted(values), mode="clip") == values
    return found


def pairs(lists: Lists) -> Ints:
    """Each (query, id) as one integer, which sorts by query and then by id."""
    return lists.ids if len(lists.offsets) == 2 else lists.owners() << 32 | lists.ids  # `owners` holds the GIL


def from_pairs(sorted_pairs: Ints, count: int) -> Lists:
    return Lists(sorted_pairs.searchsorted(np.arange(count + 1) << 32), sorted_pairs & 0xFFFFFFFF)


def union(*parts: Lists) -> Lists:
    """Each query's ids from all parts, sorted, without repeats."""
    return from_pairs(distinct(np.concatenate([pairs(part) for part in parts])), len(parts[0].offsets) - 1)


def without(lists: Lists, excluded: Lists) -> Lists:
    """Each query's ids, sorted, without repeats and without those of its sorted `excluded` list."""
    kept = distinct(pairs(lists))
    return from_pairs(kept[~contains(pairs(excluded), kept)], len(lists.offsets) - 1)


def batches(lengths: Ints, most_ids: int, most_lists: int) -> list[slice]:
    """Runs of lists with at most `most_ids` ids in all, or else a single list."""
    ends, start, runs = lengths.cumsum(), 0, []
    while start < len(lengths):
        stop = int(ends.searchsorted(ends[start] - lengths[start] + most_ids, "right"))
        stop = min(max(stop, start + 1), start + most_lists)
        runs.append(slice(start, stop))
        start = stop
    return runs
