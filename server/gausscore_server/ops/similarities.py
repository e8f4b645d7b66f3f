"""Every similarity in two forms: as its plain formula, and as a query prepared for the kernels.

A pair similarity compares a query with an item. A triple similarity is the pair similarity of
head − tail, which is N(μh − μt, vh + vt), with the relation. A higher score is more plausible.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, WEIGHTED
from gausscore_server.kernels.interface import Floats, Queries
from gausscore_server.kernels.ranges import LARGEST, Extent, choose_groups
from gausscore_server.ops.gaussians import Gaussians


class Prepared(NamedTuple):
    queries: Queries
    bounded: NDArray[np.bool_]  # (Q,): whether a bound proves that all of a query's scores are finite


class Coefficients(NamedTuple):
    """The divergence from a query to any row: the kernels' sum `form` with these (Q, d) numbers, plus Σ `own`."""

    form: int
    a: Floats
    w: Floats
    own: Floats | None = None


@dataclass(frozen=True)
class Similarity:
    """score = factor · (Σ divergence + d · constant), where `exact=False` leaves the constant out."""

    factor: float
    constant: float
    divergence: Callable[[Any, Any, Any, Any], Any]
    """One term, from the array module (NumPy or torch), x², the query's variance and the item's."""
    pair: Callable[[Floats], Coefficients]
    """The coefficients of a query with this variance, against items."""
    triple: Callable[[Floats, Floats], Coefficients] | None = None
    """The coefficients of an entity and a relation with these variances, against the entities at the other end."""
    positive: str = ""
    """Which variances must be positive: "both" the query's and the item's, their "sum", or none."""


def _weighted(entity: Floats, relation: Floats) -> Coefficients:
    precision = np.reciprocal(relation)
    return Coefficients(WEIGHTED, entity, precision, entity * precision + np.log(relation))


def _likelihood(variance: Floats) -> Coefficients:
    return Coefficients(FRACTION, variance, np.zeros_like(variance))


SIMILARITIES = {
    "kl": Similarity(
        factor=-0.5,
        constant=-1.0,
        divergence=lambda xp, square, query, item: (query + square) / item + xp.log(item) - xp.log(query),
        pair=lambda query: Coefficients(FRACTION, np.zeros_like(query), query, -np.log(query)),
        triple=_weighted,
        positive="both",
    ),
    "reverse_kl": Similarity(
        factor=-0.5,
        constant=-1.0,
        divergence=lambda xp, square, query, item: (item + square) / query + xp.log(query) - xp.log(item),
        pair=lambda query: _weighted(np.zeros_like(query), query),
        positive="both",
    ),
    "expected_likelihood": Similarity(
        factor=-0.5,
        constant=math.log(2 * math.pi),
        divergence=lambda xp, square, query, item: square / (query + item) + xp.log(query + item),
        pair=_likelihood,
        triple=lambda entity, relation: _likelihood(entity + relation),
        positive="sum",
    ),
    "wasserstein": Similarity(
        factor=-1.0,
        constant=0.0,
        divergence=lambda xp, square, query, item: square + (xp.sqrt(query) - xp.sqrt(item)) ** 2,
        pair=lambda query: Coefficients(DISTANCE, np.sqrt(query), np.zeros_like(query)),
    ),
}


def difference(head: Gaussians, tail: Gaussians) -> Gaussians:
    """The Gaussian head − tail, which a triple similarity compares with the relation."""
    return Gaussians(head.mean - tail.mean, head.variance + tail.variance)


@dataclass(frozen=True)
class Scoring:
    """A similarity with its options."""

    similarity: str
    exact: bool = True
    scale: float = 1.0

    @property
    def formula(self) -> Similarity:
        return SIMILARITIES[self.similarity]

    def plain(self, xp: Any, query: Gaussians, item: Gaussians) -> Any:
        """Pair scores by the textbook formula, on broadcastable arrays of `xp`, which is NumPy or torch."""
        terms = self.formula.divergence(xp, (query.mean - item.mean) ** 2, query.variance, item.variance)
        return self.scale * self.formula.factor * (terms.sum(-1) + self.constant(terms.shape[-1]))

    def prepare_pair(self, query: Gaussians, extent: Extent) -> Prepared:
        """(Q, d) float32 queries, prepared for a table of items with this extent."""
        mean, variance = np.array(query.mean, order="C"), np.array(query.variance, order="C")
        with np.errstate(all="ignore"):
            return self._prepare(mean, self.formula.pair(variance), extent)

    def prepare_triple(self, side: str, entity: Gaussians, relation: Gaussians, extent: Extent) -> Prepared:
        """The same for (Q, d) entities and relations, against a table of their possible "head" or "tail"."""
        assert self.formula.triple is not None
        with np.errstate(all="ignore"):
            mean = (np.subtract if side == "tail" else np.add)(entity.mean, relation.mean, order="C")
            variances = np.array(entity.variance, order="C"), np.ascontiguousarray(relation.variance)
            return self._prepare(mean, self.formula.triple(*variances), extent)

    def constant(self, dimension: int) -> float:
        return dimension * self.formula.constant if self.exact else 0.0

    def _prepare(self, mean: Floats, given: Coefficients, extent: Extent) -> Prepared:
        factor = self.scale * self.formula.factor
        # NumPy sums a contiguous row pairwise, in the same order whatever the other rows are.
        own = np.zeros(len(mean), np.float32) if given.own is None else given.own.sum(1)
        offset = (own + np.float32(self.constant(mean.shape[1]))) * np.float32(factor)
        groups, bounds = choose_groups(given.form, mean, given.a, given.w, extent)
        bounded = bounds + np.abs(own) < LARGEST / max(1.0, abs(factor))
        return Prepared(Queries(given.form, factor, mean, given.a, given.w, offset, groups), bounded)
