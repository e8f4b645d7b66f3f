"""The screen's expansion of each sum into a query's coefficients times a row's features, in float64.

`index.screen.expansion` calls these kernels. docs/screen.md derives them, and defines their symbols.
"""

from typing import Any

import numpy as np
from numba import boolean, float32, float64, int64

from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, WEIGHTED
from gausscore_server.kernels.cpu.scalars import add
from gausscore_server.kernels.interface import Floats
from gausscore_server.kernels.jit import inline, kernel, reads, writes

OWN, SIZE, LOGS, FRACTIONS, SUMS = range(5)
"""A side's sums: its own terms, their magnitudes, and its factor of the bounds on Σ R and on what R′ adds."""

_SIGNATURE = (int64, boolean, *[reads(float32, 2)] * 3, *[reads(float64)] * 4, *[writes(float64, 2)] * 2)


@inline
def _remainder(x: float, reach: float) -> Any:
    """u or v, from p or r in [−1/reach, 1]. It is infinite at the ends, with a margin for rounding."""
    far = max(x, -reach * x)
    return x * x / np.sqrt(max(0.99999 - far * far, 0.0))


@kernel(*_SIGNATURE)
def expand_queries(
    form: int,
    is_exact: bool,
    means: Floats,
    variances: Floats,
    weights: Floats,
    centre: Any,
    width: Any,
    a0: Any,
    b0: Any,
    coefficients: Any,
    totals: Any,
) -> None:
    """A remainder's sign is that of its effect on the sum. A query that an exact expansion misses gets NaN."""
    d = means.shape[1]
    for q in range(len(means)):
        total, size, logs, fractions, c = 0.0, 0.0, 0.0, 0.0, coefficients[q]
        for j in range(d):
            m, a, w = means[q, j] - centre[j], np.float64(variances[q, j]), np.float64(weights[q, j])
            if form == DISTANCE:
                c[j], c[d + j] = -2 * m, -2 * a
                total, size = total + m * m + a * a, size + m * m + a * a
                continue
            shifted = a + b0[j]
            p = (a - a0[j]) / shifted
            if is_exact:
                log, remainder = 0.0 if p == 0 else np.nan, 0.0
            else:
                log, remainder = np.log(shifted / (a0[j] + b0[j])), _remainder(p, b0[j] / max(a0[j], 1e-100))
            if form == WEIGHTED:
                own = w * m * m
                c[j], c[d + j] = -2 * w * m, w
                if not is_exact:
                    c[2 * d + j] = p
                total += own - log
            elif form == FRACTION:
                own, pull = (m * m + w) / shifted, -2 * m / shifted
                c[j], c[d + j] = pull, own * (p - 1) - p
                if not is_exact:
                    c[2 * d + j], c[3 * d + j] = -p / (a0[j] + b0[j]), pull * p
                    c[4 * d + j], c[5 * d + j] = -own * p, -p * p / (a0[j] + b0[j])
                total += own + log
                fractions += (remainder * (own + width[j] / shifted)) ** 2
            else:
                raise ValueError("unknown form")
            size += own + abs(log) + 1  # rounding a logarithm's argument is an absolute error
            logs += remainder * remainder
        totals[q, OWN], totals[q, SIZE] = total, size
        totals[q, LOGS], totals[q, FRACTIONS] = np.sqrt(logs) / (2 if form == WEIGHTED else -2), np.sqrt(fractions)


@inline
def _expand_row(form: Any, is_exact: Any, row: Any, typical: Any, f: Any, totals: Any) -> None:
    """`form` and `is_exact` are constants, so that each of their loops is compiled to vector instructions."""
    (mean, variance, logarithms), (centre, width, a0, b0) = row, typical
    d, total, size, logs, fractions = len(mean), 0.0, 0.0, 0.0, 0.0
    first, second, third, fourth, fifth, sixth = f[:d], f[d:], f[2 * d :], f[3 * d :], f[4 * d :], f[5 * d :]
    for j in range(d):
        mu, b = mean[j] - centre[j], np.float64(variance[j])
        precision, log = 1 / (a0[j] + b), logarithms[j]
        r, ratio = (b - b0[j]) * precision, (a0[j] + b0[j]) * precision
        remainder = 0.0 if is_exact else _remainder(r, a0[j] / b0[j])
        if form == DISTANCE:
            first[j], second[j], own, log = mu, np.sqrt(b), mu * mu + b, 0.0
        elif form == WEIGHTED:
            first[j], second[j], own, log = mu, mu * mu + b, 0.0, -log
        else:
            first[j], second[j], own = mu * ratio, r, mu * mu * precision
            fractions = add(fractions, 0.0 if is_exact else (remainder * ratio * (1 + mu * mu / width[j])) ** 2)
        if not is_exact:
            third[j] = r if form == WEIGHTED else mu * mu * ratio
        total, size, logs = add(total, own + log), add(size, own + abs(log)), add(logs, remainder * remainder)
    if form == FRACTION and not is_exact:
        for j in range(d):
            fourth[j], fifth[j], sixth[j] = first[j] * second[j], second[j] * second[j], third[j] * second[j]
        for j in range(d):
            third[j] = first[j] * first[j]
    totals[OWN], totals[SIZE], totals[LOGS], totals[FRACTIONS] = total, size, np.sqrt(logs), np.sqrt(fractions)


@kernel(*_SIGNATURE)
def expand_rows(
    form: int,
    is_exact: bool,
    means: Floats,
    variances: Floats,
    logarithms: Floats,
    centre: Any,
    width: Any,
    a0: Any,
    b0: Any,
    features: Any,
    totals: Any,
) -> None:
    """`logarithms` are those of a₀ + b, which NumPy takes faster than a compiled loop does."""
    for i in range(len(means)):
        rest = (means[i], variances[i], logarithms[i]), (centre, width, a0, b0), features[i], totals[i]
        if form == DISTANCE:
            _expand_row(np.int64(DISTANCE), np.bool_(True), *rest)
        elif form == WEIGHTED and is_exact:
            _expand_row(np.int64(WEIGHTED), np.bool_(True), *rest)
        elif form == WEIGHTED:
            _expand_row(np.int64(WEIGHTED), np.bool_(False), *rest)
        elif form == FRACTION and is_exact:
            _expand_row(np.int64(FRACTION), np.bool_(True), *rest)
        elif form == FRACTION:
            _expand_row(np.int64(FRACTION), np.bool_(False), *rest)
        else:
            raise ValueError("unknown form")
