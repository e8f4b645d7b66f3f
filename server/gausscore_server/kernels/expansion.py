"""Each sum of `arithmetic` as a product of row features and query coefficients, with a bounded remainder.

Around typical variances a₀ and b₀, with p = (a − a₀)/(a + b₀), r = (b − b₀)/(a₀ + b), B = 1 − r and z = p·r,

    a + b = (a + b₀)·(1 − z)/B,  so  ln(a + b) = ln(a + b₀) − ln B − z − R,     0 ≤ R ≤ κ·z²/2
                                     1/(a + b) = B·(1 + z + R′)/(a + b₀),       0 ≤ R′ ≤ κ·z²

where κ = max(1, 1/(1 − z)) is at most a factor of the query times a factor of the row. Cauchy–Schwarz then
bounds the remainders' sum over the dimensions by a query's norm times a row's. docs/screen.md has the proof.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba import float32, float64, int64

from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, WEIGHTED
from gausscore_server.kernels.interface import Floats, Queries
from gausscore_server.kernels.jit import inline, kernel, reads, writes

_FEATURES = {DISTANCE: 2, WEIGHTED: 3, FRACTION: 6}  # in each dimension
_FLOOR = 1e-18  # more than underflow can take from a norm or a sum of squares


class Expanded(NamedTuple):
    """One side of the product, for n rows or n queries."""

    factors: Any  # (n, features · d), those that matter most first
    own: Any  # (n,): the terms of this side alone
    size: Any  # (n,): the sum of their magnitudes
    log_remainder: Any  # (n,): times the other side's, a bound on Σ R
    fraction_remainder: Any  # (n,): likewise for what R′ adds


@dataclass(frozen=True)
class Expansion:
    """A form, and the (d,) typical values that it is expanded around. They decide how tight the bounds are."""

    form: int
    centre: Floats  # of the rows' means
    width: Floats  # their variance, γ
    a0: Floats
    b0: Floats

    @staticmethod
    def around(typical: Queries, mean: Floats, variance: Floats) -> "Expansion":
        """From some queries and some rows."""
        centre = np.median(mean, axis=0)
        # Halfway between the usual ends, on a logarithmic scale, keeps the largest |p| and |r| least.
        ends = (np.quantile(values, [0.05, 0.95], axis=0) for values in (typical.a, variance))
        a0, b0 = (np.sqrt(pair).prod(0).astype(np.float32) for pair in ends)
        a0, width = a0.clip(0, 1e30), np.square(mean - centre).mean(0).clip(1e-30, 1e30)
        # With |p| below 1e12, an r whose square underflows leaves no remainder to speak of.
        return Expansion(typical.form, centre, width, a0, np.maximum(b0, a0 * 1e-12).clip(1e-30, 1e30))

    def rows(self, mean: Floats, variance: Floats) -> Expanded:
        """In float32, where each feature is within 16 roundings of its value."""
        mu, zero = mean - self.centre, np.zeros(len(mean), np.float32)
        if self.form == DISTANCE:
            own = (mu * mu + variance).sum(1)
            return Expanded(np.hstack([mu, np.sqrt(variance)]), own, own, zero, zero)
        shifted = self.a0 + variance
        r, ratio, square = (variance - self.b0) / shifted, (self.a0 + self.b0) / shifted, mu * mu
        logs, remainder = np.log(ratio), r * r * _root_kappa(r, self.a0 / self.b0)
        own, size = logs.sum(1), np.abs(logs).sum(1)
        if self.form == WEIGHTED:
            return Expanded(np.hstack([mu, square + variance, r]), own, size, norm(remainder), zero)
        features = [mu * ratio, square * ratio, r]
        features += [feature * r for feature in features]
        fraction = norm(remainder * ratio * (1 + square / self.width))
        return Expanded(np.hstack(features), -own, size, norm(remainder), fraction)

    def queries(self, queries: Queries) -> Expanded:
        """In float64. A remainder's sign is that of its effect on the sum."""
        count, dimension = queries.mean.shape
        factors, sums = np.empty((count, _FEATURES[self.form] * dimension)), np.empty((4, count))
        _expand(self.form, queries.mean, queries.a, queries.w, self.centre, self.width, self.a0, self.b0, factors, sums)
        return Expanded(factors, *sums)


def _root_kappa(x: Any, reach: Any) -> Any:
    """One side's factor of κ, for p or r in [−1/reach, 1]; infinite at the ends, with room for rounding."""
    x = np.maximum(x, -reach * x)
    return 1 / np.sqrt(np.maximum(0.99999 - x * x, 0))


def norm(values: Any) -> Any:
    return np.sqrt(np.einsum("ij,ij->i", values, values)) + _FLOOR


_query_kappa = inline(_root_kappa)


@kernel(int64, *[reads(float32, 2)] * 3, *[reads(float32)] * 4, writes(float64, 2), writes(float64, 2))
def _expand(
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
        total, size, logs, fractions, c = 0.0, _FLOOR, 0.0, 0.0, factors[q]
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
            else:
                own, pull = (m * m + w) / shifted, -2 * m / shifted
                c[j], c[d + j], c[2 * d + j] = pull, 1 / shifted, own * (p - 1) - p
                c[3 * d + j], c[4 * d + j], c[5 * d + j] = pull * p, p / shifted, -own * p
                total += own + log
                fractions += (remainder * (own + width[j] / shifted)) ** 2
            size += own + abs(log) + 1  # rounding a logarithm's argument is an absolute error
            logs += remainder * remainder
        sums[0, q], sums[1, q] = total, size
        sums[2, q] = 0 if form == DISTANCE else (np.sqrt(logs) + _FLOOR) / (2 if form == WEIGHTED else -2)
        sums[3, q] = np.sqrt(fractions) + _FLOOR if form == FRACTION else 0
