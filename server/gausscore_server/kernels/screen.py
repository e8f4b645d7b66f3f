"""The screen's compiled arithmetic that both back ends share: rounding rows and queries to bytes, and a score's bounds.

`index.screen.codes` calls it, and docs/screen.md derives it.
"""

from typing import Any

import numpy as np
from numba import float32, float64, int8, int64

from gausscore_server.kernels.cpu.scalars import add
from gausscore_server.kernels.expansion import FRACTIONS, LOGS, OWN, SIZE
from gausscore_server.kernels.interface import Floats
from gausscore_server.kernels.jit import inline, kernel, reads, writes

LARGEST_CODE = 127
EXACT_EXTRAS, ALL_EXTRAS = 3, 5
"""The float32 numbers that a row has beside its codes: their scale, its own terms, its error, and two remainders."""
UPPER, LOWER, PROBE_EXTRAS = 0, 6, 12
"""Where a query's factors for each bound begin: one that stands alone, then one for each of a row's extras."""
CENTRE, UNIT, BALANCE = range(3)
"""The rows of a side's (3, features) profile."""

_EPSILON = 2.0**-24
_LARGEST = 1e14  # no bound overflows float32 while a row's extras and their factors stay below it
_TINY = 1e-21  # more than underflow can then take from a bound, or from the direct kernel's score
_LEAST_SCALE = 1e-30


def exact_bound(fma: Any, dot: Any, row: Any, factors: Any) -> Any:
    """A bound on a score, from its integer product in float32 and a row's first extras; for Numba and Triton.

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


@inline
def _standardise(values: Any, profile: Any, other: Any) -> tuple[float, float]:
    """Turn features or coefficients into x or y, in place.

    Returns the sum of their products with the `other` side's centre, and that of the products' magnitudes.
    """
    total, size, centre, unit = 0.0, 0.0, profile[CENTRE], profile[UNIT]
    for i in range(len(values)):
        total = add(total, (values[i] - centre[i] / 2) * other[i])
        size = add(size, (abs(values[i]) + abs(centre[i]) / 2) * abs(other[i]))
        values[i] = (values[i] - centre[i]) * unit[i]
    return total, size


@inline
def _largest(values: Any) -> Any:
    """The largest magnitude. Floats without their signs order as integers, which compilers compare in vectors."""
    largest = 0
    for i in range(len(values)):
        largest = max(largest, np.float64(values[i]).view(np.int64) & 0x7FFFFFFFFFFFFFFF)
    return np.int64(largest).view(np.float64)


@inline
def _quantise(values: Any, scale: float, balance: Any, rounding: float, codes: Any) -> Any:
    """Round the first values to `codes`, in steps of `scale`. Returns the square of this side's factor of the error."""
    squares, steps, rest = 0.0, 1 / scale, values[len(codes) :]
    for i in range(len(codes)):
        code = np.rint(values[i] * steps)
        codes[i] = np.int32(code) if abs(code) <= LARGEST_CODE else np.int32(0)  # else it is NaN, and so is the error
        miss = abs(values[i] - code * scale) + 2 * rounding * abs(values[i])
        squares = add(squares, miss * miss * balance[i] + (values[i] + code * scale) ** 2 / (4 * balance[i]))
    for i in range(len(rest)):
        squares = add(squares, (rest[i] * (1 + 2 * rounding)) ** 2)
    return squares


_SIDE = (writes(float64, 2), reads(float64, 2), reads(float64, 2), reads(float64), float64, int64)


@kernel(*_SIDE, writes(int8, 2), writes(float32, 2))
def encode_rows(
    features: Any, totals: Any, profile: Any, usual: Any, weight: float, dimension: int, codes: Any, extras: Floats
) -> None:
    """From expanded rows, whose features it overwrites, to their codes and (n, any) extras.

    The margin for rounding a row's own terms is one more pair in Cauchy-Schwarz: a query's `weight`, and the rest here.
    """
    rounding = _rounding(dimension)
    for i in range(len(features)):
        x = features[i]
        central, size = _standardise(x, profile, usual)
        scale = np.float64(np.float32(max(_largest(x[: codes.shape[1]]) / LARGEST_CODE, _LEAST_SCALE)))
        squares = _quantise(x, scale, profile[BALANCE], rounding, codes[i])
        error = np.sqrt(squares + (rounding * (totals[i, SIZE] + size) / weight) ** 2)
        for at, extra in enumerate((scale, totals[i, OWN] + central, error, totals[i, LOGS], totals[i, FRACTIONS])):
            if at < extras.shape[1]:
                extras[i, at] = extra if abs(extra) < _LARGEST else np.nan


@kernel(*_SIDE, float64, reads(float32), writes(int8, 2), writes(float32, 2))
def fill_probes(
    coefficients: Any,
    totals: Any,
    profile: Any,
    centre: Any,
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
    for q in range(len(coefficients)):
        y, offset = coefficients[q], np.float64(offsets[q])
        central, size = _standardise(y, profile, centre)
        largest = _largest(y[:count])
        for i in range(0, count - 1, 2):
            largest = max(largest, abs(y[i] + y[i + 1]))
        scale = max(largest / limit, _LEAST_SCALE)
        error = np.sqrt(_quantise(y, scale, profile[BALANCE], rounding, weights[q]) + weight**2)
        log, fraction = totals[q, LOGS] / 2, totals[q, FRACTIONS] / 2  # each remainder lies between zero and its bound
        middles = (totals[q, OWN] + central, scale, 1.0, 0.0, log, fraction)
        margins = (rounding * (totals[q, SIZE] + size), 0.0, 0.0, error, abs(log), fraction)
        for at in range(LOWER):
            middle, margin = middles[at] * factor, margins[at] * abs(factor) * slack
            if at == 0:
                middle, margin = middle + offset, margin + rounding * abs(offset) + _TINY
            margin = margin if abs(middle) + margin < _LARGEST else np.nan
            extras[q, UPPER + at], extras[q, LOWER + at] = middle + margin, middle - margin
