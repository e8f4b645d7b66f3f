"""The screen's compiled arithmetic that both back ends share: rounding rows and queries to bytes, and a score's bounds.

`index.screen.codes` calls it, and docs/screen.md derives it.
"""

from typing import Any

import numpy as np
from numba import float32, float64, int8, int64, types

from gausscore_server.kernels.cpu.scalars import add
from gausscore_server.kernels.expansion import FRACTIONS, LOGS, OWN, SIZE
from gausscore_server.kernels.interface import Floats
from gausscore_server.kernels.jit import inline, kernel, reads, writes

LARGEST_CODE = 127
ERROR, HEAD_ERROR, EXACT_EXTRAS, ALL_EXTRAS = 2, 3, 4, 6
"""A row's float32 extras: its codes' scale, its own terms, its error, that of its head alone, and two remainders."""
UPPER, LOWER, HEAD_UPPER, PROBE_EXTRAS = 0, 6, 12, 18
"""Where a query's factors for each bound begin: a constant, then for the product, own terms, error and remainders."""

_EPSILON = 2.0**-24
_LARGEST = 1e14  # no bound overflows float32 while a row's extras and their factors stay below it
_TINY = 1e-21  # more than underflow can then take from a bound, or from the direct kernel's score
_LEAST_SCALE = 1e-30


def exact_bound(fma: Any, dot: Any, row: Any, factors: Any) -> Any:
    """A bound on a score, from its integer product and a row's scale, own terms and error; for Numba and Triton.

    It may be NaN, so only a comparison that comes out true settles anything.
    """
    return fma(dot * row[0], factors[1], fma(row[1], factors[2], fma(row[2], factors[3], factors[0])))


def with_remainders(fma: Any, bound: Any, remainders: Any, factors: Any) -> Any:
    """An `exact_bound`, widened by a row's last two extras for an expansion that is not exact."""
    return fma(remainders[0], factors[0], fma(remainders[1], factors[1], bound))


@inline
def _rounding(dimension: int) -> float:
    """A bound on the error of all float32 arithmetic, relative to the magnitudes of the terms."""
    return (384 + dimension / 32) * _EPSILON


@kernel(reads(float64, 2), *[reads(float64)] * 3, writes(float64, 2), writes(float32, 2))
def standardise(factors: Any, centre: Any, unit: Any, other: Any, totals: Any, values: Floats) -> None:
    """Turn features or coefficients into x or y. Their products with the `other` side's centre join the `totals`."""
    for n in range(len(factors)):
        given, found, total, size = factors[n], values[n], totals[n, OWN], totals[n, SIZE]
        for i in range(len(given)):
            total = add(total, (given[i] - centre[i] / 2) * other[i])
            size = add(size, (abs(given[i]) + abs(centre[i]) / 2) * abs(other[i]))
            found[i] = (given[i] - centre[i]) * unit[i]
        totals[n, OWN], totals[n, SIZE] = total, size


@inline
def _largest(values: Any) -> Any:
    """The largest magnitude. Floats without their signs order as integers, which compilers compare in vectors."""
    largest: Any = 0
    for i in range(len(values)):
        largest = max(largest, np.float32(values[i]).view(np.int32) & 0x7FFFFFFF)
    return np.float64(np.int32(largest).view(np.float32))


@inline
def _quantise(values: Floats, scale: float, balance: Any, codes: Any) -> tuple[float, float]:
    """Round values to `codes`, in steps of `scale`. Returns their squared error, and what it would be without codes."""
    coded, uncoded, steps = 0.0, 0.0, 1 / scale
    for i in range(len(codes)):
        value = np.float64(values[i])
        code = np.rint(value * steps)
        codes[i] = np.int32(code) if abs(code) <= LARGEST_CODE else np.int32(0)  # else it is NaN, and so is the error
        coded = add(coded, (value - code * scale) ** 2 * balance[i] + (value + code * scale) ** 2 / (4 * balance[i]))
        uncoded = add(uncoded, value * value)
    return coded, uncoded


@inline
def _errors(values: Floats, scale: float, book: Any, rounding: float, weight: float, codes: Any) -> tuple[float, float]:
    """Fill a row's codes or a query's weights. Returns its factor of the error with all of them, and with its head."""
    balance, head, drift = book
    head_coded, head_squares = _quantise(values, scale, balance, codes[:head])
    rest_coded, rest_squares = _quantise(values[head:], scale, balance[head:], codes[head:])
    left, uncoded = 0.0, values[len(codes) :]
    for i in range(len(uncoded)):
        left = add(left, np.float64(uncoded[i]) ** 2)
    common = head_coded + left + (2 * rounding + drift) * (head_squares + rest_squares + left) + weight * weight
    return np.sqrt(common + rest_coded), np.sqrt(common + rest_squares)


_SIDE = (reads(float32, 2), reads(float64, 2), types.Tuple((writes(float64), int64, float64)), float64, int64)


@kernel(*_SIDE, writes(int8, 2), writes(float32, 2))
def encode_rows(
    values: Floats, totals: Any, book: Any, weight: float, dimension: int, codes: Any, extras: Floats
) -> None:
    """From standardised rows to their codes and extras. `book` has a codebook's balance, head and drift.

    The margin for rounding a row's own terms is one more pair in Cauchy-Schwarz: a query's `weight`, and the rest here.
    """
    rounding = _rounding(dimension)
    for i in range(len(values)):
        scale = np.float64(np.float32(max(_largest(values[i][: codes.shape[1]]) / LARGEST_CODE, _LEAST_SCALE)))
        error, head_error = _errors(values[i], scale, book, rounding, rounding * totals[i, SIZE] / weight, codes[i])
        for at, extra in enumerate((scale, totals[i, OWN], error, head_error, totals[i, LOGS], totals[i, FRACTIONS])):
            if at < extras.shape[1]:
                extras[i, at] = extra if abs(extra) < _LARGEST else np.nan


@kernel(*_SIDE, float64, reads(float32), writes(int8, 2), writes(float32, 2))
def fill_probes(
    values: Floats,
    totals: Any,
    book: Any,
    weight: float,
    dimension: int,
    factor: float,
    offsets: Floats,
    weights: Any,
    extras: Floats,
) -> None:
    """As `encode_rows`, for queries.

    The weights 2i and 2i + 1 add up to at most 128 in magnitude, so that AVX2 sums their products without saturating.
    """
    rounding, count, factor = _rounding(dimension), weights.shape[1], np.float64(np.float32(factor))
    limit = min(LARGEST_CODE, (2**31 - 1) // (LARGEST_CODE * count))
    slack = 1.001 + 8 * dimension * _EPSILON  # for the rounding of the margin itself
    for q in range(len(values)):
        y, offset = values[q], np.float64(offsets[q])
        largest = _largest(y[:count])
        for i in range(0, count - 1, 2):
            largest = max(largest, abs(np.float64(y[i]) + y[i + 1]))
        scale = max(largest / limit, _LEAST_SCALE)
        error, head_error = _errors(y, scale, book, rounding, weight, weights[q])
        log, fraction = totals[q, LOGS] / 2, totals[q, FRACTIONS] / 2  # each remainder lies between zero and its bound
        middles = (totals[q, OWN], scale, 1.0, 0.0, log, fraction)
        for first, sign, missed in ((UPPER, 1, error), (LOWER, -1, error), (HEAD_UPPER, 1, head_error)):
            margins = (rounding * totals[q, SIZE], 0.0, 0.0, missed, abs(log), fraction)
            for at in range(len(middles)):
                middle, margin = middles[at] * factor, margins[at] * abs(factor) * slack
                if at == 0:
                    middle, margin = middle + offset, margin + rounding * abs(offset) + _TINY
                extras[q, first + at] = middle + sign * margin if abs(middle) + margin < _LARGEST else np.nan
