"""Known triples, indexed so that a query finds its known answers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels.cpu.merging import merge_indexes
from gausscore_server.kernels.interface import Ints, Lists
from gausscore_server.ops import lists
from gausscore_server.ops.steps import Steps, parts

COLUMNS = {"tail": (0, 1, 2), "head": (2, 1, 0), "relation": (0, 2, 1)}
"""For each side that can be asked for: the two columns of a triple that make the query, and the answer's."""
NO_TRIPLES: Ints = np.empty((0, 3), np.int64)
INDEXING_BYTES = 96
"""The most memory that indexing takes for each triple: 24 bytes for each side, and 24 of temporary arrays."""
_LOW = 0xFFFFFFFF
_BLOCK_TRIPLES = 1 << 16
_MANY = 1.5  # answers per query, from which a side of a relation counts as N (Bordes et al., 2013)


def query_codes(first: Ints, second: Ints) -> Ints:
    """Each query's code: its two ids in one integer."""
    return first << 32 | second


def split(triples: Ints, side: str) -> tuple[Ints, Ints]:
    """The query codes and the answers of triples."""
    first, second, answer = COLUMNS[side]
    return query_codes(triples[:, first], triples[:, second]), triples[:, answer]


class Answers(NamedTuple):
    """The sorted, distinct answers of each query code."""

    keys: Ints  # the query codes, sorted
    lists: Lists  # one more than there are codes: the last, for any other code, is empty

    @staticmethod
    def build(codes: Ints, answers: Ints) -> "Answers":
        return _index(codes >> 32, codes & _LOW, answers)

    def _slots(self, codes: Ints) -> Ints:
        slots = self.keys.searchsorted(codes)
        if len(self.keys):
            slots[self.keys.take(slots, mode="clip") != codes] = len(self.keys)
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
        for part in parts(len(ids), _BLOCK_TRIPLES):
            first, last = offsets.searchsorted([part.start, part.stop - 1], "right") - 1
            lengths = np.diff(offsets[first : last + 2].clip(part.start, part.stop))
            yield self.keys[first : last + 1].repeat(lengths), ids[part]

    def union(self, other: "Answers") -> "Answers":
        """The answers of both, merged in one pass."""
        most_codes, most_ids = len(self.keys) + len(other.keys), len(self.lists.ids) + len(other.lists.ids)
        codes, offsets, ids = (np.empty(size, np.int64) for size in (most_codes, most_codes + 2, most_ids))
        count = merge_indexes(self.keys, *self.lists, other.keys, *other.lists, codes, offsets, ids)
        offsets[count + 1] = size = offsets[count]
        return Answers(codes[:count], Lists(offsets[: count + 2], ids[:size]))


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
    if not (is_first := _is_first(packed)).all():
        packed = packed[is_first]
    queries = packed >> answer_bits
    packed &= (1 << answer_bits) - 1
    offsets = np.flatnonzero(np.append(_is_first(queries), [True, True]))
    offsets[-1] = len(packed)
    return queries[offsets[:-2]], Lists(offsets, packed)


def _is_first(values: Ints) -> NDArray[np.bool_]:
    """Which of the sorted values differ from the one before."""
    is_first = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_first[1:])
    return is_first


def _index_side(triples: Ints, side: str) -> Answers:
    return _index(*(triples[:, column] for column in COLUMNS[side]))


@dataclass(frozen=True, eq=False)
class Known:
    """A set of triples of ids, kept as an index for each side. Make one with `NO_KNOWN.adding`."""

    answers: dict[str, Answers]
    counts: Ints
    """For each relation: its triples, its distinct tails and its distinct heads; shape (3, highest relation + 1)."""

    def __len__(self) -> int:
        return len(self.answers["tail"].lists.ids)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for index in self.answers.values() for array in (index.keys, *index.lists))

    def blocks(self) -> Iterator[Ints]:
        """The triples, sorted and without repeats, in arrays of shape (a few thousand, 3)."""
        return (np.stack([codes >> 32, codes & _LOW, tails], axis=1) for codes, tails in self.answers["tail"].pairs())

    def triples(self) -> Ints:
        return np.concatenate([NO_TRIPLES, *self.blocks()])

    def adding(self, triples: Ints) -> Steps["Known"]:
        """This set with more (n, 3) triples. Only those are sorted; they are then merged into a copy of each index.

        It takes up to `nbytes`, and INDEXING_BYTES for each new triple, or twice that if this set is not empty.
        """
        if not len(triples):
            return self
        added, merged = {}, {}
        for side, own in self.answers.items():
            yield
            added[side] = _index_side(triples, side)
            merged[side] = own.union(added[side]) if self else added[side]
        return Known(merged, (yield from self._counts_with(added, int(triples[:, 1].max()) + 1)))

    def relation_types(self, extra: Ints, relations: Ints) -> Steps[list[str]]:
        """The type of each of `relations`, "1-1", "1-N", "N-1" or "N-N", over these triples and the `extra` ones.

        The work follows the extra triples alone, and takes up to INDEXING_BYTES for each.
        """
        added = {}
        for side in ("head", "tail"):
            yield
            added[side] = _index_side(extra, side)
        count = int(max(extra[:, 1].max(initial=0), relations.max(initial=0))) + 1
        counts = (yield from self._counts_with(added, count))[:, relations]
        heads, tails = np.where(counts[0] >= _MANY * counts[1:], "N", "1").tolist()
        return [f"{head}-{tail}" for head, tail in zip(heads, tails, strict=True)]

    def _counts_with(self, added: dict[str, Answers], relations: int) -> Steps[Ints]:
        """What `counts` would be with the triples of these indexes, whose relations are below `relations`."""
        counts = np.pad(self.counts, [(0, 0), (0, max(0, relations - self.counts.shape[1]))])
        for codes, tails in added["tail"].pairs():
            yield
            new = codes[~self.answers["tail"].contains(codes, tails[:, None])[:, 0]] if self else codes
            np.add.at(counts[0], new & _LOW, 1)
        for row, side in ((1, "head"), (2, "tail")):
            for part in parts(len(added[side].keys), _BLOCK_TRIPLES):
                yield
                codes = added[side].keys[part]
                np.add.at(counts[row], (codes[self.answers[side].lengths(codes) == 0] if self else codes) & _LOW, 1)
        return counts


NO_KNOWN = Known({side: _index_side(NO_TRIPLES, side) for side in COLUMNS}, np.zeros((3, 0), np.int64))
