"""A model's known triples: an index for each side, which an update changes without copying it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gausscore_server.kernels.cpu.digests import digest_pairs
from gausscore_server.kernels.interface import Ints, Lists
from gausscore_server.models.answers import BLOCK_TRIPLES, COLUMNS, Answers, ChangedAnswers, code_ids, split
from gausscore_server.ops import lists
from gausscore_server.ops.steps import Steps, parts

NO_TRIPLES: Ints = np.empty((0, 3), np.int64)
INDEXING_BYTES = 96
"""The most memory that indexing takes for each triple: 24 bytes for each side, and 24 of temporary arrays."""
_CHANGING_BYTES = 2 * INDEXING_BYTES + 24  # the triple's own copy and index, and then its place in the merged index
_MOST_TOGGLED = 1 << 14  # an update copies the changed triples, so beyond this many they are folded into the base
_MANY = 1.5  # answers per query, from which a side of a relation counts as N (Bordes et al., 2013)


@dataclass(frozen=True, eq=False)
class Known:
    """A set of triples of ids. Make one with `NO_KNOWN.adding`."""

    answers: dict[str, ChangedAnswers]
    counts: Ints
    """For each relation: its triples, its distinct tails and its distinct heads; shape (3, relations so far)."""
    digest: int
    """A hash of the set."""

    def __len__(self) -> int:
        return self.answers["tail"].size

    @property
    def nbytes(self) -> int:
        return sum(index.nbytes for index in self.answers.values())

    def blocks(self) -> Iterator[Ints]:
        """The triples, sorted and without repeats, in arrays of shape (a few thousand, 3)."""
        return self.answers["tail"].triples()

    def changing_bytes(self, added: int, entities: Ints) -> int:
        """The most memory that it takes to add so many triples, and to remove those that name some entities."""
        count = added
        for _, index, starts, stops in self._runs_naming(entities):
            count += int((index.lists.offsets[stops] - index.lists.offsets[starts]).sum())
        copied = self.nbytes * (1 + bool(added and len(entities))) if self._is_due_to_fold(count) else 0
        return _CHANGING_BYTES * count + copied

    def adding(self, triples: Ints) -> Steps["Known"]:
        """This set with more (n, 3) triples. If it is empty, that takes INDEXING_BYTES for each."""
        if self and len(triples):
            triples = yield from self._new_among(triples)
        if not len(triples):
            return self
        answers, added, digest = yield from self._toggling(triples)
        return Known(answers, (yield from self._counts_with(added, int(triples[:, 1].max()) + 1)), digest)

    def without(self, entities: Ints) -> Steps["Known"]:
        """This set without the triples that name any of these entities."""
        if not len(entities):
            return self
        found = [NO_TRIPLES]
        for side, index, starts, stops in self._runs_naming(entities):
            yield
            runs = lists.from_lengths(stops - starts, starts)
            slots = np.arange(runs.offsets[-1]) + (starts - runs.offsets[:-1]).repeat(runs.lengths())
            for part in parts(len(slots), BLOCK_TRIPLES):
                yield
                codes = index.codes[slots[part]]
                found.append(_as_triples(codes, self.answers[side].of(codes), side))
        if not len(triples := np.concatenate(found)):
            return self
        del found
        answers, removed, digest = yield from self._toggling(triples)
        lost = yield from Known(answers, np.zeros_like(self.counts), digest)._counts_with(removed, 0)
        return Known(answers, self.counts - lost, digest)

    def relation_types(self, extra: Ints, relations: Ints) -> Steps[list[str]]:
        """The type of each of `relations`, "1-1", "1-N", "N-1" or "N-N", over these triples and the `extra` ones.

        The work follows the extra triples alone, and takes up to INDEXING_BYTES for each.
        """
        added = {}
        for side in ("head", "tail"):
            yield
            added[side] = Answers.of_triples(extra, side)
        count = int(max(extra[:, 1].max(initial=0), relations.max(initial=0))) + 1
        counts = (yield from self._counts_with(added, count))[:, relations]
        heads, tails = np.where(counts[0] >= _MANY * counts[1:], "N", "1").tolist()
        return [f"{head}-{tail}" for head, tail in zip(heads, tails, strict=True)]

    def _new_among(self, triples: Ints) -> Steps[Ints]:
        """Those of the triples that this set lacks. They are sorted first, so that the searches stay in the cache."""
        found = []
        for block in ChangedAnswers(Answers.of_triples(triples, "tail")).triples():
            found.append(block[~(yield from _holds(self.answers["tail"], block))].astype(np.int32))
        return np.concatenate(found)

    def _runs_naming(self, entities: Ints) -> Iterator[tuple[str, Answers, Ints, Ints]]:
        """The runs of query codes that begin with these entities, in each index that may hold their triples."""
        for part in parts(len(entities) if self else 0, BLOCK_TRIPLES):
            for side in ("head", "tail"):
                for index in (self.answers[side].base, self.answers[side].toggled):
                    yield side, index, *index.slots_starting(entities[part])

    def _is_due_to_fold(self, more: int) -> bool:
        index = self.answers["tail"]
        return more > 0 and index.toggled.size + more > min(_MOST_TOGGLED, index.base.size // 4)

    def _toggling(self, triples: Ints) -> Steps[tuple[dict[str, ChangedAnswers], dict[str, Answers], int]]:
        """The indexes once the triples have all joined or all left, the triples' own indexes, and the new digest."""
        answers, changed, digest, folds = {}, {}, self.digest, self._is_due_to_fold(len(triples))
        in_base = NO_TRIPLES if folds else triples[(yield from _holds(self.answers["tail"].base, triples))]
        for side, own in self.answers.items():
            yield
            changed[side] = Answers.of_triples(triples, side)
            toggled = own.toggled.toggling(changed[side])
            if folds:
                answers[side] = ChangedAnswers(own.base.toggling(toggled))
            else:
                removed = own.removed.toggling(Answers.of_triples(in_base, side)) if len(in_base) else own.removed
                answers[side] = ChangedAnswers(own.base, toggled, removed)
        for codes, tails in changed["tail"].pairs():
            digest ^= digest_pairs(codes, tails)
        return answers, changed, digest

    def _counts_with(self, added: dict[str, Answers], relations: int) -> Steps[Ints]:
        """What `counts` would be with the triples of these indexes, whose relations are below `relations`."""
        counts = np.zeros((3, max(relations, self.counts.shape[1])), np.int64)
        counts[:, : self.counts.shape[1]] = self.counts
        for codes, tails in added["tail"].pairs():
            yield
            new = codes[~self.answers["tail"].contains(codes, tails[:, None])[:, 0]] if self else codes
            np.add.at(counts[0], code_ids(new)[1], 1)
        for row, side in ((1, "head"), (2, "tail")):
            for part in parts(len(added[side].codes), BLOCK_TRIPLES):
                yield
                codes = added[side].codes[part]
                np.add.at(counts[row], code_ids(codes[self.answers[side].lengths(codes) == 0] if self else codes)[1], 1)
        return counts


def _holds(tails: Answers | ChangedAnswers, triples: Ints) -> Steps[NDArray[np.bool_]]:
    """Which of the triples are in an index of tails."""
    held = np.empty(len(triples), bool)
    for part in parts(len(triples), BLOCK_TRIPLES):
        yield
        codes, answers = split(triples[part].astype(np.int64), "tail")
        held[part] = tails.contains(codes, np.ascontiguousarray(answers)[:, None])[:, 0]
    return held


def _as_triples(codes: Ints, answers: Lists, side: str) -> Ints:
    triples = np.empty((len(answers.ids), 3), np.int64)
    for column, ids in zip(COLUMNS[side], (*code_ids(codes.repeat(answers.lengths())), answers.ids), strict=True):
        triples[:, column] = ids
    return triples


NO_KNOWN = Known({side: ChangedAnswers() for side in COLUMNS}, np.zeros((3, 0), np.int64), 0)
