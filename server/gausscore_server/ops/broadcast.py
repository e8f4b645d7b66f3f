"""The scores of an array of queries with an array of rows, broadcast together, a slice at a time.

Each axis is one along which both vary, or the queries alone, or the rows alone. With the axes in that order,
any broadcast is a batch of products, each of `height` queries by `width` rows. Only the result is made whole.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels.interface import Floats, Ints, Queries, Table
from gausscore_server.kernels.scan import FULL_PACE, PAIR_TERMS, Pace
from gausscore_server.ops import scan as scans
from gausscore_server.ops.steps import Steps, mapped, parts, pause


def score_broadcast(
    table: Table, prepare: Callable[[Ints], Queries], shape: tuple[int, ...], ids: Ints, pace: Pace = FULL_PACE
) -> Steps[Floats]:
    """`prepare` gives the queries at flat positions in `shape`, and `ids` are rows of the table."""
    full = np.broadcast_shapes(shape, ids.shape)
    shape, ids = (1,) * (len(full) - len(shape)) + shape, ids.reshape((1,) * (len(full) - ids.ndim) + ids.shape)
    roles = [0 if ours == theirs else 1 if theirs == 1 else 2 for ours, theirs in zip(shape, ids.shape, strict=True)]
    groups = [[axis for axis, role in enumerate(roles) if role == r and full[axis] != 1] for r in range(3)]
    batch, height, width = (math.prod(full[axis] for axis in group) for group in groups)
    down, across = groups[0] + groups[1], groups[2]
    in_order = down + across == sorted(down + across)
    scores = yield from mapped(np.empty(full, np.float32))
    if not scores.size:
        return scores

    def cells(array: NDArray[Any], rows: slice | Ints, columns: slice) -> tuple[NDArray[Any], Any]:
        """A view of `ids` or `scores`, and the index in it of a block of the batch of products."""
        if in_order:
            return array.reshape(-1, width), (rows, columns)
        return array.reshape(-1), _offsets(array.shape, down, rows)[:, None] + _offsets(array.shape, across, columns)

    shares_rows = height > 1 and width >= 16 and height * width * PAIR_TERMS * table.shape[1] > table.slice_terms / 20
    if shares_rows:
        most, starts = scans.queries_per_scan(table), range(0, batch * height, height)
        tiles: Iterator[slice] = (slice(i + at.start, i + at.stop) for i in starts for at in parts(height, most))
    else:
        tiles = parts(batch * height, min(scans.pairs_per_slice(table) // width, scans.queries_per_slice(table)))
    for at in tiles:
        yield from pause(at)
        places = np.arange(at.start, at.stop)
        scan = table.open(prepare(places if in_order else _offsets(shape, down, places)), pace)
        for run in scans.column_slices(scan, width) if shares_rows else parts(width, scans.pairs_per_slice(table)):
            yield from pause(run)
            source, index = cells(ids, (places[:1] if shares_rows else places) // height, run)
            rows = source[index]
            if shares_rows:
                block = scan.score_all(rows.ravel())
            else:
                block = scan.score_pairs(np.arange(scan.size).repeat(rows.shape[1]), rows.ravel()).reshape(rows.shape)
            target, index = cells(scores, at, run)
            target[index] = block
    return scores


def _offsets(shape: tuple[int, ...], axes: list[int], places: slice | Ints) -> Ints:
    """The flat positions in an array of this shape, of places that are counted along `axes` alone."""
    left = np.arange(places.start, places.stop) if isinstance(places, slice) else places
    offsets = np.zeros(len(left), np.int64)
    for axis in reversed(axes):
        left, index = np.divmod(left, shape[axis])
        offsets += index * math.prod(shape[axis + 1 :])
    return offsets
