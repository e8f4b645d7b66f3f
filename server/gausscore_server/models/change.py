"""A change to a model that has been checked and turned into ids, its form as bytes, and the version that it makes."""

import itertools
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from pyroaring import FrozenBitMap

from gausscore.errors import InvalidArgument
from gausscore_server.index.changed import table as changed
from gausscore_server.kernels.interface import Backend, Floats, Ints
from gausscore_server.models import id_sets
from gausscore_server.models.labels import Run
from gausscore_server.models.model import Catalogue, Model, check_scores_are_finite
from gausscore_server.models.tensor_file import pack_tensors, unpack_tensors
from gausscore_server.models.versions import summary_bytes
from gausscore_server.models.vocabulary import Vocabulary
from gausscore_server.ops.gaussians import Array
from gausscore_server.ops.steps import Steps

_TABLES = ("entities", "relations")
_NO_ROWS: Ints = np.empty(0, np.int64)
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
        arrays: list[Array] = [self.known, *(array for new in self.rows.values() for array in new)]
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
        size = 0
        if len(self.known) or self.removed:
            size += catalogue.known.changing_bytes(len(self.known), id_sets.to_ids(self.removed))
        if self.tag or self.untag or self.removed:
            size += catalogue.tags.changing_bytes(self.tag, self.untag, self.removed)
        size += sum(getattr(catalogue, table).labels.growing_bytes(run) for table, run in self.labels.items())
        if catalogue.format == 1 and (len(self.known) or self.labels):  # these shift what the version's hash has kept
            size += summary_bytes(catalogue)
        for table, ids in self.changed_rows.items():
            size += _ID_BYTES * len(ids) + catalogue.page_stats[table].changing_bytes(len(ids))
        return size

    def device_bytes(self, model: Model) -> int:
        return sum(changed.change_bytes(model.tables[table], len(new.rows)) for table, new in self.rows.items())

    def row_count(self, model: Model, table: str) -> int:
        """How many rows a table has after the change."""
        return max(model.tables[table].shape[0], self._row_ends.get(table, 0))

    @cached_property
    def changed_rows(self) -> dict[str, Ints]:
        """For each table that changes, its rows that are written or removed."""
        rows = {table: new.rows for table, new in self.rows.items()}
        if self.removed:
            rows["entities"] = np.concatenate([rows.get("entities", _NO_ROWS), id_sets.to_ids(self.removed)])
        return rows

    @cached_property
    def _row_ends(self) -> dict[str, int]:
        return {table: int(new.rows.max()) + 1 for table, new in self.rows.items()}


def apply(model: Model, change: Change, backend: Backend) -> Steps[Model]:
    """The next version. It shares with the old one, which stays valid, all that has not changed."""
    old, removed = model.catalogue, id_sets.to_ids(change.removed)
    tables, page_stats = dict(model.tables), dict(old.page_stats)
    for name, rows in change.changed_rows.items():
        new = change.rows.get(name) or NewRows(_NO_ROWS, *np.empty((2, 0, model.dimension), np.float32))
        count, gone = change.row_count(model, name), removed if name == "entities" else _NO_ROWS
        tables[name] = yield from changed.change(tables[name], backend, count, new.rows, new[1:], gone)
        page_stats[name] = yield from page_stats[name].changing(rows, count, tables[name].gather)
    if any(stats.extent.tobytes() != old.page_stats[name].extent.tobytes() for name, stats in page_stats.items()):
        check_scores_are_finite(old.settings, page_stats)

    entities, relations = (
        _grown(old.entities, tables["entities"].shape[0], change.labels.get("entities")),
        old.relations,
    )
    restored = id_sets.NO_IDS
    if entities.removed and "entities" in change.rows:
        restored = entities.removed & id_sets.to_set(change.rows["entities"].rows)
    entities = entities.toggling(restored | change.removed)
    if "relations" in change.rows:
        count = tables["relations"].shape[0] // old.settings.rows_per_relation
        relations = _grown(relations, count, change.labels.get("relations"))

    known = yield from old.known.without(removed)
    known = yield from known.adding(change.known)
    tags = yield from old.tags.changing(change.tag, change.untag, change.removed)
    return Model(Catalogue(old.settings, entities, relations, known, tags, page_stats, old.hasher), tables)


def _grown(vocabulary: Vocabulary, count: int, new: Run | None) -> Vocabulary:
    if count == vocabulary.count:
        return vocabulary
    labels = vocabulary.labels.followed_by(new).folded_if_due() if vocabulary.labels and new else vocabulary.labels
    return replace(vocabulary, count=count, labels=labels)
