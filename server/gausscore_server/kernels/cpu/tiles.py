"""The scores of one tile: LANES rows of the table, a lane each.

Tables stay row by row, as callers send them, so a run of rows and scattered candidates are the same
work. A span of a tile is transposed into the first-level cache once, and every query passes over it there.
"""

from typing import Any

import numpy as np

from gausscore_server.kernels import arithmetic
from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, SPAN, WEIGHTED, Lanes
from gausscore_server.kernels.cpu import vector
from gausscore_server.kernels.cpu.memory import COLUMNS, ROWS, element, location, prefetch, stack, transpose
from gausscore_server.kernels.cpu.vector import LANES, floats, ints, load, store
from gausscore_server.kernels.interface import Floats, Ints, Queries
from gausscore_server.kernels.jit import inline, subroutine

_bound = arithmetic.bind(inline, {name: getattr(vector, name) for name in arithmetic.PRIMITIVES})
spread, step, careful_step = _bound.spread, _bound.step, _bound.careful_step
normalise, finish, score = _bound.normalise, _bound.finish, _bound.score

STAGED = SPAN * LANES
STARTS = 2 * LANES  # the rows of a tile, then those of the next
LINE = 64  # bytes


@subroutine
def _stage(source: Floats, starts: Ints, first: int, width: int, staged: Floats, ahead: int) -> None:
    """Transpose `width` columns of the rows at `starts`, and prefetch half as many bytes from the address `ahead`."""
    for lane in range(0, LANES, ROWS):
        if width >= COLUMNS:
            for j in range(0, width, COLUMNS):
                at = min(j, width - COLUMNS)  # the last block overlaps the one before it
                for line in range(0, 2 * ROWS * COLUMNS, LINE):
                    prefetch(ahead + 2 * (lane * width + at * ROWS) + line)
                transpose(source, starts, lane, first + at, staged, at * LANES + lane)
        else:
            for i in range(lane, lane + ROWS):
                for j in range(width):
                    staged[j * LANES + i] = element(source, starts[i] + first + j)


@inline
def _prefetch_two(address: int) -> None:
    prefetch(address)
    prefetch(address + LINE)


@inline
def fetch_row(table: Any, start: int, width: int) -> None:
    """Start reading `width` means and variances from a flat index."""
    for at in range(start, start + width + LINE // 4 - 1, LINE // 4):
        prefetch(location(table[0], at))
        prefetch(location(table[1], at))


@inline
def _stage_rows(form: int, table: Any, starts: Ints, first: int, width: int, rows: Any) -> int:
    """Stage a span of a tile, and prefetch the next tile meanwhile.

    If that is a run, its means are fetched evenly here, and its variances during the sum, from the address returned.
    """
    mean, variance = table
    if starts[STARTS - 1] - starts[LANES] == (LANES - 1) * mean.shape[1]:
        at = starts[LANES] + first * LANES
        means, variances = location(mean, at), location(variance, at)
    else:
        means = variances = location(rows[0], 0)  # in the cache already
        if starts[STARTS - 1] != starts[LANES]:  # else no tile follows
            for i in range(LANES, STARTS):
                fetch_row(table, starts[i] + first, width)
    _stage(mean, starts, first, width, rows[0], means)
    _stage(variance, starts, first, width, rows[1], means + 2 * LANES * width)
    if form == DISTANCE:
        for at in range(0, width * LANES, LANES):
            store(rows[1], at, spread(DISTANCE, load(rows[1], at)))
    return variances  # type: ignore[no-any-return]


@inline
def _operands(rows: Any, query: Any, start: int, j: int) -> Any:
    """x, a, b and w in dimension j: of the query at flat index `start` or, at −1, of staged queries, one a lane."""
    mean, a, w = query
    at = j * LANES
    if start < 0:
        return load(mean, at) - load(rows[0], at), load(a, at), load(rows[1], at), load(w, at)
    x = element(mean, start + j) - load(rows[0], at)
    return x, floats(element(a, start + j)), load(rows[1], at), floats(element(w, start + j))


@inline
def _sum(form: Any, rows: Any, query: Any, start: int, width: int, group: int, ahead: int) -> Lanes:
    total, product, exponent = floats(0), floats(1), ints(0)
    if group == 1:
        for j in range(width):
            x, a, b, w = _operands(rows, query, start, j)
            total, product, exponent = careful_step(form, total, product, exponent, x, a, b, w)
    else:
        first = 0
        while first < width:
            for j in range(first, min(first + group, width)):
                _prefetch_two(ahead + j * 2 * LINE)
                x, a, b, w = _operands(rows, query, start, j)
                total, product = step(form, total, product, x, a, b, w, floats(1))
            total, product, exponent = normalise(form, total, product, exponent)
            first += group
    return finish(form, total, product, exponent)


@inline
def _span(form: int, rows: Any, query: Any, start: int, width: int, group: int, ahead: int) -> Lanes:
    """The sum over one staged span. A constant form in each branch gives each its own loop."""
    if form == WEIGHTED:
        return _sum(np.int64(WEIGHTED), rows, query, start, width, group, ahead)
    if form == FRACTION:
        return _sum(np.int64(FRACTION), rows, query, start, width, group, ahead)
    if form == DISTANCE:
        return _sum(np.int64(DISTANCE), rows, query, start, width, group, ahead)
    raise ValueError("unknown form")


@subroutine
def score_tile(queries: Queries, which: Ints, table: tuple[Floats, Floats], starts: Ints, out: Floats) -> None:
    """out[n·LANES + i] = the score of query `which[n]` with the row at flat index `starts[i]`."""
    rows = stack(np.float32, STAGED), stack(np.float32, STAGED)
    operands, d = (queries.mean, queries.a, queries.w), table[0].shape[1]
    for first in range(0, d, SPAN):
        width = min(SPAN, d - first)
        ahead = _stage_rows(queries.form, table, starts, first, width, rows)
        for n in range(len(which)):
            q, at = max(0, which[n]), n * LANES  # the compiler drops the tests for a negative index
            total = _span(queries.form, rows, operands, max(0, q * d + first), width, queries.group[q], ahead)
            ahead = location(rows[0], 0)
            if first:
                total = load(out, at) + total
            store(out, at, score(total, queries.factor, queries.offset[q]) if first + width == d else total)


@subroutine
def score_lanes(queries: Queries, owners: Ints, table: tuple[Floats, Floats], starts: Ints, out: Floats) -> None:
    """out[i] = the score of query `owners[i]` with the row at `starts[i]`. The queries share a group size."""
    rows = stack(np.float32, STAGED), stack(np.float32, STAGED)
    staged = stack(np.float32, STAGED), stack(np.float32, STAGED), stack(np.float32, STAGED)
    query_starts, d = stack(np.int64, LANES), table[0].shape[1]
    for i in range(LANES):
        query_starts[i], out[i] = owners[i] * d, queries.offset[owners[i]]
    total = floats(0)
    for first in range(0, d, SPAN):
        width = min(SPAN, d - first)
        ahead = _stage_rows(queries.form, table, starts, first, width, rows)
        for part, values in enumerate((queries.mean, queries.a, queries.w)):
            _stage(values, query_starts, first, width, staged[part], location(rows[0], 0))
        total = total + _span(queries.form, rows, staged, np.int64(-1), width, queries.group[owners[0]], ahead)  # type: ignore[arg-type]
    store(out, 0, score(total, queries.factor, load(out, 0)))
