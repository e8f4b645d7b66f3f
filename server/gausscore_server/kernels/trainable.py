"""What a back end provides for training: tables and their optimiser's state, which stay on the device.

A step sends ids and options, and gets a few numbers back. As in `interface`, arrays are contiguous NumPy arrays on
the host, and ids are already checked. A back end gives the same bits for the same calls, however many threads it uses.
"""

from collections.abc import Generator
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels.interface import Floats
from gausscore_server.kernels.scan import FULL_PACE, Pace

Ids: TypeAlias = NDArray[np.int32]

NO_ID = -1
"""Stands in place of a negative, where queries have different numbers of them."""
HITS = (1, 3, 10)


class Batch(NamedTuple):
    """Q queries, each an entity and a relation, with the entities that are ranked as its answer.

    With an entity c, query q has x = μ[anchor] + sign · μ[relation] − μ[c], and the variances v[anchor] + v[c] and
    v[relation]. A negative that is NO_ID or the query's own answer is left out of its loss and its metrics.
    """

    anchors: Ids  # (Q,)
    relations: Ids  # (Q,); rows of the relation table
    signs: Floats  # (Q,); −1 where the answer is a tail, and 1 where it is a head
    listed: Ids  # (Q, 1 + J); the answer, and then the query's own negatives
    shared: Ids  # (⌈Q / sharing⌉, K); more negatives, which may be none or all entities
    sharing: int  # query q has the negatives shared[q // sharing]


class Objective(NamedTuple):
    """The loss of a query, whose scores are factor · (Σ divergence + d · constant)."""

    kind: int  # arithmetic.KL or arithmetic.LIKELIHOOD
    factor: float
    constant: float
    group: int  # as `Queries.group`, for every variance that the optimiser can reach
    bpr: bool  # the mean of −ln σ(s⁺ − s) over the query's negatives; otherwise InfoNCE
    temperature: float  # InfoNCE's; 1 for BPR
    negligible: float
    """A back end may drop the gradients of negatives that have at most this share of a query's weight together."""
    pull: float = 0.0
    """A regulariser: gradients are those of loss − pull · s⁺ / temperature. The reported loss leaves it out."""


class Totals(NamedTuple):
    """Sums over a batch's queries. A rank is 1, plus the negatives above the answer, plus half of the tied ones."""

    loss: float
    rank: float
    reciprocal_rank: float
    hits_1: float
    hits_3: float
    hits_10: float
    positive_score: float
    negatives: float
    negative_score: float


class Rates(NamedTuple):
    """How far one table's rows move in a step."""

    mean: float
    variance: float  # of its logarithm; at 0, variances keep their bits
    shrink: float  # the share of each mean that weight decay takes


class Optimiser(NamedTuple):
    """Adam on means and log-variances, with decoupled weight decay. Each row counts its own steps."""

    entities: Rates
    relations: Rates
    beta1: float
    beta2: float
    epsilon: float
    lowest: float  # variances are clamped to this range after each step
    highest: float


class Parameters(Protocol):
    """A table of "entities" and one of "relations" in float32, with Adam's moments, which start at zero.

    The generators yield every few milliseconds, and more often at a shared `pace`. Only one method runs at a time.
    """

    def write(self, table: str, first: int, mean: Floats, variance: Floats) -> None:
        """Set the rows from `first` on to these (n, d) values. All of their memory is in use from then on."""

    def read(self, table: str, rows: range) -> tuple[Floats, Floats]:
        """Copies of the means and variances of a run of rows."""

    def differentiate(
        self, batch: Batch, objective: Objective, pace: Pace = FULL_PACE
    ) -> Generator[None, None, Totals]:
        """Take the gradient of the sum of the queries' losses, and keep it for `update`.

        It changes no parameter and no moment, so it may be abandoned at any yield.
        """

    def update(self, optimiser: Optimiser, pace: Pace = FULL_PACE) -> Generator[None, None, bool]:
        """Step each row that the last batch named, once, and return whether all their means stay within ±LARGEST_MEAN.

        The caller runs it to its end before it calls anything else.
        """


LARGEST_MEAN = 1e9


def parameter_bytes(rows: int, dimension: int) -> int:
    """The memory of `Parameters` with this many rows in all: values, two moments, and a few numbers a row."""
    return rows * (3 * 8 * dimension + 12)


def batch_bytes(queries: int, listed: int, shared: int, dimension: int) -> int:
    """A bound on the memory that a step takes besides, for a batch with `listed` and `shared` ids in all."""
    row = 8 * (dimension + 32)  # a mean and a variance, padded to whole vectors
    return queries * (5 * row + 5000) + listed * 48 + shared * (row + 24)
