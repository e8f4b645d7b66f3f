"""An `Expansion` in integers: rows as int8 codes, queries as int16 probes, and the interval that they give a score.

The product of a code and a probe is exact. The interval around it covers the expansion's remainders, both
quantisations, and every rounding here and in the direct kernel, whose very score it is sure to hold.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels.expansion import Expansion, norm
from gausscore_server.kernels.interface import Floats, Probes, Queries

ROW_TERMS = 5
_CODE = 127
_WEIGHT = 16000  # leaves a probe two halves of 7 bits, for hardware that multiplies bytes alone
_SLACK = 1.001  # covers the rounding of the bounds themselves


def interval(fma: Any, dot: Any, row: Any, query: Any) -> Any:
    """Bounds on a score, from its integer product in float32, a row's terms and a probe's; for Numba and Triton.

    A bound may be NaN, so only a comparison that comes out true settles anything.
    """
    own, log, fraction, size, miss = row
    scale, base, factor, log_middle, fraction_middle, margin, log_margin, fraction_margin, size_margin, miss_margin = (
        query
    )
    middle = fma(fraction, fraction_middle, fma(log, log_middle, fma(own, factor, fma(dot, scale, base))))
    margin = fma(
        fraction, fraction_margin, fma(log, log_margin, fma(size, size_margin, fma(miss, miss_margin, margin)))
    )
    return middle - margin, middle + margin


@dataclass(frozen=True)
class Codebook:
    """Feature i of a row is about `centre[i] + step[i] · code[i]`."""

    expansion: Expansion
    centre: Floats
    step: Floats

    @staticmethod
    @np.errstate(all="ignore")
    def fit(typical: Queries, mean: Floats, variance: Floats) -> "Codebook":
        """From a sample of the rows. A row outside their range is clipped, and its interval widens to match."""
        expansion = Expansion.around(typical, mean, variance)
        features = np.nan_to_num(expansion.rows(mean, variance).factors).clip(-1e37, 1e37)
        low, high = features.min(0), features.max(0)
        return Codebook(expansion, (low + high) / 2, np.maximum((high - low) / (2 * _CODE), np.float32(1e-30)))

    @np.errstate(all="ignore")
    def encode(self, mean: Floats, variance: Floats) -> tuple[NDArray[np.int8], Floats]:
        """Rows' codes, (n, features), and their terms, (ROW_TERMS, n)."""
        rows = self.expansion.rows(mean, variance)
        exact = rows.factors
        exact -= self.centre
        exact /= self.step
        codes = np.rint(exact).clip(-_CODE, _CODE)
        exact -= codes
        terms = np.stack([rows.own, rows.log_remainder, rows.fraction_remainder, rows.size, norm(exact)])
        return codes.astype(np.int8), terms

    @np.errstate(all="ignore")
    def probe(self, queries: Queries) -> Probes:
        expanded, factor, size = self.expansion.queries(queries), queries.factor, abs(queries.factor)
        exact, dimension = expanded.factors * self.step, queries.mean.shape[1]
        magnitudes = np.abs(exact)
        scale = magnitudes.max(1, initial=1e-30) / min(_WEIGHT, (2**31 - 1) // (_CODE * len(self.step)))
        weights = np.rint(exact / scale[:, None])
        rounding = (384 + dimension / 32) * 2.0**-24
        total = expanded.size + dimension + np.einsum("ij,j->i", magnitudes, _CODE + np.abs(self.centre / self.step))
        missed = _CODE * np.abs(exact - weights * scale[:, None]).sum(1)
        log, fraction = expanded.log_remainder / 2, expanded.fraction_remainder / 2
        terms = np.empty((10, len(scale)))
        terms[:5] = (
            scale,
            expanded.own + np.einsum("ij,j->i", expanded.factors, self.centre),
            1 + 0 * scale,
            log,
            fraction,
        )
        terms[5:] = missed + rounding * total, np.abs(log), fraction, rounding + 0 * scale, norm(exact)
        terms[:5] *= factor
        terms[5:] *= size * _SLACK
        terms[1] += queries.offset
        terms[5] += rounding * np.abs(queries.offset) + 2.0**-149 * 2**31  # the scale may underflow in float32
        return Probes(weights.astype(np.int16), terms.T.astype(np.float32, order="C"))
