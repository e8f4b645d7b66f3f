"""Each sum of `arithmetic` as a product of row features and query coefficients, with a bounded remainder.

docs/screen.md derives the features and the bounds, and defines the symbols used here.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, WEIGHTED
from gausscore_server.kernels.interface import Floats, Queries
from gausscore_server.kernels.screen import FLOOR, expand_queries, root_kappa

_FEATURES = {DISTANCE: 2, WEIGHTED: 3, FRACTION: 6}  # in each dimension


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
        # With |p| below 1e12, an r whose square underflows leaves a negligible remainder.
        return Expansion(typical.form, centre, width, a0, np.maximum(b0, a0 * 1e-12).clip(1e-30, 1e30))

    def rows(self, mean: Floats, variance: Floats) -> Expanded:
        """In float32, where each feature is within 16 roundings of its value."""
        mu, zero = mean - self.centre, np.zeros(len(mean), np.float32)
        if self.form == DISTANCE:
            own = (mu * mu + variance).sum(1)
            return Expanded(np.hstack([mu, np.sqrt(variance)]), own, own, zero, zero)
        shifted = self.a0 + variance
        r, ratio, square = (variance - self.b0) / shifted, (self.a0 + self.b0) / shifted, mu * mu
        logs, remainder = np.log(ratio), r * r * root_kappa(r, self.a0 / self.b0)
        own, size = logs.sum(1), np.abs(logs).sum(1)
        if self.form == WEIGHTED:
            return Expanded(np.hstack([mu, square + variance, r]), own, size, norm(remainder), zero)
        if self.form != FRACTION:
            raise ValueError("unknown form")
        features = [mu * ratio, square * ratio, r]
        features += [feature * r for feature in features]
        fraction = norm(remainder * ratio * (1 + square / self.width))
        return Expanded(np.hstack(features), -own, size, norm(remainder), fraction)

    def queries(self, queries: Queries) -> Expanded:
        """In float64. A remainder's sign is that of its effect on the sum."""
        count, dimension = queries.mean.shape
        factors, sums = np.empty((count, _FEATURES[self.form] * dimension)), np.empty((4, count))
        typical = self.centre, self.width, self.a0, self.b0
        expand_queries(self.form, queries.mean, queries.a, queries.w, *typical, factors, sums)
        return Expanded(factors, *sums)


def norm(values: Any) -> Any:
    return np.sqrt(np.einsum("ij,ij->i", values, values)) + FLOOR
