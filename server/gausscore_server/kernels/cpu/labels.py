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


@inline
def _slot(data: Bytes, offsets: Ints, slots: Slots, text: Bytes) -> int:
    """The slot that holds a text's id, or the free one where it would go. FNV-1a, with linear probing."""
    state = np.uint64(0xCBF29CE484222325)
    for byte in text:
        state = (state ^ np.uint64(byte)) * np.uint64(0x100000001B3)
    mixed = (state ^ (state >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
    slot = np.int64(mixed * np.uint64(len(slots)) >> np.uint64(32))
    while slots[slot] >= 0:
        label = data[offsets[slots[slot]] : offsets[slots[slot] + 1]]
        same = len(label) == len(text)
        for i in range(len(text) if same else 0):
            same &= label[i] == text[i]
        if same:
            break
        slot = slot + 1 if slot + 1 < len(slots) else np.int64(0)
    return slot  # type: ignore[return-value]


@kernel(reads(uint8), reads(int64), writes(int32))
def build_index(data: Bytes, offsets: Ints, slots: Slots) -> tuple[int, int]:
    """Fill the slots, which start as −1. Returns the two ids of the first repeated label, or −1s."""
    for label in range(len(offsets) - 1):
        slot = _slot(data, offsets, slots, data[offsets[label] : offsets[label + 1]])
        if slots[slot] >= 0:
            return np.int64(slots[slot]), label  # type: ignore[return-value]
        slots[slot] = label
    return -1, -1


@kernel(reads(uint8), reads(int64), reads(int32), reads(uint8), reads(int64, 2), writes(int64))
def find(data: Bytes, offsets: Ints, slots: Slots, wanted: Bytes, spans: Ints, ids: Ints) -> int:
    """The id of each span of `wanted`. An unknown one gets −1, or −2 if it is not ASCII. Returns how many got −2."""
    accented = 0
    for i in range(len(ids)):
        text = wanted[spans[i, 0] : spans[i, 1]]
        ids[i] = slots[_slot(data, offsets, slots, text)]
        for byte in text[: len(text) if ids[i] < 0 else 0]:
            if byte >= 128:
                ids[i] = -2
                accented += 1
                break
    return accented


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


@kernel(reads(uint8), reads(int64), reads(int64), int64, writes(uint8))
def write_strings(data: Bytes, offsets: Ints, ids: Ints, tag: int, message: Bytes) -> int:
    """Write labels as `find_strings` reads them, and return the length. Each takes up to six bytes beyond its text."""
    at = 0
    for each in ids:
        label = data[offsets[each] : offsets[each + 1]]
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
