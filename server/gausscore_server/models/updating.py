"""Checking an update against a model, and turning its keys into the ids of a `Change`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from pyroaring import FrozenBitMap

from gausscore.errors import InvalidArgument, quote
from gausscore_server.kernels.interface import Ints
from gausscore_server.models import id_sets
from gausscore_server.models.building import check_positive, label_bytes
from gausscore_server.models.change import Change, NewRows
from gausscore_server.models.labels import Labels, Run
from gausscore_server.models.model import Model, relation_rows
from gausscore_server.models.tags import TagKeys, Tags, tag_bytes, tag_sets
from gausscore_server.models.triple_keys import TripleKeys, triple_ids
from gausscore_server.models.vocabulary import Vocabulary
from gausscore_server.ops import lists
from gausscore_server.ops.gaussians import Array, Gaussians, refuse
from gausscore_server.ops.steps import Steps, parts

_KEY_BYTES = 64  # a key's id, its row, their sorted copies and their order
_KEYS_AT_ONCE = 1 << 14  # work on text holds the GIL, so it is done in pieces
_TWICE = "it is given twice, and a row can take only one value"


@dataclass(frozen=True)
class Update:
    """What a caller asks for."""

    rows: dict[str, tuple[Array, Gaussians]]
    """For each table, some keys and their new values, as `check_gaussians` returns them in float32."""
    known: Sequence[TripleKeys]
    add: bool
    """Whether the rows' keys may be new."""
    key_bytes: int
    """The size of the rows' keys as they were sent."""
    remove: Array = field(default_factory=lambda: np.empty(0, np.int64))
    tag: Sequence[TagKeys] = ()
    untag: Sequence[TagKeys] = ()
    delete_tags: Sequence[str] = ()

    @property
    def host_bytes(self) -> int:
        """The most host memory that resolving it takes."""
        count = sum(keys.size for keys, _ in self.rows.values())
        size = _KEY_BYTES * (count + self.remove.size) + 12 * sum(each.rows for each in self.known)
        size += sum(8 * values.mean.size for _, values in self.rows.values())
        size += sum(tag_bytes(each.names.size, sum(each.keys.shape)) for each in (*self.tag, *self.untag))
        return size + self.add * label_bytes(self.key_bytes, count)


def resolve(model: Model, update: Update) -> Steps[Change]:
    """Known triples and tags may name the entities that the same update adds, but not those that it removes."""
    catalogue, rows, labels = model.catalogue, {}, dict[str, Run]()
    vocabularies = {"entities": catalogue.entities, "relations": catalogue.relations}
    for table, (keys, values) in update.rows.items():
        yield
        name = f"{table}.keys"
        if table not in model.tables:
            raise InvalidArgument("the model has no relations to update", table)
        if not (keys.size or values.mean.size):
            continue
        keys = _as_list(keys, name)
        if update.add:
            vocabularies[table], new = _grow(vocabularies[table], keys, name)
            labels |= {table: new} if new else {}
        rows[table] = _check_rows(model, table, _distinct_ids(vocabularies[table], keys, name), values)
    entities, removed = vocabularies["entities"], id_sets.NO_IDS
    if update.remove.size:
        removed = _ids_to_remove(entities, _as_list(update.remove, "remove"), rows.get("entities"))
    untag: dict[str, FrozenBitMap | None] = dict((yield from tag_sets(update.untag, entities)))
    untag |= dict.fromkeys(update.delete_tags)
    _check_tags_exist(catalogue.tags, list(untag))
    entities = entities.toggling(removed)
    known = yield from triple_ids(update.known, entities, vocabularies["relations"])
    return Change(rows, labels, known, removed, (yield from tag_sets(update.tag, entities)), untag)


def _as_list(keys: Array, name: str) -> Array:
    if keys.ndim > 1 or not keys.size:
        raise InvalidArgument(f"{name} has shape {keys.shape}; it must be a list of one key or more", name)
    return keys.reshape(-1)


def _distinct_ids(vocabulary: Vocabulary, keys: Array, name: str) -> Ints:
    ids = vocabulary.resolve(keys, name)
    if len(ids) > 1:
        repeated = np.ones(len(ids), bool)
        repeated[np.unique(ids, return_index=True)[1]] = False
        refuse(keys, repeated, name, _TWICE)
    return ids


def _ids_to_remove(entities: Vocabulary, keys: Array, written: NewRows | None) -> FrozenBitMap:
    ids = entities.resolve(keys, "remove")
    if written:
        refuse(keys, np.isin(ids, written.rows), "remove", "the same update also gives it new values")
    return id_sets.to_set(ids)


def _check_rows(model: Model, table: str, ids: Ints, values: Gaussians) -> NewRows:
    settings = model.catalogue.settings
    rows = relation_rows(settings, ids) if table == "relations" else ids
    mean, variance = (np.ascontiguousarray(np.atleast_2d(part)) for part in values)
    if mean.shape != (len(rows), model.dimension):
        raise InvalidArgument(
            f"{table}.mean has shape {values.mean.shape}; its keys need {(len(rows), model.dimension)}", table
        )
    check_positive(settings, "relations" in model.tables, variance, variance, f"{table}.variance")
    return NewRows(np.ascontiguousarray(rows), mean, variance)


def _grow(vocabulary: Vocabulary, keys: Array, name: str) -> tuple[Vocabulary, Run | None]:
    """The vocabulary with those of the keys that are new or were removed, and the new labels if there are any."""
    ids = vocabulary.find_with_removed(keys, name)
    if vocabulary.labels and keys.dtype != object:
        refuse(ids, (ids >= 0) & vocabulary.lacks(ids), name, "a new row of a labelled table needs a label, not an id")
    if vocabulary.removed:
        vocabulary = vocabulary.toggling(id_sets.to_set(ids[id_sets.contains(vocabulary.removed, ids)]))
    if not vocabulary.labels:
        return replace(vocabulary, count=vocabulary.count + len(lists.distinct(ids[ids >= vocabulary.count]))), None
    if keys.dtype != object or not len(new := np.flatnonzero(ids < 0)):
        return vocabulary, None
    texts = (text for part in parts(len(new), _KEYS_AT_ONCE) for text in np.asarray(keys[new[part]]))
    try:
        added = Labels.of(texts, name).base
    except InvalidArgument as error:  # its index counts the new labels, and the caller needs that of the key
        if error.index:
            refuse(keys, np.arange(len(keys)) == new[error.index[0]], name, _TWICE)
        raise
    return replace(vocabulary, count=vocabulary.count + len(new), labels=vocabulary.labels.followed_by(added)), added


def _check_tags_exist(tags: Tags, names: list[str]) -> None:
    for name in names:
        if name not in tags:
            raise InvalidArgument(f"untag names {quote(name)}, which is no tag of the model", "untag")
