"""A table's labels: UTF-8 bytes, offsets, and a hash index, at about 30 bytes a label where a dict takes 130."""

import itertools
import unicodedata
from collections.abc import Iterable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument, quote
from gausscore_server.kernels.cpu import labels as kernels
from gausscore_server.kernels.interface import Ints
from gausscore_server.models.texts import Texts

Bytes = NDArray[np.uint8]
_AT_ONCE = 1 << 13  # work on Python strings holds the GIL, so it is done in pieces
_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")
_LONGEST_NORMALISED = 2000  # in bytes; normalising a run of accents takes time that grows with its square
_LONGEST_COMPARED = 200
_SHORTLIST, _LEAST_LIKENESS = 20, 0.6


class Labels:
    """Distinct labels; label i is `data[offsets[i]:offsets[i + 1]]`."""

    def __init__(self, data: Bytes, offsets: Ints, field: str) -> None:
        self.data, self.offsets = data, offsets
        self._slots = np.full(2 * len(offsets) + 1, -1, np.int32)
        first, second = kernels.build_index(data, offsets, self._slots)
        if second >= 0:
            label = quote(self.texts(np.array([first]))[0])
            raise InvalidArgument(
                f"{field}[{second}] is {label}, as is [{first}]; labels must be distinct", field, (second,)
            )

    @staticmethod
    def of(texts: Iterable[str], field: str, after: "Labels | None" = None) -> "Labels":
        """Labels from text, following those of `after`."""
        # Both grow in place: the allocator would keep the memory of many small pieces long after they were joined.
        new_data, new_offsets, rest = bytearray(), bytearray(8), iter(texts)
        while some := list(itertools.islice(rest, _AT_ONCE)):
            more = Texts.of(some)
            new_offsets += (len(new_data) + more.spans["stop"]).data
            new_data += more.data.data
        data, offsets = np.frombuffer(new_data, np.uint8), np.frombuffer(new_offsets, np.int64)
        if after:
            data = np.concatenate([after.data, data])
            offsets = np.concatenate([after.offsets, after.offsets[-1] + offsets[1:]])
        return Labels(data, offsets, field)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.offsets.nbytes + self._slots.nbytes

    def find(self, texts: NDArray[np.object_] | Texts) -> Ints:
        """The ids of labels, in their shape; −1 for an unknown one.

        A label that the table lacks also matches its own composed (NFC) or decomposed (NFD) spelling.
        """
        flat, ids = texts.reshape(-1), np.empty(texts.size, np.int64)
        for start in range(0, len(ids), _AT_ONCE):
            part, found = flat[start : start + _AT_ONCE], ids[start : start + _AT_ONCE]
            encoded = part if isinstance(part, Texts) else Texts.of(part.tolist())
            if self._find_exactly(encoded, found):
                accented = np.flatnonzero((found < -1) & (encoded.lengths() <= _LONGEST_NORMALISED))
                np.maximum(found, -1, out=found)
                found[accented] = self._find_respelled(list(encoded[accented]))
        return ids.reshape(texts.shape)

    def _find_exactly(self, texts: Texts, ids: Ints) -> int:
        spans = np.ascontiguousarray(texts.spans).view(np.int64).reshape(-1, 2)
        return kernels.find(self.data, self.offsets, self._slots, texts.data, spans, ids)[0]

    def _find_respelled(self, texts: list[str]) -> Ints:
        """The id of each text's composed or decomposed spelling; −1 if the table has neither, or has both."""
        composed, decomposed = found = np.empty((2, len(texts)), np.int64)
        for form, ids in zip(_FORMS, found, strict=True):
            self._find_exactly(Texts.of([unicodedata.normalize(form, text) for text in texts]), ids)
        return np.where((found.min(0) >= 0) & (composed != decomposed), -1, found.max(0).clip(-1))

    def texts(self, ids: Ints) -> NDArray[np.object_]:
        data, texts = self.data.data, np.empty(len(ids), object)
        for start in range(0, len(ids), _AT_ONCE):
            part = ids[start : start + _AT_ONCE]
            spans = zip(self.offsets[part].tolist(), self.offsets[part + 1].tolist(), strict=True)
            texts[start : start + _AT_ONCE] = [str(data[first:stop], "utf-8", "replace") for first, stop in spans]
        return texts

    def text_bytes(self, ids: Ints) -> int:
        """The length of these labels together."""
        return int((self.offsets[1:][ids] - self.offsets[ids]).sum())

    def near(self, text: str, reach: int) -> list[str]:
        """Up to three labels that a text may be a misspelling of, among the first `reach`."""
        text, differing = text[:_LONGEST_COMPARED], np.empty(min(len(self), reach), np.int64)
        kernels.count_differing(self.data, self.offsets, np.frombuffer(text.encode(), np.uint8), differing)
        ranked = differing << 32 | np.arange(len(differing))
        shortlist = np.sort(np.partition(ranked, min(_SHORTLIST, len(ranked) - 1))[:_SHORTLIST]) & 0xFFFFFFFF
        likeness = {label: _likeness(text, label[:_LONGEST_COMPARED]) for label in self.texts(shortlist)}
        alike = [label for label in likeness if likeness[label] >= _LEAST_LIKENESS]
        return sorted(alike, key=lambda label: -likeness[label])[:3]


def _likeness(first: str, second: str) -> float:
    """The share of two texts' characters that they have in common and in the same order, ignoring case."""
    a, b = (np.frombuffer(text.casefold().encode("utf-32-le"), np.int32) for text in (first, second))
    return 2 * kernels.count_common(a, b, np.zeros(len(b) + 1, np.int64)) / max(len(a) + len(b), 1)
