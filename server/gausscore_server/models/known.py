"""Known triples, indexed so that a query finds its known answers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels.interface import Ints, Lists
from gausscore_server.ops import lists

COLUMNS = {"tail": (0, 1, 2), "head": (2, 1, 0), "relation": (0, 2, 1)}
"""For each side that can be asked for: the two columns of a triple that make the query, and the answer's."""


def query_keys(first: Ints, second: Ints) -> Ints:
    """One integer for each query."""
    return first << 32 | second


def split(triples: Ints, side: str) -> tuple[Ints, Ints]:
    """The query keys and the answers of triples."""
    first, second, answer = COLUMNS[side]
    return query_keys(triples[:, first], triples[:, second]), triples[:, answer]


class Answers(NamedTuple):
    """The sorted, distinct answers of each query key."""

    keys: Ints  # sorted
    lists: Lists  # one more than there are keys: the last, for any other key, is empty

    @staticmethod
    def build(keys: Ints, answers: Ints) -> "Answers":
        distinct, owners = np.unique(keys, return_inverse=True)
        return Answers(distinct, lists.from_pairs(lists.distinct(owners << 32 | answers), len(distinct) + 1))

    def _slots(self, keys: Ints) -> Ints:
        slots = self.keys.searchsorted(keys)
        if len(self.keys):
            slots[self.keys.take(slots, mode="clip") != keys] = len(self.keys)
        return slots

    def of(self, keys: Ints) -> Lists:
        return self.lists.select(self._slots(keys))

    def lengths(self, keys: Ints) -> Ints:
        """How many answers each key has."""
        slots = self._slots(keys)
        return self.lists.offsets[slots + 1] - self.lists.offsets[slots]

    def contains(self, keys: Ints, ids: Ints) -> NDArray[np.bool_]:
        """Which of (n, K) ids are answers of their row's key."""
        return self.lists.holds(self._slots(keys).repeat(ids.shape[1]), ids.ravel()).reshape(ids.shape)


class Known:
    """A set of (n, 3) triples of ids, kept as an index for each side."""

    def __init__(self, triples: Ints) -> None:
        self.answers = {side: Answers.build(*split(triples, side)) for side in COLUMNS}

    def __len__(self) -> int:
        return len(self.answers["tail"].lists.ids)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for index in self.answers.values() for array in (index.keys, *index.lists))

    def triples(self) -> Ints:
        """Sorted, without repeats."""
        index = self.answers["tail"]
        keys = index.keys[index.lists.owners()]
        return np.stack([keys >> 32, keys & 0xFFFFFFFF, index.lists.ids], axis=1)
