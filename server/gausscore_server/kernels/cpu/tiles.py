"""The scores of one tile: LANES rows of the table, a lane each.

Tables stay row by row, as callers send them, so a run of rows and scattered candidates are the same
work. A span of a tile is transposed into the first-level cache once, and every query passes over it there.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gausscore_server.kernels import arithmetic
from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, SPAN, WEIGHTED, Lanes
from gausscore_server.kernels.cpu import vector
from gausscore_server.kernels.cpu.memory import COLUMNS, ROWS, element, location, prefetch, stack, transpose
from gausscore_server.kernels.cpu.vector import HAS_AVX512, LANES, floats, ints, load, store
from gausscore_server.kernels.interface import Floats, Ints, Queries
from gausscore_server.kernels.jit import inline, subroutine

_bound = arithmetic.bind(inline, {name: getattr(vector, name) for name in arithmetic.PRIMITIVES})
spread, step, careful_step = _bound.spread, _bound.step, _bound.careful_step
normalise, finish, score = _bound.normalise, _bound.finish, _bound.score

STAGED = SPAN * LANES
STARTS = 2 * LANES  # the rows of a tile, then those of the next
LINE = 64  # bytes
IN_PAIRS = HAS_AVX512
"""Whether to take two sums at once. In wide registers, one sum has too few chains to keep the multipliers busy."""


@subroutine
def stage(source: Floats, starts: Ints, first: int, width: int, staged: Floats, ahead: int) -> None:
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
def fetch_row(table: Any, start: int, width: int) -> None:
    """Start reading `width` means and variances from a flat index."""
    for at in range(start, start + width + LINE // 4 - 1, LINE // 4):
        prefetch(location(table[0], min(at, start + width - 1)))
        prefetch(location(table[1], min(at, start + width - 1)))


@inline
def stage_rows(form: int, table: Any, starts: Ints, first: int, width: int, rows: Any) -> int:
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
    stage(mean, starts, first, width, rows[0], means)
    stage(variance, starts, first, width, rows[1], means + 2 * LANES * width)
    if form == DISTANCE:
        for at in range(0, width * LANES, LANES):
            store(rows[1], at, spread(DISTANCE, load(rows[1], at)))
    return variances  # type: ignore[no-any-return]


def summing(operands: Callable[[Any, int, int], Any]) -> Callable[..., tuple[Lanes, Lanes]]:
    """A function that sums a span, where `operands(source, start, j)` gives x, a, b and w in dimension j.

    It takes two starts and returns two sums. The compiler drops a sum that is not used. Unless `ahead` is 0, it also
    prefetches two cache lines a dimension from that address.
    """

    @inline
    def advance(form: int, state: Any, source: Any, start: int, j: int) -> Any:
        x, a, b, w = operands(source, start, j)
        total, product = step(form, state[0], state[1], x, a, b, w, floats(1))
        return total, product, state[2]

    @inline
    def sum_as(form: Any, source: Any, starts: Any, width: int, group: int, ahead: int) -> tuple[Lanes, Lanes]:
        one = other = floats(0), floats(1), ints(0)
        first = 0
        while group > 1 and first < width:
            for j in range(first, min(first + group, width)):
                if ahead:
                    prefetch(ahead + j * 2 * LINE)
                    prefetch(ahead + j * 2 * LINE + LINE)
                one, other = advance(form, one, source, starts[0], j), advance(form, other, source, starts[1], j)
            one, other, first = normalise(form, *one), normalise(form, *other), first + group
        for j in range(first, width):
            one = careful_step(form, *(one + operands(source, starts[0], j)))
            other = careful_step(form, *(other + operands(source, starts[1], j)))
        return finish(form, *one), finish(form, *other)

    @inline
    def sum_span(form: int, source: Any, starts: Any, width: int, group: int, ahead: int) -> tuple[Lanes, Lanes]:
        # A constant form in each branch gives each its own loop.
        if form == WEIGHTED:
            return sum_as(np.int64(WEIGHTED), source, starts, width, group, ahead)
        if form == FRACTION:
            return sum_as(np.int64(FRACTION), source, starts, width, group, ahead)
        if form == DISTANCE:
            return sum_as(np.int64(DISTANCE), source, starts, width, group, ahead)
        raise ValueError("unknown form")

    return sum_span


@inline
def _operands(source: Any, start: int, j: int) -> Any:
    """Those of staged rows with the query at flat index `start` or, at −1, with staged queries, one a lane."""
    rows, (mean, a, w) = source
    at = j * LANES
    if start < 0:
        return load(mean, at) - load(rows[0], at), load(a, at), load(rows[1], at), load(w, at)
    x = element(mean, start + j) - load(rows[0], at)
    return x, floats(element(a, start + j)), load(rows[1], at), floats(element(w, start + j))


_sum_span = summing(_operands)


@inline
def _add_span(queries: Queries, q: int, total: Lanes, first: int, out: Floats, at: int) -> None:
    """Add a query's sum over the span from dimension `first`. After the last span, turn the total into scores."""
    total = load(out, at) + total if first else total
    store(out, at, score(total, queries.factor, queries.offset[q]) if first + SPAN >= queries.mean.shape[1] else total)


@subroutine
def score_tile(queries: Queries, which: Ints, table: tuple[Floats, Floats], starts: Ints, out: Floats) -> None:
    """out[n·LANES + i] = the score of query `which[n]` with the row at flat index `starts[i]`."""
    rows = stack(np.float32, STAGED), stack(np.float32, STAGED)
    source, d = (rows, (queries.mean, queries.a, queries.w)), table[0].shape[1]
    for first in range(0, d, SPAN):
        width, n = min(SPAN, d - first), 0
        ahead = stage_rows(queries.form, table, starts, first, width, rows)
        while n < len(which):
            # With `max`, the compiler drops the tests for a negative index.
            q, following = max(0, which[n]), max(0, which[min(n + 1, len(which) - 1)])
            both, group = (max(0, q * d + first), max(0, following * d + first)), queries.group[q]
            if IN_PAIRS and n + 1 < len(which) and group == queries.group[following] > 1:
                total, other = _sum_span(queries.form, source, both, width, group, ahead)
                _add_span(queries, q, total, first, out, n * LANES)
                q, total, n = following, other, n + 1
            else:
                total = _sum_span(queries.form, source, both, width, group, ahead)[0]
            _add_span(queries, q, total, first, out, n * LANES)
            n, ahead = n + 1, 0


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
        ahead = stage_rows(queries.form, table, starts, first, width, rows)
        for part, values in enumerate((queries.mean, queries.a, queries.w)):
            stage(values, query_starts, first, width, staged[part], location(rows[0], 0))
        total = total + _sum_span(queries.form, (rows, staged), (-1, -1), width, queries.group[owners[0]], ahead)[0]
    store(out, 0, score(total, queries.factor, load(out, 0)))
