"""Where each row of a changed table lies: in the base, in the log of changes, or nowhere."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from gausscore_server.index.changed.changes import REMOVED, UNCHANGED, Changes
from gausscore_server.kernels.interface import Ints, Rows, Table
from gausscore_server.kernels.masks import Mask


@dataclass(frozen=True, eq=False)
class Base:
    """A table that many versions share, and those of its rows that had not been removed when it was made.

    A removed row holds the values of some other row, so that it does not distort the screen.
    """

    table: Table
    present: Mask | None = None

    @cached_property
    def mask(self) -> Mask:
        return self.present or Mask.filled(self.table.shape[0], True)


class Split(NamedTuple):
    """Some rows, as those to scan in the base under a mask, and the ids and slots of those to scan in the log."""

    rows: Rows
    allowed: Mask | None
    ids: Ints
    slots: Ints


@dataclass(frozen=True, eq=False)
class Layers:
    """A table of `count` rows. Its masks are made by the first scan that needs them, so an update makes none."""

    base: Base
    changes: Changes
    count: int
    _splits: WeakKeyDictionary[Mask, Split] = field(default_factory=WeakKeyDictionary)

    @property
    def base_count(self) -> int:
        return self.base.table.shape[0]

    @cached_property
    def present(self) -> Mask | None:
        """As `Table.present`."""
        removed = self.changes.ids[self.changes.slots == REMOVED]
        if self.base.present is None and not len(removed):
            return None
        earlier = self.base.mask.resized(self.count, True)
        return earlier.assign(self.changes.written[0], True).assign(removed, False)

    @cached_property
    def _whole(self) -> Split:
        """All rows that are present."""
        hidden = self.changes.ids[: self.changes.ids.searchsorted(self.base_count)]
        visible = self.base.mask.assign(hidden, False) if len(hidden) else self.base.present
        return Split(range(self.base_count), visible, *self.changes.written)

    def locate(self, ids: Ints) -> Ints:
        """Each row's slot in the log; or UNCHANGED if it is in the base; or REMOVED."""
        slots = self.changes.slots_of(ids)
        if self.base.present:
            slots[(slots == UNCHANGED) & ~self.base.present.holds(self.in_base(ids))] = REMOVED
        return slots

    def in_base(self, ids: Ints) -> Ints:
        """The ids, with the base's last row in place of those beyond it."""
        return np.minimum(ids, self.base_count - 1)

    def split(self, rows: Rows, allowed: Mask | None) -> Split:
        """Those of `rows` that are present and allowed."""
        if not isinstance(rows, range):
            rows = allowed.among(rows) if allowed else rows
            slots = self.locate(rows)
            logged: NDArray[np.bool_] = slots >= 0
            return Split(rows[slots == UNCHANGED], None, rows[logged], slots[logged])
        whole = self._allowed(allowed) if allowed else self._whole
        some = slice(*whole.ids.searchsorted((rows.start, rows.stop)))
        return Split(range(self.base_count)[rows.start : rows.stop], whole.allowed, whole.ids[some], whole.slots[some])

    def _allowed(self, allowed: Mask) -> Split:
        """All rows that are present and allowed. It is kept for the mask's next scan, so a device gets it once."""
        if (split := self._splits.get(allowed)) is None:
            rows, visible, ids, slots = self._whole
            kept = allowed.holds(ids)
            visible = (visible or self.base.mask) & allowed
            split = self._splits[allowed] = Split(rows, visible, ids[kept], slots[kept])
        return split
