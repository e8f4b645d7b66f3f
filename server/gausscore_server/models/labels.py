"""A table's labels: UTF-8 bytes, offsets, and a hash index, at about 30 bytes a label where a dict takes 130."""

import itertools
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument, quote
from gausscore_server.kernels.cpu import labels as kernels
from gausscore_server.kernels.interface import Ints
from gausscore_server.models.texts import Texts
from gausscore_server.ops.gaussians import Array

Bytes = NDArray[np.uint8]
_AT_ONCE = 1 << 13  # work on Python strings holds the GIL, so it is done in pieces
_MOST_ADDED, _MOST_ADDED_BYTES = 1 << 14, 1 << 21  # an update copies the added labels, so beyond this they are folded
_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")
_LONGEST_NORMALISED = 2000  # in bytes; normalising a run of accents takes time that grows with its square
_LONGEST_COMPARED = 200
_SHORTLIST, _LEAST_LIKENESS = 20, 0.6


class Run(NamedTuple):
    """Distinct labels with their index; label i is `data[offsets[i]:offsets[i + 1]]`."""

    data: Bytes
    offsets: Ints
    slots: NDArray[np.int32]

    @staticmethod
    def of(data: Bytes, offsets: Ints, field: str) -> "Run":
        slots = np.full(2 * len(offsets) + 1, -1, np.int32)
        first, second = kernels.build_index(data, offsets, slots)
        if second >= 0:
            label = quote(str(data.data[offsets[first] : offsets[first + 1]], "utf-8", "replace"))
            raise InvalidArgument(
                f"{field}[{second}] is {label}, as is [{first}]; labels must be distinct", field, (second,)
            )
        return Run(data, offsets, slots)

    @property
    def size(self) -> int:
        return len(self.offsets) - 1

    @staticmethod
    def joined(runs: Iterable["Run"]) -> "Run":
        """The labels of some runs, one after another."""
        filled = [run for run in runs if run.size]
        if len(filled) < 2:
            return filled[0] if filled else _NO_RUN
        starts = itertools.accumulate(len(run.data) for run in filled[:-1])
        offsets = [filled[0].offsets, *(start + run.offsets[1:] for start, run in zip(starts, filled[1:], strict=True))]
        return Run.of(np.concatenate([run.data for run in filled]), np.concatenate(offsets), "labels")


_NO_RUN = Run.of(np.empty(0, np.uint8), np.zeros(1, np.int64), "labels")


@dataclass(frozen=True, eq=False)
class Labels:
    """The labels of a table in the order of their ids: a long run that versions share, then those added since."""

    base: Run
    added: Run
    base_digest: str
    """A hash of the labels in `base`."""
    is_ascii: bool
    _hashes: tuple[xxhash.xxh3_128, xxhash.xxh3_128]  # of the bytes so far, and of where each label ends

    @staticmethod
    def of_bytes(data: Bytes, offsets: Ints, field: str) -> "Labels":
        hashes = xxhash.xxh3_128(), xxhash.xxh3_128()
        hashes[0].update(data.data)
        hashes[1].update(offsets[1:].data)
        return Labels(Run.of(data, offsets, field), _NO_RUN, _joined(hashes), _is_ascii(data), hashes)

    @staticmethod
    def of(texts: Iterable[str], field: str) -> "Labels":
        # Many small pieces would leave the allocator holding their memory long after they were joined.
        data, offsets, count, rest = np.empty(0, np.uint8), np.zeros(1, np.int64), 0, iter(texts)
        while some := list(itertools.islice(rest, _AT_ONCE)):
            more, end = Texts.of(some), int(offsets[count])
            data, offsets = _appended(data, end, more.data), _appended(offsets, count + 1, end + more.spans["stop"])
            count += len(some)
        return Labels.of_bytes(data[: offsets[count]], offsets[: count + 1], field)

    def __len__(self) -> int:
        return self.base.size + self.added.size

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.base, *self.added))

    @property
    def digest(self) -> str:
        """A hash of the labels in their order."""
        return _joined(self._hashes)

    def byte_blocks(self) -> list[Array]:
        """The UTF-8 bytes of all labels, in pieces."""
        return [self.base.data, self.added.data]

    def offset_blocks(self) -> list[Array]:
        """Where each label starts in those bytes, and where the last one ends, in pieces."""
        return [self.base.offsets, len(self.base.data) + self.added.offsets[1:]]

    def followed_by(self, new: Run) -> "Labels":
        """These labels and some new ones. The cost follows the labels added since the last fold."""
        hashes = self._hashes[0].copy(), self._hashes[1].copy()
        hashes[0].update(new.data.data)
        hashes[1].update((len(self.base.data) + len(self.added.data) + new.offsets[1:]).data)
        is_ascii = self.is_ascii and _is_ascii(new.data)
        return Labels(self.base, Run.joined([self.added, new]), self.base_digest, is_ascii, hashes)

    def growing_bytes(self, new: Run) -> int:
        """The most memory that `followed_by` and then `folded_if_due` take."""
        added = 2 * sum(array.nbytes for array in (*self.added, *new))
        return added + self.nbytes * self._is_due_to_fold(new)

    def folded_if_due(self) -> "Labels":
        """The same labels, in one run if many have been added."""
        if not self._is_due_to_fold(_NO_RUN):
            return self
        return Labels(Run.joined([self.base, self.added]), _NO_RUN, self.digest, self.is_ascii, self._hashes)

    def _is_due_to_fold(self, new: Run) -> bool:
        is_many = self.added.size + new.size > min(_MOST_ADDED, self.base.size // 4)
        return is_many or len(self.added.data) + len(new.data) > _MOST_ADDED_BYTES

    def find(self, texts: NDArray[np.object_] | Texts) -> Ints:
        """The ids of labels, in their shape; −1 for an unknown one.

        A label that the table lacks also matches its own composed (NFC) or decomposed (NFD) spelling, unless
        the whole table is ASCII.
        """
        flat, ids = texts.reshape(-1), np.empty(texts.size, np.int64)
        for start in range(0, len(ids), _AT_ONCE):
            part, found = flat[start : start + _AT_ONCE], ids[start : start + _AT_ONCE]
            encoded = part if isinstance(part, Texts) else Texts.of(part.tolist())
            if self._find_exactly(encoded, found):
                accented = np.flatnonzero((found < -1) & (encoded.lengths() <= _LONGEST_NORMALISED))
                np.maximum(found, -1, out=found)
                if not self.is_ascii:
                    found[accented] = self._find_respelled(list(encoded[accented]))
        return ids.reshape(texts.shape)

    def _find_exactly(self, texts: Texts, ids: Ints) -> int:
        spans = np.ascontiguousarray(texts.spans).view(np.int64).reshape(-1, 2)
        accented = kernels.find(*self.base, texts.data, spans, ids)[0]
        if self.added.size and len(missing := np.flatnonzero(ids < 0)):
            found = np.empty(len(missing), np.int64)
            accented = kernels.find(*self.added, texts.data, spans[missing], found)[0]
            ids[missing] = np.where(found < 0, found, self.base.size + found)
        return accented

    def _find_respelled(self, texts: list[str]) -> Ints:
        """The id of each text's composed or decomposed spelling; −1 if the table has neither, or has both."""
        composed, decomposed = found = np.empty((2, len(texts)), np.int64)
        for form, ids in zip(_FORMS, found, strict=True):
            self._find_exactly(Texts.of([unicodedata.normalize(form, text) for text in texts]), ids)
        return np.where((found.min(0) >= 0) & (composed != decomposed), -1, found.max(0).clip(-1))

    def texts(self, ids: Ints) -> NDArray[np.object_]:
        texts = np.empty(len(ids), object)
        for start in range(0, len(ids), _AT_ONCE):
            part = texts[start : start + _AT_ONCE]
            for run, places, own in self._by_run(ids[start : start + _AT_ONCE]):
                data, spans = run.data.data, zip(run.offsets[own].tolist(), run.offsets[own + 1].tolist(), strict=True)
                part[places] = [str(data[first:stop], "utf-8", "replace") for first, stop in spans]
        return texts

    def text_bytes(self, ids: Ints) -> int:
        """The length of these labels together."""
        return sum(int((run.offsets[1:][own] - run.offsets[own]).sum()) for run, _, own in self._by_run(ids))

    def _by_run(self, ids: Ints) -> list[tuple[Run, slice | NDArray[np.bool_], Ints]]:
        """Each run, with the places of those ids that it holds, and its own numbers for them."""
        if not (self.added.size and (is_added := ids >= self.base.size).any()):
            return [(self.base, slice(None), ids)]
        return [(self.base, ~is_added, ids[~is_added]), (self.added, is_added, ids[is_added] - self.base.size)]

    def near(self, text: str, reach: int) -> list[str]:
        """Up to three labels that a text may be a misspelling of, among the first `reach`."""
        text, differing = text[:_LONGEST_COMPARED], np.empty(min(len(self), reach), np.int64)
        for run, own in ((self.base, differing[: self.base.size]), (self.added, differing[self.base.size :])):
            kernels.count_differing(run.data, run.offsets, np.frombuffer(text.encode(), np.uint8), own)
        ranked = differing << 32 | np.arange(len(differing))
        shortlist = np.sort(np.partition(ranked, min(_SHORTLIST, len(ranked) - 1))[:_SHORTLIST]) & 0xFFFFFFFF
        likeness = {label: _likeness(text, label[:_LONGEST_COMPARED]) for label in self.texts(shortlist)}
        alike = [label for label in likeness if likeness[label] >= _LEAST_LIKENESS]
        return sorted(alike, key=lambda label: -likeness[label])[:3]


def _appended(array: Array, used: int, more: Array) -> Array:
    """An array with more values after its first `used`. A bytearray would hold the GIL while it moves to grow."""
    if used + len(more) > len(array):
        old, array = array, np.empty(2 * used + len(more), array.dtype)
        array[:used] = old[:used]
    array[used : used + len(more)] = more
    return array


def _is_ascii(data: Bytes) -> bool:
    return bool(data.max(initial=0) < 128)


def _joined(hashes: Iterable[xxhash.xxh3_128]) -> str:
    return "".join(each.hexdigest() for each in hashes)


def _likeness(first: str, second: str) -> float:
    """The share of two texts' characters that they have in common and in the same order, ignoring case."""
    a, b = (np.frombuffer(text.casefold().encode("utf-32-le"), np.int32) for text in (first, second))
    return 2 * kernels.count_common(a, b, np.zeros(len(b) + 1, np.int64)) / max(len(a) + len(b), 1)
