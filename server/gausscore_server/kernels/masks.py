"""Masks: sets of a table's rows, with one bit for each row, which the kernels test as they scan."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numba import boolean, int64, uint32
from numpy.typing import NDArray

from gausscore_server.kernels.jit import inline, kernel, reads, writes

Words: TypeAlias = NDArray[np.uint32]
_Ids: TypeAlias = NDArray[np.int64]

WORD_ROWS = 32
"""Row i is bit i % 32 of word i // 32, so a word covers one tile of the CPU's kernels."""


@dataclass(frozen=True, eq=False)
class Mask:
    """Some of a table's `count` rows. It never changes, so a device keeps its copy for as long as the mask lives."""

    words: Words
    """They reach at least a whole word past the last row, and the bits past that row are zero."""
    count: int
    size: int
    """How many rows it holds."""

    @staticmethod
    def of_words(words: Words, count: int) -> "Mask":
        return Mask(words, count, _count_ones(words))

    @staticmethod
    def filled(count: int, value: bool) -> "Mask":
        """All rows, or none."""
        return Mask(np.zeros(2, np.uint32), 0, 0).resized(count, value)

    def resized(self, count: int, value: bool) -> "Mask":
        """The same for a table of `count` rows. It holds the new rows if `value` is true."""
        if count == self.count:
            return self
        words, kept = np.full(count // WORD_ROWS + 2, 0xFFFFFFFF * value, np.uint32), min(count, self.count)
        whole, low = kept // WORD_ROWS, np.uint32((1 << kept % WORD_ROWS) - 1)
        words[:whole], words[whole] = self.words[:whole], self.words[whole] & low | words[whole] & ~low
        words[-2], words[-1] = words[-2] & np.uint32((1 << count % WORD_ROWS) - 1), 0
        return Mask.of_words(words, count)

    def assign(self, ids: _Ids, value: bool) -> "Mask":
        """A copy that holds these rows if `value` is true, and otherwise lacks them."""
        words = self.words.copy()
        return Mask(words, self.count, self.size + _assign(words, ids, value))

    def __and__(self, other: "Mask") -> "Mask":
        """Those of its rows that another mask, of at least as many rows, holds too."""
        return Mask.of_words(self.words & other.words[: len(self.words)], self.count)

    def holds(self, ids: _Ids) -> NDArray[np.bool_]:
        """Whether it holds each of a vector of rows."""
        found = np.empty(len(ids), bool)
        _test(self.words, np.ascontiguousarray(ids), found)
        return found

    def among(self, rows: range | _Ids) -> _Ids:
        """Those of `rows` that it holds, in their order."""
        if not isinstance(rows, range):
            return rows[self.holds(rows)]
        ids = np.empty(min(self.size, len(rows)), np.int64)
        return ids[: _list(self.words, rows.start, rows.stop, ids)]


@inline
def bits_within(word: int, first: int, stop: int) -> int:
    """The bits of the word with this index that stand for the rows from `first` to `stop`, of which it has some."""
    row = word * WORD_ROWS
    return (1 << min(WORD_ROWS, stop - row)) - (1 << max(0, first - row))


@inline
def _ones(word: Any) -> Any:
    twos = word - (word >> 1 & 0x55555555)
    fours = (twos & 0x33333333) + (twos >> 2 & 0x33333333)
    return ((fours + (fours >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24 & 0xFF


@kernel(reads(uint32))
def _count_ones(words: Words) -> int:
    total = 0
    for i in range(len(words)):
        total += _ones(np.int64(words[i]))
    return total


@kernel(writes(uint32), reads(int64), boolean)
def _assign(words: Words, ids: _Ids, value: bool) -> int:
    """Returns how many more ones there are afterwards."""
    gained = 0
    for row in ids:
        step = np.int64(value) - (words[row >> 5] >> (row & 31) & 1)
        words[row >> 5] += step << (row & 31)
        gained += step
    return gained


@kernel(reads(uint32), reads(int64), writes(boolean))
def _test(words: Words, ids: _Ids, found: NDArray[np.bool_]) -> None:
    for i, row in enumerate(ids):
        found[i] = words[row >> 5] >> (row & 31) & 1


@kernel(reads(uint32), int64, int64, writes(int64))
def _list(words: Words, first: int, stop: int, ids: _Ids) -> int:
    size = 0
    for word in range(first // WORD_ROWS, -(-stop // WORD_ROWS)):
        bits = words[word] & bits_within(word, first, stop)
        while bits:
            ids[size] = word * WORD_ROWS + _ones((bits & -bits) - 1)
            bits, size = bits & (bits - 1), size + 1
    return size
