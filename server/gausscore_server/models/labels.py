"""A table's labels: UTF-8 bytes, offsets, and a hash index, at about 30 bytes a label where a dict takes 130."""

import difflib
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from numba import int32, int64, uint8
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument, quote
from gausscore_server.kernels.interface import Ints
from gausscore_server.kernels.jit import inline, kernel, reads, writes

Bytes = NDArray[np.uint8]
Slots = NDArray[np.int32]
_AT_ONCE = 1 << 13  # work on text holds the GIL, so it is done in pieces


@inline
def _slot(data: Bytes, offsets: Ints, slots: Slots, text: Bytes) -> int:
    """The slot that holds a text's id, or the free one where it would go. FNV-1a, with linear probing."""
    state = np.uint64(0xCBF29CE484222325)
    for byte in text:
        state = (state ^ np.uint64(byte)) * np.uint64(0x100000001B3)
    slot = np.int64((state ^ (state >> np.uint64(32))) % np.uint64(len(slots)))
    while slots[slot] >= 0:
        start = offsets[slots[slot]]
        same = offsets[slots[slot] + 1] - start == len(text)
        for i in range(len(text) if same else 0):
            same &= data[start + i] == text[i]
        if same:
            break
        slot = (slot + 1) % len(slots)
    return slot  # type: ignore[return-value]


@kernel(reads(uint8), reads(int64), writes(int32))
def _index(data: Bytes, offsets: Ints, slots: Slots) -> tuple[int, int]:
    """Fill the slots. Returns the two ids of the first repeated label, or −1s."""
    for label in range(len(offsets) - 1):
        slot = _slot(data, offsets, slots, data[offsets[label] : offsets[label + 1]])
        if slots[slot] >= 0:
            return np.int64(slots[slot]), label  # type: ignore[return-value]
        slots[slot] = label
    return -1, -1


@kernel(reads(uint8), reads(int64), reads(int32), reads(uint8), reads(int64), writes(int64))
def _find(data: Bytes, offsets: Ints, slots: Slots, wanted: Bytes, wanted_offsets: Ints, ids: Ints) -> None:
    for i in range(len(ids)):
        ids[i] = slots[_slot(data, offsets, slots, wanted[wanted_offsets[i] : wanted_offsets[i + 1]])]


@kernel(reads(uint8), reads(int64), reads(uint8), writes(int64))
def _unlikeness(data: Bytes, offsets: Ints, text: Bytes, out: Ints) -> None:
    """How many bytes of each label, and of a text, lie outside their common prefix and suffix, ignoring case."""
    for i in range(len(out)):
        label = data[offsets[i] : offsets[i + 1]]
        shorter, start, end = min(len(label), len(text)), 0, 0
        while start < shorter and label[start] | 32 == text[start] | 32:
            start += 1
        while start + end < shorter and label[len(label) - 1 - end] | 32 == text[len(text) - 1 - end] | 32:
            end += 1
        out[i] = len(label) + len(text) - 2 * (start + end)


def _encode(texts: Sequence[str]) -> tuple[Bytes, Ints]:
    encoded = [text.encode() for text in texts]
    offsets = np.fromiter(itertools.accumulate(map(len, encoded), initial=0), np.int64, len(texts) + 1)
    return np.frombuffer(b"".join(encoded), np.uint8), offsets


class Labels:
    """Distinct labels; label i is `data[offsets[i]:offsets[i + 1]]`."""

    def __init__(self, data: Bytes, offsets: Ints, field: str) -> None:
        self.data, self.offsets = data, offsets
        self._slots = np.full(2 * len(offsets) + 1, -1, np.int32)
        first, second = _index(data, offsets, self._slots)
        if second >= 0:
            label = quote(self.texts(np.array([first]))[0])
            raise InvalidArgument(
                f"{field}[{second}] is {label}, as is [{first}]; labels must be distinct", field, (second,)
            )

    @staticmethod
    def of(texts: Iterable[str], field: str, after: "Labels | None" = None) -> "Labels":
        """Labels from text, following those of `after`."""
        # Both grow in place: the allocator would keep the memory of many small pieces long after they were joined.
        data, offsets = (bytearray(part.data) for part in ((after.data, after.offsets) if after else _encode([])))
        rest = iter(texts)
        while some := list(itertools.islice(rest, _AT_ONCE)):
            more, ends = _encode(some)
            offsets += (len(data) + ends[1:]).data
            data += more.data
        return Labels(np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64), field)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.offsets.nbytes + self._slots.nbytes

    def find(self, texts: NDArray[np.object_]) -> Ints:
        """The ids of labels, in their shape; −1 for an unknown one."""
        flat, ids = texts.ravel(), np.empty(texts.size, np.int64)
        for start in range(0, len(flat), _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            _find(self.data, self.offsets, self._slots, *_encode(flat[part].tolist()), ids[part])
        return ids.reshape(texts.shape)

    def texts(self, ids: Ints) -> NDArray[np.object_]:
        data, texts = self.data.data, np.empty(len(ids), object)
        for start in range(0, len(ids), _AT_ONCE):
            part = ids[start : start + _AT_ONCE]
            spans = zip(self.offsets[part].tolist(), self.offsets[part + 1].tolist(), strict=True)
            texts[start : start + _AT_ONCE] = [str(data[first:stop], "utf-8", "replace") for first, stop in spans]
        return texts

    def near(self, text: str, reach: int) -> list[str]:
        """Up to three labels that a text may be a slip for, among the first `reach`."""
        unlikeness = np.empty(min(len(self), reach), np.int64)
        _unlikeness(self.data, self.offsets, _encode([text])[0], unlikeness)
        ranked = unlikeness << 32 | np.arange(len(unlikeness))
        shortlist = np.sort(np.partition(ranked, min(20, len(ranked) - 1))[:20])
        by_folded = {label[:200].casefold(): label for label in self.texts(shortlist & 0xFFFFFFFF)[::-1]}
        return [by_folded[match] for match in difflib.get_close_matches(text[:200].casefold(), by_folded)]
