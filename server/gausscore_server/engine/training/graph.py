"""A trainer's graph: from a caller's keys to ids, and to the vocabularies that its snapshots will have."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.interface import Ints
from gausscore_server.models.building import label_bytes
from gausscore_server.models.labels import Bytes, Labels
from gausscore_server.models.model import Model
from gausscore_server.models.tags import NO_TAGS, Tags
from gausscore_server.models.texts import Texts
from gausscore_server.models.vocabulary import Vocabulary, check_triple_shape, resolve_triples
from gausscore_server.ops.gaussians import Array, refuse
from gausscore_server.ops.steps import Steps, parts
from gausscore_server.training.sampler import check_triples
from gausscore_server.training.settings import MAX_ROWS, GraphSize

_BLOCK_TRIPLES = 1 << 14
_COLUMNS = slice(0, 3, 2), slice(1, 2)  # of the entities, and of the relations
_SLOTS_PER_LABEL = 1.5
_NUMBERING_BYTES = 26  # for each label: its slots, its span and its id


@dataclass(frozen=True)
class Graph:
    triples: Array  # (n, 3) int32
    entities: Vocabulary
    relations: Vocabulary
    tags: Tags
    """Those of the model that training starts from."""

    @property
    def size(self) -> GraphSize:
        return GraphSize(self.entities.count, self.relations.count, len(self.triples))

    @property
    def label_bytes(self) -> int:
        return sum(each.labels.nbytes for each in (self.entities, self.relations) if each.labels)

    def batch_ids(self, keys: Array) -> Array:
        """A step's triples as (n, 3) ids, none of them removed. The trainer checks their range."""
        _check_shape(keys, "batch")
        return keys if self._are_ready(keys) else resolve_triples(keys, self.entities, self.relations, "batch")[0]

    def negative_ids(self, keys: Array, field: str) -> Array:
        return keys if self._are_ready(keys) else self.entities.resolve(keys, field)

    def _are_ready(self, keys: Array) -> bool:
        return keys.dtype.kind in "iu" and not self.entities.removed


def reading_bytes(keys: Array, start: Model | None) -> int:
    """The most memory that `read_graph` takes, which for labels is when all of them are distinct."""
    if keys.dtype != object:
        return 0 if keys.dtype == np.int32 else 4 * keys.size
    tables = (start.catalogue.entities, start.catalogue.relations) if start else ()
    copied = sum(each.labels.nbytes for each in tables if each.labels)
    text = len(keys.data) if isinstance(keys, Texts) else 0  # a list of labels is counted with its request
    return copied + label_bytes(text, keys.size) + _NUMBERING_BYTES * keys.size


def read_graph(keys: Array, labels: tuple[Labels | None, Labels | None], start: Model | None) -> Steps[Graph]:
    """A table has the rows that its `labels` name. Otherwise it has those of `start`, and more for new keys."""
    _check_shape(keys, "triples")
    if start and any(labels):
        field = "entity_labels" if labels[0] else "relation_labels"
        raise InvalidArgument(
            f"{field} cannot be given with start, whose labels are kept; give triples as labels", field
        )
    entities, relations = (
        Vocabulary(noun, len(given or ()), given) for noun, given in zip(("entity", "relation"), labels, strict=True)
    )
    tables = [start.catalogue.entities, start.catalogue.relations] if start else [entities, relations]
    if keys.dtype == object:
        texts = keys if isinstance(keys, Texts) else Texts.of(keys.ravel().tolist()).reshape(keys.shape)
        keys = np.empty(keys.shape, np.int32)
        for i, columns in enumerate(_COLUMNS):
            tables[i] = yield from _number(texts, columns, tables[i], labels[i] is None, keys)
    elif keys.dtype.kind in "iu":
        for i, columns in enumerate(_COLUMNS):
            tables[i] = yield from _count(keys, columns, tables[i])
        for rows in parts(len(keys) if tables[0].removed else 0, _BLOCK_TRIPLES):
            yield
            resolve_triples(keys[rows], tables[0], tables[1], "triples", first_row=rows.start)  # it refuses removed ids
    else:
        raise InvalidArgument(f"triples holds {keys.dtype}; it must hold integer ids, or labels", "triples")
    (entities, relations), tags = tables, start.catalogue.tags if start else NO_TAGS
    return Graph(check_triples(keys, GraphSize(tables[0].count, tables[1].count, len(keys))), entities, relations, tags)


def _check_shape(keys: Array, field: str) -> None:
    if not keys.size:
        raise InvalidArgument(f"{field} is empty; training needs at least one triple", field)
    check_triple_shape(keys.shape, field)


def _count(ids: Array, columns: slice, table: Vocabulary) -> Steps[Vocabulary]:
    """The table with a row for each id up to the highest in these columns."""
    count, lowest = table.count, 0
    for rows in parts(len(ids), 16 * _BLOCK_TRIPLES):
        yield
        count = max(count, int(ids[rows, columns].max()) + 1)
        lowest = min(lowest, int(ids[rows, columns].min()))
    if lowest < 0 or count > MAX_ROWS:
        rule = (
            f"ids number a table's rows, from 0 to {MAX_ROWS - 1:,}; to use other numbers as labels, pass them as text"
        )
        refuse(ids, (ids < 0) | (ids >= MAX_ROWS), "triples", rule)
    if table.labels and count > table.count:
        unlabelled = np.zeros(ids.shape, bool)
        unlabelled[:, columns] = ids[:, columns] >= table.count
        refuse(ids, unlabelled, "triples", f"there are {table.count:,} {table.noun} labels, and each id needs one")
    return replace(table, count=count)


def _number(texts: Texts, columns: slice, table: Vocabulary, grows: bool, ids: Array) -> Steps[Vocabulary]:
    """Write the ids of the labels in some columns, and return the table with those that are new."""
    from gausscore_server.kernels.cpu.numbering import number_spans  # it compiles or loads a kernel

    most, count = texts[:, columns].size, 0
    slots, distinct = np.full(int(_SLOTS_PER_LABEL * most) + 1, -1, np.int32), np.empty((most, 2), np.int64)
    for rows in parts(len(texts), _BLOCK_TRIPLES):
        yield
        block = texts[rows, columns]
        found = table.find_with_removed(cast(Array, block), "triples") if table.count else np.full(block.shape, -1)
        is_new = found < 0
        is_refused = table.lacks(found) & ~is_new if grows else is_new
        if is_refused.any():
            row, column = map(int, np.argwhere(is_refused)[0])
            raise table.unknown(block[row, column], "triples", (rows.start + row, range(3)[columns][column]))
        spans = block.spans[is_new].view(np.int64).reshape(-1, 2)
        places = np.empty(len(spans), np.int64)
        count = number_spans(texts.data, spans, slots, distinct, count, places)
        found[is_new] = table.count + places
        ids[rows, columns] = found
    if not count:
        return table
    labels = Labels.of(_decode(texts.data, distinct[:count]), "triples")
    labels = table.labels.followed_by(labels.base).folded_if_due() if table.labels else labels
    return replace(table, count=len(labels), labels=labels)


def _decode(data: Bytes, spans: Ints) -> Iterator[str]:
    try:
        for part in parts(len(spans), _BLOCK_TRIPLES):
            yield from [str(data.data[start:stop], "utf-8") for start, stop in spans[part].tolist()]
    except UnicodeDecodeError:
        raise InvalidArgument("triples has a label that is not UTF-8", "triples") from None
