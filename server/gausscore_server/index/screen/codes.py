"""An `Expansion` in bytes: rows as int8 codes, queries as int8 probes, and the bounds that they give a score.

The product of a code and a probe is exact. The bounds around it cover the expansion's remainders, both
quantisations, and every rounding here and in the direct kernel, so they always hold that kernel's score.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gausscore_server.index.screen.expansion import Doubles, Expanded, Expansion
from gausscore_server.kernels import screen
from gausscore_server.kernels.cpu import matmul
from gausscore_server.kernels.interface import Floats, Queries
from gausscore_server.kernels.scan import Pace
from gausscore_server.ops.steps import parts

_CODED = 4  # features with a code in each dimension; more would cost more than they save
_MOST_ROTATED = 512  # features; a rotation's cost grows as their square
_HEAD_SHARE, _HEAD_STEP = 0.9, 4  # the head has this share of the variance, and a multiple of this many codes
_ERROR_FACTOR = 3  # the place, among a bound's factors, of the one that multiplies a row's error
_ENCODED_AT_ONCE = 1 << 15  # values; their features stay in the cache


class Probes(NamedTuple):
    """Q queries, prepared for a table of codes."""

    weights: NDArray[np.int8]  # (Q, codes)
    extras: Floats  # (Q, PROBE_EXTRAS)


class Side(NamedTuple):
    """How to standardise rows' features or queries' coefficients: subtract `centre`, then multiply by `unit`."""

    centre: Doubles
    unit: Doubles

    def standardise(self, expanded: Expanded, other: "Side") -> Floats:
        """The values that are left to multiply. What the centres contribute is added to `expanded.sums`."""
        values = np.empty(expanded.factors.shape, np.float32)
        screen.standardise(expanded.factors, *self, other.centre, expanded.sums, values)
        return values


@dataclass(frozen=True)
class Codebook:
    """Both sides are standardised and perhaps rotated. Then the first `length` values of each get a byte.

    The first `head` of those give a looser bound by themselves. The bounds are true whatever `fit` has chosen.
    """

    expansion: Expansion
    rows: Side
    queries: Side
    rotation: Floats | None  # orthogonal
    length: int
    head: int
    balance: Doubles  # each value's usual size, over what its code misses
    weight: float  # a query's factor of the margin for rounding a row's own terms

    @staticmethod
    @np.errstate(all="ignore")
    def fit(typical: Queries, mean: Floats, variance: Floats, *, has_head: bool = False) -> "Codebook":
        """From a sample of the rows. Without `has_head`, nothing is rotated, and the head is all the codes."""
        expansion = Expansion.around(typical, mean, variance)
        features, coefficients = expansion.rows(mean, variance), expansion.queries(typical)
        centre, row_spread = _centre_and_spread(features.factors)
        usual, query_spread = _centre_and_spread(coefficients.factors)
        # The floors leave room for rows and queries that differ where the samples do not.
        row_spread = np.maximum(row_spread, np.abs(centre) / 1024 + 1e-100)
        importance = row_spread * (query_spread + np.abs(usual) / 8)
        spread = np.sqrt(np.maximum(importance, importance.mean() / 256 + 1e-20))  # of both sides, once standardised
        rows, queries = Side(centre, spread / row_spread), Side(usual, row_spread / spread)
        rotation, length = None, min(len(spread), _CODED * mean.shape[1])
        head = length
        if has_head and len(spread) <= _MOST_ROTATED:
            samples = rows.standardise(features, queries), queries.standardise(coefficients, rows)
            rotation, head, shares = _principal_axes(samples, length)
            spread = np.sqrt(shares) * np.linalg.norm(spread)
        miss = 3 * np.mean(spread[:head] ** 4) ** 0.25 / screen.LARGEST_CODE / 12**0.5
        balance = np.maximum(spread / miss, 1)[:length]
        weight = float(np.sqrt(np.sum(spread[:length] ** 2 / balance))) / 4  # of a usual query's error
        return Codebook(expansion, rows, queries, rotation, length, head, balance, weight)

    @property
    def extras(self) -> int:
        """How many float32 numbers a row has beside its codes."""
        return screen.EXACT_EXTRAS if self.expansion.is_exact else screen.ALL_EXTRAS

    def encode(self, mean: Floats, variance: Floats) -> tuple[NDArray[np.int8], Floats]:
        """Rows' codes, (n, length), and their extras, (n, extras)."""
        count, dimension = mean.shape
        codes, extras = np.empty((count, self.length), np.int8), np.empty((count, self.extras), np.float32)
        for part in parts(count, _ENCODED_AT_ONCE // dimension):
            operands = self._operands(self.expansion.rows(mean[part], variance[part]), self.rows, self.queries)
            screen.encode_rows(*operands, dimension, codes[part], extras[part])
        return codes, extras

    def probe(self, queries: Queries) -> Probes:
        count, dimension = queries.mean.shape
        probes = Probes(np.empty((count, self.length), np.int8), np.empty((count, screen.PROBE_EXTRAS), np.float32))
        operands = self._operands(self.expansion.queries(queries), self.queries, self.rows)
        screen.fill_probes(*operands, dimension, queries.factor, queries.offset, *probes)
        return probes

    def likely(self, probes: Probes, errors: float) -> Probes:
        """Probes whose head's bound is no longer sure to hold, but allows for so many standard errors of the rest.

        The sure bound allows for a row whose other n values point exactly along the query's, which is √n such errors.
        """
        extras = probes.extras.copy()
        extras[:, screen.HEAD_UPPER + _ERROR_FACTOR] *= errors / max(errors, (self.length - self.head) ** 0.5)
        return Probes(probes.weights, extras)

    def _operands(self, expanded: Expanded, side: Side, other: Side) -> tuple[Floats, Doubles, Any, float]:
        """What both sides' kernels take first. The drift is the most that rotating in float32 adds to the error."""
        values, drift = side.standardise(expanded, other), 0.0
        if self.rotation is not None:
            standard, values, drift = values, np.empty_like(values), 3 * (len(self.rotation) + 2) ** 1.5 * 2.0**-24
            matmul.multiply(standard, self.rotation, values, Pace(is_shared=True))  # a build leaves a core to queries
        return values, expanded.sums, (self.balance, self.head, drift), self.weight


def _centre_and_spread(values: Doubles) -> tuple[Doubles, Doubles]:
    """Each column's mean and standard deviation, without its highest and lowest 1%."""
    cut = len(values) // 100
    kept = np.sort(np.nan_to_num(values).clip(-1e60, 1e60).T)[:, cut : len(values) - cut]
    return kept.mean(1), kept.std(1)


def _principal_axes(samples: tuple[Floats, Floats], length: int) -> tuple[Floats, int, Doubles]:
    """A rotation that gathers most of both sides' variance in a head, that head's length, and each axis's share."""
    covariance = np.eye(samples[0].shape[1]) * 1e-9
    for values in samples:
        # Directions alone count, so that an outlier weighs no more than another row.
        directions = np.nan_to_num(values / np.linalg.norm(values.astype(np.float64), axis=1, keepdims=True))
        covariance += directions.T @ directions / len(values)
    variances, axes = np.linalg.eigh(covariance)
    shares, axes = variances[::-1] / variances.sum(), axes[:, ::-1]
    head = min(length, int(shares.cumsum().searchsorted(_HEAD_SHARE) // _HEAD_STEP + 1) * _HEAD_STEP)
    # The codes of a row share one scale, so the head's axes are mixed until they are alike in size.
    axes[:, :head] = axes[:, :head] @ np.linalg.qr(np.random.default_rng(0).normal(size=(head, head)))[0]
    shares[:head] = shares[:head].mean()
    return np.ascontiguousarray(axes, np.float32), head, shares
