"""An index of triples, in which a query finds its known answers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels.cpu.merging import merge_indexes, merge_triples
from gausscore_server.kernels.interface import Ints, Lists
from gausscore_server.ops import lists
from gausscore_server.ops.steps import parts

COLUMNS = {"tail": (0, 1, 2), "head": (2, 1, 0), "relation": (0, 2, 1)}
"""For each side that can be asked for: the two columns of a triple that make the query, and the answer's."""
_LOW = 0xFFFFFFFF
BLOCK_TRIPLES = 1 << 16
_WRITTEN_TRIPLES = 1 << 13  # a block of them stays in the processor's cache


def query_codes(first: Ints, second: Ints) -> Ints:
    """Each query's code: its two ids in one integer."""
    return first << 32 | second


def code_ids(codes: Ints) -> tuple[Ints, Ints]:
    """The two ids in each query code."""
    return codes >> 32, codes & _LOW


def split(triples: Ints, side: str) -> tuple[Ints, Ints]:
    """The query codes and the answers of triples."""
    first, second, answer = COLUMNS[side]
    return query_codes(triples[:, first], triples[:, second]), triples[:, answer]


class Answers(NamedTuple):
    """The sorted, distinct answers of each query code."""

    codes: Ints  # sorted
    lists: Lists  # one more than there are codes: the last, for any other code, is empty

    @staticmethod
    def build(codes: Ints, answers: Ints) -> "Answers":
        return _index(*code_ids(codes), answers)

    @staticmethod
    def of_triples(triples: Ints, side: str) -> "Answers":
        return _index(*(triples[:, column] for column in COLUMNS[side]))

    @property
    def size(self) -> int:
        """How many answers all queries have together."""
        return len(self.lists.ids)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.codes, *self.lists))

    def _slots(self, codes: Ints) -> Ints:
        slots = self.codes.searchsorted(codes)
        if len(self.codes):
            slots[self.codes.take(slots, mode="clip") != codes] = len(self.codes)
        return slots

    def of(self, codes: Ints) -> Lists:
        return self.lists.select(self._slots(codes))

    def lengths(self, codes: Ints) -> Ints:
        """How many answers each query has."""
        slots = self._slots(codes)
        return self.lists.offsets[slots + 1] - self.lists.offsets[slots]

    def contains(self, codes: Ints, ids: Ints) -> NDArray[np.bool_]:
        """Which of (n, K) ids are answers of their row's query."""
        return self.lists.holds(self._slots(codes).repeat(ids.shape[1]), ids.ravel()).reshape(ids.shape)

    def pairs(self) -> Iterator[tuple[Ints, Ints]]:
        """Every query code with each of its answers, in order, a block at a time."""
        offsets, ids = self.lists
        for part in parts(len(ids), BLOCK_TRIPLES):
            first, last = offsets.searchsorted([part.start, part.stop - 1], "right") - 1
            lengths = np.diff(offsets[first : last + 2].clip(part.start, part.stop))
            yield self.codes[first : last + 1].repeat(lengths), ids[part]

    def slots_starting(self, firsts: Ints) -> tuple[Ints, Ints]:
        """For each id, the start and the stop of the run of `codes` whose queries begin with it."""
        return self.codes.searchsorted(firsts << 32), self.codes.searchsorted(firsts << 32 | _LOW, "right")

    def toggling(self, other: "Answers") -> "Answers":
        """The answers that are in exactly one of the two indexes, merged in one pass."""
        if not (self.size and other.size):
            return self if self.size else other
        most_codes, most_ids = len(self.codes) + len(other.codes), self.size + other.size
        codes, offsets, ids = (np.empty(size, np.int64) for size in (most_codes, most_codes + 2, most_ids))
        count = merge_indexes(self.codes, *self.lists, other.codes, *other.lists, codes, offsets, ids)
        offsets[count + 1] = size = offsets[count]
        return Answers(codes[:count], Lists(offsets[: count + 2], ids[:size]))


NO_ANSWERS = Answers(np.empty(0, np.int64), Lists.empty(1))


@dataclass(frozen=True, eq=False)
class ChangedAnswers:
    """A large index that versions share, and a small one of the answers that were added or removed since."""

    base: Answers = NO_ANSWERS
    toggled: Answers = NO_ANSWERS
    """The answers that were added, and those of `base` that were removed."""
    removed: Answers = NO_ANSWERS
    """Those of `toggled` that are in `base`."""

    @property
    def size(self) -> int:
        return self.base.size + self.toggled.size - 2 * self.removed.size

    @property
    def nbytes(self) -> int:
        return self.base.nbytes + self.toggled.nbytes + self.removed.nbytes

    def of(self, codes: Ints) -> Lists:
        found = self.base.of(codes)
        if not (self.toggled.size and len((toggled := self.toggled.of(codes)).ids)):
            return found
        places = np.arange(len(codes) + 1)
        merged = Answers(places[:-1], found).toggling(Answers(places[:-1], toggled))
        return Lists(merged.lists.offsets[merged.codes.searchsorted(places)], merged.lists.ids)

    def lengths(self, codes: Ints) -> Ints:
        lengths = self.base.lengths(codes)
        return lengths + self.toggled.lengths(codes) - 2 * self.removed.lengths(codes) if self.toggled.size else lengths

    def contains(self, codes: Ints, ids: Ints) -> NDArray[np.bool_]:
        found = self.base.contains(codes, ids)
        return found ^ self.toggled.contains(codes, ids) if self.toggled.size else found

    def triples(self) -> Iterator[Ints]:
        """Each query's two ids with each of its answers, in order, in arrays of shape (a few thousand, 3)."""
        place, base, toggled = np.zeros(4, np.int64), self.base, self.toggled
        for part in parts(self.size, _WRITTEN_TRIPLES):
            block = np.empty((part.stop - part.start, 3), np.int64)
            merge_triples(base.codes, *base.lists, toggled.codes, *toggled.lists, place, block)
            yield block


def _index(first: Ints, second: Ints, answers: Ints) -> Answers:
    """Pack each triple into one integer and sort those, which is several times faster than an argsort."""
    first_bits, second_bits, answer_bits = (int(ids.max(initial=0)).bit_length() for ids in (first, second, answers))
    if first_bits + second_bits + answer_bits > 63:  # then each query's place among the distinct ones stands in for it
        codes = lists.distinct(all_codes := query_codes(first.astype(np.int64, copy=False), second))
        places = codes.searchsorted(all_codes)
        del all_codes
        return Answers(codes, _group(places, answers, answer_bits)[1])
    queries = np.left_shift(first, second_bits, dtype=np.int64)
    queries |= second
    codes, grouped = _group(queries, answers, answer_bits)
    seconds = codes & ((1 << second_bits) - 1)
    codes >>= second_bits
    codes <<= 32
    codes |= seconds
    return Answers(codes, grouped)


def _group(packed: Ints, answers: Ints, answer_bits: int) -> tuple[Ints, Lists]:
    """The distinct queries in `packed`, and the answers of each. `packed` is overwritten, to save memory."""
    packed <<= answer_bits
    packed |= answers
    packed.sort()
    if not (is_first := lists.is_first(packed)).all():
        packed = packed[is_first]
    queries = packed >> answer_bits
    packed &= (1 << answer_bits) - 1
    offsets = np.flatnonzero(np.append(lists.is_first(queries), [True, True]))
    offsets[-1] = len(packed)
    return queries[offsets[:-2]], Lists(offsets, packed)
