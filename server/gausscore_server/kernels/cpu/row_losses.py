"""BPR and InfoNCE with their gradients, computed a row at a time while that row is in cache.

Both take exponentials only of numbers up to zero, so nothing overflows, and padding at −inf adds exactly nothing.
"""

import math
from typing import Any

import numpy as np
from numba import boolean, float64

from gausscore_server.kernels.cpu.memory import claim, stack
from gausscore_server.kernels.cpu.rows import Array, row_kernel
from gausscore_server.kernels.cpu.scalars import add, fma, larger
from gausscore_server.kernels.jit import inline, writes

_F = np.float32
_SPAN = 512
_LEAST_FLOAT32, _LEAST_FLOAT64 = 2.0**-126, 2.0**-1022  # the least normal numbers
_ROUNDER = _F(1.5 * 2**23)  # adding it rounds to an integer, which the sum's low bits then hold
_EXP_SERIES = tuple(_F(1 / math.factorial(n)) for n in range(7, -1, -1))
_ARTANH_SERIES = tuple(_F(2 / n) for n in range(13, 0, -2))


@inline
def _polynomial(coefficients: Any, x: Any) -> Any:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


@inline
def _exp(x: Any) -> Any:
    """eˣ for x ≤ 0. The C library's does not vectorise, so float32 takes 2ⁿ times a series, good to 2e-7."""
    if not isinstance(x, np.float32):
        return math.exp(x)
    shifted = fma(x, _F(1 / math.log(2)), _ROUNDER)
    n = shifted - _ROUNDER
    rest = fma(n, _F(0.693359375 - math.log(2)), fma(n, _F(-0.693359375), x))  # the inner product is exact
    power = np.int32((_F(shifted).view(np.int32) + 127) << 23).view(np.float32)
    return _polynomial(_EXP_SERIES, rest) * power if x > _F(-87) else _F(0)


@inline
def _log1p(x: Any) -> Any:
    """ln(1 + x) for x from 0 to 1; in float32, by the series of 2·artanh(x / (2 + x))."""
    if not isinstance(x, np.float32):
        return math.log1p(x)
    z = x / (_F(2) + x)
    return z * _polynomial(_ARTANH_SERIES, z * z)


@inline
def _sum(values: Array) -> float:
    """The sum in float64. It has a loop of its own, as one float64 value would halve the lanes of a float32 loop."""
    total = 0.0
    for j in range(len(values)):
        total = add(total, values[j])
    return total


@inline
def _bpr(scores: Array, positive: int, scale: float, gradient: Array, losses: Array) -> float:
    real, total = scores.dtype.type, 0.0
    anchor, weight = scores[positive], real(scale / (len(scores) - 1))
    for first in range(0, len(scores), _SPAN):
        span, derivatives = scores[first : first + _SPAN], gradient[first : first + _SPAN]
        for j in range(len(span)):
            derivatives[j] = _exp(-abs(span[j] - anchor))
        for j in range(len(span)):  # the CPU pipelines two short loops better than one long loop
            margin, small = span[j] - anchor, derivatives[j]
            losses[j] = (margin if margin > 0 else real(0)) + _log1p(small)
            derivatives[j] = (real(1) if margin > 0 else small) / (real(1) + small) * weight
        if first <= positive < first + _SPAN:
            losses[positive - first] = gradient[positive] = 0
        total += _sum(losses[: len(span)])
    gradient[positive] = -_sum(gradient)
    return total / (len(scores) - 1)


@inline
def _infonce(scores: Array, positive: int, temperature: float, scale: float, gradient: Array) -> float:
    real, best = scores.dtype.type, scores[positive]
    for j in range(len(scores)):
        best = larger(best, scores[j])
    inverse = real(1 / temperature)
    for j in range(len(scores)):
        gradient[j] = _exp((scores[j] - best) * inverse)
    own, gradient[positive] = np.float64(gradient[positive]), 0
    rest = _sum(gradient)
    gradient[positive] = -rest
    weight = real(scale / ((own + rest) * temperature))
    least = real(_LEAST_FLOAT32 if isinstance(weight, np.float32) else _LEAST_FLOAT64)
    for j in range(len(scores)):  # subnormal numbers would make later products many times slower on some CPUs
        gradient[j] = gradient[j] * weight if abs(gradient[j] * weight) >= least else real(0)
    gap = (np.float64(best) - np.float64(scores[positive])) / temperature
    return float(gap + math.log(own + rest)) if gap else math.log1p(rest)


@inline
def _find_positive(scores: Array, marks: Array, columns: Array, row: int) -> int:
    """The column of a row's one positive, or −1 if the row is not valid."""
    infinity, valid, positives, column = scores.dtype.type(np.inf), 0, 1, columns[row] if len(columns) else 0
    for j in range(len(scores)):
        valid += scores[j] < infinity
    if len(marks):
        positives = 0
        for j in range(len(scores)):
            positives += marks[row, j]
            column += j if marks[row, j] else 0
    return column if valid == len(scores) and positives == 1 and scores[column] > -infinity else -1


@row_kernel(lambda real: (boolean, float64, float64, writes(float64), writes(real, 2)))
def row_losses(
    counter: Array,
    run: int,
    scores: Array,
    marks: Array,
    columns: Array,
    is_bpr: bool,
    temperature: float,
    scale: float,
    values: Array,
    gradient: Array,
) -> None:
    """Fill each row's loss, or NaN if it is not valid, and that loss's gradient times `scale`."""
    losses = stack(scores.dtype.type, _SPAN)
    while True:
        first = claim(counter, run)
        if first >= len(scores):
            return
        for row in range(first, min(first + run, len(scores))):
            positive = _find_positive(scores[row], marks, columns, row)
            if positive < 0:
                values[row] = np.nan
            elif is_bpr:
                values[row] = _bpr(scores[row], positive, scale, gradient[row], losses)
            else:
                values[row] = _infonce(scores[row], positive, temperature, scale, gradient[row])
