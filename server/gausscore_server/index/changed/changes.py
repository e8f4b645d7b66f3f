"""The rows that have been written or removed since a table's base was made."""

import itertools
import threading
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels.cpu.overlays import look_up, overlay
from gausscore_server.kernels.interface import Backend, DeviceTable, Floats, Ints, Table
from gausscore_server.ops.steps import Steps, parts, pause

REMOVED, UNCHANGED = -1, -2
"""In place of a slot."""
_SPARE_SLOTS = 64
_MOVED_VALUES = 1 << 18  # in one step
_NO_IDS = np.empty(0, np.int64)
_stamps = itertools.count()


class RowLog:
    """A small table on this process's device, whose rows are called slots.

    A slot is written once, so versions can share the log while later ones append to it.
    """

    def __init__(self, backend: Backend, capacity: int, dimension: int) -> None:
        self.table = cast(DeviceTable, backend.local.allocate(capacity, dimension))
        self.used, self._lock = 0, threading.Lock()

    def claim(self, count: int) -> range:
        """So many unused slots, or none if too few are left."""
        with self._lock:
            if self.used + count > self.table.shape[0]:
                return range(0)
            self.used += count
            return range(self.used - count, self.used)


def copy_rows(source: Table, rows: Ints, target: Table, places: Ints) -> Steps[None]:
    for run in parts(len(rows), _MOVED_VALUES // source.shape[1]):
        yield from pause(run)
        for part, values in enumerate(source.gather(rows[run])):
            target.write(part, places[run], values)


@dataclass(frozen=True, eq=False)
class Changes:
    """Row `ids[i]` is now in `slots[i]` of the log, or REMOVED, by the change numbered `stamps[i]`. Ids are sorted."""

    ids: Ints
    slots: Ints
    stamps: Ints
    log: RowLog | None

    @cached_property
    def written(self) -> tuple[Ints, Ints]:
        """The ids and the slots of the rows that are in the log."""
        kept = self.slots != REMOVED
        return (self.ids, self.slots) if kept.all() else (self.ids[kept], self.slots[kept])

    def slots_of(self, ids: Ints) -> Ints:
        """Each row's slot, or REMOVED, or UNCHANGED."""
        found = np.empty(len(ids), np.int64)
        look_up(self.ids, self.slots, np.ascontiguousarray(ids, np.int64), UNCHANGED, found)
        return found

    def select(self, kept: NDArray[np.bool_]) -> "Changes":
        slots = self.slots[kept]
        return Changes(self.ids[kept], slots, self.stamps[kept], self.log if (slots != REMOVED).any() else None)

    def capacity(self, added: int) -> int:
        """The size of a new log, for `added` more rows. On average, a row is then moved to another log only once."""
        return 2 * len(self.written[0]) + added + _SPARE_SLOTS

    def has_space(self, added: int) -> bool:
        """Whether the log can take more rows. One that a fold has left mostly unused is replaced, to free it."""
        most = 4 * (2 * len(self.ids) + added + _SPARE_SLOTS)
        return bool(self.log and self.log.used + added <= self.log.table.shape[0] <= most)

    def write(self, backend: Backend, ids: Ints, values: tuple[Floats, Floats]) -> Steps["Changes"]:
        """These changes, and then new values for some distinct rows."""
        changes, dimension, log = self, values[0].shape[1], self.log
        if not (log and self.has_space(len(ids)) and (slots := log.claim(len(ids)))):
            log = RowLog(backend, self.capacity(len(ids)), dimension)
            changes = yield from self._in_new_log(log)
            slots = log.claim(len(ids))
        for run in parts(len(ids), _MOVED_VALUES // dimension):
            yield from pause(run)
            for part, given in enumerate(values):
                log.table.write(part, slots[run], given[run])
        return changes._with(ids, np.arange(slots.start, slots.stop))

    def remove(self, ids: Ints) -> "Changes":
        """These changes, and then the removal of some distinct rows."""
        return self._with(ids, np.full(len(ids), REMOVED))

    def _in_new_log(self, log: RowLog) -> Steps["Changes"]:
        """The same changes in an empty log. The slots that later changes have replaced are left behind."""
        old, slots = self.written[1], self.slots.copy()
        slots[slots != REMOVED] = new = np.arange(len(old))
        log.claim(len(old))
        if self.log:
            yield from copy_rows(self.log.table, old, log.table, new)
        return replace(self, slots=slots, log=log)

    def _with(self, ids: Ints, slots: Ints) -> "Changes":
        order, merged = ids.argsort(), np.empty((3, len(self.ids) + len(ids)), np.int64)
        size = overlay(self.ids, self.slots, self.stamps, ids[order], slots[order], next(_stamps), merged)
        return Changes(merged[0, :size], merged[1, :size], merged[2, :size], self.log)


NO_CHANGES = Changes(_NO_IDS, _NO_IDS, _NO_IDS, None)
