"""What a back end provides: a table of Gaussians to gather rows from, and to scan with prepared queries.

Arguments and results are contiguous, writable NumPy arrays on the host. Ids are int64 and already checked.
Nothing writes to an argument: they are writable only because the compiled kernels' signatures require it.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numba import boolean, float32, float64, int64, types
from numpy.typing import NDArray

from gausscore_server.kernels.jit import is_member, kernel, reads, writes
from gausscore_server.kernels.masks import Mask

if TYPE_CHECKING:
    from gausscore_server.kernels.scan import DeviceScan, Pace, Scan
    from gausscore_server.kernels.trainable import Parameters

Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int64]
Rows: TypeAlias = range | Ints
"""Rows of a table: a run with step 1, or ids in any order."""

MEAN, VARIANCE = 0, 1
NO_INDEXES: Mapping[str, int] = {}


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


QUERIES = types.NamedTuple((int64, float64, *[writes(float32, 2)] * 3, writes(float32), writes(int64)), Queries)
"""The type of `Queries` in a Numba kernel's signature."""


class Recipe(NamedTuple):
    """How to prepare queries for one similarity and side. `preparation` explains the rule and the sign."""

    rule: int
    form: int
    sign: float
    factor: float
    constant: float  # added to the sum for each dimension


class Located(NamedTuple):
    """Where some rows lie on this process's device."""

    table: "DeviceTable"
    rows: Ints
    stale: Ints | None = None
    """The places among `rows` of any that have changed since. The table has other values for those."""


class QueryRows(NamedTuple):
    """Queries that are yet to be prepared: query i is made of row `first.rows[i]` and row `second.rows[i]`.

    The rows must be those of a checked model, whose scores are all finite. The ids need not be contiguous.
    """

    recipe: Recipe
    extent: Floats  # of the table that they are for; see `ranges`
    first: Located
    second: Located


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
        """The lists at these places, in that order. A single list is not copied."""
        if len(which) == 1:
            return self.take(slice(which[0], which[0] + 1))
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


class Table(Protocol):
    """Gaussians in float32, one in each row."""

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and dimensions."""

    @property
    def present(self) -> Mask | None:
        """The rows that have not been removed, or None for all. `count` and `best` leave out the others."""

    @property
    def slice_terms(self) -> int:
        """How many (query, row, dimension) terms a scan gets through in one slice."""

    @property
    def slice_queries(self) -> int:
        """How many queries are best scanned together."""

    @property
    def index_bytes(self) -> Mapping[str, int]:
        """The memory of each kind of index that it has."""

    @property
    def index_needs(self) -> Mapping[str, int]:
        """The free memory needed to build each kind of index that it lacks, and that would be worth having."""

    def write(self, part: int, rows: Rows, values: Floats) -> None:
        """Set the MEAN or VARIANCE of distinct rows that no scan has read yet."""

    def copy(self, count: int) -> "Table":
        """A new table that starts with this one's rows, and has `count` in all."""

    def gather(self, ids: Ints) -> tuple[Floats, Floats]:
        """The means and variances of these rows, each (n, d)."""

    def locate(self, ids: Ints) -> Located | None:
        """Where a kernel can read these rows in place, or None if they must be gathered from other processes."""

    def open(self, queries: Queries, pace: "Pace" = ..., excluded: Lists | None = None) -> "Scan":
        """Begin a scan. `excluded` has a sorted list for each query, of rows that `best` must leave out."""


@runtime_checkable
class DeviceTable(Table, Protocol):
    """A table as one device holds it, neither screened nor sharded."""

    @property
    def screen_kernels(self) -> str | None:
        """Which of the screen's kernels can read it: "cpu", "cuda", or None on a device that cannot run them."""

    def open(self, queries: Queries, pace: "Pace" = ..., excluded: Lists | None = None) -> "DeviceScan": ...

    def prepare(self, queries: QueryRows) -> Queries:
        """Gather and prepare at least one query whose rows lie on this device."""

    def score_pairs(self, queries: QueryRows, owners: Ints, ids: Ints, pace: "Pace" = ...) -> Floats:
        """`prepare` and then `Scan.score_pairs` in one pass, for at least one pair. Owners are best in order."""


class Backend(Protocol):
    """A device with its compiled kernels. Running out of the device's memory raises MemoryError."""

    @property
    def name(self) -> str:
        """The device, such as "cpu" or "cuda:0"."""

    @property
    def is_host(self) -> bool:
        """Whether it computes on this process's CPU, so that no call waits for a GPU or for another process."""

    @property
    def slice_seconds(self) -> float:
        """About how long one slice of a table's work takes."""

    @property
    def local(self) -> "Backend":
        """The back end for work that is not worth sending to another process."""

    def allocate(self, count: int, dimension: int) -> Table:
        """A table whose rows are yet to be written."""

    def wrap(self, mean: Floats, variance: Floats) -> DeviceTable:
        """A table of these (n, d) arrays, which it may go on reading in place."""

    def parameters(self, entities: int, relations: int, dimension: int) -> "Parameters":
        """Tables to train, whose rows are yet to be written. The first call may compile kernels."""

    def memory(self) -> tuple[int, int]:
        """The device's bytes in use by this process, and its bytes still available."""

    def check(self) -> None:
        """Raise if the device can no longer compute."""
