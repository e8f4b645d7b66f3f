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

from gausscore_server.kernels.arithmetic import KL, LIKELIHOOD, REVERSE_KL, WASSERSTEIN
from gausscore_server.kernels.cpu import preparing
from gausscore_server.kernels.interface import Queries, Recipe
from gausscore_server.kernels.preparation import FORMS, TRIPLE_KL
from gausscore_server.kernels.ranges import Extent
from gausscore_server.ops.gaussians import Gaussians

_SIGNS = {"item": 0.0, "relation": -1.0, "tail": -1.0, "head": 1.0}  # of the second mean in a query for each side


class Prepared(NamedTuple):
    queries: Queries
    bounded: NDArray[np.bool_]  # (Q,): whether a bound proves that all of a query's scores are finite


@dataclass(frozen=True)
class Similarity:
    """score = factor · (Σ divergence + d · constant), where `exact=False` leaves the constant out."""

    factor: float
    constant: float
    divergence: Callable[[Any, Any, Any, Any], Any]
    """One term, from the array module (NumPy or torch), x², the query's variance and the item's."""
    pair: int
    """The rule of `preparation` for a query against items."""
    triple: int | None = None
    """The rule for an entity and a relation against the entities at the other end, if it scores triples."""
    positive: str = ""
    """Which variances must be positive: "both" the query's and the item's, their "sum", or none."""


SIMILARITIES = {
    "kl": Similarity(
        factor=-0.5,
        constant=-1.0,
        divergence=lambda xp, square, query, item: (query + square) / item + xp.log(item) - xp.log(query),
        pair=KL,
        triple=TRIPLE_KL,
        positive="both",
    ),
    "reverse_kl": Similarity(
        factor=-0.5,
        constant=-1.0,
        divergence=lambda xp, square, query, item: (item + square) / query + xp.log(query) - xp.log(item),
        pair=REVERSE_KL,
        positive="both",
    ),
    "expected_likelihood": Similarity(
        factor=-0.5,
        constant=math.log(2 * math.pi),
        divergence=lambda xp, square, query, item: square / (query + item) + xp.log(query + item),
        pair=LIKELIHOOD,
        triple=LIKELIHOOD,
        positive="sum",
    ),
    "wasserstein": Similarity(
        factor=-1.0,
        constant=0.0,
        divergence=lambda xp, square, query, item: square + (xp.sqrt(query) - xp.sqrt(item)) ** 2,
        pair=WASSERSTEIN,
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

    def constant(self, dimension: int) -> float:
        return dimension * self.formula.constant if self.exact else 0.0

    def recipe(self, side: str) -> Recipe:
        """For queries that ask for an "item" or a "relation" or, if it scores triples, a "tail" or a "head"."""
        formula = self.formula
        rule = formula.triple if side in ("tail", "head") else formula.pair
        assert rule is not None
        return Recipe(rule, FORMS[rule], _SIGNS[side], self.scale * formula.factor, formula.constant * self.exact)

    def prepare_pair(self, query: Gaussians, extent: Extent) -> Prepared:
        """(Q, d) float32 queries, prepared on the host for a table of items with this extent."""
        return self.prepare_triple("item", query, query, extent)

    def prepare_triple(self, side: str, first: Gaussians, second: Gaussians, extent: Extent) -> Prepared:
        """The same for entities and relations, to ask for a "head" or "tail"; or heads and tails, for a "relation"."""
        rows = np.arange(len(first.mean))
        one, other = (
            (np.ascontiguousarray(mean), np.ascontiguousarray(variance), rows) for mean, variance in (first, second)
        )
        return Prepared(*preparing.prepare(self.recipe(side), extent, one, other))
