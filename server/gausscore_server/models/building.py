"""Building a model from tables that arrive in blocks of rows, so that no second copy of one is ever held."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pyroaring import FrozenBitMap

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.interface import MEAN, VARIANCE, Floats, Table
from gausscore_server.kernels.keys import LAST_ID
from gausscore_server.models import id_sets
from gausscore_server.models.known import NO_KNOWN, Known
from gausscore_server.models.labels import Labels
from gausscore_server.models.model import Catalogue, Settings, check_scores_are_finite
from gausscore_server.models.pages import PAGE_ROWS, PageStats, TableStats
from gausscore_server.models.tags import NO_TAGS, TagKeys, Tags, tag_sets
from gausscore_server.models.triple_keys import TripleKeys, triple_ids
from gausscore_server.models.vocabulary import Vocabulary
from gausscore_server.ops.gaussians import BFLOAT16, Array, refuse, to_mean, to_variance
from gausscore_server.ops.similarities import SIMILARITIES
from gausscore_server.ops.steps import Steps

MAX_DIMENSION = 16384
_REMOVED_VALUES = {"mean": 0, "variance": 1, "log_variance": 0, "std": 1}  # what a removed row holds
_BLOCK_VALUES = 1 << 20
_BLOCK_VALUE_BYTES = 32  # two blocks in float64, one of them also as variances, in float32 and as it is stored


@dataclass(frozen=True)
class Column:
    """One of a model's arrays as it arrives: the "mean", "variance", "log_variance" or "std" of a table."""

    table: str
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def field(self) -> str:
        return f"{self.table}.{self.name}"

    @property
    def part(self) -> int:
        return MEAN if self.name == "mean" else VARIANCE

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        """The precision in which a model file keeps it: its own, unless it has to be converted."""
        if self.name in ("mean", "variance") and (self.dtype.kind == "f" or self.dtype == BFLOAT16):
            return self.dtype
        return np.dtype(np.float64 if self.dtype.itemsize == 8 else np.float32)


def blocks(count: int, dimension: int) -> Iterator[range]:
    """Split a table into blocks of whole pages, a few megabytes each."""
    rows = max(1, _BLOCK_VALUES // (PAGE_ROWS * dimension)) * PAGE_ROWS
    return (range(start, min(start + rows, count)) for start in range(0, count, rows))


def working_bytes(count: int, dimension: int) -> int:
    """The host memory that writing a table takes: its page statistics, and the blocks on their way."""
    return PageStats.bytes_for(count, dimension) + _BLOCK_VALUE_BYTES * len(next(blocks(count, dimension))) * dimension


def label_bytes(text_bytes: int, count: int) -> int:
    """The most memory that labels take while they are indexed."""
    return 2 * (text_bytes + 16 * count)


def check_shapes(settings: Settings, columns: list[Column]) -> dict[str, tuple[int, int]]:
    """The shape of each table, if these columns can make a model."""
    shapes = {column.table: column.shape for column in columns if column.part == MEAN}
    for column in columns:
        mean = shapes[column.table]
        if column.dtype == object:
            raise InvalidArgument(f"{column.field} must hold numbers, not text", column.field)
        if len(mean) != 2 or not (0 < mean[0] <= LAST_ID and 0 < mean[1] <= MAX_DIMENSION):
            limits = f"n from 1 to {LAST_ID:,} and d from 1 to {MAX_DIMENSION:,}"
            raise InvalidArgument(
                f"{column.table}.mean has shape {mean}; it must be (n, d), with {limits}", column.field
            )
        if column.shape not in (mean, mean[:1], (mean[0], 1)):
            raise InvalidArgument(
                f"{column.field} has shape {column.shape}; it must be {mean} like the means, or one value a row",
                column.field,
            )
    if "relations" in shapes:
        (rows, dimension), wanted = shapes["relations"], shapes["entities"][1]
        if dimension != wanted:
            raise InvalidArgument(
                f"relations have {dimension} dimensions and entities {wanted}; they must agree", "relations"
            )
        if rows % settings.rows_per_relation:
            raise InvalidArgument(f"relations has {rows} rows; with inverse relations each takes two", "relations")
        if not settings.formula.triple:
            kinds = " or ".join(name for name, each in SIMILARITIES.items() if each.triple)
            raise InvalidArgument(
                f"{settings.similarity} compares pairs; a model with relations takes {kinds}", "similarity"
            )
    elif settings.inverse_relations:
        raise InvalidArgument("inverse_relations is set, but the model has no relations", "inverse_relations")
    return {table: (shape[0], shape[1]) for table, shape in shapes.items()}


class Builder:
    """Checks and hashes a model's rows, and writes them to `tables` if it has been given any.

    `catalogue_bytes` is the memory that its labels, known triples and tags will take.
    """

    def __init__(self, settings: Settings, columns: list[Column], catalogue_bytes: int = 0) -> None:
        self.settings, self.columns = settings, columns
        self.shapes = check_shapes(settings, columns)
        self.host_bytes = catalogue_bytes + sum(working_bytes(*shape) for shape in self.shapes.values())
        self.tables: dict[str, Table] = {}
        self.counts = self.shapes["entities"][0], self.shapes.get("relations", (0,))[0] // settings.rows_per_relation
        self.removed = id_sets.NO_IDS

    @cached_property
    def page_stats(self) -> dict[str, PageStats]:
        return {table: PageStats.blank(*shape) for table, shape in self.shapes.items()}

    @property
    def nbytes(self) -> int:
        return sum(8 * math.prod(shape) for shape in self.shapes.values())

    def blocks(self, column: Column) -> Iterator[range]:
        """The blocks of rows in which a column must be passed to `add`."""
        return blocks(*self.shapes[column.table])

    def remove(self, ids: Array) -> None:
        """Name the entities that are removed, before any row is added. The values given for them are ignored."""
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InvalidArgument("removed must be a list of entity ids", "removed")
        self.removed = id_sets.to_set(Vocabulary("entity", self.counts[0]).resolve(ids, "removed"))

    def add(self, column: Column, rows: range, values: Array) -> Array:
        """Take in one block of a column. Returns it as a model file stores it."""
        if column.table == "entities" and (removed := self.removed & FrozenBitMap(rows)):
            values = values.copy()
            values[id_sets.to_ids(removed) - rows.start] = _REMOVED_VALUES[column.name]
        if column.name not in ("mean", "variance"):
            values = to_variance(values, column.name, column.stored_dtype, column.field, rows.start)
        served = check_rows(self.settings, self.shapes, column, values, rows.start)
        self.page_stats[column.table].record(column.part, rows.start, served)
        if self.tables:
            self.tables[column.table].write(column.part, rows, served)
        return values.astype(column.stored_dtype, copy=False)

    def finish(
        self,
        entity_labels: Labels | None,
        relation_labels: Labels | None,
        known: Sequence[TripleKeys] | Known,
        tags: Sequence[TagKeys] | Tags = (),
    ) -> Steps[Catalogue]:
        """The catalogue, once all rows are in. A `Known` or a `Tags` must be that of a model with as many ids."""
        entities = _vocabulary("entity", self.counts[0], entity_labels).toggling(self.removed)
        relations = _vocabulary("relation", self.counts[1], relation_labels)
        if isinstance(known, Known):
            known = yield from known.without(id_sets.to_ids(self.removed))
        else:
            known = yield from NO_KNOWN.adding((yield from triple_ids(known, entities, relations)))
        if isinstance(tags, Tags):
            tags = yield from tags.changing({}, {}, self.removed)
        else:
            tags = yield from NO_TAGS.changing((yield from tag_sets(tags, entities)), {}, id_sets.NO_IDS)
        page_stats = {table: TableStats.of(stats) for table, stats in self.page_stats.items()}
        check_scores_are_finite(self.settings, page_stats)
        return Catalogue(self.settings, entities, relations, known, tags, page_stats)


def check_rows(
    settings: Settings, shapes: dict[str, tuple[int, int]], column: Column, values: Array, first: int
) -> Floats:
    """Means or variances from row `first` on, checked, as the (n, d) float32 that is served."""
    if column.part == MEAN:
        return np.ascontiguousarray(to_mean(values, np.float32, column.field, first))
    variance = to_variance(values, "variance", np.float32, column.field, first)
    check_positive(settings, "relations" in shapes, values, variance, column.field, first)
    shape = len(values), shapes[column.table][1]
    return np.ascontiguousarray(np.broadcast_to(variance.reshape(len(values), -1), shape))


def check_positive(
    settings: Settings, has_relations: bool, given: Array, variance: Floats, field: str, first: int = 0
) -> None:
    """Refuse a zero variance, unless the similarity allows it or a relation's variance may make up for it."""
    positive = settings.formula.positive
    if (positive == "both" or (positive and not has_relations)) and not variance.min() > 0:
        refuse(given, variance == 0, field, f"{settings.similarity} needs variances above zero in float32", first)


def _vocabulary(noun: str, count: int, labels: Labels | None) -> Vocabulary:
    if labels is not None and len(labels) != count:
        raise InvalidArgument(f"there are {len(labels):,} {noun} labels for {count:,} {noun} ids", f"{noun}_labels")
    return Vocabulary(noun, count, labels)
