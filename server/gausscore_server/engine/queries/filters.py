"""The masks of the filters that have been used lately."""

from collections import OrderedDict
from dataclasses import dataclass
from functools import partial

from pyroaring import BitMap, FrozenBitMap

from gausscore_server.engine.scheduling.admission import Ticket
from gausscore_server.kernels.masks import Mask
from gausscore_server.models.filters import Filter, updated_mask
from gausscore_server.models.id_sets import BLOCK_IDS
from gausscore_server.models.model import Model

CACHE_BYTES = 128 << 20
_ENTRY_BYTES, _TAG_BYTES = 2048, 256  # of Python's objects
_WORKING_MASKS = 8  # the sets and masks that exist at once while a mask is made


@dataclass(frozen=True)
class _Entry:
    """The entities that pass a filter when its tags have these members, as a compressed set and as a mask."""

    sets: dict[str, FrozenBitMap]
    passing: BitMap
    mask: Mask

    def is_for(self, sets: dict[str, FrozenBitMap], count: int) -> bool:
        return self.mask.count == count and all(self.sets[name] is members for name, members in sets.items())

    @property
    def nbytes(self) -> int:
        """It includes the tags, which may outlive their model here, and the mask that a changed table derives."""
        most = self.mask.words.nbytes
        sizes = (_TAG_BYTES + min(most, 4 * len(ids)) for ids in (self.passing, *self.sets.values()))
        return _ENTRY_BYTES + 2 * most + sum(sizes)


class FilterCache:
    """Only the event loop may call it.

    A mask serves every version whose tags and number of entities are the same, so the calls that use it are batched
    together and a device gets it once. If a tag has changed, the new mask is made from the old one.
    """

    def __init__(self, most_bytes: int = CACHE_BYTES) -> None:
        self._entries = OrderedDict[tuple[str, Filter], _Entry]()  # the latest to be used comes last
        self._most_bytes, self.nbytes = most_bytes, 0

    async def mask(self, ticket: Ticket, name: str, model: Model, wanted: Filter) -> Mask:
        """The entities that pass a filter, in a version of the model with this name."""
        sets, count, key = wanted.sets(model.catalogue.tags), model.catalogue.entities.count, (name, wanted)
        old = self._entries.get(key)
        if old and old.is_for(sets, count):
            self._entries.move_to_end(key)
            return old.mask
        ticket.reserve_working(_WORKING_MASKS * count // 8 + 12 * min(count, BLOCK_IDS))
        entry = await ticket.offload(partial(_evaluate, wanted, sets, count, old), len(sets) * count // 8)
        if latest := self._entries.pop(key, None):
            self.nbytes -= latest.nbytes
            entry = latest if latest.is_for(sets, count) else entry  # another call has made it meanwhile
        self._entries[key] = entry
        self.nbytes += entry.nbytes
        while self.nbytes > self._most_bytes and len(self._entries) > 1:
            self.nbytes -= self._entries.popitem(last=False)[1].nbytes
        return entry.mask


def _evaluate(wanted: Filter, sets: dict[str, FrozenBitMap], count: int, old: _Entry | None) -> _Entry:
    passing = wanted.passing(sets, count)
    if old:
        return _Entry(sets, passing, updated_mask(old.mask, old.passing, passing, count))
    is_dense = 2 * len(passing) > count  # then there are fewer bits to clear than to set
    start = BitMap(range(count * is_dense))
    return _Entry(sets, passing, updated_mask(Mask.filled(count, is_dense), start, passing, count))
