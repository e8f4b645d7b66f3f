"""What a back end provides: a table of Gaussians to gather rows from, and to scan with prepared queries.

Arguments and results are contiguous, writable NumPy arrays on the host. Ids are int64 and already checked.
Nothing writes to an argument; the compiled kernels' signatures ask for that type.
"""

from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numba import boolean, int64
from numpy.typing import NDArray

from gausscore_server.kernels.jit import is_member, kernel, reads, writes

Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int64]
Rows: TypeAlias = range | Ints
"""Rows of a table: a run with step 1, or ids in any order."""

MEAN, VARIANCE = 0, 1
SIEVE_ROWS = 32


class Queries(NamedTuple):
    """Q queries, prepared so that score = factor · (the sum that `form` names in `arithmetic`) + offset."""

    form: int
    factor: float
    mean: Floats  # (Q, d); x is this minus a row's mean
    a: Floats  # (Q, d)
    w: Floats  # (Q, d)
    offset: Floats  # (Q,)
    group: Ints  # (Q,); steps that may pass between normalisations: 16, 4, or 1 for `careful_step`

    def take(self, which: slice | Ints) -> "Queries":
        fields: list[Any] = [field[which] for field in self[2:]]
        return Queries(self.form, self.factor, *fields)


class Lists(NamedTuple):
    """A list of ids for each query: query q has `ids[offsets[q]:offsets[q + 1]]`."""

    offsets: Ints  # (Q + 1,), from 0
    ids: Ints

    @staticmethod
    def empty(count: int) -> "Lists":
        return Lists(np.zeros(count + 1, np.int64), np.empty(0, np.int64))

    def lengths(self) -> Ints:
        return self.offsets[1:] - self.offsets[:-1]

    def owners(self) -> Ints:
        """The query that each id belongs to."""
        return np.arange(len(self.offsets) - 1).repeat(self.lengths())

    def take(self, which: slice) -> "Lists":
        offsets = self.offsets[which.start : which.stop + 1]
        return Lists(offsets - offsets[0], self.ids[offsets[0] : offsets[-1]])

    def select(self, which: Ints) -> "Lists":
        """The lists at these places, in that order."""
        starts, offsets = self.offsets[which], np.zeros(len(which) + 1, np.int64)
        lengths = self.offsets[which + 1] - starts
        lengths.cumsum(out=offsets[1:])
        return Lists(offsets, self.ids[np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(lengths)])

    def holds(self, owners: Ints, ids: Ints) -> NDArray[np.bool_]:
        """Whether each id is in its owner's list, which must be sorted."""
        found = np.empty(len(ids), bool)
        _search(self.offsets, self.ids, owners, ids, found)
        return found


@kernel(reads(int64), reads(int64), reads(int64), reads(int64), writes(boolean))
def _search(offsets: Ints, members: Ints, owners: Ints, ids: Ints, found: NDArray[np.bool_]) -> None:
    for i, owner in enumerate(owners):
        found[i] = is_member(members[offsets[owner] : offsets[owner + 1]], ids[i])


class Probes(NamedTuple):
    """Q queries, prepared for a sieve by `codes`."""

    weights: NDArray[np.int16]  # (Q, features)
    terms: Floats  # (Q, 10): the `middle` and then the `margin` that `codes.interval` takes


class Sifter(Protocol):
    """Queries at a sieve, which scan at least one row. Those that `codes.interval` settles go unscored."""

    def count(self, rows: range, thresholds: Floats) -> Ints:
        """As `Table.count`."""

    def best(self, rows: range, k: int, floors: Ints, excluded: Lists) -> Ints:
        """As `Table.best`."""


class Sieve(Protocol):
    """A table's rows as `codes` encodes them, on its device."""

    gain: int
    """About how many times as many terms as its table it gets through."""

    def write(self, first: int, codes: NDArray[np.int8], terms: Floats, /) -> None:
        """Set the rows from `first` on: a multiple of SIEVE_ROWS of them, or all that remain."""

    def load(self, queries: Queries, probes: Probes) -> Sifter:
        """Make at least one query ready for any number of scans."""


class Table(Protocol):
    """Gaussians in float32. A (query, row) pair has the same score, bit for bit, in every method."""

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and dimensions."""

    @property
    def slice_terms(self) -> int:
        """How many (query, row, dimension) terms a scan gets through in about two milliseconds."""

    @property
    def slice_queries(self) -> int:
        """How many queries are best scanned together."""

    @property
    def screen_bytes(self) -> int:
        """The memory of its screen, once it has one."""

    def write(self, part: int, rows: Rows, values: Floats) -> None:
        """Set the MEAN or VARIANCE of distinct rows, before the table's first scan."""

    def copy(self, count: int) -> "Table":
        """A new table that starts with this one's rows, and has `count` in all."""

    def gather(self, ids: Ints) -> tuple[Floats, Floats]:
        """The means and variances of these rows, each (n, d)."""

    def score_pairs(self, queries: Queries, owners: Ints, ids: Ints) -> Floats:
        """The score of query `owners[i]` with row `ids[i]`, shape (n,)."""

    def score_all(self, queries: Queries, rows: Rows) -> Floats:
        """The score of every query with every one of `rows`, shape (Q, n)."""

    def count(self, queries: Queries, rows: Rows, thresholds: Floats) -> Ints:
        """How many of `rows` score above, and how many exactly at, each query's threshold, shape (Q, 2)."""

    def best(self, queries: Queries, rows: Rows, k: int, floors: Ints, excluded: Lists) -> Ints:
        """Keys (see `keys`), shape (Q, any), in any order, padded with `keys.NONE`.

        They include the k highest above each query's floor among the distinct `rows`, and no id of its
        sorted `excluded` list.
        """


@runtime_checkable
class DeviceTable(Table, Protocol):
    """A table as one device holds it, neither screened nor sharded."""

    def sieve(self, features: int) -> Sieve:
        """An unwritten sieve for this table's rows. Raises MemoryError if that would leave the device short."""


class Backend(Protocol):
    """A device with its compiled kernels. Running out of the device's memory raises MemoryError."""

    @property
    def name(self) -> str:
        """The device, such as "cpu" or "cuda:0"."""

    def allocate(self, count: int, dimension: int) -> Table:
        """A table whose rows are yet to be written."""

    def wrap(self, mean: Floats, variance: Floats) -> DeviceTable:
        """A table of these (n, d) arrays, which it may go on reading in place."""

    def memory(self) -> tuple[int, int]:
        """The device's bytes in use by this process, and its bytes still available."""

    def check(self) -> None:
        """Raise if the device can no longer compute."""
