"""Each sum of `arithmetic` as a product of row features and query coefficients, with a bounded remainder.

docs/screen.md derives the features and the bounds, and defines the symbols used here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, WEIGHTED
from gausscore_server.kernels.expansion import SUMS, expand_queries, expand_rows
from gausscore_server.kernels.interface import Floats, Queries

Doubles: TypeAlias = NDArray[np.float64]
_EXACT_FEATURES, _FEATURES = 2, {WEIGHTED: 3, FRACTION: 6}  # in each dimension


class Expanded(NamedTuple):
    """One side of the product, for n rows or n queries."""

    factors: Doubles  # (n, features · d), those that matter most first
    sums: Doubles  # (n, SUMS)


@dataclass(frozen=True)
class Expansion:
    """A form, and the (d,) typical values that it is expanded around. They decide how tight the bounds are."""

    form: int
    is_exact: bool
    """Whether it has no remainder. That takes DISTANCE, or queries with a = 0, such as those of pair KL."""
    centre: Doubles  # of the rows' means
    width: Doubles  # their variance, γ
    a0: Doubles
    b0: Doubles

    @staticmethod
    def around(typical: Queries, mean: Floats, variance: Floats) -> "Expansion":
        """From some queries and some rows."""
        centre = np.median(mean.astype(np.float64), axis=0)
        # Halfway between the usual ends, on a logarithmic scale, keeps the largest |p| and |r| least.
        ends = (np.quantile(values, [0.05, 0.95], axis=0) for values in (typical.a, variance))
        a0, b0 = (np.sqrt(pair).prod(0).clip(0, 1e30).astype(np.float32).astype(np.float64) for pair in ends)
        width = np.quantile(np.square(mean - centre), 0.7, axis=0).clip(1e-30)  # the variance, were they normal
        is_exact = typical.form == DISTANCE or not typical.a.any()
        return Expansion(typical.form, is_exact, centre, width, a0, b0.clip(1e-30))

    def rows(self, mean: Floats, variance: Floats) -> Expanded:
        with np.errstate(all="ignore"):
            logarithms = variance if self.form == DISTANCE else np.log(variance + self.a0.astype(np.float32))
        return self._expand(expand_rows, mean, variance, logarithms)

    def queries(self, queries: Queries) -> Expanded:
        return self._expand(expand_queries, queries.mean, queries.a, queries.w)

    def _expand(self, kernel: Callable[..., None], *operands: Floats) -> Expanded:
        count, dimension = operands[0].shape
        features = dimension * (_EXACT_FEATURES if self.is_exact else _FEATURES[self.form])
        expanded = Expanded(np.empty((count, features)), np.empty((count, SUMS)))
        kernel(self.form, self.is_exact, *operands, self.centre, self.width, self.a0, self.b0, *expanded)
        return expanded
