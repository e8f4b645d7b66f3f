"""Folding: making a new base that includes a table's changes, so that scans read one table again."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from gausscore_server.index.changed.layers import Base, Layers
from gausscore_server.index.changed.table import ChangedTable, merged
from gausscore_server.index.table import Indexable, indexable
from gausscore_server.kernels.interface import Ints, Queries, Table
from gausscore_server.ops.steps import Steps

# A row in the log has no index, and costs a scan about four times as much as one in the base. At one row in 64,
# scans are at most 6% slower, and folding copies 64 rows for each one that has changed.
_SHARE = 64


def needs_folding(table: Table) -> bool:
    return isinstance(table, ChangedTable) and len(table.layers.changes.ids) * _SHARE >= table.shape[0]


def folding_bytes(table: ChangedTable) -> int:
    """The device memory that `fold` takes."""
    if not _needs_copy(table.layers):
        return 0
    indexes = sum(table.index_bytes.values()) * table.shape[0] // table.layers.base_count
    return 8 * table.shape[0] * table.shape[1] + 2 * indexes


def _needs_copy(layers: Layers) -> bool:
    """Whether the changes do more than remove rows of the base."""
    return bool(len(layers.changes.written[0])) or layers.count > layers.base_count


@dataclass(frozen=True)
class Fold:
    """A new base, and the changes to the `source` base that it includes. It keeps no old table alive."""

    base: Base
    source: "weakref.ref[Base]"
    ids: Ints
    stamps: Ints

    def apply(self, table: Table) -> None:
        """Move the table that was folded, or a later version of it, to the new base. Any other is left alone.

        Scans that are already open go on with the old layers.
        """
        if not isinstance(table, ChangedTable) or (layers := table.layers).base is not self.source():
            return
        changes = layers.changes
        places = changes.ids.searchsorted(self.ids)
        if (places >= len(changes.ids)).any() or (changes.ids[places] != self.ids).any():
            return  # it lacks some of the changes, so it is an earlier version
        kept = changes.ids >= 0
        kept[places] = changes.stamps[places] != self.stamps
        table.layers = Layers(self.base, changes.select(kept), layers.count)


def fold(table: ChangedTable, typical: Callable[[], Queries]) -> Steps[Fold]:
    """Make a table's next base. It gets the kinds of index that the old one has, for `typical()` queries."""
    layers, rows = table.layers, table.layers.base.table
    if _needs_copy(layers):
        kinds, rows = rows.index_bytes.keys(), indexable((yield from merged(layers, layers.count)))
        for kind in kinds & rows.index_needs.keys():
            yield from cast(Indexable, rows).build_index(kind, typical())
    return Fold(Base(rows, layers.present), weakref.ref(layers.base), layers.changes.ids, layers.changes.stamps)
