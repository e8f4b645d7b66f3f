"""Joining consecutive changes into one, since applying a change costs far more than one of its rows does."""

import numpy as np
from pyroaring import BitMap, FrozenBitMap

from gausscore_server.models import id_sets
from gausscore_server.models.change import Change, NewRows
from gausscore_server.models.labels import Run

_MOST_CHANGES, _MOST_BYTES = 1 << 12, 4 << 20


class ChangeBatch:
    """Changes in their order. No entity is both written and removed in one batch, as one change cannot do both."""

    def __init__(self) -> None:
        self._changes: list[Change] = []
        self._written, self._removed, self._bytes = BitMap(), BitMap(), 0

    def try_add(self, change: Change) -> bool:
        """Add the next change, unless it has to begin another batch. An empty batch takes any."""
        size = self._bytes + change.nbytes
        written = id_sets.to_set(change.rows["entities"].rows) if "entities" in change.rows else id_sets.NO_IDS
        is_full = len(self._changes) == _MOST_CHANGES or size > _MOST_BYTES
        if self._changes and (is_full or self._removed.intersect(written) or self._written.intersect(change.removed)):
            return False
        self._changes.append(change)
        self._written |= written
        self._removed |= change.removed
        self._bytes = size
        return True

    def joined(self) -> Change:
        """One change that does what all of them do in turn."""
        if len(changes := self._changes) == 1:
            return changes[0]
        rows, labels = {}, {}
        for table in ("entities", "relations"):
            if written := [each.rows[table] for each in changes if table in each.rows]:
                rows[table] = _last_values(written)
            if runs := [each.labels[table] for each in changes if table in each.labels]:
                labels[table] = Run.joined(runs)
        removed, known = FrozenBitMap(self._removed), np.concatenate([each.known for each in changes])
        known = known[~id_sets.contains(removed, known[:, ::2].astype(np.int64)).any(1)]
        return Change(rows, labels, known, removed, *_joined_tags(changes))


def _last_values(written: list[NewRows]) -> NewRows:
    """Each row with the values that it was given last."""
    rows, mean, variance = map(np.concatenate, zip(*written, strict=True))
    last = len(rows) - 1 - np.unique(rows[::-1], return_index=True)[1]
    return NewRows(rows[last], mean[last], variance[last])


def _joined_tags(changes: list[Change]) -> tuple[dict[str, FrozenBitMap], dict[str, FrozenBitMap | None]]:
    """`Change.tag` and `Change.untag` for all the changes together."""
    tag: dict[str, FrozenBitMap] = {}
    untag: dict[str, FrozenBitMap | None] = {}
    for change in changes:
        for name, leaving in change.untag.items():
            earlier = untag.get(name, id_sets.NO_IDS)
            untag[name] = None if leaving is None or earlier is None else earlier | leaving
            if leaving is None:
                tag.pop(name, None)
            elif name in tag:
                tag[name] -= leaving
        for name, joining in change.tag.items():
            tag[name] = tag.get(name, id_sets.NO_IDS) | joining
    return tag, untag
