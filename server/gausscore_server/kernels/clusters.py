"""The cluster index's loops on the host, which both back ends use: arranging the rows, and choosing what to read."""

from typing import Any, NamedTuple

import numpy as np
from numba import float32, float64, int32, int64, uint16, uint32
from numpy.typing import NDArray

from gausscore_server.kernels import keys
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.jit import inline, kernel, reads, writes

TILE_ROWS = 32
MOST_CLUSTERS = 1 << 16
# The mean position of a query's answers counts as at least 1/600 of the table, but between one and six clusters. That
# ends most searches in one round, whose clusters a batch reads once, and costs fewer rows at the same recall.
_LEAST_SHARE, _LEAST_CLUSTERS = 600, 6
_FARTHEST = np.float32(1e12)  # of a point's coordinates, so that their squares add up to a finite number
GAVE_UP = -1
"""In place of how many clusters a query has read: it would need so many that an exact scan is faster."""


class Layout(NamedTuple):
    """A table's rows in the order of their clusters. Each cluster is a run of whole tiles of TILE_ROWS slots."""

    starts: Ints  # (clusters + 1,): each cluster's first tile
    order: NDArray[np.int32]  # each slot's row, or −1 where a cluster's last tile is not full
    cluster_of: NDArray[np.uint16]  # each row's cluster


@kernel(*[reads(float32, 2)] * 4, writes(float32, 2))
def fill_points(mean: Floats, spread: Floats, origin: Floats, scales: Floats, points: Floats) -> None:
    """Each row's means and then its spreads, less the `origin` and times the `scales`, which have a row for each."""
    for i in range(len(points)):
        for part, values in enumerate((mean[i], spread[i])):
            point, centre, scale = points[i, part * len(values) :], origin[part], scales[part]
            for j in range(len(values)):
                value = (values[j] - centre[j]) * scale[j]
                point[j] = value if abs(value) < _FARTHEST else 0


@kernel(reads(float32, 2), reads(int64), writes(float64, 2))
def add_by_label(values: Floats, labels: Ints, sums: Any) -> None:
    for i, label in enumerate(labels):
        row, total = values[i], sums[label]
        for j in range(len(row)):
            total[j] += row[j]


@kernel(writes(int64), writes(int64), reads(int64), writes(int32), writes(uint16))
def fill_slots(slots: Ints, clusters: Ints, starts: Ints, order: Any, labels: Any) -> None:
    """Put each row in its label's next slot, and replace its label by the cluster that holds that slot."""
    for row, label in enumerate(labels):
        clusters[label] += slots[label] == starts[clusters[label] + 1] * TILE_ROWS
        order[slots[label]], labels[row] = row, clusters[label]
        slots[label] += 1


@kernel(reads(float32, 2), reads(float32), writes(uint32, 2))
def fill_sort_keys(scores: Floats, bests: Floats, sort_keys: Any) -> None:
    """From the scores of centres, numbers that sort the best first.

    The high half is how far a score lies below its query's best, to three digits. The low half is the cluster.
    """
    for q, best in enumerate(bests):
        row, bits = scores[q], sort_keys[q]
        for c in range(len(bits)):
            bits[c] = np.float32(best - row[c]).view(np.uint32) & np.uint32(0xFFFF0000) | np.uint32(c)


@inline
def _tiles(starts: Ints, sort_key: Any) -> Any:
    return starts[(sort_key & 0xFFFF) + 1] - starts[sort_key & 0xFFFF]


@kernel(
    *(reads(uint32, 2), reads(int64, 2), reads(int64), reads(uint16), float64, float64),
    *[writes(int64)] * 4,
)
def plan_round(
    rankings: Any,
    top: Ints,
    starts: Ints,
    cluster_of: Any,
    depth: float,
    most_tiles: float,
    done: Ints,
    stops: Ints,
    positions: Ints,
    offsets: Ints,
) -> int:
    """Decide how far each query reads next, having read the first `done` clusters of its ranking and found `top`.

    An answer's position is how many tiles had been read at the end of its cluster. A query reads until it is `depth`
    times as far as the mean position of its answers. A better answer can only lie further on, so that goal only rises.
    A query that lacks some answers reads at least twice as far as it has.

    It sets `stops`, and `offsets[c + 1]` to where the list of cluster c's readers starts. Returns how many there are.
    """
    clusters = len(starts) - 1
    least = starts[-1] / clusters * min(max(clusters / _LEAST_SHARE, 1), _LEAST_CLUSTERS)
    offsets[:] = 0
    for q, ranking in enumerate(rankings):
        read, total, stop, is_short = 0, 0.0, done[q], False
        for sort_key in ranking[: max(0, stop)]:
            read += _tiles(starts, sort_key)
            positions[sort_key & 0xFFFF] = read
        for key in top[q]:
            row = keys.LAST_ID - (key & keys.LAST_ID)
            total += read if key == keys.NONE else positions[cluster_of[row]]
            is_short |= key == keys.NONE
        goal = max(depth * max(least, total / top.shape[1]), 2.0 * read * is_short)
        goal = goal if read else 1  # the first cluster alone gives the others a threshold
        growth = max(1.0, goal / max(read, depth * least))  # the round after this one will probably grow as much
        if stop == GAVE_UP or (goal > read and goal * growth > most_tiles):
            done[q] = stop = GAVE_UP
        while stop != GAVE_UP and read < goal:
            read += _tiles(starts, ranking[stop])
            offsets[(ranking[stop] & 0xFFFF) + 1] += 1
            stop += 1
        stops[q] = stop
    visits = 0
    for c in range(1, len(offsets)):
        offsets[c], visits = visits, visits + offsets[c]
    return visits


@kernel(reads(uint32, 2), writes(int64), reads(int64), writes(int64), writes(int64))
def list_readers(rankings: Any, done: Ints, stops: Ints, offsets: Ints, readers: Ints) -> None:
    """After `plan_round`, make `offsets` and `readers` a list of queries for each cluster, and advance `done`."""
    for q, ranking in enumerate(rankings):
        for place in range(done[q], stops[q]):
            end = (ranking[place] & 0xFFFF) + 1
            readers[offsets[end]] = q
            offsets[end] += 1
        done[q] = stops[q]
