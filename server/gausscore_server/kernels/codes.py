"""An `Expansion` in integers: rows as int8 codes, queries as int16 probes, and the interval that they give a score.

The product of a code and a probe is exact. The interval around it covers the expansion's remainders, both
quantisations, and every rounding here and in the direct kernel, whose very score it is sure to hold.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import float32, float64, int16, int64
from numpy.typing import NDArray

from gausscore_server.kernels.expansion import Expansion, norm
from gausscore_server.kernels.interface import Floats, Probes, Queries
from gausscore_server.kernels.jit import inline, kernel, reads, writes

ROW_TERMS = 5
_CODED = 3  # features a dimension; more would cost a sieve more than they save
_CODE = 127
_WEIGHT = 16000  # leaves a probe two halves of 7 bits, for hardware that multiplies bytes alone
_EPSILON = 2.0**-24
_TINY = 2.0**-118  # more than underflow takes from a float32, even one that is multiplied by an int32


def interval(fma: Any, dot: Any, row: Any, middle: Any, margin: Any) -> Any:
    """Bounds on a score, from its integer product in float32, a row's terms and a probe's; for Numba and Triton.

    A bound may be NaN, so only a comparison that comes out true settles anything.
    """
    own, log, fraction, size, miss = row
    centre = fma(fraction, middle[4], fma(log, middle[3], fma(own, middle[2], fma(dot, middle[1], middle[0]))))
    radius = fma(fraction, margin[4], fma(log, margin[3], fma(size, margin[2], fma(miss, margin[1], margin[0]))))
    radius = fma(centre, 0.0, radius)  # NaN if the centre has overflowed
    return centre - radius, centre + radius


@dataclass(frozen=True)
class Codebook:
    """Feature i of a row is `centre[i] + step[i] · (code[i] + miss[i])`, with no code past the first `length`.

    What the misses add to a `usual` query's sum joins the row's own terms. What they add beyond that is
    bounded by Cauchy-Schwarz, which `balance` keeps tight by giving both sides the same profile.
    """

    expansion: Expansion
    length: int
    centre: Floats
    step: Floats
    usual: Floats  # a query's coefficients, times `step`
    balance: Floats

    @staticmethod
    @np.errstate(all="ignore")
    def fit(typical: Queries, mean: Floats, variance: Floats) -> "Codebook":
        """From a sample of the rows. A row outside their range is clipped, and its interval widens to match."""
        expansion = Expansion.around(typical, mean, variance)
        features = np.nan_to_num(expansion.rows(mean, variance).factors).clip(-1e30, 1e30)
        length = min(features.shape[1], _CODED * mean.shape[1])
        low, high, coded = features.min(0), features.max(0), np.arange(features.shape[1]) < length
        centre, step = np.where(coded, (low + high) / 2, features.mean(0)), ((high - low) / (2 * _CODE)).clip(1e-30)
        miss = np.where(coded, 0, (features / step).std(0)).clip(12**-0.5, _CODE)  # at least a rounding's
        weights = expansion.queries(typical).factors * step
        harm = miss * (weights.std(0) + np.abs(weights).mean(0) / 8)  # with room for queries that are not typical
        balance = (np.sqrt(harm + harm.mean() / 64) / miss).clip(1e-15, 1e15)
        return Codebook(expansion, length, centre, step, weights.mean(0).astype(np.float32), balance.astype(np.float32))

    @np.errstate(all="ignore")
    def encode(self, mean: Floats, variance: Floats) -> tuple[NDArray[np.int8], Floats]:
        """Rows' codes, (n, length), and their terms, (ROW_TERMS, n)."""
        rows = self.expansion.rows(mean, variance)
        misses = rows.factors
        misses -= self.centre
        misses /= self.step
        codes = np.rint(misses[:, : self.length]).clip(-_CODE, _CODE)
        misses[:, : self.length] -= codes
        own = rows.own + np.einsum("ij,j->i", misses, self.usual)
        misses *= self.balance
        terms = np.stack([own, rows.log_remainder, rows.fraction_remainder, rows.size, norm(misses)])
        return codes.astype(np.int8), terms

    def probe(self, queries: Queries) -> Probes:
        count, dimension = queries.mean.shape
        probes = Probes(np.empty((count, self.length), np.int16), np.empty((count, 10), np.float32))
        book = self.centre, self.step, self.usual, self.balance
        _probe(*self.expansion.queries(queries), queries.factor, queries.offset, dimension, *book, *probes)
        return probes


@inline
def _round(coefficients: Any, step: Floats, weights: Any) -> tuple[float, float]:
    """Fill integer `weights`. Returns their scale, and the most that their rounding adds to a product."""
    limit, largest, missed = min(_WEIGHT, (2**31 - 1) // (_CODE * len(weights))), 1e-200, 0.0
    for i in range(len(weights)):
        largest = max(largest, abs(coefficients[i] * step[i]))
    scale = largest / limit
    for i in range(len(weights)):
        exact = coefficients[i] * step[i]
        weight = np.rint(exact / scale)
        weights[i] = weight if abs(weight) <= limit else 0  # else it is NaN, and so is `missed`
        missed += _CODE * abs(exact - weight * scale)
    return scale, missed


@kernel(
    *(reads(float64, 2), *[reads(float64)] * 4, float64, reads(float32), int64),
    *(*[reads(float32)] * 4, writes(int16, 2), writes(float32, 2)),
)
def _probe(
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
    terms: Floats,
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
            size += abs(coefficient * centre[i]) + _CODE * abs(coefficient * step[i])
            unusual += ((coefficient * step[i] - usual[i]) / balance[i]) ** 2
        unusual = np.sqrt(unusual) + np.sqrt(usual_size) * (2 * rounding + 8 * dimension * _EPSILON)
        log, fraction = logs[q] / 2, fractions[q] / 2  # each remainder lies between zero and its bound
        # For the sum: what stands alone, then what `interval` multiplies by each of its other operands.
        middle = (own[q] + central, scale, 1.0, log, fraction)
        margin = (missed + rounding * size, unusual, rounding, abs(log), fraction)
        for i in range(5):
            alone = np.float64(offset[q]) if i == 0 else 0.0
            terms[q, i] = middle[i] * factor + alone
            terms[q, 5 + i] = margin[i] * (abs(factor) + _TINY) * slack + rounding * abs(alone) + _TINY
