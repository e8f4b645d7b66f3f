"""Counting against many thresholds by a matrix product, which takes half the arithmetic of the direct kernel.

Where a = 0, or for DISTANCE, a sum of `arithmetic` is a product of 2·d coefficients of the query with 2·d features of
the row, plus a term of each alone. That gives an interval that holds the direct kernel's score. A threshold outside
the interval is settled, and the others are listed for exact scoring. docs/kernels.md has the terms and the bound.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import float32, int64

from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, SPAN, WEIGHTED
from gausscore_server.kernels.cpu.lanes import select
from gausscore_server.kernels.cpu.memory import claim, element, location, stack
from gausscore_server.kernels.cpu.scans import IDS, MATRIX
from gausscore_server.kernels.cpu.tiles import STAGED, STARTS, careful_step, finish, stage_rows
from gausscore_server.kernels.cpu.vector import (
    HAS_AVX512,
    LANES,
    above,
    as_bits,
    at_least,
    count_bits,
    floats,
    fma,
    ints,
    load,
    lowest_bit,
    sqrt,
    store,
    to_float,
)
from gausscore_server.kernels.interface import Floats, Ints, Queries
from gausscore_server.kernels.jit import inline, kernel, reads, subroutine, writes
from gausscore_server.kernels.thresholds import FEW, first_not_above

_GROUP = 6 if HAS_AVX512 else 3  # queries whose sums fit the registers
_WAITING = 16  # queries whose doubtful lanes are searched together
_SUMS, _BOUNDS = 2 * _GROUP * LANES, 2 * _WAITING * LANES
_LOG_SHARE = 1 / 8  # logarithms are taken of whole products, so they are rounded far less often than other terms
_LEAST_QUERIES = 12  # for fewer, making the features costs more than the product saves
_DIMENSIONS = range(8, 1025)  # with more, the bound leaves too many in doubt


class Product(NamedTuple):
    """Q queries as one side of the product."""

    centre: Floats  # (d,); all means are taken from it, so that large and nearly equal ones do not cancel
    coefficients: Floats  # (Q / _GROUP, 2·d, _GROUP)
    terms: Floats  # (Q, 5): the score's factor and offset; the radius's factors for S and for M, and its offset


def prepare(queries: Queries) -> Product | None:
    """None if these queries are no matrix product, or are too few to gain from one."""
    count, d = queries.mean.shape
    if count < _LEAST_QUERIES or d not in _DIMENSIONS or (queries.form != DISTANCE and queries.a.any()):
        return None
    with np.errstate(all="ignore"):  # an overflow makes the interval infinite or NaN, which settles nothing
        centre = queries.mean.mean(0)
        m, a, w = queries.mean.astype(np.float64) - centre, queries.a.astype(np.float64), queries.w
        if queries.form == FRACTION:
            halves, own = [m * m + w, -2 * m], np.zeros(count)
        elif queries.form == WEIGHTED:
            halves, own = [w, -2 * m * w], (w * m * m).sum(1)
        elif queries.form == DISTANCE:
            halves, own = [-2 * a, -2 * m], (m * m + a * a).sum(1)
        else:
            raise ValueError("unknown form")
        factor = np.full(count, queries.factor)
        by_size, by_sum = (each * 2.0**-24 * abs(factor) for each in (3 * d + 80, 200 + d / 64))
        margin = (by_size + by_sum) * (own + 1e-30) + 2.0**-20 * abs(queries.offset) + 1e-36
        terms = np.stack([factor, queries.offset + factor * own, by_size + 1e-37, by_sum, margin], 1)
        padded = np.pad(np.hstack(halves), ((0, -count % _GROUP), (0, 0))).reshape(-1, _GROUP, 2 * d)
        return Product(centre, padded.swapaxes(1, 2).astype(np.float32, order="C"), terms.astype(np.float32))


@inline
def fill_starts(starts: Ints, ids: Ints, first: int, place: int, count: int, dimension: int) -> int:
    """Name the rows of the tile at `place` and of the next. Returns the bit mask of its lanes that are real rows."""
    for i in range(STARTS):
        at = min(place + i, count - 1)
        starts[i] = (ids[at] if len(ids) else first + at) * dimension
    return (1 << min(LANES, count - place)) - 1


@subroutine
def _expand_rows(form: int, centre: Floats, table: Any, starts: Ints, features: Floats, alone: Floats) -> None:
    """Fill a tile's features, and in `alone` the sum of each row's own terms and a bound on their magnitudes."""
    rows, d, zero = (stack(np.float32, STAGED), stack(np.float32, STAGED)), len(centre), floats(0)
    own, squares, product, exponent = zero, zero, floats(1), ints(0)
    for first in range(0, d, SPAN):
        stage_rows(form, table, starts, first, min(SPAN, d - first), rows)
        for j in range(first, min(first + SPAN, d)):
            mu, b = load(rows[0], (j - first) * LANES) - centre[j], load(rows[1], (j - first) * LANES)
            if form == DISTANCE:  # staging has taken the square root of b
                one, other, own = b, mu, fma(b, b, fma(mu, mu, own))
            else:
                one = floats(1) / b if form == FRACTION else fma(mu, mu, b)
                other = mu * one if form == FRACTION else mu
                own = fma(mu, other, own) if form == FRACTION else own
                _, product, exponent = careful_step(np.int64(WEIGHTED), zero, product, exponent, zero, zero, b, zero)
                power = to_float((as_bits(b) >> 23) - 127)
                squares = fma(power, power, squares)
            store(features, j * LANES, one)
            store(features, (d + j) * LANES, other)
    minus_logs = finish(np.int64(WEIGHTED), zero, product, exponent)
    store(alone, 0, own - minus_logs if form == FRACTION else own + minus_logs)
    store(alone, LANES, own if form == DISTANCE else own + (sqrt(squares * d) + 2 * d) * _LOG_SHARE)


@inline
def _multiply(coefficients: Floats, start: int, features: Floats, dimension: int, sums: Floats) -> None:
    """The products of a group of queries with a tile: over the first half of the features, and over the second."""
    for half in range(2):
        a = b = c = d = e = f = floats(0)
        for j in range(half * dimension, (half + 1) * dimension):
            lanes, k = load(features, j * LANES), start + j * _GROUP
            a = fma(lanes, element(coefficients, k), a)
            b = fma(lanes, element(coefficients, k + 1), b)
            c = fma(lanes, element(coefficients, k + 2), c)
            if _GROUP == 6:
                d = fma(lanes, element(coefficients, k + 3), d)
                e = fma(lanes, element(coefficients, k + 4), e)
                f = fma(lanes, element(coefficients, k + 5), f)
        for i, total in enumerate((a, b, c, d, e, f)):
            if i < _GROUP:
                store(sums, (half * _GROUP + i) * LANES, total)


@inline
def _count_few(lower: Any, upper: Any, thresholds: Floats, start: int, stop: int, higher: Ints) -> int:
    """Count the lanes that are surely above each threshold. Returns those whose interval holds one, as a bit mask."""
    nearest = floats(np.inf)  # the lowest threshold that is not surely passed
    for at in range(start, stop):
        passed = above(lower, element(thresholds, at))
        higher[np.uint64(at)] += count_bits(passed)
        nearest = select(passed, nearest, floats(element(thresholds, at)))
    return at_least(upper, nearest)  # type: ignore[no-any-return]


@inline
def _search(waiting: Ints, bounds: Floats, ids: Ints, offsets: Ints, thresholds: Floats, out: Any, found: int) -> int:
    """List the thresholds within some lanes' intervals and, in a long list, count each lane for the next one below.

    An entry of `waiting` is a query and a bit mask of lanes. Returns the new number in doubt, which may not all fit.
    """
    higher, doubts = out
    for n, entry in enumerate(waiting):
        q, lanes = entry >> LANES, entry & ((1 << LANES) - 1)
        start, stop = offsets[q], offsets[q + 1]
        while lanes:
            lane, lanes = lowest_bit(lanes), lanes & (lanes - 1)
            lower, upper = element(bounds, 2 * n * LANES + lane), element(bounds, (2 * n + 1) * LANES + lane)
            at = start + first_not_above(thresholds[start:stop], upper)
            while at < stop and element(thresholds, at) >= lower:
                if found >= doubts.shape[1]:
                    return found + 1
                doubts[0, found], doubts[1, found], doubts[2, found] = q, ids[lane], at
                found, at = found + 1, at + 1
            if stop - start > FEW and at < stop:
                higher[at] += 1
    return found


@kernel(
    *(int64, reads(float32), reads(float32, 3), MATRIX, MATRIX, MATRIX, IDS, int64, int64, IDS, reads(float32)),
    *(writes(int64), int64, writes(float32), writes(int64), writes(int64, 2)),
)
def count(
    form: int,
    centre: Floats,
    coefficients: Floats,
    terms: Floats,
    mean: Floats,
    variance: Floats,
    ids: Ints,
    first: int,
    rows: int,
    offsets: Ints,
    thresholds: Floats,
    counter: Ints,
    run: int,
    scratch: Floats,
    higher: Ints,
    doubts: Ints,
) -> int:
    """Add to `higher` the rows that are surely above each threshold, and list in `doubts` those that may reach it.

    Returns how many it listed, or −1 if they do not fit or a bound has overflowed.
    """
    starts, sums, alone = stack(np.int64, STARTS), stack(np.float32, _SUMS), stack(np.float32, STARTS)
    waiting, bounds, tile_ids = stack(np.int64, _WAITING), stack(np.float32, _BOUNDS), stack(np.int64, LANES)
    d, found, features = len(centre), 0, scratch[-location(scratch, 0) % 64 // 4 :]  # from a cache line
    while True:
        begin = claim(counter, run)
        if begin >= rows:
            break
        for place in range(begin, min(begin + run, rows), LANES):
            real, n = fill_starts(starts, ids, first, place, rows, d), 0
            for i in range(LANES):
                tile_ids[i] = starts[i] // d
            _expand_rows(form, centre, (mean, variance), starts, features, alone)
            for q in range(len(terms)):
                member, own = q % _GROUP, terms[np.uint64(q)]
                if not member:
                    _multiply(coefficients, q * 2 * d, features, d, sums)
                half, row_size = load(sums, member * LANES), load(alone, LANES)
                size = row_size if form == DISTANCE else row_size + half
                total = half + load(sums, (_GROUP + member) * LANES)
                middle = fma(total + load(alone, 0), own[0], own[1])
                radius = fma(size, own[2], fma(total + row_size, own[3], own[4]))
                lower, upper = select(real, middle - radius, floats(-np.inf)), middle + radius
                if at_least(upper - lower, 0) & real != real:
                    return -1
                start, stop = element(offsets, q), element(offsets, q + 1)
                lanes = at_least(upper, element(thresholds, stop - 1)) & real
                if lanes and stop - start <= FEW:
                    lanes = _count_few(lower, upper, thresholds, start, stop, higher) & real
                # Whether a lane is in doubt cannot be predicted, so this does not branch on it.
                store(bounds, 2 * n * LANES, lower)
                store(bounds, (2 * n + 1) * LANES, upper)
                waiting[np.uint64(n)], n = q << LANES | lanes, n + (lanes != 0)
                if n == _WAITING or q == len(terms) - 1:
                    found, n = _search(waiting[:n], bounds, tile_ids, offsets, thresholds, (higher, doubts), found), 0
            if found > doubts.shape[1]:
                return -1
    for q in range(len(terms)):
        if offsets[q + 1] - offsets[q] > FEW:  # a row was counted only for the first threshold that it surely passed
            for at in range(offsets[q] + 1, offsets[q + 1]):
                higher[at] += higher[at - 1]
    return found
