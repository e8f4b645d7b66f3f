"""A version of a table that shares its base with other versions, and how the next version is made."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from gausscore_server.index.changed.changes import NO_CHANGES, REMOVED, copy_rows
from gausscore_server.index.changed.layers import Base, Layers
from gausscore_server.index.table import indexable
from gausscore_server.kernels.interface import Backend, Floats, Ints, Lists, Located, Queries, Rows, Table
from gausscore_server.kernels.masks import Mask
from gausscore_server.kernels.scan import FULL_PACE, DeviceScan, Nearby, Pace, Scan
from gausscore_server.ops.scan import highest
from gausscore_server.ops.steps import Steps, complete


def change(
    table: Table, backend: Backend, count: int, rows: Ints, values: tuple[Floats, Floats], removed: Ints
) -> Steps[Table]:
    """The next version of a table, with `count` rows, new values for the distinct `rows`, and others removed.

    `rows` must include every row that is added, and may bring back a removed one. The old version stays as it is.
    """
    layers = _layers_of(table)
    changes = layers.changes.remove(removed) if len(removed) else layers.changes
    if len(rows):
        changes = yield from changes.write(backend, rows, values)
    return ChangedTable(Layers(layers.base, changes, count))


def change_bytes(table: Table, rows: int) -> int:
    """The device memory that `change` takes to write so many rows."""
    changes = _layers_of(table).changes
    return 0 if not rows or changes.has_space(rows) else 8 * table.shape[1] * changes.capacity(rows)


def with_removed(table: Table, backend: Backend, removed: Ints) -> Steps[Table]:
    """A table that has just been written and is not yet in use, with some of its rows removed."""
    if not len(removed):
        return table
    count = table.shape[0]
    present = Mask.filled(count, True).assign(removed, False)
    if len(others := present.among(range(count))):
        yield from copy_rows(table, others[removed % len(others)], table, removed)
    return ChangedTable(Layers(Base(indexable(table), present), NO_CHANGES, count))


def base_of(table: Table) -> Table:
    """The table that holds most of the rows, and their indexes."""
    return table.layers.base.table if isinstance(table, ChangedTable) else table


def _layers_of(table: Table) -> Layers:
    return (
        table.layers if isinstance(table, ChangedTable) else Layers(Base(indexable(table)), NO_CHANGES, table.shape[0])
    )


class ChangedTable:
    """Its rows never change, but `folding` may replace its layers by others that hold the same rows."""

    def __init__(self, layers: Layers) -> None:
        self.layers, self.slice_queries = layers, layers.base.table.slice_queries
        self.shape: tuple[int, int] = (layers.count, layers.base.table.shape[1])

    @property
    def present(self) -> Mask | None:
        return self.layers.present

    @property
    def slice_terms(self) -> int:
        return base_of(self).slice_terms

    @property
    def index_bytes(self) -> Mapping[str, int]:
        return base_of(self).index_bytes

    @property
    def index_needs(self) -> Mapping[str, int]:
        return base_of(self).index_needs

    def write(self, part: int, rows: Rows, values: Floats) -> None:
        raise TypeError("a changed table shares its rows with other versions; `change` makes the next one")

    def copy(self, count: int) -> Table:
        return complete(merged(self.layers, count))

    def gather(self, ids: Ints) -> tuple[Floats, Floats]:
        """A removed row has the mean 0 and the variance 1, whatever it held before."""
        layers = self.layers
        slots, (mean, variance) = layers.locate(ids), layers.base.table.gather(layers.in_base(ids))
        if layers.changes.log and len(logged := (slots >= 0).nonzero()[0]):
            mean[logged], variance[logged] = layers.changes.log.table.gather(slots[logged])
        if len(removed := (slots == REMOVED).nonzero()[0]):
            mean[removed], variance[removed] = 0, 1
        return mean, variance

    def locate(self, ids: Ints) -> Located | None:
        layers = self.layers
        located, (stale,) = layers.base.table.locate(layers.in_base(ids)), (layers.changes.slots_of(ids) >= 0).nonzero()
        return located._replace(stale=stale) if located and len(stale) else located

    def open(self, queries: Queries, pace: Pace = FULL_PACE, excluded: Lists | None = None) -> Scan:
        return ChangedScan(self, queries, pace, excluded)


def merged(layers: Layers, count: int) -> Steps[Table]:
    """A plain copy of the base, with `count` rows, and with the changed rows written into it."""
    base, changes = layers.base.table, layers.changes
    table = base.copy(count)
    blank = changes.ids[(changes.slots == REMOVED) & (changes.ids >= layers.base_count)]
    yield from copy_rows(base, blank % layers.base_count, table, blank)
    if changes.log:
        yield from copy_rows(changes.log.table, changes.written[1], table, changes.written[0])
    return table


class ChangedScan(Scan):
    """Scans the base without the rows that have changed, scans those in the log, and merges the two answers.

    The score of a removed row means nothing.
    """

    def __init__(self, table: ChangedTable, queries: Queries, pace: Pace, excluded: Lists | None) -> None:
        super().__init__(table, queries, pace, excluded)
        self._layers = table.layers
        self._base = self._layers.base.table.open(queries, pace, self.excluded)
        self.selected_pairs = self._base.selected_pairs

    @cached_property
    def _log(self) -> DeviceScan:
        assert self._layers.changes.log
        return self._layers.changes.log.table.open(self.queries, self.pace, self.excluded)

    def score_pairs(self, owners: Ints, ids: Ints) -> Floats:
        slots, scores = self._layers.changes.slots_of(ids), self._base.score_pairs(owners, self._layers.in_base(ids))
        if (logged := slots >= 0).any():
            scores[logged] = self._log.score_pairs(owners[logged], slots[logged])
        return scores

    def score_all(self, rows: Rows) -> Floats:
        ids = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        is_within = isinstance(rows, range) and rows.stop <= self._layers.base_count
        scores = self._base.score_all(rows if is_within else self._layers.in_base(ids))
        slots = self._layers.changes.slots_of(ids)
        if (logged := slots >= 0).any():
            scores[:, logged] = self._log.score_all(slots[logged])
        return scores

    def count(self, rows: Rows, thresholds: Floats, allowed: Mask | None = None) -> Ints:
        split = self._layers.split(rows, allowed)
        counts = self._base.count(split.rows, thresholds, split.allowed)
        return counts + self._log.count(split.slots, thresholds) if len(split.slots) else counts

    def count_each(self, rows: Rows, offsets: Ints, thresholds: Floats) -> Ints:
        split = self._layers.split(rows, None)
        unchanged = split.allowed.among(split.rows) if split.allowed else split.rows
        counts = self._base.count_each(unchanged, offsets, thresholds)
        return counts + self._log.count_each(split.slots, offsets, thresholds) if len(split.slots) else counts

    def best(self, rows: Rows, k: int, floors: Ints, allowed: Mask | None = None) -> Ints:
        split = self._layers.split(rows, allowed)
        found = self._base.best(split.rows, k, floors, split.allowed)
        if not len(split.slots):
            return found
        return np.concatenate([found, self._log.best_as(split.slots, split.ids, k, floors)], axis=1)

    def nearby(self, k: int, depth: float, allowed: Mask | None = None) -> Steps[Nearby]:
        """The log has no clusters, so all its rows are read."""
        split = self._layers.split(range(self.table.shape[0]), allowed)
        found, gave_up = yield from self._base.nearby(k, depth, split.allowed)
        if gave_up.all() or not len(split.slots):
            return Nearby(found, gave_up)
        for number, some in enumerate(self._log.slices(range(len(split.slots)), k)):
            if number or self.size > 1:
                yield
            (top, floors), part = highest(found, k), slice(some[0], some[-1] + 1)
            found = np.hstack([top, self._log.best_as(split.slots[part], split.ids[part], k, floors)])
        return Nearby(found, gave_up)
