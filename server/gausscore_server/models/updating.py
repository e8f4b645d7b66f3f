"""A new version of a model, from changed or added rows and more known triples."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.interface import MEAN, VARIANCE, Ints
from gausscore_server.models.building import Column, blocks, check_rows
from gausscore_server.models.file import TENSORS, ModelWriter, columns_of
from gausscore_server.models.labels import Labels
from gausscore_server.models.model import Model, relation_rows
from gausscore_server.models.pages import PAGE_ROWS
from gausscore_server.models.tensor_file import read_header
from gausscore_server.models.vocabulary import Vocabulary, resolve_triples
from gausscore_server.ops import lists
from gausscore_server.ops.gaussians import Array, Gaussians, refuse
from gausscore_server.ops.steps import complete


@dataclass(frozen=True)
class Patch:
    """Checked new values for distinct rows of a table, which then has this vocabulary and `count` rows."""

    vocabulary: Vocabulary
    count: int
    rows: Ints
    values: Gaussians


def plan_patch(model: Model, table: str, keys: Array, values: Gaussians, add: bool) -> Patch:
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
    refuse(keys, repeated, field, "it is given twice, and a row can take only one value")
    rows, each = (relation_rows(settings, ids), settings.rows_a_relation) if table == "relations" else (ids, 1)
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
        labels = Labels.of(list(dict.fromkeys(keys[ids < 0])), field, after=vocabulary.labels)
        return replace(vocabulary, count=len(labels), labels=labels)
    if vocabulary.labels:
        refuse(ids, ids >= vocabulary.count, field, "a new row of a labelled table needs a label, not an id")
    return replace(vocabulary, count=vocabulary.count + len(lists.distinct(ids[ids >= vocabulary.count])))


def apply_patches(model: Model, patches: dict[str, Patch], known: Array) -> Model:
    """The new version. It shares with the old one what has not changed."""
    catalogue, tables, surveys = model.catalogue, dict(model.tables), dict(model.catalogue.surveys)
    for name, patch in patches.items():
        table = tables[name] = tables[name].copy(patch.count)
        survey = surveys[name] = surveys[name].grown(patch.count)
        for part in (MEAN, VARIANCE):
            table.write(part, patch.rows, patch.values[part])
        for first in (lists.distinct(patch.rows // PAGE_ROWS) * PAGE_ROWS).tolist():
            for part, values in enumerate(table.gather(np.arange(first, min(first + PAGE_ROWS, patch.count)))):
                survey.record(part, first, values)
    entities = patches["entities"].vocabulary if "entities" in patches else catalogue.entities
    relations = patches["relations"].vocabulary if "relations" in patches else catalogue.relations
    added = resolve_triples(known, entities, relations, "known")[0]
    triples = complete(catalogue.known.adding(added))
    catalogue = replace(catalogue, entities=entities, relations=relations, known=triples, surveys=surveys)
    catalogue.check_scores_are_finite()
    return Model(catalogue, tables)


def rewrite_file(source: Path, writer: ModelWriter, model: Model, patches: dict[str, Patch]) -> None:
    """Write the file of the patched `model`. Other rows keep their stored values, in a precision widened as needed."""
    with source.open("rb") as file:
        tensors = read_header(file)[1]
        for column in columns_of(tensors):
            tensor, patch = tensors[TENSORS[column.table, column.part]], patches.get(column.table)
            dtype = column.stored_dtype
            if patch and dtype.itemsize < 4:
                with np.errstate(over="ignore"):
                    fits = np.array_equal(patch.values[column.part].astype(dtype), patch.values[column.part])
                dtype = dtype if fits else np.dtype(np.float32)
            for rows in blocks(*model.tables[column.table].shape):
                block = stored = tensor[rows.start : rows.stop]
                if patch:
                    block = np.empty((len(rows), model.dimension), dtype)
                    block[: len(stored)] = stored[:, None] if stored.ndim == 1 else stored
                    inside = (patch.rows >= rows.start) & (patch.rows < rows.stop)
                    block[patch.rows[inside] - rows.start] = patch.values[column.part][inside]
                writer.add(column, block)
    writer.finish(model.catalogue)
