"""The screen's compiled arithmetic that both back ends share: preparing queries, and a score's interval.

`index.screen` calls it, and docs/screen.md derives it.
"""

from typing import Any

import numpy as np
from numba import float32, float64, int16, int64

from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, WEIGHTED
from gausscore_server.kernels.interface import Floats
from gausscore_server.kernels.jit import inline, kernel, reads, writes

FLOOR = 1e-18  # more than underflow can take from a norm or a sum of squares
ROW_EXTRAS = 5  # the float32 numbers that a row has beside its codes
LARGEST_CODE = 127
_LARGEST_WEIGHT = 16000  # a weight splits into two halves of 7 bits, for hardware that multiplies bytes alone
_EPSILON = 2.0**-24
_TINY = 2.0**-118  # more than underflow takes from a float32, even one that is multiplied by an int32


def interval(fma: Any, dot: Any, row: Any, middle: Any, margin: Any) -> Any:
    """Bounds on a score, from its integer product in float32, a row's extras and a probe's; for Numba and Triton.

    A bound may be NaN, so only a comparison that comes out true settles anything.
    """
    own, log, fraction, size, miss = row
    centre = fma(fraction, middle[4], fma(log, middle[3], fma(own, middle[2], fma(dot, middle[1], middle[0]))))
    radius = fma(fraction, margin[4], fma(log, margin[3], fma(size, margin[2], fma(miss, margin[1], margin[0]))))
    radius = fma(centre, 0.0, radius)  # NaN if the centre has overflowed
    return centre - radius, centre + radius


def root_kappa(x: Any, reach: Any) -> Any:
    """One side's factor of κ, for p or r in [−1/reach, 1]; infinite at the ends, with a margin for rounding."""
    x = np.maximum(x, -reach * x)
    return 1 / np.sqrt(np.maximum(0.99999 - x * x, 0))


_query_kappa = inline(root_kappa)


@kernel(int64, *[reads(float32, 2)] * 3, *[reads(float32)] * 4, writes(float64, 2), writes(float64, 2))
def expand_queries(
    form: int,
    means: Floats,
    variances: Floats,
    weights: Floats,
    centre: Floats,
    width: Floats,
    a0: Floats,
    b0: Floats,
    factors: Any,
    sums: Any,
) -> None:
    """`Expansion.queries`. It is compiled because an online call waits for it."""
    d = means.shape[1]
    for q in range(len(means)):
        total, size, logs, fractions, c = 0.0, FLOOR, 0.0, 0.0, factors[q]
        for j in range(d):
            m, a, w = np.float64(means[q, j]) - centre[j], np.float64(variances[q, j]), np.float64(weights[q, j])
            if form == DISTANCE:
                c[j], c[d + j] = -2 * m, -2 * a
                total, size = total + m * m + a * a, size + m * m + a * a
                continue
            shifted = a + b0[j]
            p, log = (a - a0[j]) / shifted, np.log(shifted)
            remainder = p * p * _query_kappa(p, b0[j] / max(np.float64(a0[j]), 1e-100))
            if form == WEIGHTED:
                own = w * m * m
                c[j], c[d + j], c[2 * d + j] = -2 * w * m, w, p
                total += own - log
            elif form == FRACTION:
                own, pull = (m * m + w) / shifted, -2 * m / shifted
                c[j], c[d + j], c[2 * d + j] = pull, 1 / shifted, own * (p - 1) - p
                c[3 * d + j], c[4 * d + j], c[5 * d + j] = pull * p, p / shifted, -own * p
                total += own + log
                fractions += (remainder * (own + width[j] / shifted)) ** 2
            else:
                raise ValueError("unknown form")
            size += own + abs(log) + 1  # rounding a logarithm's argument is an absolute error
            logs += remainder * remainder
        sums[0, q], sums[1, q] = total, size
        sums[2, q] = 0 if form == DISTANCE else (np.sqrt(logs) + FLOOR) / (2 if form == WEIGHTED else -2)
        sums[3, q] = np.sqrt(fractions) + FLOOR if form == FRACTION else 0


@inline
def _round(coefficients: Any, step: Floats, weights: Any) -> tuple[float, float]:
    """Fill integer `weights`. Returns their scale, and the most that their rounding adds to a product."""
    limit, largest, missed = min(_LARGEST_WEIGHT, (2**31 - 1) // (LARGEST_CODE * len(weights))), 1e-200, 0.0
    for i in range(len(weights)):
        largest = max(largest, abs(coefficients[i] * step[i]))
    scale = largest / limit
    for i in range(len(weights)):
        exact = coefficients[i] * step[i]
        weight = np.rint(exact / scale)
        weights[i] = weight if abs(weight) <= limit else 0  # else it is NaN, and so is `missed`
        missed += LARGEST_CODE * abs(exact - weight * scale)
    return scale, missed


@kernel(
    *(reads(float64, 2), *[reads(float64)] * 4, float64, reads(float32), int64),
    *(*[reads(float32)] * 4, writes(int16, 2), writes(float32, 2)),
)
def fill_probes(
    factors: Any,
    own: Any,
    sizes: Any,
    logs: Any,
    fractions: Any,
    factor: float,
    offset: Floats,
    dimension: int,
    centre: Floats,
    step: Floats,
    usual: Floats,
    balance: Floats,
    weights: Any,
    extras: Floats,
) -> None:
    """From `Expanded` queries and a codebook, to `Probes`."""
    rounding = (384 + dimension / 32) * _EPSILON  # of all float32 arithmetic, relative to the terms' magnitudes
    slack = 1.001 + 8 * dimension * _EPSILON  # for the rounding of the margin itself
    usual_size = 1e-36  # squared; times a row's misses, a bound on what they have added to its own terms
    for i in range(len(usual)):
        usual_size += (np.float64(usual[i]) / balance[i]) ** 2
    for q, row in enumerate(factors):
        scale, missed = _round(row, step, weights[q])
        central, size, unusual = 0.0, sizes[q], 0.0
        for i, coefficient in enumerate(row):
            central += coefficient * centre[i]
            size += abs(coefficient * centre[i]) + LARGEST_CODE * abs(coefficient * step[i])
            unusual += ((coefficient * step[i] - usual[i]) / balance[i]) ** 2
        unusual = np.sqrt(unusual) + np.sqrt(usual_size) * (2 * rounding + 8 * dimension * _EPSILON)
        log, fraction = logs[q] / 2, fractions[q] / 2  # each remainder lies between zero and its bound
        # For the sum: what stands alone, then what `interval` multiplies by each of its other operands.
        middle = (own[q] + central, scale, 1.0, log, fraction)
        margin = (missed + rounding * size, unusual, rounding, abs(log), fraction)
        for i in range(5):
            alone = np.float64(offset[q]) if i == 0 else 0.0
            extras[q, i] = middle[i] * factor + alone
            extras[q, 5 + i] = margin[i] * (abs(factor) + _TINY) * slack + rounding * abs(alone) + _TINY
