"""An `Expansion` in bytes: rows as int8 codes, queries as int8 probes, and the bounds that they give a score.

The product of a code and a probe is exact. The bounds around it cover the expansion's remainders, both
quantisations, and every rounding here and in the direct kernel, so they always hold that kernel's score.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gausscore_server.index.screen.expansion import Doubles, Expansion
from gausscore_server.kernels.interface import Floats, Queries
from gausscore_server.kernels.screen import (
    ALL_EXTRAS,
    CENTRE,
    EXACT_EXTRAS,
    LARGEST_CODE,
    PROBE_EXTRAS,
    encode_rows,
    fill_probes,
)
from gausscore_server.ops.steps import parts

_CODED = 4  # features with a code in each dimension; more would cost more than they save
_ENCODED_AT_ONCE = 1 << 15  # values; their features stay in the cache


class Probes(NamedTuple):
    """Q queries, prepared for a table of codes."""

    weights: NDArray[np.int8]  # (Q, codes)
    extras: Floats  # (Q, PROBE_EXTRAS): the factors of the upper bound, then those of the lower


@dataclass(frozen=True)
class Codebook:
    """How to standardise a row's features and a query's coefficients, of which the first `length` get a byte each.

    Any values would give true bounds. `fit` makes them tight, by giving both sides the same profile.
    """

    expansion: Expansion
    length: int
    rows: Doubles  # (3, features): CENTRE, UNIT and BALANCE
    queries: Doubles
    weight: float  # a query's factor of the margin for rounding a row's own terms

    @staticmethod
    @np.errstate(all="ignore")
    def fit(typical: Queries, mean: Floats, variance: Floats) -> "Codebook":
        """From a sample of the rows."""
        expansion = Expansion.around(typical, mean, variance)
        centre, row_spread = _centre_and_spread(expansion.rows(mean, variance).factors)
        usual, query_spread = _centre_and_spread(expansion.queries(typical).factors)
        # The floors leave room for rows and queries that differ where the samples do not.
        row_spread = np.maximum(row_spread, np.abs(centre) / 1024 + 1e-100)
        query_spread += np.abs(usual) / 8
        importance = row_spread * query_spread
        spread = np.sqrt(np.maximum(importance, importance.mean() / 256 + 1e-20))  # of both sides, once standardised
        length = min(len(spread), _CODED * mean.shape[1])
        step = 3 * np.mean(spread[:length] ** 4) ** 0.25 / LARGEST_CODE
        balance = np.maximum(spread / step * 12**0.5, 1)  # a value's size, over what its code misses
        rows, queries = (
            np.stack([centre, spread / row_spread, balance]),
            np.stack([usual, row_spread / spread, balance]),
        )
        return Codebook(expansion, length, rows, queries, float(np.sqrt(np.sum((spread**2 / balance)[:length]))) / 4)

    @property
    def extras(self) -> int:
        """How many float32 numbers a row has beside its codes."""
        return EXACT_EXTRAS if self.expansion.is_exact else ALL_EXTRAS

    def encode(self, mean: Floats, variance: Floats) -> tuple[NDArray[np.int8], Floats]:
        """Rows' codes, (n, length), and their extras, (n, extras)."""
        count, dimension = mean.shape
        codes, extras = np.empty((count, self.length), np.int8), np.empty((count, self.extras), np.float32)
        side = self.rows, self.queries[CENTRE], self.weight, dimension
        for part in parts(count, max(1, _ENCODED_AT_ONCE // dimension)):
            encode_rows(*self.expansion.rows(mean[part], variance[part]), *side, codes[part], extras[part])
        return codes, extras

    def probe(self, queries: Queries) -> Probes:
        count, dimension = queries.mean.shape
        probes = Probes(np.empty((count, self.length), np.int8), np.empty((count, PROBE_EXTRAS), np.float32))
        side = self.queries, self.rows[CENTRE], self.weight, dimension
        fill_probes(*self.expansion.queries(queries), *side, queries.factor, queries.offset, *probes)
        return probes


def _centre_and_spread(values: Doubles) -> tuple[Doubles, Doubles]:
    """Each column's mean and standard deviation, without its highest and lowest 1%."""
    cut = len(values) // 100
    kept = np.sort(np.nan_to_num(values).clip(-1e60, 1e60).T)[:, cut : len(values) - cut]
    return kept.mean(1), kept.std(1)
