"""Tags: named sets of entities that are stored with a model, and that a query can filter by."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash
from pyroaring import BitMap, FrozenBitMap

from gausscore.errors import InvalidArgument, quote
from gausscore_server.kernels.interface import Ints
from gausscore_server.models import id_sets
from gausscore_server.models.tensor_file import Sliceable
from gausscore_server.models.vocabulary import Vocabulary
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.steps import Steps, parts

MAX_TAGS = 100_000
MAX_NAME_BYTES = 256
_TAG_BYTES = 256  # a name, its place in a dict, and an empty bitmap
_CONTAINER_BYTES = 64  # a bitmap has one container for each run of 65,536 ids in which it has members
_MOST_CONTAINERS = 1 << 10  # for each tag, in the estimate of memory


@dataclass(frozen=True, eq=False)
class Tags(Mapping[str, FrozenBitMap]):
    """The entity ids of each tag. A tag that a change leaves alone stays the same object."""

    members: id_sets.NamedSets
    digest: int
    """A hash of all names and members."""
    nbytes: int

    def __getitem__(self, name: str) -> FrozenBitMap:
        return self.members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)

    def member_blocks(self, names: Iterable[str]) -> Iterator[Ints]:
        """The members of these tags, one tag after another, a block at a time."""
        for name in names:
            yield from id_sets.id_blocks(self.members[name])

    def changing(
        self, tag: Mapping[str, FrozenBitMap], untag: Mapping[str, FrozenBitMap | None], removed: FrozenBitMap
    ) -> Steps["Tags"]:
        """Take out the members in `untag`, or the whole tag for None; add those in `tag`; take `removed` out of all."""
        names = dict.fromkeys([*tag, *untag, *self._holding(removed)])
        if not names:
            return self
        members, digest, nbytes = id_sets.NamedSets(self.members), self.digest, self.nbytes
        for name in names:
            yield
            old = members.pop(name, None)
            new = _changed(old, tag.get(name), untag.get(name, id_sets.NO_IDS), removed)
            if new is not None:
                members[name] = new
            digest ^= _digest_difference(name, old, new)
            nbytes += _memory(new) - _memory(old)
        if len(members) > MAX_TAGS:
            raise InvalidArgument(f"the model would have {len(members):,} tags; it can have {MAX_TAGS:,}", "tags")
        return Tags(members, digest, nbytes)

    def changing_bytes(self, tag: Mapping[str, FrozenBitMap], untag: Iterable[str], removed: FrozenBitMap) -> int:
        """The most memory that `changing` takes."""
        copied = sum(_memory(self.members.get(name)) for name in {*tag, *untag, *self._holding(removed)})
        return copied + sum(map(_memory, tag.values()))

    def _holding(self, ids: FrozenBitMap) -> list[str]:
        return [name for name, members in self.members.items() if members.intersect(ids)] if ids else []


NO_TAGS = Tags(id_sets.NamedSets(), 0, 0)


def _changed(
    members: FrozenBitMap | None, joining: FrozenBitMap | None, leaving: FrozenBitMap | None, removed: FrozenBitMap
) -> FrozenBitMap | None:
    """A tag after a change. Its `members` are None if it does not exist, and `leaving` is None if it is deleted."""
    if members is None or leaving is None:
        members = joining
    else:
        members = members - leaving if leaving else members
        members = members | joining if joining else members
    return members - removed if members and removed else members


def _digest_difference(name: str, old: FrozenBitMap | None, new: FrozenBitMap | None) -> int:
    """What a tag's change does to the digest. None is a tag that does not exist, which differs from an empty one."""
    named = xxhash.xxh3_128_intdigest(name.encode())
    toggled = old ^ new if old and new else old or new or id_sets.NO_IDS
    return named * ((old is None) != (new is None)) ^ id_sets.digest_members(named >> 65, toggled)


def _memory(members: FrozenBitMap | None) -> int:
    if members is None:
        return 0
    return _TAG_BYTES + sys.getsizeof(members) + _CONTAINER_BYTES * members.get_statistics()["n_containers"]


def tag_bytes(tags: int, members: int) -> int:
    """About the most memory that so many tags take, with so many members in all."""
    return (_TAG_BYTES + MAX_NAME_BYTES) * tags + 4 * members + _CONTAINER_BYTES * min(members, _MOST_CONTAINERS * tags)


class TagKeys(NamedTuple):
    """Tags as a caller or a file gives them: their names, how many keys each has, and all their keys in a row."""

    field: str
    names: Array
    lengths: Array
    keys: Sliceable


def check_names(names: Array, field: str) -> list[str]:
    if names.ndim != 1 or (names.size and names.dtype != object):
        raise InvalidArgument(f"the names in {field} must be a list of text", field)
    if len(names) > MAX_TAGS:
        raise InvalidArgument(f"{field} has {len(names):,} tags; a model can have {MAX_TAGS:,}", field)
    texts = [names[i] for i in range(len(names))]
    for name in texts:
        if not 0 < len(name.encode()) <= MAX_NAME_BYTES:
            raise InvalidArgument(
                f"{field} has a tag named {quote(name)}; a name must have 1 to {MAX_NAME_BYTES} bytes", field
            )
    return texts


def tag_sets(given: Sequence[TagKeys], entities: Vocabulary) -> Steps[dict[str, FrozenBitMap]]:
    """The ids of each tag's keys, all of which must be in the vocabulary. A name may come more than once."""
    sets = id_sets.NamedSets()
    for field, names, lengths, keys in given:
        is_vector = lengths.shape == names.shape and (not lengths.size or lengths.dtype.kind in "iu")
        texts, counts, start = check_names(names, field), lengths.tolist(), 0
        if not (is_vector and min(counts, default=0) >= 0 and keys.shape == (sum(counts),)):
            raise InvalidArgument(f"{field} must have a length for each name, and that many keys in all", field)
        for name, count in zip(texts, counts, strict=True):
            members = BitMap(sets.get(name, ()))
            for part in parts(count, id_sets.BLOCK_IDS):
                yield
                some = keys[start + part.start : start + part.stop]
                members |= id_sets.to_set(_resolve(entities, some, field, name, part.start))
            sets[name], start = FrozenBitMap(members), start + count
    return sets


def _resolve(entities: Vocabulary, keys: Array, field: str, name: str, first: int) -> Ints:
    ids = entities.find(keys, field)
    if len(lacking := np.flatnonzero(entities.lacks(ids))):
        raise entities.unknown(keys[lacking[0]], f"{field}[{quote(name)}]", (first + int(lacking[0]),))
    return ids
