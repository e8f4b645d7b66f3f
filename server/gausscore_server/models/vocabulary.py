"""Turning a caller's keys, which are ids or labels, into checked ids."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from pyroaring import FrozenBitMap

from gausscore.errors import InvalidArgument, quote
from gausscore_server.kernels.interface import Ints
from gausscore_server.models import id_sets
from gausscore_server.models.labels import Labels
from gausscore_server.models.unknown import unknown_label
from gausscore_server.ops.gaussians import Array, locate

# How many labels are searched to suggest a spelling for an unknown one. A query's search is shorter, because it may
# run on the event loop and online callers often name new entities. Triples are always resolved on a worker thread.
_QUERY_REACH, _TRIPLE_REACH = 1 << 16, 1 << 20
_FEW_IDS = 1 << 12  # `argmax` starts sooner than `max`, but it copies a strided array


@dataclass(frozen=True)
class Vocabulary:
    """A model's entities or its relations: how many ids there are, and their labels if they have any.

    A removed entity keeps its id and its label, so that it gets the same id if it is added again.
    """

    noun: str
    count: int
    labels: Labels | None = None
    removed: FrozenBitMap = id_sets.NO_IDS
    removed_digest: int = 0

    def toggling(self, ids: FrozenBitMap) -> "Vocabulary":
        """With those of the ids that are present removed, and those that are removed present again."""
        if not ids:
            return self
        if len(removed := self.removed ^ ids) == self.count:
            raise InvalidArgument("that would remove every entity, and a model needs one; delete the model instead")
        return replace(self, removed=removed, removed_digest=self.removed_digest ^ id_sets.digest_members(0, ids))

    def sample(self, random: np.random.Generator, count: int) -> Ints:
        """The ids of some present entities, chosen at random."""
        places = random.integers(self.count - len(self.removed), size=count)
        present = self.removed.flip(0, self.count) if self.removed else range(self.count)
        return np.array([present[place] for place in places.tolist()], np.int64)

    def lacks(self, ids: Ints) -> NDArray[np.bool_]:
        """Which ids are out of range or removed."""
        lacking: NDArray[np.bool_] = ids.view(np.uint64) >= self.count
        return lacking | id_sets.contains(self.removed, ids) if self.removed else lacking

    def find(self, keys: Array, field: str) -> Ints:
        """The ids of keys, in their shape; −1 for an unknown or removed label. Ids are not checked."""
        ids = self.find_with_removed(keys, field)
        if self.removed and keys.dtype == object:
            ids[id_sets.contains(self.removed, ids)] = -1
        return ids

    def find_with_removed(self, keys: Array, field: str) -> Ints:
        """Like `find`, but a removed label gives the id that it had."""
        if not keys.size:
            return np.empty(keys.shape, np.int64)
        if keys.dtype.kind in "iu":
            return keys.astype(np.int64, copy=False)
        if keys.dtype != object:
            raise InvalidArgument(f"{field} holds {keys.dtype}; it must hold integer ids, or labels", field)
        if self.labels is None:
            raise InvalidArgument(f"{field} holds labels, but the model has no {self.noun} labels; use ids", field)
        return self.labels.find(keys)

    def find_labels(self, labels: Array) -> Ints:
        """Like `find` for labels, but in a table without labels each of them is simply unknown."""
        return self.find(labels, "labels") if self.labels else np.full(labels.shape, -1, np.int64)

    def suggest(self, label: str, reach: int = _TRIPLE_REACH) -> list[str]:
        """The labels that an unknown one may be a misspelling of."""
        near = self.labels.near(label, reach) if self.labels else []
        return [each for each in near if not self._is_removed(each)]

    def resolve(self, keys: Array, field: str) -> Ints:
        """The ids of keys, in their shape. An unknown or removed key is an error."""
        ids = self.find(keys, field)
        unsigned = ids.view(np.uint64)
        is_few = 0 < ids.size <= _FEW_IDS
        in_range = (unsigned.item(unsigned.argmax()) if is_few else unsigned.max(initial=0)) < self.count
        if not in_range or (self.removed and keys.dtype != object and id_sets.contains(self.removed, ids).any()):
            index = np.unravel_index(self.lacks(ids).argmax(), ids.shape)
            raise self.unknown(keys[index], field, tuple(map(int, index)))
        return ids

    def unknown(self, key: int | str, field: str, index: tuple[int, ...], reach: int = _QUERY_REACH) -> InvalidArgument:
        if self._is_removed(key):
            problem = f"{quote(key) if isinstance(key, str) else key}, which was removed from the model"
        elif isinstance(key, str) and self.labels:
            problem = unknown_label(key, self.noun, self.suggest(key, reach))
        else:
            problem = f"{key}; the model's {self.noun} ids run from 0 to {self.count - 1}"
        return InvalidArgument(f"{locate(field, index)} is {problem}", field, index)

    def _is_removed(self, key: int | str) -> bool:
        if not self.removed:
            return False
        ids = self.labels.find(np.array([key], object)) if isinstance(key, str) and self.labels else np.array([key])
        return bool(id_sets.contains(self.removed, ids)[0])

    def names(self, ids: Ints) -> list[str]:
        """Labels or, without them, ids as text."""
        return list(self.labels.texts(ids) if self.labels else map(str, ids.tolist()))


def check_triple_shape(shape: tuple[int, ...], field: str) -> None:
    if shape[1:] != (3,):
        raise InvalidArgument(f"{field} has shape {shape}; it must be (n, 3): head, relation, tail", field)


def resolve_triples(
    keys: Array, entities: Vocabulary, relations: Vocabulary, field: str, skip_unknown: bool = False, first_row: int = 0
) -> tuple[Ints, Ints]:
    """(n, 3) keys as ids, and the positions of those that were skipped for an unknown label or a removed id.

    `first_row` is where these triples start in the caller's array, for the position in an error.
    """
    if not keys.size:
        return np.empty((0, 3), np.int64), np.empty(0, np.int64)
    check_triple_shape(keys.shape, field)
    if not relations.count:
        raise InvalidArgument(f"{field} holds triples, but the model has no relations", field)
    columns = (entities, relations, entities)
    ids = np.stack([column.find(keys[:, i], field) for i, column in enumerate(columns)], axis=1)
    unknown = ids.view(np.uint64) >= np.array([column.count for column in columns], np.uint64)
    can_skip = skip_unknown and (keys.dtype == object or not unknown.any())
    if entities.removed and keys.dtype != object:
        unknown[:, ::2] |= id_sets.contains(entities.removed, ids[:, ::2])
    if not unknown.any():
        return ids, np.empty(0, np.int64)
    if can_skip:
        return ids[~unknown.any(1)], np.flatnonzero(unknown.any(1))
    row, column = divmod(int(unknown.argmax()), 3)
    raise columns[column].unknown(keys[row, column], field, (first_row + row, column), _TRIPLE_REACH)
