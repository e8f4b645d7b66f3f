"""The scores of one tile: LANES rows of the table, a lane each.

Tables stay row by row, as callers send them, so a run of rows and scattered candidates are the same
work. A span of a tile is transposed into the first-level cache once, and every query passes over it there.
"""

from typing import Any

import numpy as np

from gausscore_server.kernels import arithmetic
from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, SPAN, WEIGHTED, Lanes
from gausscore_server.kernels.cpu import vector
from gausscore_server.kernels.cpu.memory import SQUARE, element, prefetch, stack, transpose
from gausscore_server.kernels.cpu.vector import LANES, floats, ints, load, store
from gausscore_server.kernels.interface import Floats, Ints, Queries
from gausscore_server.kernels.jit import inline, subroutine

_bound = arithmetic.bind(inline, {name: getattr(vector, name) for name in arithmetic.PRIMITIVES})
spread, step, careful_step = _bound.spread, _bound.step, _bound.careful_step
normalise, finish, score = _bound.normalise, _bound.finish, _bound.score

STAGED = SPAN * LANES
STARTS = 2 * LANES  # the rows of a tile, then those of the next
LINE = 16  # floats in a cache line


@subroutine
def _stage(source: Floats, starts: Ints, first: int, width: int, staged: Floats) -> None:
    """Transpose `width` columns of the rows at `starts[:LANES]`, and prefetch what is staged next.

    That is these rows' next span or, after the last, the first span of the rows at `starts[LANES:]`.
    """
    last = first + width == source.shape[1]
    following, column = (LANES, 0) if last else (0, first + width)
    ahead = min(SPAN, source.shape[1] - column)
    for lane in range(0, LANES, SQUARE):
        for i in range(lane, lane + SQUARE):
            for j in range(0, ahead, LINE):
                prefetch(source, starts[following + i] + column + j)
        if width >= SQUARE:
            for j in range(0, width, SQUARE):
                at = min(j, width - SQUARE)  # the last square overlaps the one before it
                transpose(source, starts, lane, first + at, staged, at * LANES + lane)
        else:
            for i in range(lane, lane + SQUARE):
                for j in range(width):
                    staged[j * LANES + i] = element(source, starts[i] + first + j)


@inline
def _stage_rows(form: int, mean: Floats, variance: Floats, starts: Ints, first: int, width: int, rows: Any) -> None:
    _stage(mean, starts, first, width, rows[0])
    _stage(variance, starts, first, width, rows[1])
    if form == DISTANCE:
        for at in range(0, width * LANES, LANES):
            store(rows[1], at, spread(DISTANCE, load(rows[1], at)))


@inline
def _operand(values: Floats, start: int, j: int, shared: bool) -> Lanes:
    """Dimension j of one query for all lanes, or of staged queries, one a lane."""
    return floats(element(values, start + j)) if shared else load(values, j * LANES)


@inline
def _sum(form: Any, rows: Any, query: Any, start: int, shared: bool, width: int, group: int) -> Lanes:
    mean, a, w = query
    total, product, exponent = floats(0), floats(1), ints(0)
    first = 0
    while first < width:
        for j in range(first, min(first + group, width) if group > 1 else first):
            x, b = _operand(mean, start, j, shared) - load(rows[0], j * LANES), load(rows[1], j * LANES)
            aj, wj = _operand(a, start, j, shared), _operand(w, start, j, shared)
            total, product = step(form, total, product, x, aj, b, wj, floats(1))
        if group > 1:
            total, product, exponent = normalise(form, total, product, exponent)
        else:
            x, b = _operand(mean, start, first, shared) - load(rows[0], first * LANES), load(rows[1], first * LANES)
            aj, wj = _operand(a, start, first, shared), _operand(w, start, first, shared)
            total, product, exponent = careful_step(form, total, product, exponent, x, aj, b, wj)
        first += group
    return finish(form, total, product, exponent)


@inline
def _span(form: int, rows: Any, query: Any, start: int, shared: bool, width: int, group: int) -> Lanes:
    """The sum over one staged span. A constant form in each branch gives each its own loop."""
    if form == WEIGHTED:
        return _sum(np.int64(WEIGHTED), rows, query, start, shared, width, group)
    if form == FRACTION:
        return _sum(np.int64(FRACTION), rows, query, start, shared, width, group)
    return _sum(np.int64(DISTANCE), rows, query, start, shared, width, group)


@subroutine
def score_tile(
    queries: Queries, low: int, high: int, mean: Floats, variance: Floats, starts: Ints, out: Floats
) -> None:
    """out[(q − low)·LANES + i] = the score of query q with the row at flat index `starts[i]`."""
    rows = stack(np.float32, STAGED), stack(np.float32, STAGED)
    d = mean.shape[1]
    for first in range(0, d, SPAN):
        width = min(SPAN, d - first)
        _stage_rows(queries.form, mean, variance, starts, first, width, rows)
        for q in range(low, high):
            at = (q - low) * LANES
            total = _span(
                queries.form, rows, (queries.mean, queries.a, queries.w), q * d + first, True, width, queries.group[q]
            )
            if first:
                total = load(out, at) + total
            store(out, at, score(total, queries.factor, queries.offset[q]) if first + width == d else total)


@subroutine
def score_lanes(queries: Queries, owners: Ints, mean: Floats, variance: Floats, starts: Ints, out: Floats) -> None:
    """out[i] = the score of query `owners[i]` with the row at `starts[i]`. The queries share a group size."""
    rows = stack(np.float32, STAGED), stack(np.float32, STAGED)
    staged = stack(np.float32, STAGED), stack(np.float32, STAGED), stack(np.float32, STAGED)
    query_starts = stack(np.int64, STARTS)
    d = mean.shape[1]
    for i in range(LANES):
        query_starts[i] = query_starts[LANES + i] = owners[i] * d
        out[i] = queries.offset[owners[i]]
    total = floats(0)
    for first in range(0, d, SPAN):
        width = min(SPAN, d - first)
        _stage_rows(queries.form, mean, variance, starts, first, width, rows)
        for part, values in enumerate((queries.mean, queries.a, queries.w)):
            _stage(values, query_starts, first, width, staged[part])
        total = total + _span(queries.form, rows, staged, 0, False, width, queries.group[owners[0]])
    store(out, 0, score(total, queries.factor, load(out, 0)))
