"""An `Expansion` in integers: rows as int8 codes, queries as int16 probes, and the interval that they give a score.

The product of a code and a probe is exact. The interval around it covers the expansion's remainders, both
quantisations, and every rounding here and in the direct kernel, so it always holds that kernel's score.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gausscore_server.index.screen.expansion import Expansion, norm
from gausscore_server.kernels.interface import Floats, Queries
from gausscore_server.kernels.screen import LARGEST_CODE, fill_probes

_CODED = 3  # features with a code in each dimension; more would cost more than they save


class Probes(NamedTuple):
    """Q queries, prepared for a table of codes."""

    weights: NDArray[np.int16]  # (Q, features)
    extras: Floats  # (Q, 10): the `middle` and then the `margin` that `interval` takes


@dataclass(frozen=True)
class Codebook:
    """Feature i of a row is `centre[i] + step[i] · (code[i] + miss[i])`, with no code past the first `length`.

    What the misses add to a `usual` query's sum joins the row's own extras. What they add beyond that is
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
        centre = np.where(coded, (low + high) / 2, features.mean(0))
        step = ((high - low) / (2 * LARGEST_CODE)).clip(1e-30)
        miss = np.where(coded, 0, (features / step).std(0)).clip(12**-0.5, LARGEST_CODE)  # at least a rounding's
        weights = expansion.queries(typical).factors * step
        errors = miss * (weights.std(0) + np.abs(weights).mean(0) / 8)  # plus a margin for untypical queries
        balance = (np.sqrt(errors + errors.mean() / 64) / miss).clip(1e-15, 1e15)
        return Codebook(expansion, length, centre, step, weights.mean(0).astype(np.float32), balance.astype(np.float32))

    @np.errstate(all="ignore")
    def encode(self, mean: Floats, variance: Floats) -> tuple[NDArray[np.int8], Floats]:
        """Rows' codes, (n, length), and their extras, (ROW_EXTRAS, n)."""
        rows = self.expansion.rows(mean, variance)
        misses = rows.factors
        misses -= self.centre
        misses /= self.step
        codes = np.rint(misses[:, : self.length]).clip(-LARGEST_CODE, LARGEST_CODE)
        misses[:, : self.length] -= codes
        own = rows.own + np.einsum("ij,j->i", misses, self.usual)
        misses *= self.balance
        extras = np.stack([own, rows.log_remainder, rows.fraction_remainder, rows.size, norm(misses)])
        return codes.astype(np.int8), extras

    def probe(self, queries: Queries) -> Probes:
        count, dimension = queries.mean.shape
        probes = Probes(np.empty((count, self.length), np.int16), np.empty((count, 10), np.float32))
        book = self.centre, self.step, self.usual, self.balance
        fill_probes(*self.expansion.queries(queries), queries.factor, queries.offset, dimension, *book, *probes)
        return probes
