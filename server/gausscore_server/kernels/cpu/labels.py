"""Loops over labels as UTF-8 bytes: their hash index, their encoding in protobuf, and their likeness to a text.

A table's label i is `data[offsets[i]:offsets[i + 1]]`. Any other text is a *span*, its start and stop in some bytes.
"""

import numpy as np
from numba import int32, int64, uint8
from numpy.typing import NDArray

from gausscore_server.kernels.interface import Ints
from gausscore_server.kernels.jit import inline, kernel, reads, writes

Bytes = NDArray[np.uint8]
Slots = NDArray[np.int32]
_GROUP = 64


@inline
def _word(text: Bytes, at: int) -> np.uint64:
    """Eight bytes as one number. The compiler makes this a single load."""
    word = np.uint64(0)
    for i in range(8):
        word |= np.uint64(text[np.uint64(at) + np.uint64(i)]) << np.uint64(8 * i)
    return word


@inline
def _mix(state: np.uint64, word: np.uint64) -> np.uint64:
    product = (state ^ word) * np.uint64(0x9E3779B97F4A7C15)
    return product ^ (product >> np.uint64(29))


@inline
def first_slot(slots: Slots, text: Bytes) -> int:
    """Where the search for a text starts, from a hash of its words. The last word may overlap the one before."""
    state = _mix(np.uint64(0), np.uint64(len(text)))
    for at in range(0, len(text) - 8, 8):
        state = _mix(state, _word(text, at))
    last = _word(text, len(text) - 8) if len(text) >= 8 else np.uint64(0)
    for byte in text[: len(text) if len(text) < 8 else 0]:
        last = last << np.uint64(8) | np.uint64(byte)
    state = _mix(_mix(state, last), np.uint64(0))
    return np.int64((state >> np.uint64(32)) * np.uint64(len(slots)) >> np.uint64(32))  # type: ignore[return-value]


@inline
def are_equal(first: Bytes, second: Bytes) -> bool:
    if len(first) != len(second):
        return False
    if len(first) < 8:
        same = True
        for i in range(len(first)):
            same &= first[i] == second[i]
        return same
    for at in range(0, len(first) - 8, 8):
        if _word(first, at) != _word(second, at):
            return False
    return bool(_word(first, len(first) - 8) == _word(second, len(first) - 8))


@inline
def _probe(data: Bytes, offsets: Ints, slots: Slots, text: Bytes, slot: int) -> int:
    """From `slot` on, the slot that holds a text's id, or the free one where it would go."""
    while slots[slot] >= 0 and not are_equal(data[offsets[slots[slot]] : offsets[slots[slot] + 1]], text):
        slot = slot + 1 if slot + 1 < len(slots) else 0
    return slot


@kernel(reads(uint8), reads(int64), writes(int32))
def build_index(data: Bytes, offsets: Ints, slots: Slots) -> tuple[int, int]:
    """Fill the slots, which start as −1. Returns the two ids of the first repeated label, or −1s."""
    for label in range(len(offsets) - 1):
        text = data[offsets[label] : offsets[label + 1]]
        slot = _probe(data, offsets, slots, text, first_slot(slots, text))
        if slots[slot] >= 0:
            return np.int64(slots[slot]), label  # type: ignore[return-value]
        slots[slot] = label
    return -1, -1


@kernel(reads(uint8), reads(int64), reads(int32), reads(uint8), reads(int64, 2), writes(int64))
def find(data: Bytes, offsets: Ints, slots: Slots, wanted: Bytes, spans: Ints, ids: Ints) -> tuple[int, int]:
    """The id of each span of `wanted`. An unknown one gets −1, or −2 if it is not ASCII.

    Returns how many got −2, and a meaningless sum that keeps the compiler from dropping the early reads.
    """
    accented = touched = 0
    for first in range(0, len(ids), _GROUP):
        stop = min(first + _GROUP, len(ids))
        for i in range(first, stop):
            ids[i] = first_slot(slots, wanted[spans[i, 0] : spans[i, 1]])
        # A search reads a slot, an offset and a label, and each may miss the cache. In this short loop with no
        # branch that is hard to predict, the processor overlaps the misses of a whole group.
        for i in range(first, stop if len(data) else first):
            touched += data[min(offsets[max(slots[ids[i]], 0)], len(data) - 1)]
        for i in range(first, stop):
            text = wanted[spans[i, 0] : spans[i, 1]]
            ids[i] = slots[_probe(data, offsets, slots, text, ids[i])]
            for byte in text[: len(text) if ids[i] < 0 else 0]:
                if byte >= 128:
                    ids[i] = -2
                    accented += 1
                    break
    return accented, touched


@kernel(reads(uint8), int64, writes(int64, 2))
def find_strings(message: Bytes, tag: int, spans: Ints) -> tuple[int, int]:
    """The spans of a message's first strings, each of which is a tag, a varint length and text.

    Returns how many were found and where the last ends. It stops early at anything that is not a whole string.
    """
    end = 0
    for count in range(len(spans)):
        at, length, shift = end + 1, 0, 0
        while at < len(message) and shift < 35:
            length += (np.int64(message[at]) & 127) << shift  # type: ignore[assignment]
            at, shift = at + 1, shift + 7
            if message[at - 1] < 128:
                break
        if not shift or message[end] != tag or message[at - 1] >= 128 or at + length > len(message):
            return count, end
        end = at + length
        spans[count, 0], spans[count, 1] = at, end
    return len(spans), end


@kernel(*[reads(uint8), reads(int64)] * 2, reads(int64), int64, writes(uint8))
def write_strings(
    data: Bytes, offsets: Ints, more_data: Bytes, more_offsets: Ints, ids: Ints, tag: int, message: Bytes
) -> int:
    """Write labels as `find_strings` reads them, and return the length. Each takes up to six bytes beyond its text.

    The ids of the labels in `more_data` follow those of the labels in `data`.
    """
    at, count = 0, len(offsets) - 1
    for each in ids:
        if each < count:
            label = data[offsets[each] : offsets[each + 1]]
        else:
            label = more_data[more_offsets[each - count] : more_offsets[each - count + 1]]
        message[at], length = tag, len(label)
        while length >= 128:
            at += 1
            message[at], length = length & 127 | 128, length >> 7
        message[at + 1] = length
        text = message[at + 2 : at + 2 + len(label)]
        for i in range(len(label)):
            text[i] = label[i]
        at += 2 + len(label)
    return at


@kernel(reads(uint8), reads(int64), reads(uint8), writes(int64))
def count_differing(data: Bytes, offsets: Ints, text: Bytes, out: Ints) -> None:
    """How many bytes of each label, and of a text, lie outside their common prefix and suffix, ignoring case."""
    for i in range(len(out)):
        label = data[offsets[i] : offsets[i + 1]]
        shorter, start, end = min(len(label), len(text)), 0, 0
        while start < shorter and label[start] | 32 == text[start] | 32:
            start += 1
        while start + end < shorter and label[len(label) - 1 - end] | 32 == text[len(text) - 1 - end] | 32:
            end += 1
        out[i] = len(label) + len(text) - 2 * (start + end)


@kernel(reads(int32), reads(int32), writes(int64))
def count_common(first: Slots, second: Slots, row: Ints) -> int:
    """The length of two texts' longest common subsequence. `row` is zeros, one more than `second` has characters."""
    for character in first:
        diagonal = 0
        for j in range(len(second)):
            above = row[j + 1]
            row[j + 1] = diagonal + 1 if character == second[j] else max(above, row[j])
            diagonal = above
    return row[len(second)]  # type: ignore[no-any-return]
