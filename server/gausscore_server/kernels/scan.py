"""A scan is a batch of prepared queries opened on a table. It keeps whatever was uploaded or computed for them.

Costs are counted in terms. A slice is the work that is done between two chances for another call to run.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels.interface import Floats, Ints, Lists, Queries, Rows, Table
from gausscore_server.kernels.masks import Mask

SLICE_SECONDS = 0.002
# For each dimension, the cost in terms of reading a row, of scoring a scattered pair, and of preparing a query.
READ_TERMS, PAIR_TERMS, PREPARE_TERMS = 4, 16, 400
_LEAST_DIMENSION = 16  # a shorter row costs about as much
_FEW_ANSWERS = 1 << 15  # selecting no more than these is quick, whatever the order of the scores
_SHORTER = 6  # how many times shorter a slice is while the device is shared


def row_width(table: Table) -> int:
    """The number of dimensions that a row counts as in a cost."""
    return max(table.shape[1], _LEAST_DIMENSION)


@dataclass
class Pace:
    """How much of the device long work may take at a time. The scheduler sets it before each slice."""

    is_shared: bool = False
    """Whether online calls are arriving. If so, slices are shorter, and one core is left to the event loop."""

    def parts(self, count: int, most: int) -> Iterator[slice]:
        """Cover range(count) in nearly equal parts of at most `most`, each sized only when its turn comes."""
        start = 0
        while left := count - start:
            number = -(-left // max(1, most // _SHORTER if self.is_shared else most))
            yield slice(start, start := start + left // number)


FULL_PACE = Pace()
"""For work that no scheduler runs."""


class Nearby(NamedTuple):
    """What a search of the most promising rows has found."""

    found: Ints  # packed keys, as from `Scan.best`
    gave_up: NDArray[np.bool_]  # (Q,): the queries that need an exact scan instead


class Scan(ABC):
    """Each method but `nearby` does its work at once. A (query, row) pair has the same score in all, bit for bit.

    `allowed` is a mask of the table's rows. `count` and `best` treat a row that it lacks as if it were not in `rows`.
    """

    selected_pairs = 1 << 62
    """The most pairs in a slice of `best`, for a device on which selecting many answers costs more than scoring."""

    def __init__(self, table: Table, queries: Queries, pace: Pace = FULL_PACE, excluded: Lists | None = None) -> None:
        self.table, self.queries, self.pace, self.size = table, queries, pace, len(queries.offset)
        self.excluded = excluded or Lists.empty(self.size)

    @property
    def slice_rows(self) -> int:
        """Its cost: how many rows these queries get through in a slice."""
        return self.table.slice_terms // ((self.size + READ_TERMS) * row_width(self.table))

    def slices(self, rows: Rows, k: int = 0) -> Iterator[Rows]:
        """The rows for `count`, or for `best` with this k, a slice at a time. An index may choose its own order."""
        most = self.slice_rows
        if k * self.size > _FEW_ANSWERS:
            most = min(
                most, self.selected_pairs // (self.size * (k.bit_length() // 4 or 1))
            )  # a deeper heap costs more
        return (rows[part] for part in self.pace.parts(len(rows), most))

    @abstractmethod
    def score_pairs(self, owners: Ints, ids: Ints) -> Floats:
        """The score of query `owners[i]` with row `ids[i]`, shape (n,)."""

    @abstractmethod
    def score_all(self, rows: Rows) -> Floats:
        """The score of every query with every one of `rows`, shape (Q, n)."""

    @abstractmethod
    def count(self, rows: Rows, thresholds: Floats, allowed: Mask | None = None) -> Ints:
        """How many of `rows` score above, and how many exactly at, each query's threshold, shape (Q, 2)."""

    @abstractmethod
    def count_each(self, rows: Rows, offsets: Ints, thresholds: Floats) -> Ints:
        """As `count`, in one pass for T thresholds, shape (2, T).

        Query q has `thresholds[offsets[q]:offsets[q + 1]]`, which are at least one, with the highest first.
        """

    @abstractmethod
    def best(self, rows: Rows, k: int, floors: Ints, allowed: Mask | None = None) -> Ints:
        """Packed keys (see `keys`), shape (Q, any), in any order, padded with `keys.NONE`.

        They include the k highest above each query's floor among the distinct `rows`, and no excluded row.
        """

    def nearby(self, k: int, depth: float, allowed: Mask | None = None) -> Generator[None, None, Nearby]:
        """As `best` of all rows, but in slices, and among those of the most promising clusters alone.

        A greater `depth` reads more. On a table without clusters, every query gives up.
        """
        yield from ()
        return Nearby(np.empty((self.size, 0), np.int64), np.ones(self.size, bool))


class DeviceScan(Scan):
    """A scan of a table as one device holds it."""

    @abstractmethod
    def best_as(self, rows: Ints, names: Ints, k: int, floors: Ints) -> Ints:
        """As `best`, but row `rows[i]` has the id `names[i]` in the packed keys and in the excluded lists."""
