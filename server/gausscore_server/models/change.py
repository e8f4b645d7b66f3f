"""A change to a model that has been checked and turned into ids, its form as bytes, and the version that it makes."""

import itertools
import json
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from pyroaring import FrozenBitMap

from gausscore.errors import InvalidArgument
from gausscore_server.index.changed import table as changed
from gausscore_server.kernels.interface import Backend, Floats, Ints
from gausscore_server.models import id_sets
from gausscore_server.models.labels import Run
from gausscore_server.models.model import Model
from gausscore_server.models.pages import PAGE_ROWS
from gausscore_server.models.tensor_file import pack_tensors, unpack_tensors
from gausscore_server.models.versions import summary_bytes
from gausscore_server.models.vocabulary import Vocabulary
from gausscore_server.ops import lists
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.steps import Steps

_TABLES = ("entities", "relations")
_ID_BYTES = 48  # an id, its page and their sorted copies


class NewRows(NamedTuple):
    """New values for distinct rows of a table. A row beyond its end makes it longer, and a removed one comes back."""

    rows: Ints
    mean: Floats
    variance: Floats


@dataclass(frozen=True)
class Change:
    """All that one update does. It can only be applied to the version that it was resolved against."""

    rows: dict[str, NewRows]
    labels: dict[str, Run]
    """For each table that grows and has labels, those of its new ids."""
    known: Array
    """(n, 3) ids of more known triples."""
    removed: FrozenBitMap
    tag: dict[str, FrozenBitMap]
    untag: dict[str, FrozenBitMap | None]
    """The members that each tag loses, before any gains; None deletes the tag."""

    @property
    def nbytes(self) -> int:
        """About the length of `to_bytes`."""
        arrays: list[Array] = [self.known, *(array for new in self.rows.values() for array in new._asdict().values())]
        arrays += [array for run in self.labels.values() for array in (run.data, run.offsets)]
        tagged = sum(16 + len(name) + 4 * len(ids or ()) for name, ids in (*self.tag.items(), *self.untag.items()))
        return sum(array.nbytes for array in arrays) + 4 * len(self.removed) + tagged

    def to_bytes(self) -> memoryview:
        sets = [self.removed, *self.tag.values(), *self.untag.values()]
        sizes = [None if ids is None else len(ids) for ids in sets]
        ids = [block.astype(np.int32) for each in sets if each for block in id_sets.id_blocks(each)]
        arrays: dict[str, Array] = {"known": self.known, "ids": np.concatenate([np.empty(0, np.int32), *ids])}
        for table, new in self.rows.items():
            arrays |= {f"{table}.{name}": values for name, values in new._asdict().items()}
        for table, run in self.labels.items():
            arrays |= {f"{table}.label_bytes": run.data, f"{table}.label_offsets": run.offsets}
        return pack_tensors({"sets": json.dumps([list(self.tag), list(self.untag), sizes])}, arrays)

    @staticmethod
    def from_bytes(data: bytes | memoryview) -> "Change":
        metadata, arrays = unpack_tensors(data)
        try:
            rows, labels = {}, {}
            for table in _TABLES:
                if f"{table}.rows" in arrays:
                    rows[table] = NewRows(*(arrays[f"{table}.{name}"] for name in NewRows._fields))
                if f"{table}.label_bytes" in arrays:
                    labels[table] = Run.of(arrays[f"{table}.label_bytes"], arrays[f"{table}.label_offsets"], table)
            tag, untag, sizes = json.loads(metadata["sets"])
            sets: list[Any] = [
                None if size is None else id_sets.to_set(arrays["ids"][stop - size : stop])
                for size, stop in zip(sizes, itertools.accumulate(size or 0 for size in sizes), strict=True)
            ]
            tagged = dict(zip(tag, sets[1:], strict=False)), dict(zip(untag, sets[1 + len(tag) :], strict=True))
            return Change(rows, labels, arrays["known"], sets[0], *tagged)
        except (LookupError, ValueError, TypeError) as error:
            raise InvalidArgument(f"a stored change is damaged ({str(error)[:200]})") from None

    def host_bytes(self, model: Model) -> int:
        """The most host memory that applying it takes, besides that of the tables."""
        catalogue = model.catalogue
        size = catalogue.known.changing_bytes(len(self.known), id_sets.to_ids(self.removed))
        size += catalogue.tags.changing_bytes(self.tag, self.untag, self.removed)
        size += sum(getattr(catalogue, table).labels.growing_bytes(run) for table, run in self.labels.items())
        if catalogue.format == 1 and (len(self.known) or self.labels):  # these shift what the version's hash has kept
            size += summary_bytes(catalogue)
        for table, count in self._changed_counts().items():
            size += _ID_BYTES * count + catalogue.page_stats[table].changing_bytes(count)
        return size

    def device_bytes(self, model: Model) -> int:
        counts = {table: len(self.rows[table].rows) if table in self.rows else 0 for table in self._changed_counts()}
        return sum(changed.change_bytes(model.tables[table], count) for table, count in counts.items())

    def row_count(self, model: Model, table: str) -> int:
        """How many rows a table has after the change."""
        return max(model.tables[table].shape[0], int(self.rows[table].rows.max()) + 1 if table in self.rows else 0)

    def _changed_counts(self) -> dict[str, int]:
        """For each table that changes, how many of its rows are set or removed."""
        counts = {table: len(new.rows) for table, new in self.rows.items()}
        return counts | {"entities": counts.get("entities", 0) + len(self.removed)} if self.removed else counts


def apply(model: Model, change: Change, backend: Backend) -> Steps[Model]:
    """The next version. It shares with the old one, which stays valid, all that has not changed."""
    catalogue, removed = model.catalogue, id_sets.to_ids(change.removed)
    tables, page_stats = dict(model.tables), dict(catalogue.page_stats)
    nothing = NewRows(removed[:0], *np.empty((2, 0, model.dimension), np.float32))
    for name in change._changed_counts():
        new, count = change.rows.get(name, nothing), change.row_count(model, name)
        gone = removed if name == "entities" else removed[:0]
        table = tables[name] = yield from changed.change(tables[name], backend, count, new.rows, new[1:], gone)
        pages = lists.distinct(np.concatenate([new.rows, gone]) // PAGE_ROWS)
        page_stats[name] = yield from page_stats[name].changing(pages, count, table.gather)
    entities = _grown(catalogue.entities, change.row_count(model, "entities"), change.labels.get("entities"))
    if entities.removed or change.removed:
        restored = entities.removed & id_sets.to_set(change.rows.get("entities", nothing).rows)
        entities = entities.toggling(restored | change.removed)
    relations = catalogue.relations
    if "relations" in change.rows:
        count = change.row_count(model, "relations") // catalogue.settings.rows_per_relation
        relations = _grown(relations, count, change.labels.get("relations"))
    known = yield from (yield from catalogue.known.without(removed)).adding(change.known)
    tags = yield from catalogue.tags.changing(change.tag, change.untag, change.removed)
    parts = {"entities": entities, "relations": relations, "known": known, "tags": tags, "page_stats": page_stats}
    return Model(replace(catalogue, **parts), tables)  # type: ignore[arg-type]


def _grown(vocabulary: Vocabulary, count: int, new: Run | None) -> Vocabulary:
    labels = vocabulary.labels
    return replace(
        vocabulary, count=count, labels=labels.followed_by(new).folded_if_due() if labels and new else labels
    )
