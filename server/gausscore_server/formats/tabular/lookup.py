"""Finding a file's labels in a model, which may be on a server: in large batches, and each distinct label once."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gausscore_server.formats.tabular.sheet import ID_PATTERN, as_mask

ENTITY, RELATION = 0, 1
"""A model's two tables, as places in the pairs below."""
NOUNS = ("entity", "relation")
_BATCH = 1 << 17  # labels are Python strings while they are looked up, so this bounds the memory
_ID = re.compile(ID_PATTERN)

Search = Callable[[NDArray[np.object_]], tuple[NDArray[np.integer], NDArray[np.integer]]]
"""From labels to their entity ids and their relation ids, with −1 for none."""


@dataclass
class Lookup:
    """What a reader knows of a model. Without `search`, the model has no labels, and its keys are ids."""

    counts: tuple[int, int]
    search: Search | None = None
    suggest: Callable[[str, int], list[str]] = lambda label, table: []
    """The labels in a table that an unknown label may be a slip for."""
    _labels: pa.Array = field(default_factory=lambda: pa.array([], pa.string()))
    _ids: NDArray[np.int32] = field(default_factory=lambda: np.empty((0, 2), np.int32))
    _prefetched: dict[str, list[int]] = field(default_factory=dict)

    @staticmethod
    def of(counts: tuple[int, int], labels: Sequence[list[str] | None]) -> "Lookup":
        """For a model whose labels, of its entities and of its relations, are in this process."""
        if not labels[ENTITY]:
            return Lookup(counts)
        from gausscore_server.models.labels import Labels  # importing these loads kernels
        from gausscore_server.models.vocabulary import Vocabulary

        entities, relations = tables = [
            Vocabulary(noun, count, None if texts is None else Labels.of(texts, noun))
            for noun, count, texts in zip(NOUNS, counts, labels, strict=True)
        ]
        return Lookup(
            counts,
            lambda labels: (entities.find_labels(labels), relations.find_labels(labels)),
            lambda label, table: tables[table].suggest(label),
        )

    def find(self, labels: pa.Array) -> NDArray[np.int32]:
        """(n, 2): the entity id and the relation id of each of some distinct labels, with −1 for none."""
        assert self.search
        places = pc.index_in(labels, self._labels)
        is_new = as_mask(places.is_null())
        new, ids = labels.filter(is_new), np.empty((len(labels), 2), np.int32)
        ids[~is_new] = self._ids[places.drop_null().to_numpy()]
        if len(new):
            batches = (new[at : at + _BATCH].to_numpy(zero_copy_only=False) for at in range(0, len(new), _BATCH))
            ids[is_new] = found = np.concatenate([np.stack(self.search(batch), 1, dtype=np.int32) for batch in batches])
            self._labels = pa.concat_arrays([self._labels, new])
            self._ids = np.concatenate([self._ids, found])
        return ids

    def prefetch(self, texts: Iterable[str]) -> None:
        """Look up in one call the few texts that `knows` is about to be asked for."""
        if self.search and (new := [text for text in dict.fromkeys(texts) if text not in self._prefetched]):
            self._prefetched.update(zip(new, self.find(pa.array(new, pa.string())).tolist(), strict=True))

    def knows(self, text: str, table: int | None = None) -> bool:
        """Whether a text is a key of this table, or of either. Without a table, any id counts, however large."""
        if not self.search:
            return bool(_ID.match(text)) and (table is None or float(text) < self.counts[table])
        if text not in self._prefetched:
            self.prefetch([text])
        ids = self._prefetched[text]
        return (max(ids) if table is None else ids[table]) >= 0

    def is_unchanged(self) -> bool:
        """Whether every label found so far still has its id. This asks the model again."""
        found = self._ids >= 0
        return not found.any() or np.array_equal(
            Lookup(self.counts, self.search).find(self._labels)[found], self._ids[found]
        )
