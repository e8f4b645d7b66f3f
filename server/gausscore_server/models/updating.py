"""A new version of a model, from changed or added rows and more known triples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gausscore.errors import FailedPrecondition, InvalidArgument
from gausscore_server.kernels.interface import MEAN, VARIANCE, Ints
from gausscore_server.models.building import Column, blocks, check_rows, label_bytes, working_bytes
from gausscore_server.models.file import TENSORS, ModelWriter, columns_of, disk_errors
from gausscore_server.models.labels import Labels
from gausscore_server.models.model import Catalogue, Model, relation_rows
from gausscore_server.models.pages import PAGE_ROWS
from gausscore_server.models.tensor_file import StoredTensor, read_header
from gausscore_server.models.triple_keys import TRIPLE_BYTES, TripleKeys, add_triples
from gausscore_server.models.vocabulary import Vocabulary
from gausscore_server.ops import lists
from gausscore_server.ops.gaussians import Array, Gaussians, refuse
from gausscore_server.ops.steps import Steps, parts

_KEY_BYTES = 64  # a key's id, its row, their sorted copies and their order
_KEYS_AT_ONCE = 1 << 14  # work on text holds the GIL, so it is done in pieces
_TWICE = "it is given twice, and a row can take only one value"
_READ = "read the model's file"


@dataclass(frozen=True)
class Update:
    """What a caller asks for: keys and their new values for each table, more known triples, and whether to add keys."""

    rows: dict[str, tuple[Array, Gaussians]]
    known: Sequence[TripleKeys]
    add: bool
    key_bytes: int
    """The size of the keys as they were sent."""

    def host_bytes(self, model: Model) -> int:
        """The most host memory that applying it to a model takes, besides the new tables."""
        size = sum(working_bytes(*table.shape) for table in model.tables.values())
        for name, (keys, values) in self.rows.items():
            size += _KEY_BYTES * keys.size + 8 * values.mean.size
            if self.add and (labels := getattr(model.catalogue, name).labels):
                size += label_bytes(len(labels.data) + self.key_bytes, len(labels) + keys.size)
        if added := sum(each.rows for each in self.known):
            known = model.catalogue.known
            size += known.nbytes + TRIPLE_BYTES * added * (2 if known else 1)  # a merge copies the new ones too
        return size


@dataclass(frozen=True)
class Patch:
    """Checked new values for distinct rows of a table, which then has this vocabulary and `count` rows."""

    vocabulary: Vocabulary
    count: int
    rows: Ints
    values: Gaussians


def plan_patches(model: Model, update: Update) -> Steps[dict[str, Patch]]:
    patches = {}
    for table, (keys, values) in update.rows.items():
        yield
        patches[table] = _plan_patch(model, table, keys, values, update.add)
    return patches


def _plan_patch(model: Model, table: str, keys: Array, values: Gaussians, add: bool) -> Patch:
    settings, field = model.catalogue.settings, f"{table}.keys"
    if table not in model.tables:
        raise InvalidArgument("the model has no relations to update", table)
    if keys.ndim > 1 or not keys.size:
        raise InvalidArgument(f"{field} has shape {keys.shape}; it must be a list of one key or more", field)
    keys = keys.reshape(-1)
    vocabulary: Vocabulary = getattr(model.catalogue, table)
    vocabulary = _grow(vocabulary, keys, field) if add else vocabulary
    ids = vocabulary.resolve(keys, field)
    repeated = np.ones(len(ids), bool)
    repeated[np.unique(ids, return_index=True)[1]] = False
    refuse(keys, repeated, field, _TWICE)
    rows, each = (relation_rows(settings, ids), settings.rows_per_relation) if table == "relations" else (ids, 1)
    if np.atleast_2d(values.mean).shape != (len(rows), model.dimension):
        raise InvalidArgument(
            f"{table}.mean has shape {values.mean.shape}; its keys need {(len(rows), model.dimension)}", table
        )
    shapes = {name: each_table.shape for name, each_table in model.tables.items()}
    checked = (
        check_rows(settings, shapes, Column(table, name, part.dtype, part.shape), np.atleast_2d(part), 0)
        for name, part in values._asdict().items()
    )
    return Patch(vocabulary, vocabulary.count * each, rows, Gaussians(*checked))


def _grow(vocabulary: Vocabulary, keys: Array, field: str) -> Vocabulary:
    """The vocabulary with those of the keys that are new."""
    ids = vocabulary.find(keys, field)
    if keys.dtype == object:
        new = np.flatnonzero(ids < 0)
        if not len(new):
            return vocabulary
        texts = (text for part in parts(len(new), _KEYS_AT_ONCE) for text in np.asarray(keys[new[part]]))
        try:
            labels = Labels.of(texts, field, after=vocabulary.labels)
        except InvalidArgument as error:  # its index counts the table's labels, and the caller needs that of the key
            if error.index:
                refuse(keys, np.arange(len(keys)) == new[error.index[0] - vocabulary.count], field, _TWICE)
            raise
        return replace(vocabulary, count=len(labels), labels=labels)
    if vocabulary.labels:
        refuse(ids, ids >= vocabulary.count, field, "a new row of a labelled table needs a label, not an id")
    return replace(vocabulary, count=vocabulary.count + len(lists.distinct(ids[ids >= vocabulary.count])))


def apply_patches(model: Model, patches: dict[str, Patch], known: Sequence[TripleKeys]) -> Steps[Model]:
    """The new version. It shares with the old one what has not changed."""
    catalogue, tables, page_stats = model.catalogue, dict(model.tables), dict(model.catalogue.page_stats)
    entities = patches["entities"].vocabulary if "entities" in patches else catalogue.entities
    relations = patches["relations"].vocabulary if "relations" in patches else catalogue.relations
    triples = yield from add_triples(catalogue.known, known, entities, relations)
    for name, patch in patches.items():
        yield
        table = tables[name] = tables[name].copy(patch.count)
        stats = page_stats[name] = page_stats[name].grown(patch.count)
        for block in blocks(len(patch.rows), model.dimension):
            yield
            some = slice(block.start, block.stop)
            for part in (MEAN, VARIANCE):
                table.write(part, patch.rows[some], patch.values[part][some])
        for first in (lists.distinct(patch.rows // PAGE_ROWS) * PAGE_ROWS).tolist():
            yield
            for part, values in enumerate(table.gather(np.arange(first, min(first + PAGE_ROWS, patch.count)))):
                stats.record(part, first, values)
    return Model((yield from Catalogue.build(catalogue.settings, entities, relations, triples, page_stats)), tables)


def rewrite_file(writer: ModelWriter, old: Model, model: Model, patches: dict[str, Patch]) -> Steps[None]:
    """Write the file of the patched `model`, from that of the `old` one at the writer's path."""
    with disk_errors(_READ):
        file = writer.path.open("rb")
    with file:
        with disk_errors(_READ):
            metadata, tensors = read_header(file)
        if metadata.get("version") != old.version:
            raise FailedPrecondition("the model's file is not the version being served")
        for column in columns_of(tensors):
            tensor, shape = tensors[TENSORS[column.table, column.part]], model.tables[column.table].shape
            yield from _rewrite_column(writer, column, tensor, shape, patches.get(column.table))
    yield from writer.finish(model.catalogue)


def _rewrite_column(
    writer: ModelWriter, column: Column, tensor: StoredTensor, shape: tuple[int, int], patch: Patch | None
) -> Steps[None]:
    """Rows outside the patch keep their stored values, in a precision that is widened if the new values need it."""
    dtype = column.stored_dtype
    if patch:
        values, order = patch.values[column.part], patch.rows.argsort()
        changed = patch.rows[order]
        with np.errstate(over="ignore"):
            if dtype.itemsize < 4 and not np.array_equal(values.astype(dtype), values):
                dtype = np.dtype(np.float32)
    for rows in blocks(*shape):
        yield
        with disk_errors(_READ):
            block = stored = tensor[rows.start : rows.stop]
        if patch:
            block = np.empty((len(rows), shape[1]), dtype)
            block[: len(stored)] = stored[:, None] if stored.ndim == 1 else stored
            inside = slice(*changed.searchsorted([rows.start, rows.stop]))
            block[changed[inside] - rows.start] = values[order[inside]]
        writer.add(column, block)
