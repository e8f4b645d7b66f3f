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

from gausscore_server.kernels.arithmetic import DISTANCE, WEIGHTED
from gausscore_server.kernels.interface import Floats, Queries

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
        m, a, w = queries.mean - self.centre.astype(np.float64), queries.a.astype(np.float64), queries.w
        zero = np.zeros(len(m))
        if self.form == DISTANCE:
            own = (m * m + a * a).sum(1)
            return Expanded(np.hstack([-2 * m, -2 * a]), own, own + _FLOOR, zero, zero)
        shifted = a + self.b0
        p, logs = (a - self.a0) / shifted, np.log(shifted)
        log_size = np.abs(logs) + 1  # rounding a logarithm's argument is an absolute error
        remainder = p * p * _root_kappa(p, self.b0 / np.maximum(self.a0, 1e-100, dtype=np.float64))
        if self.form == WEIGHTED:
            pull = w * m
            own, factors = pull * m, np.hstack([-2 * pull, w, p])
            return Expanded(factors, (own - logs).sum(1), (own + log_size).sum(1), norm(remainder) / 2, zero)
        own, pull = (m * m + w) / shifted, -2 * m / shifted
        factors = np.hstack([pull, 1 / shifted, own * (p - 1) - p, pull * p, p / shifted, -own * p])
        fraction = norm(remainder * (own + self.width / shifted))
        return Expanded(factors, (own + logs).sum(1), (own + log_size).sum(1), -norm(remainder) / 2, fraction)


def _root_kappa(x: Any, reach: Any) -> Any:
    """One side's factor of κ, for p or r in [−1/reach, 1]; infinite at the ends, with room for rounding."""
    x = np.maximum(x, -reach * x)
    return 1 / np.sqrt(np.maximum(0.99999 - x * x, 0))


def norm(values: Any) -> Any:
    return np.sqrt(np.einsum("ij,ij->i", values, values)) + _FLOOR
