"""Queries to a model, from what the caller names to what the kernels take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gausscore.errors import InvalidArgument
from gausscore_server.kernels.interface import Floats, Ints, Lists, Located, Queries, QueryRows, Rows, Table
from gausscore_server.kernels.ranges import Extent
from gausscore_server.kernels.scan import FULL_PACE, Pace
from gausscore_server.models.answers import query_codes
from gausscore_server.models.model import Model
from gausscore_server.models.vocabulary import Vocabulary
from gausscore_server.ops.gaussians import Array, Gaussians, broadcast, locate

Given: TypeAlias = Ints | Gaussians
"""The model's own entities or relations by id, or new entities."""

_SIDES = {
    ("heads", "relations"): "tail",
    ("tails", "relations"): "head",
    ("heads", "tails"): "relation",
    ("items",): "item",
}
_IN_ORDER = {frozenset(names): names for names in _SIDES}


@dataclass(frozen=True, slots=True)
class QueryBatch:
    """An array of queries that ask for one `side`. The arrays in `given` have its shape."""

    model: Model
    side: str
    shape: tuple[int, ...]
    given: tuple[Given, ...]
    source: "tuple[QueryBatch, slice | Ints] | None" = None
    """The batch that these queries were taken from and their flat positions there, for error messages."""

    @staticmethod
    def ask(model: Model, check_ids: bool = True, /, **named: Array | Gaussians) -> "QueryBatch":
        """From the caller's heads, relations, tails or items: keys, or checked Gaussians.

        Without `check_ids`, an unknown key is no error, and the caller must leave out the `lacking` queries.
        """
        names = _IN_ORDER.get(frozenset(named))
        has_relations = bool(model.catalogue.relations.count)
        if names is None or (names == ("items",)) == has_relations:
            wanted = "two of heads, relations and tails" if has_relations else "items, as it has no relations"
            raise InvalidArgument(f"queries to this model need {wanted}; these have {', '.join(named) or 'nothing'}")
        given = [_resolve(model, name, named[name], check_ids) for name in names]
        shapes = [_shape(each) for each in given]
        if (shape := shapes[0]) != shapes[-1]:
            shape = broadcast(**dict(zip(names, shapes, strict=True)))
            given = [_stretch(each, shape) for each in given]
        return QueryBatch(model, _SIDES[names], shape, tuple(given))

    @staticmethod
    def join(batches: Sequence["QueryBatch"]) -> "QueryBatch":
        """The queries of batches of one `kind`, in turn, as a vector."""
        if len(batches) == 1:
            return batches[0] if len(batches[0].shape) == 1 else batches[0].take(slice(None))
        columns = zip(*(QueryBatch.join([batch]).given for batch in batches), strict=True)
        given = tuple(map(_concatenate, columns))
        return QueryBatch(batches[0].model, batches[0].side, (sum(map(len, batches)),), given)

    def __len__(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> tuple[object, ...]:
        """What batches must share to be joined."""
        return self.model, self.side, *map(type, self.given)

    @property
    def table(self) -> Table:
        """The table that holds the answers."""
        return self.model.tables[self._table_name]

    @property
    def _table_name(self) -> str:
        return "relations" if self.side == "relation" else "entities"

    @property
    def answers(self) -> Vocabulary:
        return self.model.catalogue.relations if self.side == "relation" else self.model.catalogue.entities

    @property
    def stride(self) -> int:
        """An answer's row in `table` is its id times this."""
        return self.model.catalogue.settings.rows_per_relation if self.side == "relation" else 1

    def rows(self, ids: Ints | None = None) -> Rows:
        """The rows of these answers, or of all."""
        if self.stride == 1:
            return range(self.answers.count) if ids is None else ids
        return (np.arange(self.answers.count) if ids is None else ids) * self.stride

    def take(self, which: slice | Ints) -> "QueryBatch":
        """The queries at these flat positions, as a vector."""
        if len(self.shape) == 1:
            index: tuple[slice | Ints | None, ...] = (which,)
        elif self.shape:
            places = np.arange(*which.indices(len(self))) if isinstance(which, slice) else which
            index = np.unravel_index(places, self.shape)
        else:
            index = (None,)
        given = tuple(_select(each, index) for each in self.given)
        return QueryBatch(self.model, self.side, _shape(given[0]), given, (self, which))

    def lacking(self) -> NDArray[np.bool_]:
        """Which of a vector of queries name an unknown or removed key."""
        names = next(names for names, side in _SIDES.items() if side == self.side)
        lacking = np.zeros(len(self), bool)
        for name, given in zip(names, self.given, strict=True):
            if not isinstance(given, Gaussians):
                lacking |= _vocabulary(self.model, name).lacks(np.ascontiguousarray(given))
        return lacking

    def known_codes(self) -> Ints | None:
        """The query codes of a vector of queries; None if they can have no known answers."""
        first, second = self.given[0], self.given[-1]
        if self.side == "item" or isinstance(first, Gaussians) or isinstance(second, Gaussians):
            return None
        return query_codes(first, second)

    def known(self) -> Lists:
        """The model's known answers to a vector of queries."""
        if not (known := self.model.catalogue.known) or (codes := self.known_codes()) is None:
            return Lists.empty(len(self))
        return known.answers[self.side].of(codes)

    def known_lengths(self) -> Ints:
        """How long the lists of `known` would be."""
        if not (known := self.model.catalogue.known) or (codes := self.known_codes()) is None:
            return np.zeros(len(self), np.int64)
        return known.answers[self.side].lengths(codes)

    def prepare(self) -> Queries:
        """A vector of queries, ready for `table`. The device gathers their rows itself if it holds them all."""
        rows = self._query_rows()
        if rows and rows.first.stale is None and rows.second.stale is None:
            return rows.first.table.prepare(rows)
        side, parts = self._parts()
        gathered = [
            given if isinstance(given, Gaussians) else self.model.gather(name, np.ascontiguousarray(given))
            for name, given in parts
        ]
        settings = self.model.catalogue.settings
        queries, bounded = settings.prepare_triple(side, gathered[0], gathered[-1], self._extent)
        if not bounded.all():
            index = self._index_of(int(bounded.argmin()))
            raise InvalidArgument(
                f"{locate('queries', index) if index else 'the query'} has no finite {settings.similarity} score"
                " in float32 with some rows: a variance that is divided by or logged is zero, or the values are too"
                " extreme",
                "queries",
                index,
            )
        return queries

    def score_pairs(self, owners: Ints, ids: Ints, pace: Pace = FULL_PACE) -> Floats:
        """The score of query `owners[i]` of a vector with the answer `ids[i]`, in one pass where that is possible."""
        rows = np.ascontiguousarray(self.rows(ids))
        if not (len(rows) and (queries := self._query_rows()) and (answers := self.table.locate(rows))):
            return self.table.open(self.prepare(), pace).score_pairs(owners, rows)
        scores = answers.table.score_pairs(queries, owners, answers.rows, pace)
        if not (answers.stale is queries.first.stale is queries.second.stale is None):
            # The kernel read the old values of rows that have changed, so their pairs are scored again.
            is_stale = _marks(queries.first, queries.second)[owners] | _marks(answers)
            again, places = np.unique(owners[is_stale], return_inverse=True)
            scores[is_stale] = self.table.open(self.take(again).prepare(), pace).score_pairs(places, rows[is_stale])
        return scores

    @property
    def is_resident(self) -> bool:
        """Whether the queries are made of rows that this process's device can gather."""
        return self.take(slice(1))._query_rows() is not None

    @property
    def _extent(self) -> Extent:
        return self.model.catalogue.page_stats[self._table_name].extent

    def _parts(self) -> tuple[str, list[tuple[str, Given]]]:
        """The side to prepare for, and each part of the queries: its table's name, and its rows or its Gaussians."""
        side, first, second = self.side, self.given[0], self.given[-1]
        if side == "item":
            return side, [("entities", first)]
        if side != "relation" and self.model.catalogue.settings.inverse_relations:
            side, second = "tail", 2 * np.asarray(second) + (side == "head")
        return side, [("entities", first), ("entities" if side == "relation" else "relations", second)]

    def _query_rows(self) -> QueryRows | None:
        """None if there are no queries, if some part is given as Gaussians, or if the tables are sharded."""
        (side, parts), tables, found = self._parts(), self.model.tables, []
        for name, given in parts:
            if isinstance(given, Gaussians) or not len(given) or not (located := tables[name].locate(given)):
                return None
            found.append(located)
        return QueryRows(self.model.catalogue.settings.recipe(side), self._extent, found[0], found[-1])

    def _index_of(self, place: int) -> tuple[int, ...]:
        """The index, among the caller's queries, of the one at a flat position."""
        if self.source is None:
            return tuple(map(int, np.unravel_index(place, self.shape)))
        batch, which = self.source
        places = range(len(batch))[which] if isinstance(which, slice) else which
        return batch._index_of(int(places[place]))


def _marks(*parts: Located) -> NDArray[np.bool_]:
    """Which places are stale in any of some equally long lists of rows."""
    marks = np.zeros(len(parts[0].rows), bool)
    for part in parts:
        if part.stale is not None:
            marks[part.stale] = True
    return marks


def _vocabulary(model: Model, name: str) -> Vocabulary:
    return model.catalogue.relations if name == "relations" else model.catalogue.entities


def _resolve(model: Model, name: str, value: Array | Gaussians, check_ids: bool) -> Given:
    if not isinstance(value, Gaussians):
        vocabulary = _vocabulary(model, name)
        return vocabulary.resolve(value, name) if check_ids else vocabulary.find(value, name)
    if value.mean.shape[-1] != model.dimension:
        raise InvalidArgument(f"{name} has {value.mean.shape[-1]} dimensions; the model has {model.dimension}", name)
    return value


def _shape(given: Given) -> tuple[int, ...]:
    shape: tuple[int, ...] = given.mean.shape[:-1] if isinstance(given, Gaussians) else given.shape
    return shape


def _select(given: Given, index: tuple[slice | Ints | None, ...]) -> Given:
    return Gaussians(given.mean[index], given.variance[index]) if isinstance(given, Gaussians) else given[index]


def _concatenate(column: Sequence[Given]) -> Given:
    if isinstance(column[0], Gaussians):
        return Gaussians(*map(np.concatenate, zip(*column, strict=True)))
    return np.concatenate(column)


def _stretch(given: Given, shape: tuple[int, ...]) -> Given:
    if isinstance(given, Gaussians):
        return Gaussians(*(np.broadcast_to(part, (*shape, part.shape[-1])) for part in given))
    return np.broadcast_to(given, shape)
